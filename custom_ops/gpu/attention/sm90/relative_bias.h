// A relative bias for the 16 rows of a warp. Its rows are shifts of each other, so 79 values serve a span. The warp
// fetches them during the span's products and spreads them through shared memory.
#pragma once

#include "gpu/attention/nvidia/fragment.h"

namespace oa::gpu::sm90 {

class alignas(16) RelativeBias {
  static constexpr int kAbove = 15;  // how far the last row is ahead of the first
  static constexpr int kValues = kSpan + kAbove + 1;

 public:
  template <class T>
  struct Fetched {
    T values[CeilDiv(kValues, 32)];
  };

  // A warp's rows must be neighbouring queries of one head.
  static OA_DEVICE bool MayServe(const Job& job) { return job.problem.scoring.bias.relative && job.tiling.pack == 1; }

  // For a whole warp, whose rows start at `first_row`. False if their keys are scattered.
  template <class T>
  OA_DEVICE bool Begin(const Job& job, const QueryTile& tile, int first_row) {
    TileRow row = tile.Row(job, first_row);
    row.query = tile.NearestQuery(row);
    const BiasRow bias = tile.Bias(job.problem, row);
    if (threadIdx.x % 32 == 0) {
      source_ = {static_cast<const T*>(job.problem.scoring.bias.data) + bias.offset, row.query - tile.last_query,
                 tile.sequence.keys - 1};
    }
    __syncwarp();
    return __all_sync(~0u, !bias.scattered);
  }

  template <class T>
  OA_DEVICE Fetched<T> Fetch(int first_key) const {
    const Source source = source_;
    Fetched<T> fetched;
#pragma unroll
    for (int i = 0; i < kValues; i += 32) {
      const int key = first_key - kAbove + i + threadIdx.x % 32;
      fetched.values[i / 32].bits =
          __ldg(static_cast<const uint16_t*>(source.row) + Min(Max(key, source.low), source.high));
    }
    return fetched;
  }

  template <class T>
  OA_DEVICE void Keep(const Fetched<T>& fetched) {
#pragma unroll
    for (int i = 0; i < kValues; i += 32) {
      const int at = i + threadIdx.x % 32;
      if (at < kValues) values_[at] = values_[kValues + 1 + at] = ToFloat(fetched.values[i / 32]);
    }
    __syncwarp();
  }

  // AddBias, from the values kept.
  template <int kTiles>
  OA_DEVICE void Add(float factor, float* scores) const {
    const int at = kAbove - 8 + FragmentColumn() - FragmentRow();
    const auto* pairs = reinterpret_cast<const float2*>(values_ + at + at % 2 * (kValues + 1));
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i += 2) {
      const float2 pair = pairs[4 * (i / 4 + 1 - i / 2 % 2)];
      scores[i] = fmaf(scores[i], factor, pair.x), scores[i + 1] = fmaf(scores[i + 1], factor, pair.y);
    }
  }

 private:
  struct alignas(16) Source {
    const void* row;  // the first one
    int low, high;    // the offsets from it that some real row may read
  };

  Source source_;
  // Twice, an odd distance apart, so that every pair is aligned in one of the copies.
  float values_[2 * kValues + 1];
};

}  // namespace oa::gpu::sm90
