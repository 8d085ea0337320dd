// Element types, and the small helpers that host and device code share.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define OA_SHARED __host__ __device__ __forceinline__
#else
// Always inlined: an out-of-line copy compiled for one ISA could otherwise be linked into the code of another.
#define OA_SHARED inline __attribute__((always_inline))
#endif

// Before a loop that is rarely run, and would swell a GPU kernel.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define OA_ROLLED _Pragma("unroll 1")
#else
#define OA_ROLLED
#endif

namespace oa {

// Numbered as ONNX numbers them.
enum class DataType : int32_t {
  kFloat32 = 1,
  kUInt8 = 2,  // as a cache: two 4-bit codes, each stored as code + 8, the even channel in the low nibble
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBFloat16 = 16,
  kFloat8 = 17,      // e4m3fn, saturating at 448
  kFloat8Fnuz = 18,  // e4m3fnuz, saturating at 240
};

// Bytes that `channels` values of a data or cache type occupy.
OA_SHARED constexpr int64_t RowBytes(DataType type, int64_t channels) {
  switch (type) {
    case DataType::kFloat32:
      return 4 * channels;
    case DataType::kFloat16:
    case DataType::kBFloat16:
      return 2 * channels;
    case DataType::kUInt8:
      return (channels + 1) / 2;
    default:
      return channels;
  }
}

// `data`, unless it is null, moved on by some values of a data type.
OA_SHARED const void* Advance(const void* data, DataType type, int64_t count) {
  return data ? static_cast<const char*>(data) + RowBytes(type, count) : nullptr;
}

template <class T>
OA_SHARED constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OA_SHARED constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
OA_SHARED constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
OA_SHARED constexpr T RoundUp(T a, T b) {
  return CeilDiv(a, b) * b;
}

// An int64, int32 or bool tensor, read as int64.
struct Integers {
  const void* data = nullptr;
  DataType type = DataType::kInt64;

  OA_SHARED explicit operator bool() const { return data != nullptr; }
  OA_SHARED int64_t operator[](int64_t i) const {
    if (type == DataType::kInt64) return static_cast<const int64_t*>(data)[i];
    if (type == DataType::kInt32) return static_cast<const int32_t*>(data)[i];
    return static_cast<const uint8_t*>(data)[i];
  }
};

// [batch, token]. A stride of 0 broadcasts, and serves a ragged batch, whose tokens are counted through all entries.
struct TokenIntegers {
  Integers values;
  int64_t batch_stride = 0;

  OA_SHARED explicit operator bool() const { return values.data != nullptr; }
  OA_SHARED int64_t At(int64_t batch, int64_t token) const { return values[batch * batch_stride + token]; }
};

// [batch, token, head, channel] with contiguous channels. Strides count elements.
template <class Void>
struct TokenView {
  Void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  OA_SHARED int64_t Offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

using InputView = TokenView<const void>;
using OutputView = TokenView<void>;

}  // namespace oa
