// One task of the attention engine, as the two ways of multiplying its tiles see it.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/key_tiles.h"

namespace oa::cpu::OA_ISA {

// A wide tile is cut into panels of this many vectors of query rows: as many as the registers can hold sums for.
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelRows = kPanelVectors * kLanes;

// How many rows ahead queries and outputs are prefetched.
inline constexpr int kRowsAhead = 8;

inline constexpr int kScoreStride = kMaxTileKeys + 16;  // not a power of two, to spread over the cache's sets

// The softmax of some rows so far. A row's output is values / sum.
struct Sums {
  float* max;     // [row], the largest score or a little less
  float* sum;     // [row], of exp(score - max)
  float* values;  // [row, padded channel], weighted likewise
};

// One worker's memory.
struct Workspace {
  // For each row, padded to whole vectors with copies of the last.
  int* query;
  int* head;
  int* begin;  // the row's VisibleKeys
  int* end;

  float* queries;  // [row, padded channel], after norm, rotation and the keys' scales
  Sums sums;
  KeyTile* key_tiles;  // the current one and the next
  char* walker;
  float* scores;  // of a narrow tile, or of one panel, against one key tile
  float* bias;    // [lane, key]

  float* lane_sums;  // narrow tiles only: [row, lane]

  // Wide tiles only.
  float* panel_queries;  // [panel, channel, row]
  float* panel_values;   // [panel, channel, row]
  float* packed_keys;    // [key, PackedStride]
  float* packed_values;
};

// An odd number of cache lines, so that a column of the packed rows does not fall into a few cache sets.
OA_INLINE int PackedStride(int channels) { return RoundUp(channels, 16) | 16; }

struct Job {
  const AttentionProblem& p;
  const Task& task;
  const Sequence sequence;
  const Workspace& memory;
  const int rows;  // of all the tile's KV heads

  int query_stride() const { return PadToLanes(p.head_size); }
  int value_stride() const { return PadToLanes(p.value_head_size); }

  const char* QueryRow(int row) const {
    const int64_t offset = p.query.Offset(task.tile.entry, sequence.first_token + memory.query[row], memory.head[row]);
    return ElementAt(p.query.data, p.type, offset);
  }

  char* OutputRow(int row) const {
    const int64_t offset = p.output.Offset(task.tile.entry, sequence.first_token + memory.query[row], memory.head[row]);
    return ElementAt(p.output.data, p.type, offset);
  }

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

  OA_INLINE const char* BiasAt(int row, int position) const {
    const int64_t offset = p.bias.Offset(task.tile.entry, memory.head[row], memory.query[row], p.lengths.total);
    return ElementAt(p.bias.data, p.type, offset + position);
  }

  // The bias of some rows at keys [first, first + count) of a tile, as floats, into `memory.bias`.
  void LoadBias(int first_row, int rows, const KeyTile& tile, int first, int count) const {
    const int* position = tile.position + first;
    WithDataFormat(p.type, [&](auto format) OA_INLINE_LAMBDA {
      using F = decltype(format);
      for (int row = 0; row < rows; ++row) {
        const char* from = BiasAt(first_row + row, 0);
        float* to = memory.bias + row * kScoreStride;
        ForEachVector(count, [&](int i, int n) OA_INLINE_LAMBDA {
          if (position[i + n - 1] - position[i] == n - 1) return Store(to + i, Read<F>(from, position[i], n));
          for (int key = i; key < i + n; ++key) to[key] = ReadOne<F>(from, position[key]);
        });
      }
    });
  }
};

OA_INLINE Vec Softcap(Vec score, float cap) { return Tanh(score * (1 / cap)) * cap; }

// What to subtract from scores before Exp. A row that has seen only -inf would otherwise get -inf + inf.
// The difference is taken before any change of base, since a bias of the lowest float would overflow in one.
OA_INLINE Vec Pivot(Vec max) { return max == -kInfinity ? Vec{} : max; }

// Both take `queries` to `sums`.
void AttendNarrow(const Job& job);
void AttendWide(const Job& job);

// After AttendNarrow.
void WriteQk(const Job& job);

// Saves a split's sums. The last to end gets true, and all of the tile's splits merged in its own `sums`.
bool MergeSplits(const Job& job, const Schedule& schedule, float* partials);
size_t PartialFloats(const AttentionProblem& p, const Schedule& schedule);

// The factor that turns a row's exp(score - max) into weights, the sink included.
float WeightFactor(const Job& job, int row);
void WriteOutput(const Job& job);

}  // namespace oa::cpu::OA_ISA
