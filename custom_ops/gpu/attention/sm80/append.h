// How a decode block appends new keys and values itself, which spares a decode step a launch. Blocks cannot wait for
// each other, so every block that reads a new key writes it first, and several may write the same bytes.
#pragma once

#include "gpu/attention/sm80/shape.h"
#include "gpu/common/ragged.h"

namespace oa::gpu::sm80 {

// Whether a new token of the block's own entry falls in its spans.
OA_DEVICE bool InOwnSpans(const Job& job, const QueryTile& tile, int token) {
  const unsigned span = (tile.sequence.new_position + token) / kSpan;
  return span % job.tiling.by_splits == tile.split;
}

// Names the 16 rows of a paged cache around a slot. If two share a name, a token is only written once more.
OA_DEVICE int RunOf(const KvCache& cache, CacheSlot slot) {
  const unsigned row = slot.row, rows = cache.rows;
  return (slot.block * (rows / kPageRun) + row / kPageRun) & INT32_MAX;
}

// Entries may share pages, and slot_mapping may point anywhere. Gives a bit for each other token of a ragged batch
// that lands among the keys of this block. For a whole warp.
OA_DEVICE uint32_t FindOtherWriters(const Job& job, const QueryTile& tile) {
  static_assert(kMaxAppendedRagged <= 32);
  constexpr int kPerLane = kRoundSpans * kRuns / 32;
  const AttentionProblem& p = job.problem;
  const int lane = threadIdx.x % 32;
  uint32_t writers = 0;
#pragma unroll 1
  for (SpanRun spans = SpansOf(job, tile); spans.count > 0; spans = spans.NextRound()) {
    int read[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int key = spans.FirstKey(Min(i * 32 / kRuns + lane / kRuns, spans.count - 1)) + lane % kRuns * kPageRun;
      read[i] = RunOf(p.cache, FindSlot(p.cache, tile.sequence, tile.entry, Min(key, tile.sequence.keys - 1)));
    }
    // After those reads are on their way, since each wait for memory adds to the block's time.
    const TokenOwner owner = FindOwner(p, Min(lane, p.lengths.tokens - 1));
    const bool other = owner.HasKey() && !(owner.entry == tile.entry && InOwnSpans(job, tile, owner.token));
    const int written = other ? RunOf(p.cache, FindNewSlot(p.cache, owner.sequence, owner.entry, owner.token)) : -1;
#pragma unroll 2
    for (int token = 0; token < p.lengths.tokens; ++token) {
      const int run = __shfl_sync(~0u, written, token);
      bool hit = false;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) hit |= read[i] == run;
      writers |= uint32_t{hit} << token;
    }
  }
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(~0u, writers);
#else
  for (int distance = 16; distance; distance /= 2) writers |= __shfl_xor_sync(~0u, writers, distance);
  return writers;
#endif
}

// The last warp takes the first tokens, while the first one looks for other writers, in the pages that it will scan.
template <class Shape>
OA_DEVICE void Append(const Job& job, const QueryTile& tile, int warp) {
  constexpr int kLanes = LanesPerRow(Shape::kKeyChannels);
  const int lane = threadIdx.x % 32, tokens = tile.sequence.new_keys;
  uint32_t others = OA_RARELY(job.Ragged() && warp == 0) ? FindOtherWriters(job, tile) : 0;
#pragma unroll 1
  for (int first = (warp + 1) % kWarps * 32 / kLanes; first < tokens || others; first += kThreads / kLanes) {
    TokenOwner owner = {tile.entry, tile.sequence, first + lane / kLanes};
    bool active = owner.token < tokens && InOwnSpans(job, tile, owner.token);
    if (OA_RARELY(first >= tokens)) {
      owner = FindOwner(job.problem, __ffs(others) - 1);
      others &= others - 1;
      active = lane < kLanes;
    }
    if (!__any_sync(~0u, active)) continue;
    const NewToken token = PlaceToken(job.problem, owner.sequence, owner.entry, owner.token, active);
    AppendToken<typename Shape::Data, Shape::kQuantised>(job, token, tile.kv_head, active, {kLanes, lane % kLanes});
  }
}

}  // namespace oa::gpu::sm80
