// Writes 16 finished rows from their fragments, to the output or, for a split, to the partial results.
#pragma once

#include "gpu/nvidia/fragment.h"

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

// `values` holds the channels from `first_channel` on. Each run of `kInterleave` tiles takes its channels in turns:
// column n of tile i in the run is channel n * kInterleave + i.
template <class T, int kInterleave, int kCount>
OA_DEVICE void WriteRows(const Job& job, const QueryTile& tile, int row, const RunningSoftmax& running, float unit,
                         bool faulty, int first_channel, const float (&values)[kCount]) {
  const AttentionProblem& p = job.problem;
  const int channels = p.value_head_size - first_channel;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow at = tile.Row(job, row + 8 * half);
    const float sum = SumOverLanes(running.sum[half], 4);
    if (!__any_sync(~0u, at.exists)) return;
    const Partials::Softmax softmax = {at.real ? running.reference[half] * unit : -INFINITY, faulty    ? NAN
                                                                                             : at.real ? sum
                                                                                                       : 0};
    // Number `i` of this lane's pairs of neighbouring channels.
    const auto pair = [&](int i) {
      const int first = kInterleave == 1 ? 4 * i : i / 2 * 8 + i % 2;
      const float* from = values + first + 2 * half;
      return at.real ? float2{from[0], from[kInterleave == 1 ? 1 : 4]} : float2{0, 0};
    };
    const auto channel_of = [&](int i) {
      if (kInterleave == 1) return 8 * i + FragmentColumn();
      return i / kInterleave * 8 * kInterleave + (FragmentColumn() + i % 2) * kInterleave + i % kInterleave / 2 * 2;
    };

    if (job.tiling.splits > 1) {
      if (!at.exists) continue;
      const int64_t index = tile.PartialIndex(job, at);
      if (FragmentColumn() == 0) job.partials.softmax[index] = softmax;
      float* to = job.partials.values + index * job.partials.width + first_channel;
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i) {
        if (channel_of(i) < channels) *reinterpret_cast<float2*>(to + channel_of(i)) = pair(i);
      }
      continue;
    }

    const float factor = Normaliser<T>(p, at.head, softmax);
    T* to = tile.Output<T>(p, at) + first_channel;
    if constexpr (sizeof(T) == 2 && kInterleave == 1) {
      if (job.whole_output) {
#pragma unroll
        for (int i = 0; i < kCount / 4; i += 4) {
          uint32_t words[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) words[j] = Pack<T>(pair(i + j).x * factor, pair(i + j).y * factor);
          TransposeInQuad(words);
          const int channel = 8 * i + 4 * FragmentColumn();
          if (at.exists && channel < channels) {
            *reinterpret_cast<uint4*>(to + channel) = {words[0], words[1], words[2], words[3]};
          }
        }
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      if (at.exists && channel_of(i) < channels) to[channel_of(i)] = FromFloat<T>(pair(i).x * factor);
      if (at.exists && channel_of(i) + 1 < channels) to[channel_of(i) + 1] = FromFloat<T>(pair(i).y * factor);
    }
  }
}

}  // namespace oa::gpu
