// Measures what this machine can do, so that a benchmark can state its share of it. Each is the best of several tries.
#pragma once

#include <cstddef>
#include <string>

namespace oa::cpu {

// GFLOP/s of float32 multiply-adds in registers. `isa` is one of AvailableIsas().
double MeasureFma(const std::string& isa, int threads);

// GB/s of reading a buffer of `bytes`.
double MeasureRead(size_t bytes, int threads);

// GB/s of copying a buffer of `bytes` to another, counting each byte once.
double MeasureCopy(size_t bytes, int threads);

}  // namespace oa::cpu
