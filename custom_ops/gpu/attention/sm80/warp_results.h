// How the warps of a decode block, each of which saw some of the keys, join their results: through shared memory,
// where a row is its sums followed by its Partials::Softmax. The blocks of a cluster then join theirs the same way.
#pragma once

#include "gpu/attention/nvidia/cluster.h"
#include "gpu/attention/sm80/shape.h"
#include "gpu/common/merge.h"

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

  // A thread takes four channels of a row to the output or, for a split, to where it waits to be merged.
  OA_DEVICE void Join(const Job& job, const QueryTile& tile, int key_warps, int first_channel, bool faulty) const {
    const AttentionProblem& p = job.problem;
    const int offset = threadIdx.x % (kChannels / 4) * 4, channel = first_channel + offset;
    if (channel >= p.value_head_size) return;
#pragma unroll 1
    for (int index = threadIdx.x / (kChannels / 4); index < tile.rows; index += kThreads / (kChannels / 4)) {
      float max = -INFINITY;
      SplitResult total;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp < key_warps) max = fmaxf(max, Row(warp, index)[kChannels]);
      }
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp >= key_warps) continue;
        const float* row = Row(warp, index);
        total.Add({{0, row[kChannels + 1]}, Vector<float, 4>::Load(row + offset)},
                  Exp2((row[kChannels] - FiniteMax(max)) * kLog2E));
      }
      if constexpr (Shape::kQuantised) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          total.values.values[i] *=
              CodeUnit(p.cache.type) * p.cache.value_scale.At(tile.kv_head, Min(channel + i, p.value_head_size - 1));
        }
      }
      const TileRow row = tile.Row(job, index);
      Write(job, tile, index, row, channel, {FinalSoftmax(row, max, total.softmax.sum, faulty), total.values});
    }
  }

  // After Join, for all threads of the cluster. Its blocks share out the output.
  OA_DEVICE void MergeCluster(const Job& job, const QueryTile& tile) const {
    constexpr int kParts = kChannels / kMergedChannels, kInFlight = 2;
    const int lanes_log2 = 32 - __clz(CeilDiv(job.tiling.splits, kInFlight) - 1), at_once = kThreads >> lanes_log2;
    ShareWithCluster();
#pragma unroll 1
    for (int first = tile.split * at_once; first < tile.rows * kParts; first += job.tiling.splits * at_once) {
      const unsigned part = first + (threadIdx.x >> lanes_log2);
      const int index = part / kParts, channel = part % kParts * kMergedChannels;
      const TileRow row = tile.Row(job, index);
      const bool exists = row.exists && channel < job.problem.value_head_size;
      const MergeTarget<T> target = {exists ? tile.Output<T>(job.problem, row) : nullptr, row.head, channel};
      Merge<kInFlight>(job, 1 << lanes_log2, target, [&](int split) {
        const float* theirs = InBlock(split, Row(0, index));
        return SplitResult{*reinterpret_cast<const Partials::Softmax*>(theirs + kJoinedSoftmax),
                           Vector<float, kMergedChannels>::Load(theirs + channel)};
      });
    }
    MeetCluster();  // a block's shared memory ends with it
  }

 private:
  // In the first warp's row, whose own softmax other threads are still reading.
  static constexpr int kJoinedSoftmax = kChannels + 2;

  OA_DEVICE void Write(const Job& job, const QueryTile& tile, int index, const TileRow& row, int channel,
                       const SplitResult& result) const {
    if (job.tiling.clustered) {
      if (channel == 0) *reinterpret_cast<Partials::Softmax*>(Row(0, index) + kJoinedSoftmax) = result.softmax;
      result.values.Store(Row(0, index) + channel);
    } else if (job.tiling.splits > 1) {
      const int64_t part = tile.PartialIndex(job, row);
      if (channel == 0) job.partials.softmax[part] = result.softmax;
      result.values.Store(job.partials.values + part * job.partials.width + channel);
    } else {
      WriteMerged<T>(job.problem, {tile.Output<T>(job.problem, row), row.head, channel}, result);
    }
  }
};

}  // namespace oa::gpu::sm80
