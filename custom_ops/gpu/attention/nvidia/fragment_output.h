// Writes 16 finished rows from their fragments, to the output or, for a split, to the partial results.
#pragma once

#include "gpu/attention/nvidia/fragment.h"

namespace oa::gpu {

// Lane t of each four ends up with word t of all four.
OA_DEVICE void TransposeInQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t received = __shfl_xor_sync(~0u, upper ? words[i] : words[i + distance], distance);
      words[i + distance] = upper ? words[i + distance] : received;
      words[i] = upper ? received : words[i];
    }
  }
}

// Padding rows have queries of zeros, so their sums are finite, and a factor of 0 clears them.
// `kWholeOutput` only leaves out code: it promises Job::whole_output.
template <class T, bool kWholeOutput = false, int kCount>
OA_DEVICE void WriteRows(const Job& job, const QueryTile& tile, int row, const RunningSoftmax& running, float unit,
                         bool faulty, const float (&values)[kCount]) {
  const AttentionProblem& p = job.problem;
  const int channels = p.value_head_size;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow at = tile.Row(job, row + 8 * half);
    const Partials::Softmax softmax =
        FinalSoftmax(at, running.reference[half] * unit, SumOverLanes(running.sum[half], 4), faulty);
    const float* pairs = values + 2 * half;  // at every fourth index

    if (OA_RARELY(job.tiling.splits > 1)) {
      if (!at.exists) continue;
      const int64_t index = tile.PartialIndex(job, at);
      if (FragmentColumn() == 0) job.partials.softmax[index] = softmax;
      float* to = job.partials.values + index * job.partials.width + FragmentColumn();
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        if (2 * i < channels) *reinterpret_cast<float2*>(to + 2 * i) = {pairs[i], pairs[i + 1]};
      }
      continue;
    }

    const float factor = Normaliser<T>(p, at.head, softmax);
    T* to = tile.Output<T>(p, at);
    const int wanted = at.exists ? channels : 0;
    if (sizeof(T) == 2 && (kWholeOutput || !OA_RARELY(!job.whole_output))) {
#pragma unroll
      for (int i = 0; i < kCount; i += 16) {
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[j] = i + 4 * j < kCount ? Pack<T>(pairs[i + 4 * j] * factor, pairs[i + 4 * j + 1] * factor) : 0;
        }
        TransposeInQuad(words);
        const int channel = 2 * i + 4 * FragmentColumn();
        if (channel < wanted) *reinterpret_cast<uint4*>(to + channel) = {words[0], words[1], words[2], words[3]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const int channel = i / 2 * 8 + FragmentColumn() + i % 2;
        if (channel < wanted) to[channel] = FromFloat<T>(pairs[i / 2 * 4 + i % 2] * factor);
      }
    }
  }
}

}  // namespace oa::gpu
