// How a block of the kernel for small heads finds its work items, whose keys are one run of spans each.
#pragma once

#include "gpu/attention/sm90/relative_bias.h"
#include "gpu/attention/sm90/tma.h"
#include "gpu/attention/sm90/warp_rows.h"
#include "gpu/common/spans.h"

namespace oa::gpu::sm90 {

inline constexpr int kGroupRows = 64;
inline constexpr int kMaxRingStages = 6;
inline constexpr int kSpanPanelBytes = kSpan * kPanelRowBytes;

inline constexpr int kMaxBlockItems = 8;

// A block's work items: `first`, and each next one Schedule::stride further.
struct Share {
  unsigned first;
  int count;
};

// The first `stride` blocks take `count` items each, and the others one.
struct Schedule {
  int count;
  unsigned stride;
  unsigned blocks;

  OA_DEVICE Share Of(unsigned block) const {
    return block < stride ? Share{block, count} : Share{block + (count - 1) * stride, block < blocks};
  }
};

struct SmallArguments : Arguments {
  Schedule schedule;
  float per_gain;
  int stages;
  int slack;  // stages that are refilled late, so that no warpgroup waits for another that is a span behind
  RowSteps query_steps, output_steps;
};

// In shared memory, whose reads are slow while the tensor cores use it. So what is wanted together lies together.
struct alignas(16) Item {
  struct alignas(16) Loads {
    CacheSlot first;
    int head;
    int keys;  // whole spans; 0 if the item has no rows
  };
  struct alignas(16) Keys {
    int first;
    int end;         // a whole number of spans later
    KeyRange clean;  // spans within it have only live keys
  };

  Loads loads;
  Keys keys;
  const char* queries;  // the first row of the tile's column
  char* outputs;
  KeyRange seen;  // by every real row, if `level`
  int real_rows;
  bool level;  // all real rows see the same keys
  bool faulty;
  bool scattered;  // see BiasRow; only for kRelativeBiasOnly
  QueryTile tile;
  uint64_t unmasked[kMaxUnpackedSpans];  // if there is a key_mask but no Job::key_bits
};

// In shared memory, before the warps' own and the ring.
struct alignas(16) Plan {
  Barrier full[kMaxRingStages];
  Barrier empty[kMaxRingStages];
  Item items[kMaxBlockItems];
};

template <int kChannels>
struct WarpMemory {
  Reach reaches[16];  // of its rows in the current item
  WarpRows<kChannels> rows;
  RelativeBias bias;

  static OA_SHARED constexpr int End(int rows) { return sizeof(Plan) + rows / 16 * sizeof(WarpMemory); }
};

// The same value, which all lanes have. Now the compiler knows it too, and keeps what follows in uniform registers.
OA_DEVICE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

OA_DEVICE KeyRange Uniform(KeyRange keys) { return {Uniform(keys.begin), Uniform(keys.end)}; }

OA_DEVICE KeyRange HullOverWarp(KeyRange keys) {
  return {__reduce_min_sync(~0u, keys.begin), __reduce_max_sync(~0u, keys.end)};
}

// The block's items that have rows, in order.
class Items {
 public:
  OA_DEVICE Items(const Plan& plan, int count) {
    const int lane = threadIdx.x % 32;
    left_ = Ballot(lane < count && plan.items[lane].loads.keys);
  }

  OA_DEVICE bool Done() const { return !left_; }
  OA_DEVICE int Front() const { return __ffs(left_) - 1; }
  OA_DEVICE void Pop() { left_ &= left_ - 1; }

 private:
  uint32_t left_;
};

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
template <class T, Variant kVariant>
OA_DEVICE void PlanItem(const Job& job, int64_t index, Item& item) {
  const AttentionProblem& p = job.problem;
  QueryTile tile = {};
  if (index < job.tiling.Items()) tile = FindTile</*kWholeWave=*/true>(job, PlaceItem(job.tiling, index));
  const int real_rows = tile.RealRows(job);
  bool faulty = tile.sequence.fault != SequenceFault::kNone;
  Reach reach = {};
  Item::Keys keys = {};
  if (real_rows > 0) {
    reach = ReachOfTile(p, tile);
    // Spans start near the first key, which often saves one, unless they must match the words of key_mask.
    const int shift = p.mask.keys ? 0 : reach.some.begin % kSpan & -2;
    int first = reach.some.begin / kSpan, end = CeilDiv(Max(reach.some.end - shift, 0), kSpan);
    keys.clean = {FirstNeededKey(p, tile.sequence), tile.sequence.keys};
    // Rows past the end of the cache arrive as zeros.
    if (tile.sequence.keys - tile.sequence.origin == p.cache.rows && !p.mask.keys) keys.clean.end = INT_MAX;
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
  if (keys.end == keys.first) {
    // It takes a span of zeros from outside the cache, and sees none of them.
    item.loads = {{-1, 0}, 0, tile.rows > 0 ? kSpan : 0};
    keys = {0, kSpan, {0, kSpan}};
    reach = {NoKeys(), NoKeys()};
  }
  item.keys = keys;
  item.queries = reinterpret_cast<const char*>(tile.Query<T>(p, {0, tile.first_head}));
  item.outputs = reinterpret_cast<char*>(tile.Output<T>(p, {0, tile.first_head}));
  item.seen = reach.all;
  item.real_rows = real_rows;
  item.level = !reach.HasGaps();
  item.faulty = faulty;
  item.scattered = kVariant == kRelativeBiasOnly && real_rows > 0 && tile.Bias(p, {tile.first_query}).scattered;
  item.tile = tile;
}

}  // namespace oa::gpu::sm90
