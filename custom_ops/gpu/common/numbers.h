// The data types on the device: conversions, chunks of eight channels, and reductions over lanes.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/types.h"
#include "gpu/common/platform.h"

// Moves a path out of the way of the usual one, whose code is fetched cold in every short kernel.
#define OA_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace oa::gpu {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `use` with a value of the data type.
template <class Use>
auto WithDataType(DataType type, Use use) {
  if (type == DataType::kFloat16) return use(Half{});
  if (type == DataType::kBFloat16) return use(BFloat16{});
  return use(float{});
}

OA_DEVICE float ToFloat(float value) { return value; }
OA_DEVICE float ToFloat(Half value) { return HalfBitsToFloat(value.bits); }
OA_DEVICE float ToFloat(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

template <class T>
OA_DEVICE uint32_t Pack(float low, float high) {
  return std::is_same_v<T, Half> ? PackHalves(low, high) : PackBFloat16s(low, high);
}

template <class T>
OA_DEVICE T FromFloat(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return T{static_cast<uint16_t>(Pack<T>(value, 0))};
  }
}

// The arithmetic that core's formulas ask for.
template <class T>
struct DeviceMath {
  static OA_DEVICE float Of(float x) { return x; }
  static OA_DEVICE float MulAdd(float a, float b, float c) { return fmaf(a, b, c); }
  static OA_DEVICE float Divide(float a, float b) { return __fdividef(a, b); }
  static OA_DEVICE float Exp(float x) { return __expf(x); }
  static OA_DEVICE float Read(const void* data, int64_t i) { return ToFloat(static_cast<const T*>(data)[i]); }
};

struct PreciseTanh {
  OA_DEVICE float operator()(float x) const { return tanhf(x); }
};

// Over each aligned group of `lanes`, a power of two.
OA_DEVICE float SumOverLanes(float value, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2) value += ShuffleXor(value, distance);
  return value;
}

OA_DEVICE float MaxOverLanes(float value, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2) value = fmaxf(value, ShuffleXor(value, distance));
  return value;
}

// `kCount` values that move in as few accesses as their size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  static OA_DEVICE Vector Load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  OA_DEVICE void Store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }
  OA_DEVICE float operator[](int i) const { return ToFloat(values[i]); }
};

// Compilers split a copy of 16-bit values, so those travel as words.
template <class T, int kCount>
struct alignas(2 * kCount) PackedVector {
  uint32_t words[kCount / 2];

  static OA_DEVICE PackedVector Load(const T* from) { return *reinterpret_cast<const PackedVector*>(from); }
  OA_DEVICE void Store(T* to) const { *reinterpret_cast<PackedVector*>(to) = *this; }
  OA_DEVICE float operator[](int i) const { return ToFloat(T{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)}); }
};

template <class T, int kCount>
using VectorOf = std::conditional_t<sizeof(T) == 2 && kCount % 2 == 0, PackedVector<T, kCount>, Vector<T, kCount>>;

template <class T, int kCount>
OA_DEVICE VectorOf<T, kCount> ToVector(const float (&values)[kCount]) {
  VectorOf<T, kCount> vector;
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) vector.words[i / 2] = Pack<T>(values[i], values[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) vector.values[i] = FromFloat<T>(values[i]);
  }
  return vector;
}

inline constexpr int kChunk = 8;

struct Chunk {
  float values[kChunk];
};

// Reads the first `count` values, or all if it is larger, and zeros for the rest. `whole` promises that `from` is
// 16-byte aligned and that `count` is no fraction of a chunk.
template <class T>
OA_DEVICE Chunk LoadChunk(const T* from, int count, bool whole) {
  Chunk chunk = {};
  if (OA_RARELY(!whole)) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = i < count ? ToFloat(from[i]) : 0;
  } else if (count > 0) {
    const auto vector = VectorOf<T, kChunk>::Load(from);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = vector[i];
  }
  return chunk;
}

// LoadChunk without the conversion, so that nothing waits for a whole chunk until it is used.
template <bool kWhole, class T>
OA_DEVICE VectorOf<T, kChunk> FetchChunk(const T* from, int count) {
  VectorOf<T, kChunk> vector = {};
  if (count > 0) vector = kWhole ? VectorOf<T, kChunk>::Load(from) : ToVector<T>(LoadChunk(from, count, false).values);
  return vector;
}

template <class T>
OA_DEVICE void StoreChunk(T* to, int count, bool whole, const Chunk& chunk) {
  if (!OA_RARELY(!whole)) return ToVector<T>(chunk.values).Store(to);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i] = FromFloat<T>(chunk.values[i]);
  }
}

}  // namespace oa::gpu
