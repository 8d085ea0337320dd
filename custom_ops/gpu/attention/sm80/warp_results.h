// How the warps of a decode block, each of which saw some of the keys, join their results: through shared memory,
// where a row is its sums followed by its Partials::Softmax.
#pragma once

#include "gpu/attention/sm80/shape.h"

namespace oa::gpu::sm80 {

template <class Shape>
struct WarpResults {
  using T = typename Shape::Data;
  static constexpr int kChannels = Shape::kValueChannels;

  float* memory;
  int rows;  // for each key warp

  OA_DEVICE float* Row(int key_warp, int row) const { return memory + (key_warp * rows + row) * Shape::kResultPitch; }

  OA_DEVICE void Post(int key_warp, int first_row, int wanted_rows, const RunningSoftmax& softmax, float unit,
                      const float (&sums)[kChannels / 2]) const {
    // A run of this many tiles takes its channels in turns.
    constexpr int kRun = Products<T, Shape::kStorage>::kCodes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row + 8 * half >= wanted_rows) return;
      float* row = Row(key_warp, first_row + 8 * half + FragmentRow());
      const float sum = SumOverLanes(softmax.sum[half], 4);
      if (FragmentColumn() == 0) Vector<float, 2>{softmax.reference[half] * unit, sum}.Store(row + kChannels);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; tile += kRun) {
        Vector<float, 2 * kRun> neighbours;
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) neighbours.values[i] = sums[4 * (tile + i % kRun) + 2 * half + i / kRun];
        neighbours.Store(row + 8 * tile + FragmentColumn() * kRun);
      }
    }
  }

  // A thread takes four channels of a row to the output or, for a split, to the partial results.
  OA_DEVICE void Join(const Job& job, const QueryTile& tile, int key_warps, int first_channel, bool faulty) const {
    const AttentionProblem& p = job.problem;
    const int offset = threadIdx.x % (kChannels / 4) * 4, channel = first_channel + offset;
    if (channel >= p.value_head_size) return;
#pragma unroll 1
    for (int index = threadIdx.x / (kChannels / 4); index < tile.rows; index += kThreads / (kChannels / 4)) {
      float max = -INFINITY, sum = 0, values[4] = {};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp < key_warps) max = fmaxf(max, Row(warp, index)[kChannels]);
      }
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp >= key_warps) continue;
        const float* row = Row(warp, index);
        const float weight = Exp2((row[kChannels] - FiniteMax(max)) * kLog2E);
        const auto sums = Vector<float, 4>::Load(row + offset);
        sum += weight * row[kChannels + 1];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] += weight * sums[i];
      }
      if constexpr (Shape::kQuantised) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] *=
              CodeUnit(p.cache.type) * p.cache.value_scale.At(tile.kv_head, Min(channel + i, p.value_head_size - 1));
        }
      }
      const TileRow row = tile.Row(job, index);
      Write(job, tile, row, channel, FinalSoftmax(row, max, sum, faulty), values);
    }
  }

 private:
  static OA_DEVICE void Write(const Job& job, const QueryTile& tile, const TileRow& row, int channel,
                              Partials::Softmax softmax, const float (&values)[4]) {
    const AttentionProblem& p = job.problem;
    if (job.tiling.splits > 1) {
      const int64_t index = tile.PartialIndex(job, row);
      if (channel == 0) job.partials.softmax[index] = softmax;
      return ToVector<float>(values).Store(job.partials.values + index * job.partials.width + channel);
    }
    const float factor = Normaliser<T>(p, row.head, softmax);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < p.value_head_size) tile.Output<T>(p, row)[channel + i] = FromFloat<T>(values[i] * factor);
    }
  }
};

}  // namespace oa::gpu::sm80
