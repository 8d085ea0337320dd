// The first warpgroup of the Hopper kernel. One warp claims work items, scans their spans and loads K and V with TMA.
// The other three load the next item's queries, and norm and rotate them in shared memory.
#pragma once

#include "gpu/sm90/pipeline.h"
#include "gpu/token_rows.h"

namespace oa::gpu::sm90 {

struct WarpSync {
  OA_DEVICE void operator()() const { __syncwarp(); }
};

template <class Shape>
class KeyLoader {
  using Tile = KeyTile<Shape::kSpans>;
  // The next item is claimed this close to the end of the current one: late, to keep the blocks level, but in time for
  // its queries to be ready.
  static constexpr int kSpansAhead = 3 * Shape::kSpans;

 public:
  OA_DEVICE KeyLoader(const Arguments& arguments, Shared<Shape>& shared)
      : arguments_(arguments), job_(arguments.job), shared_(shared) {}

  OA_DEVICE void Run() {
    Announce(0);
    for (unsigned item = 0; shared_.items[item % kRing].rows > 0; ++item) {
      const QueryTile& tile = shared_.items[item % kRing];
      if (lane_ == 0) shared_.table.faulty = tile.sequence.fault != SequenceFault::kNone;
      run_ = SpansOf(job_, tile);
      scanned_ = false;
      FindLiveSpan(tile);
      bool announced = false;
      do {
        LoadTile(tile);
        if (!announced && run_.count <= kRoundSpans && __popcll(pending_) <= kSpansAhead) {
          Announce(item + 1);
          announced = true;
        }
      } while (pending_);
    }
  }

 private:
  OA_DEVICE void Announce(unsigned item) {
    if (lane_ == 0) {
      QueryTile tile;
      tile.rows = 0;
      for (bool first = item == 0; tile.rows <= 0; first = false) {
        const unsigned index = first ? blockIdx.x : gridDim.x + atomicAdd(job_.next_item, 1);
        if (index >= job_.tiling.Items()) break;
        tile = FindTile(job_, index);
      }
      shared_.items[item % kRing] = tile;
      shared_.announced[item % kRing].Arrive();
    }
    __syncwarp();
  }

  // Scans rounds until `pending_` has a span or none are left.
  OA_DEVICE void FindLiveSpan(const QueryTile& tile) {
    while (!pending_ && (!scanned_ || run_.count > kRoundSpans)) {
      if (scanned_) run_ = run_.NextRound();
      scanned_ = true;
      __syncwarp();
      Scanner<WarpSync>{job_, tile, shared_.table, lane_, 32, {}}.Scan(run_);
      const auto live = [&](int span) { return Ballot(span < run_.InRound() && shared_.table.live[span]); };
      pending_ = live(lane_) | uint64_t{live(32 + lane_)} << 32;
    }
  }

  // Each lane loads one box: a panel of a span, or of the part of it that lies in one page.
  OA_DEVICE void LoadTile(const QueryTile& tile) {
    constexpr int kRuns = kSpan / kPageRun;
    const int own_run = lane_ % kRuns, own_span = lane_ / kRuns % Shape::kSpans, panel = lane_ / kRuns / Shape::kSpans;
    const int runs_per_box = arguments_.box_rows / kPageRun;
    const SpanTable& table = shared_.table;
    Tile& keys = shared_.key_tiles[tiles_ % kRing];
    uint32_t flags = 0;
    CacheSlot slot = {-1, 0};  // TMA fills what lies outside the tensor with zeros
#pragma unroll 1
    for (int i = 0; i < Shape::kSpans; ++i) {
      const int span = __ffsll(pending_) - 1, first_key = pending_ ? run_.FirstKey(span) : job_.problem.lengths.total;
      const uint64_t live = pending_ ? table.live[span] : 0;
      if (lane_ == 0) keys.first_key[i] = first_key, keys.live[i] = live;
      if (!pending_ || table.masked[span]) flags |= Tile::kMasked;
      if (!pending_) continue;
      if (live != kWholeSpan) flags |= Tile::kDirty;
      if (job_.problem.mask.blocks.rows && lane_ < kMaxBlockRows) keys.listed[i][lane_] = table.listed[lane_][span];
      if (i == own_span) {
        slot = table.Slot(job_.problem.cache, tile, span, first_key, own_run);
        // A run with no live key has no page, but the next in the same box may.
        for (int run = own_run + 1; slot.block < 0 && run < Min(own_run + runs_per_box, kRuns); ++run) {
          slot.block = table.pages[span][run];
        }
      }
      pending_ &= pending_ - 1;
      FindLiveSpan(tile);
    }
    if (lane_ == 0) keys.flags = flags | (pending_ ? 0 : Tile::kLast) | (table.faulty ? Tile::kFaulty : 0);

    const int offset = panel * Shape::kPanelBytes + (own_span * kSpan + own_run * kPageRun) * kPanelRowBytes;
    const auto load = [&](auto& channel, auto& buffers, const CUtensorMap& map, int panels) {
      __syncwarp();
      channel.AwaitEmpty(tiles_);
      if (lane_ == 0) channel.Full(tiles_).ArriveExpecting(channel.kSlotBytes);
      __syncwarp();
      if (panel >= panels || own_run & (runs_per_box - 1)) return;
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
          "[%6];" ::"r"(SharedAddress(buffers[channel.Slot(tiles_)] + offset)),
          "l"(&map), "r"(panel * kPanel), "r"(slot.row), "r"(tile.kv_head), "r"(slot.block),
          "r"(SharedAddress(&channel.Full(tiles_)))
          : "memory");
    };
    load(shared_.keys, shared_.key_data, arguments_.keys, Shape::kKeyPanels);
    load(shared_.values, shared_.value_data, arguments_.values, Shape::kValuePanels);
    __syncwarp();
    ++tiles_;
  }

