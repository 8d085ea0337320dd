// A 16 x 16 x 16 product on CDNA's matrix cores, in the three data types.
// Lane l of a wave is in column l % 16 and quarter l / 16. It holds four values of each matrix:
//   a[i] = A[column][4 * quarter + i], b[i] = B[4 * quarter + i][column], sums[i] = D[4 * quarter + i][column]
// So the result of one product is, lane for lane, the B of the next.
#pragma once

#include "gpu/common/numbers.h"

namespace oa::gpu::amd {

inline constexpr int kSide = 16;
inline constexpr int kQuarters = 4;
inline constexpr int kHeld = kSide / kQuarters;

using Sums = float __attribute__((vector_size(16)));

template <class T>
using Operand = VectorOf<T, kHeld>;

// gfx90a's matrix cores read a subnormal float16, one below 6.1e-5, as 0.
#ifdef __gfx90a__
template <class T>
inline constexpr bool kFlushesSubnormals = std::is_same_v<T, Half>;
#else
template <class T>
inline constexpr bool kFlushesSubnormals = false;
#endif

OA_DEVICE bool HasSubnormal(const VectorOf<Half, kChunk>& halves) {
  // Adding 0x7fff sets the top bit of each half that is not 0, and adding 0x7c00 that of each normal one.
  uint32_t found = 0;
#pragma unroll
  for (uint32_t word : halves.words) found |= ((word & 0x7fff7fff) + 0x7fff7fff) & ~((word & 0x7fff7fff) + 0x7c007c00);
  return found & 0x80008000;
}

// D += A B
OA_DEVICE void MultiplyAdd(Operand<Half> a, Operand<Half> b, Sums& sums) {
  using Halves = _Float16 __attribute__((vector_size(8)));
  sums = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), sums, 0, 0,
                                               0);
}

OA_DEVICE void MultiplyAdd(Operand<BFloat16> a, Operand<BFloat16> b, Sums& sums) {
  using Shorts = short __attribute__((vector_size(8)));
  sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Shorts, a), __builtin_bit_cast(Shorts, b), sums,
                                                   0, 0, 0);
}

// In full float32. One instruction sums over the four quarters.
OA_DEVICE void MultiplyAdd(const Operand<float>& a, const Operand<float>& b, Sums& sums) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) sums = __builtin_amdgcn_mfma_f32_16x16x4f32(a[i], b[i], sums, 0, 0, 0);
}

// Value `index` of each of four operands, as it is or as float32.
template <class T, class Row>
OA_DEVICE Operand<T> Gather(const Row (&rows)[kHeld], int index) {
  if constexpr (sizeof(T) == 4) {
    return {{rows[0][index], rows[1][index], rows[2][index], rows[3][index]}};
  } else {
    const auto bits = [&](int row) { return rows[row].words[index / 2] >> index % 2 * 16 & 0xffff; };
    return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
  }
}

// Over the four lanes of a column.
OA_DEVICE float SumOverQuarters(float value) {
  value += ShuffleXor(value, kSide);
  return value + ShuffleXor(value, 2 * kSide);
}

OA_DEVICE float MaxOverQuarters(float value) {
  value = fmaxf(value, ShuffleXor(value, kSide));
  return fmaxf(value, ShuffleXor(value, 2 * kSide));
}

}  // namespace oa::gpu::amd
