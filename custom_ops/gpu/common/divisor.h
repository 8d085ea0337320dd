// Division by a number that the host knows, as a multiplication. A GPU has no instruction for integer division, and
// a short kernel would spend much of its time in the emulation.
#pragma once

#include "core/types.h"

namespace oa::gpu {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<uint32_t>(Max<int64_t>(value, 1))) {
    while (uint64_t{1} << shift_ < value_) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  // Exact for 0 <= n < 2^31.
  friend OA_SHARED int operator/(uint32_t n, const Divisor& d) {
    return (static_cast<uint32_t>(uint64_t{n} * d.multiplier_ >> 32) + n) >> d.shift_;
  }
  friend OA_SHARED int operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value_; }

 private:
  uint32_t value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace oa::gpu
