// The softmax of 16 rows, in the register layout that mma.sync and wgmma share: of each 16 x 8 tile, a lane holds
// columns 2 (lane % 4) and the next, of row lane / 4 (elements 0 and 1) and of the row 8 below (elements 2 and 3).
// Scores and sums are flat arrays of such tiles. `row` is always the lane's upper row, counted within the query tile.
#pragma once

#include "gpu/spans.h"

namespace oa::gpu {

inline constexpr float kLog2E = 1.4426950408889634f;

OA_DEVICE int FragmentRow() { return threadIdx.x % 32 / 4; }
OA_DEVICE int FragmentColumn() { return threadIdx.x % 4 * 2; }

OA_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The approximation is as precise as a 16-bit type.
template <class T>
OA_DEVICE float Tanh(float x) {
  if constexpr (std::is_same_v<T, float>) return 1 - __fdividef(2, Exp2(2 * kLog2E * x) + 1);
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// How products become scores. With a positive scale and nothing else, they stay as they are, and the scale joins the
// multiplication that the exponential needs anyway.
struct Scoring {
  OA_DEVICE Scoring(const AttentionProblem& p, float scale)
      : scale(scale), adjusts(p.softcap > 0 || p.bias.data || !(scale > 0)) {}

  // What a score in the registers must be multiplied by.
  OA_DEVICE float Unit() const { return adjusts ? 1 : scale; }

  template <class T, int kTiles>
  OA_DEVICE void Adjust(const Job& job, const QueryTile& tile, int row, int first_key, float* scores) const {
    const AttentionProblem& p = job.problem;
    if (p.softcap > 0) {
      const float inner = __fdividef(scale, p.softcap);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] = p.softcap * Tanh<T>(scores[i] * inner);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] *= scale;
    }
    if (!p.bias.data) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileRow at = tile.Row(job, row + 8 * half);
      const int key = first_key + FragmentColumn(), keys = at.real ? p.lengths.total - key : 0;
      const T* bias =
          static_cast<const T*>(p.bias.data) + p.bias.Offset(tile.entry, at.head, at.query, p.lengths.total) + key;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < keys) scores[i / 2 * 4 + 2 * half + i % 2] += ToFloat(bias[column]);
      }
    }
  }

  float scale;
  bool adjusts;
};

// The scores are those of the keys from `offset` on in the span at `first_key`. Replacing a hidden one, rather than
// adding to it, also gets rid of a NaN.
template <int kTiles, class Listed>
OA_DEVICE void HideKeys(const Job& job, const QueryTile& tile, int row, int first_key, int offset, uint64_t live,
                        Listed listed, float* scores) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint64_t bits =
        VisibleBits(job, tile, row + 8 * half, first_key, live, listed) >> (offset + FragmentColumn());
    const uint32_t words[2] = {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int column = i / 2 * 8 + i % 2;
      if (!(words[column / 32] & 1u << column % 32)) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
  }
}

struct RunningSoftmax {
  // A row's reference moves only when a score passes it by this many powers of two. Weights stay far from float16's
  // limit, and after the first keys the sums almost never need rescaling.
  static constexpr float kSlack = 6;

  float reference[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // of this lane's columns
  float decay[2];         // what the last Update asks the earlier sums of values to be multiplied by

  // Turns scores into weights.
  template <int kTiles>
  OA_DEVICE void Update(const AttentionProblem& p, const Scoring& scoring, float* scores) {
    const float unit = scoring.Unit() * kLog2E;
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int j = 1; j < kTiles; ++j) {
        even = fmaxf(even, scores[4 * j + 2 * half]);
        odd = fmaxf(odd, scores[4 * j + 2 * half + 1]);
      }
      const float max = MaxOverLanes(fmaxf(even, odd), 4);
      const bool moves = (max - reference[half]) * unit > kSlack;
      decay[half] = moves ? Exp2((reference[half] - max) * unit) : 1;
      if (moves) reference[half] = max;
      offset[half] = FiniteMax(reference[half]);
    }
    // A bias may be the type's lowest value, which must be subtracted before it is multiplied.
    if (OA_RARELY(p.bias.data)) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] -= offset[i / 2 % 2];
      offset[0] = offset[1] = 0;
    }
    float sums[4] = {sum[0] * decay[0], 0, sum[1] * decay[1], 0};
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      scores[i] = Exp2(fmaf(scores[i], unit, -offset[i / 2 % 2] * unit));
      sums[i % 4] = i == 1 || i == 3 ? scores[i] : sums[i % 4] + scores[i];
    }
    sum[0] = sums[0] + sums[1];
    sum[1] = sums[2] + sums[3];
  }

  // Whether any row of the warp needs Rescale.
  OA_DEVICE bool Moved() const { return __any_sync(~0u, decay[0] != 1 || decay[1] != 1); }

  template <int kCount>
  OA_DEVICE void Rescale(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= decay[i / 2 % 2];
  }
};

}  // namespace oa::gpu
