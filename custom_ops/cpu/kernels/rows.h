// What happens to one head of one token: conversion, norm and rotation.
#pragma once

#include "core/attention.h"
#include "cpu/machine.h"
#include "cpu/simd/formats.h"

namespace oa::cpu::OA_ISA {

OA_INLINE const char* ElementAt(const void* data, DataType type, int64_t offset) {
  return static_cast<const char*>(data) + RowBytes(type, offset);
}

OA_INLINE char* ElementAt(void* data, DataType type, int64_t offset) {
  return static_cast<char*>(data) + RowBytes(type, offset);
}

// Starts to fetch a row that is read or written soon. Rows of one head lie too far apart for the hardware to do so.
OA_INLINE void PrefetchRow(const char* row, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(row);
  for (uintptr_t line = start & -uintptr_t{kCacheLine}; line < start + bytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// Rows of floats are padded to whole vectors. LoadRow writes that padding: with zeros, for a data type.
void LoadRow(DataType type, const void* from, int channels, float* to);
void AddRow(DataType type, const void* from, int channels, float* to);
void StoreRow(DataType type, const float* from, int channels, void* to);

// The scales of a quantised cache's channels; past the last channel, a finite value.
OA_INLINE Vec ReadScales(const QuantScale& scale, int head, int channel, int count) {
  if (scale.channel_stride == 0) return Splat(scale.At(head, 0));
  return Read<Float32>(scale.data + head * scale.head_stride, channel, count);
}

// Turns what a quantised format decodes to into real values.
void ApplyScales(DataType cache_type, const QuantScale& scale, int head, int channels, float* row);

// The cosines and sines of one token, for some of its channel pairs, shared by all its heads.
class Turn {
 public:
  static constexpr int kMaxPairs = kMaxHeadSize / 2;

  Turn(const Rotation& rotation, DataType type) : rotation_(rotation), type_(type) {}

  // Takes up to kMaxPairs pairs from a table row, unless they are already here. Row -1 gives NaN.
  void Select(int64_t row, int first_pair = 0);

  // Rotates those pairs of a head. It is a small value, so that a loop over heads can keep it in registers.
  struct Rotor {
    const float *cos, *sin;
    int pairs;
    int low;   // the first pair's first channel
    int high;  // its second
    bool interleaved;

    // `from` may be `to`.
    template <class F>
    OA_INLINE void Apply(const void* from, void* to) const {
      if (interleaved) {
        return ForEachVector(2 * pairs, [&](int i, int count) OA_INLINE_LAMBDA {
          const Vec x = Read<F>(from, low + i, count);
          Write<F>(to, low + i, MulAdd(SwapPairs(x), Load(sin + i), x * Load(cos + i)), count);
        });
      }
      ForEachVector(pairs, [&](int i, int count) OA_INLINE_LAMBDA {
        const Vec x = Read<F>(from, low + i, count), y = Read<F>(from, high + i, count);
        const Vec c = Load(cos + i), s = Load(sin + i);
        Write<F>(to, low + i, MulAdd(-y, s, x * c), count);
        Write<F>(to, high + i, MulAdd(x, s, y * c), count);
      });
    }
  };

  OA_INLINE Rotor rotor() const {
    const int low = rotation_.first_channel + (rotation_.interleaved ? 2 * first_pair_ : first_pair_);
    return {cos_, sin_, pairs_, low, low + (rotation_.interleaved ? 1 : rotation_.width / 2), rotation_.interleaved};
  }

 private:
  void ComputeFromAngles(const float* angles);
  void Interleave();

  const Rotation& rotation_;
  const DataType type_;
  int64_t row_ = -2;
  int first_pair_ = 0;
  int pairs_ = 0;
  // When interleaved, there is one for each channel, and the sines carry their signs.
  alignas(Vec) float cos_[2 * kMaxPairs];
  alignas(Vec) float sin_[2 * kMaxPairs];
};

// Reads a head of Q or K as floats, and applies the problem's norm and the turn, if it has them.
void PrepareHead(const AttentionProblem& p, const void* from, const Norm& norm, const Turn& turn, float* row);

}  // namespace oa::cpu::OA_ISA
