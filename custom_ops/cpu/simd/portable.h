// The "scalar" target: no intrinsics and no extension of the base instruction set. The compiler lowers the four
// lanes to whatever that set has. Include simd.h, not this file.
#pragma once

namespace oa::cpu::OA_ISA {

inline constexpr int kRegisters = 16;
inline constexpr bool kFusedMultiplyAdd = false;

OA_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return a * b + c; }

// NaN if b is. If only a is, either may come back.
OA_INLINE Vec Larger(Vec a, Vec b) { return a > b ? a : b; }

OA_INLINE bool AnyLane(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// The lanes of a and b in turn, from their lower or upper halves.
OA_INLINE Vec ZipLow(Vec a, Vec b) { return Vec{a[0], b[0], a[1], b[1]}; }
OA_INLINE Vec ZipHigh(Vec a, Vec b) { return Vec{a[2], b[2], a[3], b[3]}; }

// The same within each group of four lanes.
OA_INLINE Vec UnpackLow(Vec a, Vec b) { return ZipLow(a, b); }
OA_INLINE Vec UnpackHigh(Vec a, Vec b) { return ZipHigh(a, b); }

// Every other group of a and then of b, from the first or from the second.
OA_INLINE Vec EvenGroups(Vec a, Vec) { return a; }
OA_INLINE Vec OddGroups(Vec, Vec b) { return b; }

OA_INLINE Vec Reverse(Vec a) { return Vec{a[3], a[2], a[1], a[0]}; }
OA_INLINE Vec SwapPairs(Vec a) { return Vec{a[1], a[0], a[3], a[2]}; }

// Sums each operand's lanes in groups of four. Each group of the result holds a sum of a, b, c and d.
OA_INLINE Vec FoldFour(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec x, Vec y) { return ZipLow(x, y) + ZipHigh(x, y); };
  return fold(fold(a, c), fold(b, d));
}

// Adds up the groups of each of `Count` such results, and writes its four whole sums, `stride` floats after the last.
template <int Count>
OA_INLINE void StoreFolded(const Vec (&folded)[4], float* to, int stride) {
  OA_UNROLL
  for (int i = 0; i < Count; ++i) Store(to + i * stride, folded[i]);
}

// An aligned store that may bypass the cache. Other threads see it after FinishStreaming.
OA_INLINE void StoreStreaming(void* to, Vec x) { Store(to, x); }
OA_INLINE void FinishStreaming() {}

OA_INLINE Words ZeroExtend(Halves x) { return __builtin_convertvector(x, Words); }

OA_INLINE Ints LoadSignedBytes(const void* from) {
  const auto* x = static_cast<const int8_t*>(from);
  return Ints{x[0], x[1], x[2], x[3]};
}

OA_INLINE Halves LoadSignedBytesAsHalves(const void* from) {
  return __builtin_convertvector(LoadSignedBytes(from), Halves);
}

// Two lanes from each byte, the low nibble first.
OA_INLINE Ints LoadNibbles(const void* from) {
  const auto* x = static_cast<const uint8_t*>(from);
  return Ints{x[0], x[0] >> 4, x[1], x[1] >> 4} & 15;
}

OA_INLINE Vec HalfToFloat(Halves half) {
  const Words bits = ZeroExtend(half);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints finite = magnitude < 0x400 ? Ints(ToFloat(magnitude) * 0x1p-24f) : normal;
  return Vec(Words(magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

// Rounds to the nearest, ties to even.
OA_INLINE Halves FloatToHalf(Vec x) {
  const Vec magnitude = Abs(x);
  const Words bits = Words(magnitude);
  const Words subnormal = Words(magnitude + 0.5f) - Words(Splat(0.5f));  // the sum's last place is 2^-24
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words special = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return __builtin_convertvector((magnitude < 0x1p16f ? finite : special) | (Words(x) >> 16 & 0x8000), Halves);
}

}  // namespace oa::cpu::OA_ISA
