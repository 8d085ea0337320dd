// Writes 16 finished rows from their fragments, to the output or, for a split, to the partial results.
#pragma once

#include "gpu/attention/nvidia/async_copy.h"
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

// What the rows' sums of weights come to, over the lanes that share them.
struct RowTotals {
  OA_DEVICE RowTotals(const RunningSoftmax& running, float unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      of[half] = {running.reference[half] * unit, SumOverLanes(running.sum[half], 4)};
  }

  Partials::Softmax of[2];
};

template <int kCount>
OA_DEVICE void WritePartial(const Job& job, int64_t index, int first_channel, Partials::Softmax softmax,
                            const float* pairs) {
  if (first_channel + FragmentColumn() == 0) job.partials.softmax[index] = softmax;
  float* to = job.partials.values + index * job.partials.width + first_channel + FragmentColumn();
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (first_channel + 2 * i < job.problem.value_head_size)
      *reinterpret_cast<float2*>(to + 2 * i) = {pairs[i], pairs[i + 1]};
  }
}

// For a split, writes the partial results. Otherwise calls send(rows, factors) with the lane's two rows, and what to
// multiply their values by. The sums of padding rows are finite, so a factor of 0 clears them.
// Each step is taken for both rows before the next, so that their waits overlap.
template <class T, int kCount, class Send>
OA_DEVICE void FinishRows(const Job& job, const QueryTile& tile, int row, RowTotals totals, bool faulty,
                          const float (&values)[kCount], int first_channel, Send send) {
  const AttentionProblem& p = job.problem;
  const TileRow rows[2] = {tile.Row(job, row), tile.Row(job, row + 8)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    totals.of[half] = FinalSoftmax(rows[half], totals.of[half].max, totals.of[half].sum, faulty);
  }
  if (OA_RARELY(job.tiling.splits > 1)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!rows[half].exists) continue;
      WritePartial<kCount>(job, tile.PartialIndex(job, rows[half]), first_channel, totals.of[half], values + 2 * half);
    }
    return;
  }
  const float factors[2] = {Normaliser<T>(p, rows[0].head, totals.of[0]), Normaliser<T>(p, rows[1].head, totals.of[1])};
  send(rows, factors);
}

template <class T, bool kWholeOutput, int kCount, class Transpose>
OA_DEVICE void SendRows(const Job& job, const QueryTile& tile, const TileRow (&rows)[2], const float (&factors)[2],
                        const float (&values)[kCount], Transpose transpose, int first_channel) {
  const AttentionProblem& p = job.problem;
  T* const outputs[2] = {tile.Output<T>(p, rows[0]) + first_channel, tile.Output<T>(p, rows[1]) + first_channel};
  const int channels = p.value_head_size - first_channel;
  const auto scaled = [&](int half, int i) { return values[i / 2 * 4 + 2 * half + i % 2] * factors[half]; };
  if (sizeof(T) == 2 && (kWholeOutput || !OA_RARELY(!job.whole_output))) {
    const int own = 4 * FragmentColumn();
    T* const pieces[2] = {Opaque(outputs[0] + own), Opaque(outputs[1] + own)};
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 8) {
      uint32_t words[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[half][j] = i + 2 * j < kCount / 2 ? Pack<T>(scaled(half, i + 2 * j), scaled(half, i + 2 * j + 1)) : 0;
        }
        transpose(words[half]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 piece = {words[half][0], words[half][1], words[half][2], words[half][3]};
        StoreWhole(pieces[half] + 4 * i, piece, rows[half].exists && 4 * i < channels - own);
      }
    }
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const int channel = i / 2 * 8 + FragmentColumn() + i % 2;
        if (rows[half].exists && channel < channels) outputs[half][channel] = FromFloat<T>(scaled(half, i));
      }
    }
  }
}

// `transpose` does what TransposeInQuad does. `kWholeOutput` only leaves out code: it promises Job::whole_output.
template <class T, bool kWholeOutput = false, int kCount, class Transpose>
OA_DEVICE void WriteRows(const Job& job, const QueryTile& tile, int row, RowTotals totals, bool faulty,
                         const float (&values)[kCount], Transpose transpose, int first_channel = 0) {
  FinishRows<T>(job, tile, row, totals, faulty, values, first_channel, [&](const auto& rows, const auto& factors) {
    SendRows<T, kWholeOutput>(job, tile, rows, factors, values, transpose, first_channel);
  });
}

}  // namespace oa::gpu
