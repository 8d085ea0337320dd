// Elementary functions, reductions and transposition on vectors.
#pragma once

#include "cpu/simd/simd.h"

namespace oa::cpu::OA_ISA {

// Adding it rounds a float below 2^22 to an integer, ties to even, and leaves that integer in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// sum += a * b, for operands that have other uses. With only sixteen registers, GCC would move the sums of an unrolled
// loop about and spill them: that cost int8 decode 15% on Zen 3.
OA_INLINE void AddProduct(Vec& sum, Vec a, Vec b) {
#if defined(OA_SIMD_AVX2) || defined(OA_SIMD_AVX512)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = MulAdd(a, b, sum);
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

inline constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, and exactly 1 at 0. The relative error is 1e-7, or 1e-4 with a `Degree` of 3. NaN stays NaN.
// A result may be subnormal, and then slow to compute and to use, outside a FlushSubnormals.
// A constant `factor` costs nothing.
template <int Degree = 5>
OA_INLINE Vec Exp2(Vec x, float factor = 1) {
  const auto fit = [factor](Vec f, auto... terms) OA_INLINE_LAMBDA { return Polynomial(f, factor, factor * terms...); };
#ifdef OA_SIMD_AVX512
  // Both instructions round x down. The polynomials are minimax fits on [0, 1].
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  if (Degree == 3) return _mm512_scalef_ps(fit(f, 0.695116818f, 0.22764495f, 0.0770670846f), x);
  return _mm512_scalef_ps(fit(f, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901702978f, 0.00186713017f), x);
#else
  // The exponent -127 is that of 0. The polynomial is the minimax fit on [-1/2, 1/2].
  x = Larger(Splat(-127), x);
  const Vec biased = x + (kRounder + 127), f = x - (biased - (kRounder + 127));
  return fit(f, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151297f, 0.00132647274f) * Vec(Words(biased) << 23);
#endif
}

// e^x for x up to 80. NaN stays NaN. Results below 2^-100 become 0.
OA_INLINE Vec Exp(Vec x) {
  const Vec power = x * kLog2E;
  return Exp2(power < -100.f ? Splat(-kInfinity) : power);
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

// Calls use(i, column i) for the square whose rows are row(i). It transposes squares of four lanes where they lie, and
// then moves whole groups, since shuffles across groups are the slow ones.
template <class Row, class Use>
OA_INLINE void ForEachColumn(Row row, Use use) {
  constexpr int kGroups = kLanes / 4;
  Vec columns[4][kGroups];
  OA_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Vec a = row(4 * g), b = row(4 * g + 1), c = row(4 * g + 2), d = row(4 * g + 3);
    columns[0][g] = UnpackLow(UnpackLow(a, c), UnpackLow(b, d));
    columns[1][g] = UnpackHigh(UnpackLow(a, c), UnpackLow(b, d));
    columns[2][g] = UnpackLow(UnpackHigh(a, c), UnpackHigh(b, d));
    columns[3][g] = UnpackHigh(UnpackHigh(a, c), UnpackHigh(b, d));
  }
  OA_UNROLL
  for (int i = 0; i < 4; ++i) {
    Vec moved[kGroups];
    OA_UNROLL
    for (int n = 1; n < kGroups; n *= 2) {
      OA_UNROLL
      for (int g = 0; g < kGroups / 2; ++g) {
        moved[g] = EvenGroups(columns[i][2 * g], columns[i][2 * g + 1]);
        moved[kGroups / 2 + g] = OddGroups(columns[i][2 * g], columns[i][2 * g + 1]);
      }
      OA_UNROLL
      for (int g = 0; g < kGroups; ++g) columns[i][g] = moved[g];
    }
    OA_UNROLL
    for (int g = 0; g < kGroups; ++g) use(4 * g + i, columns[i][g]);
  }
}

// Likewise for the square at `from`, whose rows are `stride` apart.
template <class Use>
OA_INLINE void ForEachColumn(const float* from, int64_t stride, Use use) {
  ForEachColumn([=](int i) OA_INLINE_LAMBDA { return Load(from + i * stride); }, use);
}

}  // namespace oa::cpu::OA_ISA
