// The rows that a work item computes, and how a finished row is normalised.
#pragma once

#include "core/scoring.h"
#include "gpu/common/job.h"
#include "gpu/common/numbers.h"

namespace oa::gpu {

OA_DEVICE int ShuffleXor(int value, int distance) {
  return static_cast<int>(__float_as_uint(ShuffleXor(__uint_as_float(value), distance)));
}

OA_DEVICE int64_t ShuffleXor(int64_t value, int distance) {
  const uint32_t low = ShuffleXor(static_cast<int>(value), distance);
  return int64_t{ShuffleXor(static_cast<int>(value >> 32), distance)} * (int64_t{1} << 32) + low;
}

OA_DEVICE KeyRange ShuffleXor(KeyRange keys, int distance) {
  return {ShuffleXor(keys.begin, distance), ShuffleXor(keys.end, distance)};
}

// The last entry whose `start(entry)` is at most `value`, if `start` rises; some entry in any case.
template <class Start>
OA_DEVICE int FindEntry(int batch, int64_t value, Start start) {
  int low = 0;
  for (int high = batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    const bool reached = start(middle) <= value;
    low = reached ? middle : low;
    high = reached ? high : middle;
  }
  return low;
}

// The same, for a whole wave, whose lanes look at once: each step waits for memory.
template <class Start>
OA_DEVICE int FindEntryTogether(int batch, int64_t value, Start start) {
  int low = 0;
  for (int count = batch; count > 1;) {
    const int step = CeilDiv(count, int{kWaveSize}), offset = threadIdx.x % kWaveSize * step;
    const int skipped = (__popcll(Ballot(offset < count && start(low + offset) <= value) | 1) - 1) * step;
    low += skipped;
    count = Min(step, count - skipped);
  }
  return low;
}

struct TileRow {
  int query;
  int head;
  bool exists;  // it has a place in the output
  bool real;    // and is no padding
};

struct QueryTile {
  Sequence sequence;
  int entry;
  int kv_head;
  int first_head;
  int first_row;
  int rows;  // that exist; 0 or less: there is nothing to do
  int split;
  int first_query;
  int last_query;  // the last real one; below `first_query` if there is none

  OA_DEVICE TileRow Row(const Job& job, int row) const {
    const int index = first_row + row, query = index / job.tiling.by_pack;
    return {query, first_head + index % job.tiling.by_pack, row < rows, row < RealRows(job)};
  }

  OA_DEVICE int RealRows(const Job& job) const { return Min(rows, (last_query + 1) * job.tiling.pack - first_row); }

  OA_DEVICE int Token(const TileRow& row) const { return sequence.first_token + row.query; }

  template <class T>
  OA_DEVICE const T* Query(const AttentionProblem& p, const TileRow& row) const {
    return static_cast<const T*>(p.query.data) + p.query.Offset(entry, Token(row), row.head);
  }

  template <class T>
  OA_DEVICE T* Output(const AttentionProblem& p, const TileRow& row) const {
    return static_cast<T*>(p.output.data) + p.output.Offset(entry, Token(row), row.head);
  }

  // A row that is not real gets that of one that is, if the tile has any.
  OA_DEVICE int NearestQuery(const TileRow& row) const { return Max(Min(row.query, last_query), first_query); }

  OA_DEVICE KeyRange BandOf(const Job& job, int row) const {
    return Band(job.problem.mask, sequence.query_position + NearestQuery(Row(job, row)), sequence.keys);
  }

  // Only for a real row.
  OA_DEVICE BiasRow Bias(const AttentionProblem& p, const TileRow& row) const {
    return FindBiasRow(p, sequence, entry, row.head, row.query);
  }

  OA_DEVICE int64_t PartialIndex(const Job& job, const TileRow& row) const {
    const int64_t token = job.Ragged() ? Token(row) : int64_t{entry} * job.problem.query_length + row.query;
    return (token * job.problem.heads + row.head) * job.tiling.splits + split;
  }
};

// What the number of a work item says by itself, before any memory is read.
struct ItemPlace {
  int entry;
  int first_head;
  int index;  // of the tile in its column
  int split;
};

// Within a section the last tiles come first: under a causal mask they take longest.
OA_DEVICE ItemPlace PlaceItem(const Tiling& tiling, int item) {
  const int tile = item / tiling.by_splits, in_section = tile % tiling.by_section_tiles;
  const int first_column = tile / tiling.by_section_tiles * tiling.section;
  const Divisor by_width = first_column + tiling.section < tiling.columns ? tiling.by_section : tiling.by_last_section;
  const int column = first_column + in_section % by_width;
  return {column / tiling.by_packs, column % tiling.by_packs * tiling.pack, tiling.tiles - 1 - in_section / by_width,
          item % tiling.by_splits};
}

template <bool kWholeWave = false>
OA_DEVICE QueryTile FindTile(const Job& job, ItemPlace place) {
  const AttentionProblem& p = job.problem;
  const Tiling& tiling = job.tiling;
  if (OA_RARELY(tiling.compact)) {
    const auto first_tile = [&](int entry) {
      const unsigned token = Min(Max(p.lengths.first_tokens[entry], 0), p.lengths.tokens);
      return static_cast<int>(token * tiling.pack / tiling.rows) + entry;
    };
    place.entry =
        kWholeWave ? FindEntryTogether(p.batch, place.index, first_tile) : FindEntry(p.batch, place.index, first_tile);
    place.index -= first_tile(place.entry);
  }
  QueryTile tile;
  tile.entry = place.entry;
  tile.first_head = place.first_head;
  tile.kv_head = place.first_head / job.by_group;
  tile.split = place.split;
  tile.sequence = ResolveSequence(p, tile.entry);

  const int queries = job.Ragged() ? tile.sequence.queries : p.query_length;
  tile.first_row = Max(place.index, 0) * tiling.rows;
  tile.rows = place.index < 0 ? 0 : Min(tiling.rows, queries * tiling.pack - tile.first_row);
  tile.first_query = tile.first_row / tiling.by_pack;
  tile.last_query = Min(Max(tile.first_row + tile.rows - 1, 0) / tiling.by_pack, tile.sequence.queries - 1);
  return tile;
}

OA_DEVICE QueryTile FindTile(const Job& job, int item) { return FindTile(job, PlaceItem(job.tiling, item)); }

OA_DEVICE Partials::Softmax FinalSoftmax(const TileRow& row, float max, float sum, bool faulty) {
  return {row.real ? max : -INFINITY, faulty ? NAN : row.real ? sum : 0};
}

// WeightFactor (core/scoring.h) in the data type T.
template <class T>
OA_DEVICE float Normaliser(const AttentionProblem& p, int head, Partials::Softmax softmax) {
  return WeightFactor<DeviceMath<T>>(p.scoring, head, softmax.max, softmax.sum, {});
}

// The maximum to subtract from scores: while a row has seen only -inf, subtracting that would give NaN.
OA_DEVICE float FiniteMax(float max) { return max == -INFINITY ? 0 : max; }

}  // namespace oa::gpu
