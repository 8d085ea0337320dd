// Elementary functions, reductions and transposition on vectors.
#pragma once

#include "cpu/simd/simd.h"

namespace oa::cpu::OA_ISA {

// Adding it rounds a float below 2^22 to an integer, ties to even, and leaves that integer in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// sum += a * b, for operands that have other uses. With only sixteen registers, GCC would move the sums of an unrolled
// loop about and spill them: that cost int8 decode 15% on Zen 3.
OA_INLINE void AddProduct(Vec& sum, Vec a, Vec b) {
#ifdef OA_SIMD_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = MulAdd(InRegister(a), InRegister(b), sum);
#endif
}

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
OA_INLINE Vec Polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(c0);
  } else {
    return MulAdd(Polynomial(x, rest...), x, Splat(c0));
  }
}

// e^x for x up to 80. NaN stays NaN. Results below 2^-100 become 0, because subnormal weights are slow to multiply.
OA_INLINE Vec Exp(Vec x) {
  const Vec power = x * 1.44269504f;
  // The minimax fit of 2^f on [-1/2, 1/2] that is exact at 0. Its relative error is 1e-7.
  const auto exp2 = [](Vec f) OA_INLINE_LAMBDA {
    return Polynomial(f, 1.f, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151297f, 0.00132647274f);
  };
#ifdef OA_SIMD_AVX512
  const Vec fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const __mmask16 kept = _mm512_cmp_ps_mask(power, Splat(-100), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(kept, exp2(fraction), power - fraction);
#else
  const Vec biased = power + (kRounder + 127);
  const Vec fraction = power - (biased - (kRounder + 127));
  return power < -100.f ? Vec{} : exp2(fraction) * Vec(Words(biased) << 23);
#endif
}

OA_INLINE Vec Tanh(Vec x) {
  const Vec decay = Exp(Abs(x) * -2.f);
  const Vec far = Vec(Words((1.f - decay) / (1.f + decay)) | (Words(x) & 0x80000000));
  // Near 0 that difference cancels, and a large softcap would magnify the error.
  const Vec near = x * Polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  return Abs(x) < 0.35f ? near : far;
}

// Beyond this angle SinCos loses accuracy.
inline constexpr float kLargestAngle = kFusedMultiplyAdd ? 131072 : 8192;

OA_INLINE void SinCos(Vec angle, Vec& sin, Vec& cos) {
  const Vec rounded = angle * 0.636619772f + kRounder, quarter_turns = rounded - kRounder;
  // Pi / 2 in three parts, the first two so short that their products are exact.
  Vec x = MulAdd(quarter_turns, Splat(-0x1.92p0f), angle);
  x = MulAdd(quarter_turns, Splat(-0x1.fb4p-12f), x);
  x = MulAdd(quarter_turns, Splat(-0x1.4442d2p-24f), x);
  const Vec s = x * Polynomial(x * x, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Vec c = Polynomial(x * x, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320);
  const Words quadrant = Words(rounded);
  const Ints odd = (quadrant & 1) != 0;
  sin = Vec(Words(odd ? c : s) ^ (quadrant & 2) << 30);
  cos = Vec(Words(odd ? s : c) ^ ((quadrant + 1) & 2) << 30);
}

// Every lane of the result holds the sum, or the largest, of the lanes of x.
OA_INLINE Vec SumOfLanes(Vec x) {
  OA_UNROLL
  for (int n = 1; n < kLanes; n *= 2) x = ZipLow(x, x) + ZipHigh(x, x);
  return x;
}

OA_INLINE Vec LargestLane(Vec x) {
  OA_UNROLL
  for (int n = 1; n < kLanes; n *= 2) x = Larger(ZipLow(x, x), ZipHigh(x, x));
  return x;
}

// Calls use(i, column i) for the square of floats at `from`, whose rows are `stride` apart.
template <class Use>
OA_INLINE void ForEachColumn(const float* from, int stride, Use use) {
  Vec rows[kLanes], zipped[kLanes];
  OA_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = Load(from + i * stride);
  OA_UNROLL
  for (int n = 1; n < kLanes; n *= 2) {
    OA_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = ZipLow(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = ZipHigh(rows[i], rows[i + kLanes / 2]);
    }
    OA_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  OA_UNROLL
  for (int i = 0; i < kLanes; ++i) use(i, rows[i]);
}

}  // namespace oa::cpu::OA_ISA
