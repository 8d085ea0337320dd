// One task of the attention engine, as the two ways of multiplying its tiles see it.
#pragma once

#include "core/scoring.h"
#include "cpu/backend.h"
#include "cpu/kernels/rows.h"
#include "cpu/key_tiles.h"

namespace oa::cpu::OA_ISA {

// A prefill tile is cut into panels of this many vectors of query rows: as many as the registers can hold sums for.
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
// Under a narrow mask, fewer rows waste less on each other's keys.
inline constexpr int kNarrowPanelRows = Min(kPanelRows, 32);

// The most keys in a tile, so that its scores stay in L1. Narrow panels have room for kMaxTileKeys.
inline constexpr int kWideTileKeys = 128;
inline constexpr int kScoreStride = kMaxTileKeys + 16;  // not a power of two, to spread over the cache's sets

// The softmax of some rows so far. A row's output is values / sum.
struct Sums {
  float* max;     // [row], the largest score or a little less
  float* sum;     // [row], of exp(score - max)
  float* values;  // [row, padded channel], weighted likewise
};

// Which query and head each row of a tile is, and where it lies.
struct RowList {
  int* query;
  int* head;
  const char** input;
  char** output;
};

// One worker's memory.
struct Workspace {
  // For each row, padded to whole vectors with copies of the last.
  RowList rows, next_rows;
  int* begin;  // the row's Reach::some
  int* end;
  BiasRow* bias_rows;
  Reach* panel_reaches;  // of each kNarrowPanelRows rows together

  float* queries;  // [row, padded channel]: PrepareQueries of a decode tile, or of one vector of a panel's rows
  Sums sums;
  KeyTile* key_tiles;  // the current one, the next, and the next task's first
  char* walker;
  float* scores;  // of a decode tile, or of one panel, against one key tile
  float* bias;    // [lane, key]

  float* lane_sums;  // decode tiles only: [row, lane]

  // Prefill tiles only.
  float* panel_queries;  // [panel, channel, row]
  float* panel_values;   // [panel, channel, row]
  float* packed_keys;    // [key, PackedStride]
  float* packed_values;
};

inline constexpr float kZeros[kMaxHeadSize] = {};  // a row of any data type

// An odd number of cache lines, so that a column of the packed rows does not fall into a few cache sets.
OA_INLINE int PackedStride(int channels) { return RoundUp(channels, 16) | 16; }

struct Job {
  const AttentionProblem& p;
  const Task& task;
  const Task* next_task;  // of this worker, if that is known
  const Sequence sequence;
  const Workspace& memory;
  const int rows;  // of all the tile's KV heads
  const Options& options;
  Reach reach{};          // of all the rows together
  bool has_gaps = false;  // some row's Reach has

  int query_stride() const { return PadToLanes(p.head_size); }
  int value_stride() const { return PadToLanes(p.value_head_size); }

  int KvHead(int row) const { return task.tile.kv_head + row / task.tile.rows; }

  // Calls visit(tile, next tile) for each tile of keys.
  template <class Visit>
  OA_INLINE void ForEachKeyTile(TileShape shape, Visit visit) const {
    KeyWalker walker(p, sequence, task, shape, memory.walker);
    KeyTile* tiles = memory.key_tiles;
    walker.Next(tiles[0]);
    for (int i = 0; tiles[i].count; i ^= 1) {
      walker.Next(tiles[i ^ 1]);
      visit(tiles[i], tiles[i ^ 1]);
    }
  }

  // The keys that the worker needs after this task's last tile, if they are known and are not this task's own.
  const KeyTile* NextTaskKeys(TileShape shape) const {
    const Task* next = next_task;
    if (!next || next->tile.decode != task.tile.decode) return nullptr;
    if (next->tile.entry == task.tile.entry && next->tile.kv_head == task.tile.kv_head &&
        next->keys.begin == task.keys.begin) {
      return nullptr;
    }
    KeyTile& tile = memory.key_tiles[2];
    KeyWalker(p, ResolveSequence(p, next->tile.entry), *next, shape, memory.walker).Next(tile);
    return &tile;
  }

