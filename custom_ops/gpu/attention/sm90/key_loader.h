// The two warps of the Hopper kernel that supply K and V. The planner claims work items, scans their spans and
// describes tiles of keys, several tiles ahead, so that its latencies never stall the warp that loads them with TMA.
#pragma once

#include "gpu/attention/sm90/pipeline.h"

namespace oa::gpu::sm90 {

struct WarpSync {
  OA_DEVICE void operator()() const { __syncwarp(); }
};

template <class Shape>
class Planner {
  using Tile = KeyTile<Shape::kSpans>;

 public:
  OA_DEVICE Planner(const Arguments& arguments, Shared<Shape>& shared)
      : job_(arguments.job), shared_(shared), table_(shared.table), runs_per_box_(arguments.box_rows / kPageRun) {}

  OA_DEVICE void Run() {
    for (unsigned item = 0;; ++item) {
      const QueryTile& tile = Claim(item);
      if (tile.rows <= 0) break;
      PlanItem(tile);
    }
    Publish(Tile::kEnd);
  }

 private:
  OA_DEVICE const QueryTile& Claim(unsigned item) {
    if (lane_ == 0) {
      QueryTile tile;
      tile.rows = 0;
      for (bool first = item == 0; tile.rows <= 0; first = false) {
        const unsigned index = first ? blockIdx.x : gridDim.x + atomicAdd(job_.next_item, 1);
        if (index >= job_.tiling.Items()) break;
        tile = FindTile(job_, index);
      }
      table_.faulty = tile.sequence.fault != SequenceFault::kNone;
      shared_.items[item % kItemRing] = tile;
      shared_.announced[item % kItemRing].Arrive();
    }
    __syncwarp();
    return shared_.items[item % kItemRing];
  }

  // A full tile is held back until it is known whether it is the last.
  OA_DEVICE void PlanItem(const QueryTile& tile) {
    int filled = 0;
    uint32_t flags = 0;
    SpanRun run = SpansOf(job_, tile);
#pragma unroll 1
    for (bool first = true; first || run.count > 0; first = false, run = run.NextRound()) {
      __syncwarp();
      Scanner<WarpSync, /*kPackedMask=*/true>{job_, tile, table_, lane_, 32, {}}.Scan(run);
#pragma unroll 1
      for (uint64_t spans = table_.LiveSpans(run.InRound()); spans; spans &= spans - 1) {
        if (filled == Shape::kSpans) {
          Publish(flags);
          filled = flags = 0;
        }
        const int span = __ffsll(spans) - 1;
        flags |= Enter(tile, filled++, span, run.FirstKey(span));
      }
    }
    for (; filled < Shape::kSpans; ++filled) flags |= EnterNothing(filled);
    Publish(flags | Tile::kLast | (table_.faulty ? Tile::kFaulty : 0));
  }

  OA_DEVICE Tile& Current() const { return shared_.key_tiles[tiles_ % kPlannedTiles]; }

  OA_DEVICE uint32_t Enter(const QueryTile& tile, int i, int span, int first_key) const {
    Tile& keys = Current();
    const uint64_t live = table_.live[span];
    if (lane_ == 0) keys.first_key[i] = first_key, keys.live[i] = live, keys.head = tile.kv_head;
    if (job_.problem.mask.blocks.rows && lane_ < kMaxBlockRows) keys.listed[i][lane_] = table_.listed[lane_][span];
    if (lane_ < kRuns) {
      CacheSlot slot = table_.Slot(job_.problem.cache, tile, span, first_key, lane_);
      // A run with no live key has no page, but the next in the same box may.
#pragma unroll 1
      for (int run = lane_ + 1; slot.block < 0 && run < Min(lane_ + runs_per_box_, kRuns); ++run) {
        slot.block = table_.pages[span][run];
      }
      keys.slots[i][lane_] = slot;
    }
    return (table_.masked[span] ? Tile::kMasked : 0) | (live != kWholeSpan ? Tile::kDirty : 0);
  }

  // TMA fills what lies outside the tensor with zeros.
  OA_DEVICE uint32_t EnterNothing(int i) const {
    Tile& keys = Current();
    if (lane_ == 0) keys.first_key[i] = job_.problem.lengths.total, keys.live[i] = 0;
    if (lane_ < kRuns) keys.slots[i][lane_] = {-1, 0};
    return Tile::kMasked;
  }

  OA_DEVICE void Publish(uint32_t flags) {
    if (lane_ == 0) Current().flags = flags;
    shared_.plans.Full(tiles_).Arrive();
    shared_.plans.AwaitEmpty(++tiles_);
  }

  const Job& job_;
  Shared<Shape>& shared_;
  SpanTable& table_;
  const int runs_per_box_;
  const int lane_ = threadIdx.x % 32;
  unsigned tiles_ = 0;
};

// Each lane loads one box: a panel of a span, or of the part of it that lies in one page.
template <class Shape>
OA_DEVICE void LoadKeys(const Arguments& arguments, Shared<Shape>& shared) {
  const int lane = threadIdx.x % 32, run = lane % kRuns, span = lane / kRuns % Shape::kSpans;
  const int panel = lane / kRuns / Shape::kSpans;
  const int offset = panel * Shape::kPanelBytes + (span * kSpan + run * kPageRun) * kPanelRowBytes;
  const bool starts_box = run * kPageRun % arguments.box_rows == 0;
  for (unsigned n = 0;; ++n) {
    shared.plans.AwaitFull(n);
    const auto& keys = shared.key_tiles[n % kPlannedTiles];
    if (keys.flags & KeyTile<Shape::kSpans>::kEnd) return;
    const CacheSlot slot = keys.slots[span][run];
    const int head = keys.head;
    shared.plans.Empty(n).Arrive();
    const auto load = [&](auto& channel, auto& buffers, const CUtensorMap& map, int panels) {
      channel.AwaitEmpty(n);
      __syncwarp();
      if (lane == 0) channel.Full(n).ArriveExpecting(channel.kSlotBytes);
      __syncwarp();
      if (panel >= panels || !starts_box) return;
      LoadBox(map, panel, head, slot, buffers[channel.Slot(n)] + offset, channel.Full(n));
    };
    load(shared.keys, shared.key_data, arguments.keys, Shape::kKeyPanels);
    load(shared.values, shared.value_data, arguments.values, Shape::kValuePanels);
  }
}

}  // namespace oa::gpu::sm90
