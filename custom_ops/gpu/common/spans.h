// Which keys a tile visits, and where they lie. This is all that dense, windowed, padded, block-sparse and paged
// attention differ in: a kernel scans a round of spans into a table, then visits those that have a live key.
#pragma once

#include "gpu/common/query_tile.h"

namespace oa::gpu {

inline constexpr int kRoundSpans = 64;
inline constexpr int kPageRun = 16;  // keys that lie together in any cache
inline constexpr int kRuns = kSpan / kPageRun;
inline constexpr uint64_t kWholeSpan = ~uint64_t{0};

// Bit i stands for key `first_key` + i.
OA_DEVICE uint64_t RangeBits(KeyRange range, int first_key) {
  const auto from = [&](int key) { return key - first_key >= kSpan ? 0 : kWholeSpan << Max(key - first_key, 0); };
  return from(range.begin) & ~from(range.end);
}

// The spans first, first + stride, ... that a work item has yet to scan.
struct SpanRun {
  int first;
  int stride;
  int count;

  OA_DEVICE int FirstKey(int i) const { return (first + i * stride) * kSpan; }
  OA_DEVICE int InRound() const { return Min(count, kRoundSpans); }
  OA_DEVICE SpanRun NextRound() const { return {first + kRoundSpans * stride, stride, count - kRoundSpans}; }
};

// The first of a split's spans that ends after `key`.
OA_DEVICE int FirstSpanFrom(const Tiling& tiling, int split, int key) {
  return (key / kSpan + tiling.splits - 1 - split) / tiling.by_splits * tiling.splits + split;
}

// Of all the tile's real queries together. The whole wave must ask.
OA_DEVICE Reach ReachOfTile(const AttentionProblem& p, const QueryTile& tile) {
  if (!OA_RARELY(p.mask.reaches)) return BandOfQueries(p, tile.sequence, tile.first_query, tile.last_query);
  Reach reach = CombineReaches(p, tile.sequence, tile.entry, tile.first_query + threadIdx.x % kWaveSize,
                               tile.last_query, kWaveSize);
#pragma unroll 1
  for (int distance = kWaveSize / 2; distance; distance /= 2) {
    reach = Combine(reach, {ShuffleXor(reach.some, distance), ShuffleXor(reach.all, distance)});
  }
  return reach;
}

// The whole wave must ask.
OA_DEVICE SpanRun SpansOf(const Job& job, const QueryTile& tile) {
  const int splits = job.tiling.splits;
  const auto [begin, end] = ReachOfTile(job.problem, tile).some;
  if (tile.last_query < tile.first_query || end <= begin) return {0, splits, 0};
  const int first = FirstSpanFrom(job.tiling, tile.split, begin);
  return {first, splits, Max(CeilDiv(end, kSpan) - first + splits - 1, 0) / job.tiling.by_splits};
}

// In shared memory.
struct SpanTable {
  // A key that is not live may hold NaN, so its value must be replaced with zeros; a weight of 0 is not enough.
  uint64_t live[kRoundSpans];
  int pages[kRoundSpans][kRuns];  // only for a paged cache
  bool masked[kRoundSpans];       // some row of the tile does not see some key
  int faulty;                     // the tile met a bad layout, page or key_mask; cleared by the kernel
  // Only for a block layout, and left unallocated otherwise: the keys listed for each block row of the tile.
  uint64_t listed[kMaxBlockRows][kRoundSpans];

  static OA_SHARED int Bytes(const AttentionProblem& p) {
    return RoundUp<int>(sizeof(SpanTable) - (p.mask.blocks.rows ? 0 : sizeof(listed)), 16);
  }

  // Where run number `run` of a span starts.
  OA_DEVICE CacheSlot Slot(const KvCache& cache, const QueryTile& tile, int span, int first_key, int run) const {
    const int position = first_key + run * kPageRun;
    if (cache.paging.table) return {pages[span][run], position & (cache.rows - 1)};
    return {tile.entry, position - tile.sequence.origin};
  }

  // A bit for each of the first `count` spans that has a live key, or that every row sees whole. The whole wave must
  // ask.
  OA_DEVICE uint64_t LiveSpans(int count) const {
    return SpansWhere(count, [&](int span) { return live[span] != 0; });
  }
  OA_DEVICE uint64_t UnmaskedSpans(int count) const {
    return SpansWhere(count, [&](int span) { return !masked[span]; });
  }