  OA_INLINE const char* BiasAt(int row, int position) const {
    return ElementAt(p.scoring.bias.data, p.type, memory.bias_rows[row].At(p.columns, sequence, position));
  }

  // Calls hide(key) for each of `count` keys, at `position`, that lies in a gap of the row's Reach.
  template <class Hide>
  OA_INLINE void ForEachGap(int row, const int* position, int count, Hide hide) const {
    const Reach own = ReachOf(p, sequence, task.tile.entry, memory.rows.query[row]);
    for (int key = 0; own.HasGaps() && key < count; ++key) {
      if (!SeesKey(p.mask, sequence, task.tile.entry, memory.rows.query[row], own, position[key])) hide(key);
    }
  }

  // The bias of some rows at keys [first, first + count) of a tile, as floats, into `memory.bias`.
  void LoadBias(int first_row, int rows, const KeyTile& tile, int first, int count) const {
    const int* position = tile.position + first;
    WithDataFormat(p.type, [&](auto format) OA_INLINE_LAMBDA {
      using F = decltype(format);
      for (int row = 0; row < rows; ++row) {
        const bool scattered = memory.bias_rows[first_row + row].scattered;
        const auto from = [&](int key) OA_INLINE_LAMBDA { return BiasAt(first_row + row, position[key]); };
        float* to = memory.bias + row * kScoreStride;
        ForEachVector(count, [&](int i, int n) OA_INLINE_LAMBDA {
          if (!scattered && position[i + n - 1] - position[i] == n - 1) return Store(to + i, Read<F>(from(i), 0, n));
          for (int key = i; key < i + n; ++key) to[key] = ReadOne<F>(from(key), 0);
        });
      }
    });
  }
};

struct VectorTanh {
  OA_INLINE Vec operator()(Vec x) const { return Tanh(x); }
};

// What to subtract from scores before Exp. A row that has seen only -inf would otherwise get -inf + inf.
// The difference is taken before any change of base, since a bias of the lowest float would overflow in one.
OA_INLINE Vec Pivot(Vec max) { return max == -kInfinity ? Vec{} : max; }

void ListRows(const AttentionProblem& p, const QueryTile& tile, const Sequence& sequence, const RowList& list);
// Lists the job's rows, with the keys that each sees and its bias.
void DescribeRows(Job& job);

// Whether PrepareQueries does more than convert the rows and add `query_bias`.
bool ChangesQueries(const AttentionProblem& p);
// Puts rows into `memory.queries` as floats, after norm, rotation, bias and the keys' scales.
void PrepareQueries(const Job& job, int first_row, int rows);

// How prefill multiplies, if this instruction set can.
OA_INLINE PairProducts ProductsOf(const AttentionProblem& p, const Options& options) {
  const bool pairs = p.cache.type == DataType::kBFloat16 || (p.cache.type == DataType::kFloat32 && options.fast_math);
  return pairs ? options.pairs : PairProducts::kAsFloats;
}

// Leaves its result in `sums`.
void AttendDecode(const Job& job);
// Likewise for a split. A whole task writes the output itself, panel by panel.
void AttendPrefill(const Job& job);

// After AttendDecode.
void WriteQk(const Job& job);

// Saves a split's sums. The last to end gets true, and all of the tile's splits merged in its own `sums`.
bool MergeSplits(const Job& job, const Schedule& schedule, float* partials);
size_t PartialFloats(const AttentionProblem& p, const Schedule& schedule);

// The factor that turns a row's exp(score - max) into weights, the sink included.
float RowFactor(const Job& job, int row);
// The weighted values of `first_row` are at the start of `sums.values`.
void WriteOutput(const Job& job, int first_row, int rows);

}  // namespace oa::cpu::OA_ISA
