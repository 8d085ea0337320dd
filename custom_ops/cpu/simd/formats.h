// How each data and cache type is read into a vector of floats and written from one.
//
// A quantised format decodes to its code divided by `kUnit`, whichever multiple is cheapest to make. The engine folds
// the unit and the cache's scales into the queries and the output, so no cached value is ever multiplied by them.
#pragma once

#include "core/types.h"
#include "cpu/simd/math.h"

namespace oa::cpu::OA_ISA {

// NaN becomes `low`.
OA_INLINE Vec Clamp(Vec x, float low, float high) {
  x = x > low ? x : Splat(low);
  return x < high ? x : Splat(high);
}

OA_INLINE Words RoundToInteger(Vec x) { return Words(x + kRounder) - Words(Splat(kRounder)); }
OA_INLINE void StoreLowBytes(void* to, Words x) { Store(to, __builtin_convertvector(x, Bytes)); }

struct TwoVectors {
  Vec low, high;
};

template <int Bits>
struct Format {
  static constexpr int kBits = Bits;
  static constexpr float kUnit = 1;
  static constexpr bool kDecodesTwo = false;  // more cheaply than one after the other
};

struct Float32 : Format<32> {
  static OA_INLINE Vec Decode(const void* from) { return Load(from); }
  static OA_INLINE void Encode(void* to, Vec x) { Store(to, x); }
};

struct Float16 : Format<16> {
  static OA_INLINE Vec Decode(const void* from) { return HalfToFloat(Load<Halves>(from)); }
  static OA_INLINE void Encode(void* to, Vec x) { Store(to, FloatToHalf(x)); }
};

struct BFloat16 : Format<16> {
  static OA_INLINE Vec Decode(const void* from) { return Vec(ZeroExtend(Load<Halves>(from)) << 16); }
  // Into the upper half of each word.
  static OA_INLINE Words Round(Vec x) {
    const Words bits = Words(x);
    return x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  }
  static OA_INLINE void Encode(void* to, Vec x) { Store(to, __builtin_convertvector(Round(x) >> 16, Halves)); }
};

struct Int8 : Format<8> {
  static OA_INLINE Vec Decode(const void* from) { return ToFloat(LoadSignedBytes(from)); }
  static OA_INLINE void Encode(void* to, Vec x) { StoreLowBytes(to, RoundToInteger(Clamp(x, -128, 127))); }
};

struct Int4 : Format<4> {
  static OA_INLINE Vec Decode(const void* from) { return ToFloat(LoadNibbles(from) - 8); }
  static OA_INLINE void Encode(void* to, Vec x) {
    const Words codes = RoundToInteger(Clamp(x, -8, 7)) + 8;
    for (int i = 0; i < kLanes / 2; ++i) static_cast<uint8_t*>(to)[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  }
};

// The low seven bits of the nearest float with four exponent and three mantissa bits.
template <int Bias, int Largest>
OA_INLINE Words Float8Magnitude(Vec x) {
  constexpr float kSmallestNormal = 2.f / (1 << Bias);
  const Vec magnitude = Clamp(Abs(x), 0, Largest);
  const Words bits = Words(magnitude);
  const Words normal = (bits - ((127 - Bias) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return magnitude < kSmallestNormal ? RoundToInteger(magnitude * (8 / kSmallestNormal)) : normal;
}

// Both float8 types are read as float16: shifted by seven, a code is a float16 with a spare top exponent bit, which
// holds a copy of the sign. `Fix` clears that bit, or sets it for NaN.
template <class Self>
struct Float8Format : Format<8> {
  static OA_INLINE Vec Decode(const void* from) { return HalfToFloat(Self::Fix(LoadSignedBytesAsHalves(from) << 7)); }
#if defined(OA_SIMD_AVX512) || defined(OA_SIMD_AVX2)
  static constexpr bool kDecodesTwo = true;
  static OA_INLINE TwoVectors DecodeTwo(const void* from) {
    const TwoHalves halves = Self::Fix(LoadSignedBytesAsTwoHalves(from) << 7);
    return {HalfToFloat(LowHalves(halves)), HalfToFloat(HighHalves(halves))};
  }
#endif
};

struct Float8 : Float8Format<Float8> {
  static constexpr float kUnit = 256;
  // Only NaN, all ones, carries into the spare bit.
  template <class H>
  static OA_INLINE H Fix(H half) {
    return half ^ ((half + 0x80) & 0x4000);
  }
  static OA_INLINE void Encode(void* to, Vec x) {
    StoreLowBytes(to, x == x ? Float8Magnitude<7, 448>(x) | (Words(x) >> 24 & 0x80) : Words{} + 0x7f);
  }
};

// It has no negative zero: that code is NaN.
struct Float8Fnuz : Float8Format<Float8Fnuz> {
  static constexpr float kUnit = 128;
  template <class H>
  static OA_INLINE H Fix(H half) {
    return (half & 0xbfff) | H(half == 0xc000);
  }
  static OA_INLINE void Encode(void* to, Vec x) {
    const Words magnitude = Float8Magnitude<8, 240>(x);
    const Words code = magnitude != 0 ? magnitude | (Words(x) >> 24 & 0x80) : magnitude;
    StoreLowBytes(to, x == x ? code : Words{} + 0x80);
  }
};

template <class F>
OA_INLINE int64_t BytesOf(int64_t channels) {
  return F::kBits >= 8 ? channels * (F::kBits / 8) : (channels + 1) >> 1;
}

// A vector of a row's channels, from `channel` on.
template <class F>
OA_INLINE Vec Read(const void* row, int channel) {
  return F::Decode(static_cast<const char*>(row) + BytesOf<F>(channel));
}

template <class F>
OA_INLINE TwoVectors ReadTwo(const void* row, int channel) {
  if constexpr (F::kDecodesTwo) {
    return F::DecodeTwo(static_cast<const char*>(row) + BytesOf<F>(channel));
  } else {
    return {Read<F>(row, channel), Read<F>(row, channel + kLanes)};
  }
}

template <class F>
OA_INLINE void Write(void* row, int channel, Vec x) {
  F::Encode(static_cast<char*>(row) + BytesOf<F>(channel), x);
}

// The same, touching only `count` channels if that is less than a vector. Other lanes decode from zero bits.
template <class F>
OA_INLINE Vec Read(const void* row, int channel, int count) {
  if (count >= kLanes) return Read<F>(row, channel);
  const Vec padded = LoadFewBytes(static_cast<const char*>(row) + BytesOf<F>(channel), BytesOf<F>(count));
  return F::Decode(&padded);
}

template <class F>
OA_INLINE void Write(void* row, int channel, Vec x, int count) {
  if (count >= kLanes) return Write<F>(row, channel, x);
  Vec padded{};
  F::Encode(&padded, x);
  StoreFewBytes(static_cast<char*>(row) + BytesOf<F>(channel), padded, BytesOf<F>(count));
}

// For the data types only.
template <class F>
OA_INLINE float ReadOne(const void* row, int channel) {
  if constexpr (F::kBits == 32) {
    return static_cast<const float*>(row)[channel];
  } else {
    const Halves bits{static_cast<const uint16_t*>(row)[channel]};
    return F::Decode(&bits)[0];
  }
}

// Calls step(channel, count) for each vector of a row, or for several at a time. The count is a constant, except in the
// last, partial step.
template <int Vectors = 1, class Step>
OA_INLINE void ForEachVector(int channels, Step step) {
  constexpr int kStep = Vectors * kLanes;
  int channel = 0;
  for (; channel + kStep <= channels; channel += kStep) step(channel, kStep);
  if (channel < channels) step(channel, (channels - channel) & (kStep - 1));
}

// Calls use(F{}) with the format of a data type.
template <class Use>
OA_INLINE auto WithDataFormat(DataType type, Use use) {
  if (type == DataType::kFloat16) return use(Float16{});
  if (type == DataType::kBFloat16) return use(BFloat16{});
  return use(Float32{});
}

// Likewise for a data or cache type.
template <class Use>
OA_INLINE auto WithFormat(DataType type, Use use) {
  if (type == DataType::kInt8) return use(Int8{});
  if (type == DataType::kUInt8) return use(Int4{});
  if (type == DataType::kFloat8) return use(Float8{});
  if (type == DataType::kFloat8Fnuz) return use(Float8Fnuz{});
  return WithDataFormat(type, use);
}

}  // namespace oa::cpu::OA_ISA