 private:
  template <class Test>
  static OA_DEVICE uint64_t SpansWhere(int count, Test test) {
    uint64_t spans = 0;
#pragma unroll
    for (int first = 0; first < kRoundSpans; first += kWaveSize) {
      const int span = first + threadIdx.x % kWaveSize;
      spans |= uint64_t{Ballot(span < count && test(span))} << first;
    }
    return spans;
  }
};

OA_DEVICE int BlockRow(const Job& job, const QueryTile& tile, int query) {
  return (tile.sequence.query_position + query) / job.by_block_size;
}

OA_DEVICE KeyBits KeyBitsOf(const Job& job, const QueryTile& tile, int first_key) {
  return job.key_bits[int64_t{tile.entry} * job.Spans() + first_key / kSpan];
}

// The keys of a span that are real numbers, as far as the lengths and Job::key_bits say. That includes keys that only
// other tiles see, which spares most tiles the clearing.
OA_DEVICE uint64_t LiveKeys(const Job& job, const QueryTile& tile, int first_key) {
  const uint64_t live = RangeBits({FirstNeededKey(job.problem, tile.sequence), tile.sequence.keys}, first_key);
  return job.key_bits ? live & KeyBitsOf(job, tile, first_key).unmasked : live;
}

// Those of a span's `live` keys that a row with this Reach sees.
OA_DEVICE uint64_t ReachBits(const Job& job, const QueryTile& tile, int row, const Reach& reach, int first_key,
                             uint64_t live) {
  const Mask& mask = job.problem.mask;
  live &= RangeBits(reach.some, first_key);
  if (!OA_RARELY(mask.query_segments && Ballot(reach.HasGaps()))) return live;
  const int query = tile.NearestQuery(tile.Row(job, row));
#pragma unroll 1
  for (int i = 0; i < kSpan; ++i) {
    if (live >> i & 1 && !SeesKey(mask, tile.sequence, tile.entry, query, reach, first_key + i))
      live ^= uint64_t{1} << i;
  }
  return live;
}

// The keys of a span that a row of the tile sees. `listed(i)` gives SpanTable::listed for the tile's block row i.
// The whole wave must ask. `kReaches` only leaves out code.
template <bool kReaches = true, class Listed>
OA_DEVICE uint64_t VisibleBits(const Job& job, const QueryTile& tile, int row, int first_key, uint64_t live,
                               Listed listed) {
  const AttentionProblem& p = job.problem;
  const int query = tile.NearestQuery(tile.Row(job, row));
  if (p.mask.blocks.rows) live &= listed(BlockRow(job, tile, query) - BlockRow(job, tile, tile.first_query));
  if (kReaches && OA_RARELY(p.mask.reaches))
    return ReachBits(job, tile, row, ReachOf(p, tile.sequence, tile.entry, query), first_key, live);
  return live & RangeBits(tile.BandOf(job, row), first_key);
}

template <int kInFlight, class Flag>
OA_DEVICE bool ReadKeyMaskOf(const Mask& mask, const QueryTile& tile, const SpanRun& run, int thread, int threads,
                             uint64_t* unmasked) {
  const unsigned keys = run.InRound() * kSpan;
  const Flag* row =
      static_cast<const Flag*>(mask.keys.values.data) + tile.entry * mask.keys.batch_stride + tile.sequence.first_token;
  bool bad = false;
#pragma unroll 1
  for (unsigned base = thread; base < keys; base += kInFlight * threads) {
    Flag flags[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned i = Min(base + j * threads, keys - 1);
      flags[j] = row[Min<int>(run.FirstKey(i / kSpan) + i % kSpan, tile.sequence.keys - 1)];
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned i = base + j * threads;
      const WaveMask bits = Ballot(flags[j] != 0);
      bad |= IsBadMaskValue(mask, flags[j]);
      if (i < keys && i % kWaveSize == 0) reinterpret_cast<WaveMask*>(unmasked)[i / kWaveSize] = bits;
    }
  }
  return bad;
}

// Packs key_mask into a word for each span of a round. For whole waves; true in a lane that met a bad value.
// Nothing else is in flight yet, so each wait for memory adds to the kernel's time.
template <int kInFlight>
OA_DEVICE bool ReadKeyMask(const Mask& mask, const QueryTile& tile, const SpanRun& run, int thread, int threads,
                           uint64_t* unmasked) {
  const DataType type = mask.keys.values.type;
  if (type == DataType::kInt64) return ReadKeyMaskOf<kInFlight, int64_t>(mask, tile, run, thread, threads, unmasked);
  if (type == DataType::kInt32) return ReadKeyMaskOf<kInFlight, int32_t>(mask, tile, run, thread, threads, unmasked);
  return ReadKeyMaskOf<kInFlight, uint8_t>(mask, tile, run, thread, threads, unmasked);
}

// The whole waves that scan together.
// `kPackedMask` only leaves out code: it promises that key_mask comes as Job::key_bits.
template <class Sync, bool kPackedMask = false>
struct Scanner {
  const Job& job;
  const QueryTile& tile;
  SpanTable& table;
  int thread;
  int threads;
  Sync sync;

