// How a block of the kernel for small heads finds its work items, whose keys are one run of spans each, and has TMA
// fetch them.
#pragma once

#include "gpu/attention/sm90/relative_bias.h"
#include "gpu/attention/sm90/tma.h"
#include "gpu/attention/sm90/transposer.h"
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

// In shared memory, whose reads are slow while the tensor cores use it. So what is wanted together lies together.
struct alignas(16) Item {
  struct alignas(16) Loads {
    CacheSlot first;
    int head;
    int keys;  // whole spans
  };
  struct alignas(16) Keys {
    int first;
    int end;         // a whole number of spans later
    KeyRange clean;  // spans within it have only live keys
  };

  Loads loads;
  Keys keys;
  const void* queries;  // of the tile's entry
  KeyRange seen;        // by every real row, if `level`
  int real_rows;
  bool level;  // all real rows see the same keys
  bool faulty;
  QueryTile tile;
  uint64_t unmasked[kMaxUnpackedSpans];  // if there is a key_mask but no Job::key_bits
};

// A warp's own shared memory. It keeps a bias only between taking Q and writing its rows.
union WarpMemory {
  Transposer transposer;
  RelativeBias bias;
};

// In shared memory, before the ring.
struct Plan {
  struct Warp {
    Reach reaches[16];  // of its rows in the current item
    WarpMemory memory;
  };

  Barrier full[kMaxRingStages];
  Barrier empty[kMaxRingStages];
  Item items[kMaxBlockItems + 1];  // an empty one follows the last
  Warp warps[1];

  static OA_SHARED int Bytes(int rows) { return sizeof(Plan) + (rows / 16 - 1) * sizeof(Warp); }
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
      const Item::Loads loads = plan_.items[item_].loads;
      const int keys = Uniform(loads.keys);
      if (keys > 0) {
        Load({Uniform(loads.first.block), Uniform(loads.first.row) + offset_}, Uniform(loads.head));
        ++held_;
        next_ = After(next_);
      }
      offset_ += kSpan;
      if (offset_ >= keys) offset_ = 0, ++item_;
    }
  }

  OA_DEVICE void Release(Stage stage) {
    plan_.empty[stage.slot].ArriveAsWarp();
    --held_;
  }

 private:
  OA_DEVICE void Load(CacheSlot slot, int head) const {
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

// Gets memory going before the lengths may be read, on a guess that the item has all its rows and starts at key 0.
template <class T>
OA_DEVICE void PrefetchFirstItem(const SmallArguments& arguments, int warp) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  if (job.Ragged() || job.tiling.pack > 1 || p.mask.window >= 0) return;
  const ItemPlace place = PlaceItem(job.tiling, blockIdx.x);
  const int query = place.index * job.tiling.rows + threadIdx.x / 2;
  const T* row = static_cast<const T*>(p.query.data) + p.query.Offset(place.entry, query, place.first_head);
  if (query < p.query_length) PrefetchToL2(row + threadIdx.x % 2 * (p.head_size - 1));
  if (warp / 2 == 1 && IsElected()) {
    const CacheSlot slot = {place.entry, warp % 2 * kSpan};
    PrefetchBox(arguments.keys, place.first_head / job.by_group, slot);
    PrefetchBox(arguments.values, place.first_head / job.by_group, slot);
  }
  __syncwarp();
}

// Drops the spans at either end that key_mask hides whole, and narrows `clean` to those that it leaves whole, if they
// lie together. For one whole warp; true if the mask has a bad value.
OA_DEVICE bool ApplyKeyMask(const Job& job, const QueryTile& tile, int& first, int& end, KeyRange& clean,
                            uint64_t* unmasked) {
  const int lane = threadIdx.x % 32;
  bool bad = !job.key_bits &&
             ReadKeyMask<4>(job.problem.mask, tile, {first, 1, Max(end - first, 0)}, lane, 32, unmasked + first);
  __syncwarp();
  KeyRange used = NoKeys(), whole = NoKeys();  // of spans
  int wholes = 0;
#pragma unroll 1
  for (int span = first + lane; span < end; span += 32) {
    const KeyBits bits = job.key_bits ? KeyBitsOf(job, tile, span * kSpan) : KeyBits{unmasked[span], 0};
    if (bits.unmasked) used = Hull(used, {span, span + 1});
    if (bits.unmasked == kWholeSpan) whole = Hull(whole, {span, span + 1}), ++wholes;
    bad |= bits.bad != 0;
  }
  used = HullOverWarp(used), whole = HullOverWarp(whole);
  const bool together = __reduce_add_sync(~0u, wholes) == whole.end - whole.begin;
  clean = together ? Overlap(clean, {whole.begin * kSpan, whole.end * kSpan}) : NoKeys();
  first = Min(used.begin, end), end = used.end;
  return __any_sync(~0u, bad);
}

// For one whole warp.
template <class T>
OA_DEVICE void PlanItem(const Job& job, int64_t index, Item& item) {
  const AttentionProblem& p = job.problem;
  QueryTile tile = {};
  if (index < job.tiling.Items()) tile = FindTile</*kWholeWave=*/true>(job, PlaceItem(job.tiling, index));
  const int real_rows = Min(tile.rows, (tile.last_query + 1) * job.tiling.pack - tile.first_row);
  bool faulty = tile.sequence.fault != SequenceFault::kNone;
  Reach reach = {};
  Item::Keys keys = {};
  if (real_rows > 0) {
    reach = ReachOfTile(p, tile);
    // Spans start near the first key, which often saves one, unless they must match the words of key_mask.
    const int shift = p.mask.keys ? 0 : reach.some.begin % kSpan & -2;
    int first = reach.some.begin / kSpan, end = CeilDiv(Max(reach.some.end - shift, 0), kSpan);
    keys.clean = {FirstNeededKey(p, tile.sequence), tile.sequence.keys};
    if (p.mask.keys && first < end) faulty |= ApplyKeyMask(job, tile, first, end, keys.clean, item.unmasked);
    if (OA_RARELY(job.tiling.splits > 1)) {
      const int share = (Max(end - first, 0) + job.tiling.splits - 1) / job.tiling.by_splits;
      first += tile.split * share;
      end = Min(first + share, end);
    }
    keys.first = first * kSpan + shift;
    keys.end = Max(end, first) * kSpan + shift;
  }
  if (threadIdx.x % 32 != 0) return;
  item.loads = {{tile.entry, keys.first - tile.sequence.origin}, tile.kv_head, keys.end - keys.first};
  item.keys = keys;
  item.queries = tile.Query<T>(p, {});
  item.seen = reach.all;
  item.real_rows = real_rows;
  item.level = !reach.HasGaps();
  item.faulty = faulty;
  item.tile = tile;
}

}  // namespace oa::gpu::sm90
