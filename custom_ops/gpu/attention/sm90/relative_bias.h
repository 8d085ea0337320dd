// A relative bias for the 16 rows of a warp. Its rows are shifts of each other, so 79 values serve a span. The warp
// fetches them during the products of the span before, and spreads them through shared memory. They are the start
// values of Q K^T, which adds them at no cost, so they are divided by the gain.
#pragma once

#include "gpu/attention/nvidia/fragment.h"

namespace oa::gpu::sm90 {

static __device__ const uint16_t kNoBias = 0;

class alignas(16) RelativeBias {
  static constexpr int kAbove = 15;  // how far the last row is ahead of the first
  static constexpr int kValues = 96;
  // The values are kept twice, an odd distance apart, so that every pair is aligned in one of the copies. This distance
  // also puts the copies on different banks.
  static constexpr int kApart = kValues + 17;

 public:
  template <class T>
  struct Fetched {
    T values[kValues / 32];
  };

  // A warp's rows must be neighbouring queries of one head, and a division by the gain must lose nothing.
  static bool MayServe(const Job& job) {
    const Scoring& scoring = job.problem.scoring;
    return scoring.bias.relative && job.tiling.pack == 1 && !scoring.Caps() && scoring.gain >= 0x1p-8f &&
           scoring.gain <= 1;
  }

  // For a whole warp, whose rows start at `first_row`. It keeps zeros if their keys are scattered.
  template <class T>
  OA_DEVICE void Begin(const Job& job, const QueryTile& tile, int first_row) {
    const int query = Min(tile.first_query + first_row, tile.last_query);
    BiasRow bias = {0, true};
    if (query >= tile.first_query) bias = tile.Bias(job.problem, {query, tile.first_head});
    // Columns that are out of order must not lead outside the bias.
    const int low = static_cast<int>(Max<int64_t>(query - tile.last_query, -bias.offset));
    const T* row = static_cast<const T*>(job.problem.scoring.bias.data) + bias.offset;
    __syncwarp();
    if (threadIdx.x % 32 == 0) source_ = bias.scattered ? Source{&kNoBias} : Source{row, low, tile.sequence.keys - 1};
    __syncwarp();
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
  OA_DEVICE void Keep(const Fetched<T>& fetched, float per_gain) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValues; i += 32) {
      const int at = i + threadIdx.x % 32;
      values_[at] = values_[kApart + at] = StartValue<T>(ToFloat(fetched.values[i / 32]), per_gain);
    }
    __syncwarp();
  }

  // From the values kept.
  OA_DEVICE void Start(float (&scores)[kSpan / 2]) const {
    const int at = kAbove - 8 + FragmentColumn() - FragmentRow();
    const auto* pairs = reinterpret_cast<const float2*>(values_ + at + at % 2 * kApart);
#pragma unroll
    for (int i = 0; i < kSpan / 2; i += 2) {
      const float2 pair = pairs[4 * (i / 4 + 1 - i / 2 % 2)];
      scores[i] = pair.x, scores[i + 1] = pair.y;
    }
  }

  // After Q K^T, for scattered keys.
  template <class T>
  static OA_DEVICE void AddScattered(const Job& job, const QueryTile& tile, int row, int first_key, float per_gain,
                                     float (&scores)[kSpan / 2]) {
    AddBias<T, kSpan / 8, /*kRolled=*/true>(job, tile, row, first_key, job.problem.scoring.gain, scores);
#pragma unroll
    for (float& score : scores) score = StartValue<T>(score, per_gain);
    __syncwarp();
  }

 private:
  struct alignas(16) Source {
    const void* row;  // the first one
    int low, high;    // the offsets from it that some real row may read
  };

  // Only bfloat16 can overflow. A bias that large leaves nothing of the product, so it needs only its order kept.
  template <class T>
  static OA_DEVICE float StartValue(float bias, float per_gain) {
    if constexpr (std::is_same_v<T, Half>) return bias * per_gain;
    constexpr float kHuge = 0x1p100f;
    return fabsf(bias) < kHuge ? bias * per_gain : fmaf(bias, 0.5f, copysignf(kHuge, bias) * per_gain);
  }

  Source source_;
  float values_[kApart + kValues];
};

}  // namespace oa::gpu::sm90