  const Arguments& arguments_;
  const Job& job_;
  Shared<Shape>& shared_;
  const int lane_ = threadIdx.x % 32;
  unsigned tiles_ = 0;
  SpanRun run_;
  bool scanned_;
  uint64_t pending_ = 0;  // the live spans of the round that are still to load
};

template <class T>
struct SwizzledRow {
  char* tile;
  int row;

  OA_DEVICE T* Address(int channel) const { return reinterpret_cast<T*>(tile + SwizzledOffset(kRows, row, channel)); }
  OA_DEVICE Chunk Load(int channel) const { return LoadChunk(Address(channel), kChunk, true); }
  OA_DEVICE float At(int channel) const { return ToFloat(*Address(channel)); }
};

template <class Shape>
OA_DEVICE void LoadQueryTile(const Job& job, const QueryTile& tile, char* buffer) {
  using T = typename Shape::Data;
  constexpr int kLanes = LanesPerRow(Shape::kKeyChannels), kRowsAtOnce = kQueryLoaders / kLanes;
  const AttentionProblem& p = job.problem;
  const unsigned thread = threadIdx.x - 32;
  const RowLanes lanes = {kLanes, static_cast<int>(thread % kLanes)};
  const int channel = lanes.index * kChunk;
  const bool transforms = TransformsQueries(p);

#pragma unroll 2
  for (int index = thread / kLanes; index < kRows && channel < Shape::kKeyChannels; index += kRowsAtOnce) {
    const TileRow row = tile.Row(job, index);
    CopyPadded(buffer + SwizzledOffset(kRows, index, channel),
               reinterpret_cast<const char*>(tile.Query<T>(p, row) + channel),
               row.real ? 2 * (p.head_size - channel) : 0, job.query_alignment);
  }
  CommitCopies();
  // The rows below are worked on one after the other, so their tables should be near by then.
  for (int index = thread; p.rotation.width && index < kRows; index += kQueryLoaders) {
    const int64_t first = Max<int64_t>(QueryTableRow(p, tile, tile.Row(job, index)), 0) * p.rotation.row_stride;
    for (int pair = 0; pair < p.rotation.width / 2; pair += 16) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(p.rotation.cos) + first + pair));
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(p.rotation.sin) + first + pair));
    }
  }
  AwaitCopies<0>();
  __syncwarp();
#pragma unroll 1
  for (int index = thread / kLanes; transforms && index < kRows; index += kRowsAtOnce) {
    const TileRow row = tile.Row(job, index);
    const SwizzledRow<T> stored = {buffer, index};
    TransformRow<T>(job, p.query_norm, stored, row.real, QueryTableRow(p, tile, row), lanes, Shape::kKeyChannels,
                    [&](int at, const Chunk& chunk) { StoreChunk(stored.Address(at), kChunk, true, chunk); });
  }
}

template <class Shape>
OA_DEVICE void LoadQueries(const Job& job, Shared<Shape>& shared) {
  for (unsigned item = 0;; ++item) {
    shared.announced[item % kRing].Await(item / kRing);
    const QueryTile& tile = shared.items[item % kRing];
    const bool last = tile.rows <= 0;
    shared.queries.AwaitEmpty(item);
    if (!last) LoadQueryTile<Shape>(job, tile, shared.query_data[shared.queries.Slot(item)]);
    FenceForAsyncReads();
    shared.queries.Full(item).Arrive();
    if (last) return;
  }
}

}  // namespace oa::gpu::sm90
