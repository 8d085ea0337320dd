// How a block of the kernel for small heads finds its work items, whose keys are one run of spans each, and has TMA
// fetch them.
#pragma once

#include "gpu/attention/sm90/tma.h"
#include "gpu/common/spans.h"

namespace oa::gpu::sm90 {

inline constexpr int kGroupRows = 64;
inline constexpr int kMaxRingStages = 6;
inline constexpr int kSpanPanelBytes = kSpan * kPanelRowBytes;

inline constexpr int kMaxBlockItems = 8;

struct SmallArguments : Arguments {
  unsigned blocks;  // block b takes the work items b, b + blocks, ...
  int items_per_block;
  int stages;
  int slack;  // stages that are refilled late, so that no warpgroup waits for another that is a span behind
};

struct Item {
  QueryTile tile;
  int first_key;
  int end_key;     // a whole number of spans later
  KeyRange clean;  // spans within it have only live keys
  bool faulty;
};

// In shared memory, before the ring.
struct Plan {
  Barrier full[kMaxRingStages];
  Barrier empty[kMaxRingStages];
  Item items[kMaxBlockItems + 1];  // an empty one follows the last
  Reach reaches[1];                // for each row of the current item

  static OA_SHARED int Bytes(int rows) { return sizeof(Plan) + rows * sizeof(Reach); }
};

struct Stage {
  int slot;
  unsigned use;
};

// The same value, which all lanes have. Now the compiler knows it too, and keeps what follows in uniform registers.
OA_DEVICE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

OA_DEVICE KeyRange HullOverWarp(KeyRange keys) {
  return {__reduce_min_sync(~0u, keys.begin), __reduce_max_sync(~0u, keys.end)};
}

template <int kChannels>
class Ring {
  static constexpr int kPanels = CeilDiv(kChannels, kPanel);

 public:
  static constexpr int kStageBytes = 2 * kPanels * kSpanPanelBytes;

  OA_DEVICE Ring(const SmallArguments& arguments, Plan& plan)
      : arguments_(arguments),
        plan_(plan),
        memory_(AlignShared(SharedMemory() + Plan::Bytes(arguments.job.tiling.rows), kSwizzleAlignment)) {}

  OA_DEVICE char* Keys(Stage stage) const { return memory_ + stage.slot * kStageBytes; }
  OA_DEVICE char* Values(Stage stage) const { return Keys(stage) + kStageBytes / 2; }

  OA_DEVICE Stage After(Stage stage) const {
    return stage.slot + 1 == arguments_.stages ? Stage{0, stage.use + 1} : Stage{stage.slot + 1, stage.use};
  }

  // Asks for the spans of the block's items, in order, until `in_flight` stages that this warp has yet to release
  // hold one. For the block's first warp.
  OA_DEVICE void Fill(int in_flight) {
    while (held_ < in_flight && item_ < arguments_.items_per_block) {
      const Item& item = plan_.items[item_];
      const int key = Uniform(item.first_key) + offset_, end = Uniform(item.end_key);
      if (key < end) {
        Load(item.tile, key);
        ++held_;
        next_ = After(next_);
      }
      offset_ += kSpan;
      if (key + kSpan >= end) offset_ = 0, ++item_;
    }
  }

  OA_DEVICE void Release(Stage stage) {
    plan_.empty[stage.slot].ArriveAsWarp();
    --held_;
  }

 private:
  OA_DEVICE void Load(const QueryTile& tile, int first_key) const {
    const CacheSlot slot = {Uniform(tile.entry), first_key - Uniform(tile.sequence.origin)};
    const int head = Uniform(tile.kv_head);
    plan_.empty[next_.slot].Await(next_.use - 1);
    __syncwarp();
    if (IsElected()) {
      Barrier& full = plan_.full[next_.slot];
      full.ArriveExpecting(kStageBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        LoadBox(arguments_.keys, panel, head, slot, Keys(next_) + panel * kSpanPanelBytes, full);
        LoadBox(arguments_.values, panel, head, slot, Values(next_) + panel * kSpanPanelBytes, full);
      }
    }
    __syncwarp();
  }

  const SmallArguments& arguments_;
  Plan& plan_;
  char* const memory_;
  Stage next_ = {};
  int item_ = 0, offset_ = 0;  // of the next span to ask for
  int held_ = 0;
};

// Drops the spans at either end that key_mask hides whole, and narrows Item::clean to those that it leaves whole, if
// they lie together. For one whole warp.
OA_DEVICE void ApplyKeyMask(const Job& job, int& first, int& end, Item& item) {
  KeyRange used = NoKeys(), whole = NoKeys();  // of spans
  int wholes = 0;
  bool bad = false;
#pragma unroll 1
  for (int span = first + threadIdx.x % 32; span < end; span += 32) {
    const KeyBits bits = KeyBitsOf(job, item.tile, span * kSpan);
    if (bits.unmasked) used = Hull(used, {span, span + 1});
    if (bits.unmasked == kWholeSpan) whole = Hull(whole, {span, span + 1}), ++wholes;
    bad |= bits.bad != 0;
  }
  used = HullOverWarp(used), whole = HullOverWarp(whole);
  const bool together = __reduce_add_sync(~0u, wholes) == whole.end - whole.begin;
  item.clean = together ? Overlap(item.clean, {whole.begin * kSpan, whole.end * kSpan}) : NoKeys();
  item.faulty |= __any_sync(~0u, bad);
  first = Min(used.begin, end), end = used.end;
}

// For one whole warp.
OA_DEVICE Item PlanItem(const Job& job, int64_t index) {
  const AttentionProblem& p = job.problem;
  Item item = {};
  if (index >= job.tiling.Items()) return item;
  const QueryTile& tile = item.tile = FindTile</*kWholeWave=*/true>(job, PlaceItem(job.tiling, index));
  item.faulty = tile.sequence.fault != SequenceFault::kNone;
  if (tile.rows <= 0 || tile.last_query < tile.first_query) return item;
  const KeyRange keys = ReachOfTile(p, tile).some;
  int first = keys.begin / kSpan, end = CeilDiv(keys.end, kSpan);
  item.clean = {FirstNeededKey(p, tile.sequence), tile.sequence.keys};
  if (job.key_bits) ApplyKeyMask(job, first, end, item);
  if (OA_RARELY(job.tiling.splits > 1)) {
    const int share = (Max(end - first, 0) + job.tiling.splits - 1) / job.tiling.by_splits;
    first += tile.split * share;
    end = Min(first + share, end);
  }
  item.first_key = first * kSpan;
  item.end_key = Max(end, first) * kSpan;
  return item;
}

}  // namespace oa::gpu::sm90
