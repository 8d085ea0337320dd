// The operations of portable.h for AVX2 with FMA and F16C. Include simd.h, not this file.
#pragma once

#include <immintrin.h>

namespace oa::cpu::OA_ISA {

inline constexpr int kRegisters = 16;
inline constexpr bool kFusedMultiplyAdd = true;

OA_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
OA_INLINE Vec Larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }

OA_INLINE bool AnyLane(Ints mask) { return _mm256_movemask_ps(Vec(mask)); }

OA_INLINE Vec UnpackLow(Vec a, Vec b) { return _mm256_unpacklo_ps(a, b); }
OA_INLINE Vec UnpackHigh(Vec a, Vec b) { return _mm256_unpackhi_ps(a, b); }
OA_INLINE Vec EvenGroups(Vec a, Vec b) { return _mm256_permute2f128_ps(a, b, 0x20); }
OA_INLINE Vec OddGroups(Vec a, Vec b) { return _mm256_permute2f128_ps(a, b, 0x31); }

OA_INLINE Vec ZipLow(Vec a, Vec b) { return EvenGroups(UnpackLow(a, b), UnpackHigh(a, b)); }
OA_INLINE Vec ZipHigh(Vec a, Vec b) { return OddGroups(UnpackLow(a, b), UnpackHigh(a, b)); }

OA_INLINE Vec Reverse(Vec a) { return _mm256_permutevar8x32_ps(a, __m256i(7 - LaneNumbers())); }
OA_INLINE Vec SwapPairs(Vec a) { return _mm256_permute_ps(a, 0xb1); }

OA_INLINE Vec FoldFour(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec x, Vec y) { return UnpackLow(x, y) + UnpackHigh(x, y); };
  return fold(fold(a, c), fold(b, d));
}

template <int Count>
OA_INLINE void StoreFolded(const Vec (&folded)[4], float* to, int stride) {
  OA_UNROLL
  for (int i = 0; i < Count; ++i) {
    _mm_storeu_ps(to + i * stride, _mm256_castps256_ps128(folded[i]) + _mm256_extractf128_ps(folded[i], 1));
  }
}

OA_INLINE void StoreStreaming(void* to, Vec x) { _mm256_stream_ps(static_cast<float*>(to), x); }
OA_INLINE void FinishStreaming() { _mm_sfence(); }

OA_INLINE Words ZeroExtend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
OA_INLINE Ints LoadSignedBytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
OA_INLINE Halves LoadSignedBytesAsHalves(const void* from) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(from))); }

// A whole register of them, and its two parts.
OA_INLINE TwoHalves LoadSignedBytesAsTwoHalves(const void* from) {
  return TwoHalves(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}
OA_INLINE Halves LowHalves(TwoHalves x) { return Halves(_mm256_castsi256_si128(__m256i(x))); }
OA_INLINE Halves HighHalves(TwoHalves x) { return Halves(_mm256_extracti128_si256(__m256i(x), 1)); }

OA_INLINE Ints LoadNibbles(const void* from) {
  return (Load<int32_t>(from) + Ints{}) >> Ints{0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

OA_INLINE Vec HalfToFloat(Halves half) { return _mm256_cvtph_ps(__m128i(half)); }
OA_INLINE Halves FloatToHalf(Vec x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace oa::cpu::OA_ISA
