// The operations of portable.h for AVX-512 F, BW, DQ and VL. Include simd.h, not this file.
#pragma once

// GCC 12 warns about the deliberately undefined operands in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace oa::cpu::OA_ISA {

inline constexpr int kRegisters = 32;
inline constexpr bool kFusedMultiplyAdd = true;

OA_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
OA_INLINE Vec Larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }

OA_INLINE bool AnyLane(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

OA_INLINE Vec UnpackLow(Vec a, Vec b) { return _mm512_unpacklo_ps(a, b); }
OA_INLINE Vec UnpackHigh(Vec a, Vec b) { return _mm512_unpackhi_ps(a, b); }
OA_INLINE Vec EvenGroups(Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
OA_INLINE Vec OddGroups(Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

OA_INLINE Vec ZipLow(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(Ints{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}), b);
}

OA_INLINE Vec ZipHigh(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(Ints{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}), b);
}

OA_INLINE Vec Reverse(Vec a) { return _mm512_permutexvar_ps(__m512i(15 - LaneNumbers()), a); }
OA_INLINE Vec SwapPairs(Vec a) { return _mm512_permute_ps(a, 0xb1); }

OA_INLINE Vec FoldFour(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec x, Vec y) { return UnpackLow(x, y) + UnpackHigh(x, y); };
  return fold(fold(a, c), fold(b, d));
}

template <int Count>
OA_INLINE void StoreFolded(const Vec (&folded)[4], float* to, int stride) {
  const auto fold = [](Vec x, Vec y) { return EvenGroups(x, y) + OddGroups(x, y); };
  const Vec low = fold(folded[0], folded[1]), sums = fold(low, Count > 2 ? fold(folded[2], folded[3]) : low);
  _mm_storeu_ps(to, _mm512_castps512_ps128(sums));
  if (Count > 1) _mm_storeu_ps(to + stride, _mm512_extractf32x4_ps(sums, 1));
  if (Count > 2) _mm_storeu_ps(to + 2 * stride, _mm512_extractf32x4_ps(sums, 2));
  if (Count > 3) _mm_storeu_ps(to + 3 * stride, _mm512_extractf32x4_ps(sums, 3));
}

OA_INLINE Vec LoadFewBytes(const void* from, int bytes) {
  return Vec(_mm512_maskz_loadu_epi8(_bzhi_u64(~uint64_t{0}, bytes), from));
}

OA_INLINE void StoreFewBytes(void* to, Vec x, int bytes) {
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~uint64_t{0}, bytes), __m512i(x));
}

OA_INLINE void StoreStreaming(void* to, Vec x) { _mm512_stream_ps(static_cast<float*>(to), x); }
OA_INLINE void FinishStreaming() { _mm_sfence(); }

OA_INLINE Words ZeroExtend(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
OA_INLINE Ints LoadSignedBytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(__m128i(Load<Bytes>(from)))); }

OA_INLINE Halves LoadSignedBytesAsHalves(const void* from) {
  return Halves(_mm256_cvtepi8_epi16(__m128i(Load<Bytes>(from))));
}

// A whole register of them, and its two parts.
OA_INLINE TwoHalves LoadSignedBytesAsTwoHalves(const void* from) {
  return TwoHalves(_mm512_cvtepi8_epi16(Load<__m256i>(from)));
}
OA_INLINE Halves LowHalves(TwoHalves x) { return Halves(_mm512_castsi512_si256(__m512i(x))); }
OA_INLINE Halves HighHalves(TwoHalves x) { return Halves(_mm512_extracti64x4_epi64(__m512i(x), 1)); }

OA_INLINE Ints LoadNibbles(const void* from) {
  const __m128i bytes = _mm_loadu_si64(from);
  const Ints doubled = Ints(_mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes)));
  return doubled >> Ints{0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4} & 15;
}

OA_INLINE Vec HalfToFloat(Halves half) { return _mm512_cvtph_ps(__m256i(half)); }
OA_INLINE Halves FloatToHalf(Vec x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// Each lane of a and b holds two bfloat16 values; both products are added to c. Only if CpuHasFastBFloat16Dot().
OA_INLINE Vec MulAddPairs(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

}  // namespace oa::cpu::OA_ISA
