// The operations of portable.h for 64-bit Arm. Include simd.h, not this file.
#pragma once

#include <arm_neon.h>

namespace oa::cpu::OA_ISA {

inline constexpr int kRegisters = 32;
inline constexpr bool kFusedMultiplyAdd = true;

OA_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
OA_INLINE Vec Larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
OA_INLINE bool AnyLane(Ints mask) { return vmaxvq_u32(Words(mask)); }
OA_INLINE Vec ZipLow(Vec a, Vec b) { return vzip1q_f32(a, b); }
OA_INLINE Vec ZipHigh(Vec a, Vec b) { return vzip2q_f32(a, b); }
OA_INLINE Vec UnpackLow(Vec a, Vec b) { return ZipLow(a, b); }
OA_INLINE Vec UnpackHigh(Vec a, Vec b) { return ZipHigh(a, b); }
OA_INLINE Vec EvenGroups(Vec a, Vec) { return a; }
OA_INLINE Vec OddGroups(Vec, Vec b) { return b; }
OA_INLINE Vec Reverse(Vec a) { return vrev64q_f32(vextq_f32(a, a, 2)); }
OA_INLINE Vec SwapPairs(Vec a) { return vrev64q_f32(a); }

OA_INLINE Vec FoldFour(Vec a, Vec b, Vec c, Vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

template <int Count>
OA_INLINE void StoreFolded(const Vec (&folded)[4], float* to, int stride) {
  OA_UNROLL
  for (int i = 0; i < Count; ++i) Store(to + i * stride, folded[i]);
}

OA_INLINE void StoreStreaming(void* to, Vec x) { Store(to, x); }
OA_INLINE void FinishStreaming() {}

OA_INLINE Words ZeroExtend(Halves x) { return vmovl_u16(x); }

OA_INLINE Halves LoadSignedBytesAsHalves(const void* from) {
  return Halves(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(Load<uint32_t>(from))))));
}

OA_INLINE Ints LoadSignedBytes(const void* from) { return vmovl_s16(int16x4_t(LoadSignedBytesAsHalves(from))); }

OA_INLINE Ints LoadNibbles(const void* from) {
  return vshlq_s32(vdupq_n_s32(Load<uint16_t>(from)), Ints{0, -4, -8, -12}) & 15;
}

OA_INLINE Vec HalfToFloat(Halves half) { return vcvt_f32_f16(vreinterpret_f16_u16(half)); }
OA_INLINE Halves FloatToHalf(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

// sums[i, j] += the dot product of half i of a and half j of b, each four bfloat16. Only if CpuHasFastBFloat16Dot().
OA_INLINE void AddMatrixProduct(Vec& sums, Vec a, Vec b) {
  asm(".arch_extension bf16\n\tbfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
}

}  // namespace oa::cpu::OA_ISA