  // Nobody may still be reading the table. Ends with `sync`.
  OA_DEVICE void Scan(const SpanRun& run) const {
    const AttentionProblem& p = job.problem;
    const bool reads_mask = !kPackedMask && p.mask.keys && !job.key_bits;
    if (reads_mask && ReadKeyMask<16>(p.mask, tile, run, thread, threads, table.live)) table.faulty = 1;
    if (OA_RARELY(p.mask.blocks.rows && run.count > 0)) ReadLayout(run);
    if (reads_mask || p.mask.blocks.rows) sync();

    const KeyRange seen_by_all = ReachOfTile(p, tile).all;
#pragma unroll 1
    for (int i = thread; i < run.InRound(); i += threads) FinishSpan(i, run.FirstKey(i), seen_by_all, reads_mask);
    if (OA_RARELY(p.cache.paging.slots)) CheckSlots();
    sync();
  }

  OA_DEVICE int BlockRows() const {
    return BlockRow(job, tile, tile.last_query) - BlockRow(job, tile, tile.first_query) + 1;
  }

 private:
  OA_DEVICE void ReadLayout(const SpanRun& run) const {
    const BlockLayout& layout = job.problem.mask.blocks;
    const int first_row = BlockRow(job, tile, tile.first_query), rows = BlockRows();
    const int64_t index = tile.first_head % layout.layouts;
    const int32_t* offsets = layout.rows + index * (layout.blocks + 1) + first_row;
    for (int i = thread; i < rows * kRoundSpans; i += threads) table.listed[i / kRoundSpans][i % kRoundSpans] = 0;
    sync();

#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int begin = offsets[row], end = offsets[row + 1];
      if (begin < 0 || end < begin || end > layout.width || (first_row + row == 0 && begin != 0)) {
        table.faulty = 1;
        continue;
      }

#pragma unroll 1
      for (int i = begin + thread; i < end; i += threads) {
        const int column = layout.cols[index * layout.width + i];
        if (column < 0 || column >= layout.blocks) {
          table.faulty = 1;
        } else if (column <= first_row + row) {
          List(run, row, {column * layout.block_size, (column + 1) * layout.block_size});
        }
      }
    }
  }

  OA_DEVICE void List(const SpanRun& run, int row, KeyRange block) const {
    for (int i = (Max(block.begin / kSpan - run.first, 0) + run.stride - 1) / job.tiling.by_splits;
         i < run.InRound() && run.FirstKey(i) < block.end; ++i) {
      atomicOr(reinterpret_cast<unsigned long long*>(&table.listed[row][i]), RangeBits(block, run.FirstKey(i)));
    }
  }

  OA_DEVICE void FinishSpan(int i, int first_key, KeyRange common, bool read_mask) const {
    const AttentionProblem& p = job.problem;
    const Sequence& s = tile.sequence;
    uint64_t live = LiveKeys(job, tile, first_key);
    uint64_t seen_by_all = RangeBits(common, first_key);
    if (read_mask) live &= table.live[i];
    if (job.key_bits && OA_RARELY(KeyBitsOf(job, tile, first_key).bad)) table.faulty = 1;
    if (OA_RARELY(p.mask.blocks.rows)) {
      uint64_t seen_by_any = 0;
#pragma unroll 1
      for (int row = BlockRows() - 1; row >= 0; --row) {
        seen_by_any |= table.listed[row][i];
        seen_by_all &= table.listed[row][i];
      }
      live &= seen_by_any;
    }
    if (p.cache.paging.table) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const uint64_t run_bits = uint64_t{0xffff} << run * kPageRun;
        const int page = live & run_bits ? FindSlot(p.cache, s, tile.entry, first_key + run * kPageRun).block : -1;
        table.pages[i][run] = page;
        if (page < 0 && live & run_bits) table.faulty = 1;
        if (page < 0) live &= ~run_bits;
      }
    }
    table.live[i] = live;
    table.masked[i] = (live & seen_by_all) != kWholeSpan;
  }

  // Of all the entry's tokens: the tile also reads the keys that other tiles' tokens should have written.
  OA_DEVICE void CheckSlots() const {
    const KvCache& cache = job.problem.cache;
    bool bad = false;
#pragma unroll 4
    for (int token = thread; token < tile.sequence.new_keys; token += threads) {
      const int slot = cache.paging.slots[tile.sequence.first_token + token];
      bad |= slot < -1 || slot >> cache.paging.size_log2 >= cache.paging.pages;
    }
    if (bad) table.faulty = 1;
  }
};

struct BlockSync {
  OA_DEVICE void operator()() const { __syncthreads(); }
};

}  // namespace oa::gpu
