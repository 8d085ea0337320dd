// Joins the splits of a row, in a fixed order. The time goes to latency, not to bytes, so several lanes share the
// splits of four channels, and each asks for all of its part before it uses any.
#pragma once

#include "gpu/common/query_tile.h"

namespace oa::gpu {

inline constexpr int kMergedChannels = 4;

// What one split found for four channels of a row.
struct SplitResult {
  Partials::Softmax softmax = {-INFINITY, 0};
  Vector<float, kMergedChannels> values = {};

  // `weight` takes the part's maximum to this one's.
  OA_DEVICE void Add(const SplitResult& part, float weight) {
    softmax.sum += weight * part.softmax.sum;
#pragma unroll
    for (int i = 0; i < kMergedChannels; ++i) values.values[i] += weight * part.values[i];
  }
};

// Four channels of the output.
template <class T>
struct MergeTarget {
  T* row;  // null: these lanes have nothing to merge
  int head;
  int channel;
};

template <class T>
OA_DEVICE void WriteMerged(const AttentionProblem& p, const MergeTarget<T>& to, const SplitResult& result) {
  const float factor = Normaliser<T>(p, to.head, result.softmax);
#pragma unroll
  for (int i = 0; i < kMergedChannels; ++i) {
    if (to.channel + i < p.value_head_size) to.row[to.channel + i] = FromFloat<T>(result.values[i] * factor);
  }
}

// For whole waves, in aligned groups of `lanes`. `read(split)` gives a SplitResult.
template <int kInFlight, class T, class Read>
OA_DEVICE void Merge(const Job& job, int lanes, const MergeTarget<T>& to, Read read) {
  const int lane = threadIdx.x & (lanes - 1), splits = job.tiling.splits;
  SplitResult total;
  const auto rescale = [&](float max) {
    const float decay = expf(total.softmax.max - FiniteMax(max));
    total.softmax = {max, total.softmax.sum * decay};
#pragma unroll
    for (float& value : total.values.values) value *= decay;
  };
#pragma unroll 1
  for (int first = lane; to.row && first < splits; first += kInFlight * lanes) {
    SplitResult parts[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (first + j * lanes < splits) parts[j] = read(first + j * lanes);
    }
    float max = total.softmax.max;
#pragma unroll
    for (const SplitResult& part : parts) max = fmaxf(max, part.softmax.max);
    rescale(max);
#pragma unroll
    for (const SplitResult& part : parts) total.Add(part, expf(part.softmax.max - FiniteMax(max)));
  }

  rescale(MaxOverLanes(total.softmax.max, lanes));
#pragma unroll 1
  for (int distance = lanes / 2; distance; distance /= 2) {
    total.softmax.sum += ShuffleXor(total.softmax.sum, distance);
#pragma unroll
    for (float& value : total.values.values) value += ShuffleXor(value, distance);
  }
  if (to.row && lane == 0) WriteMerged(job.problem, to, total);
}

}  // namespace oa::gpu
