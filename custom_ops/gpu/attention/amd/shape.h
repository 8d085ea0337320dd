// The tile sizes of the MFMA kernel. They follow from the size of the LDS, not from measurements.
#pragma once

#include "gpu/common/spans.h"

namespace oa::gpu::amd {

inline constexpr int kWaves = 4;
inline constexpr int kThreads = 64 * kWaves;
inline constexpr int kRows = 16 * kWaves;
inline constexpr int kMaxRowBytes = 512;

template <class T, int kChannels>
struct Shape {
  // Two blocks fit a compute unit, except with the longest rows.
  static constexpr int kStageKeys = kChannels * sizeof(T) <= 128 ? 64 : 32;
  static constexpr int kPitch = kChannels + 16 / sizeof(T);  // spreads the rows over the banks

  struct Stage {
    T keys[kStageKeys][kPitch];
    T values[kStageKeys][kPitch];
  };

  struct Shared {
    union alignas(16) {
      T queries[kRows][kPitch];  // on their way to the registers
      Stage stage;
    };
    SpanTable table;
    bool subnormals[kWaves];                          // among the values that each wave staged
    alignas(QueryTile) char tile[sizeof(QueryTile)];  // LDS cannot hold a type that has a constructor
  };

  static constexpr int kResident = kLdsBytes / sizeof(Shared);
  static_assert(kResident >= 1);
};

}  // namespace oa::gpu::amd
