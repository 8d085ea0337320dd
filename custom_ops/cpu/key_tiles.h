// Finds the keys that a task visits, and where they lie.
//
// This is all that dense, windowed, padded, block-sparse and paged attention differ in. A key that is masked, in an
// unlisted block or out of range never enters a tile, so it costs no time and its NaN cannot reach a sum. Only the
// two ends of each row's range are left for the kernels to mask.
#pragma once

#include "cpu/schedule.h"

namespace oa::cpu {

inline constexpr int kMaxTileKeys = 256;
// The kernels take keys in groups of up to this many. The last key's rows are repeated to fill the last group.
inline constexpr int kKeyGroup = 16;

inline constexpr int kMaxStreams = 4;

// A task may walk several stretches of its keys side by side: its streams. A tile then takes an equal share from each.
// One stream does not keep memory busy, least of all where it starts a page: on Zen 3, a bare loop over shuffled pages
// of 16 KiB reads 13 GB/s from one stream, 15 from two, 18 from four and 16 from eight.
struct TileShape {
  int keys;     // at most
  int streams;  // a power of two that divides `keys`
};

struct KeyTile {
  int count;
  int position[kMaxTileKeys];     // ascending
  const char* key[kMaxTileKeys];  // the rows of the task's first KV head
  const char* value[kMaxTileKeys];

  // How many of the keys lie before `limit`.
  OA_SHARED int CountBefore(int limit) const {
    if (position[count - 1] < limit) return count;
    // Positions are a step or more apart.
    int before = Min(Max(limit - position[0], 0), count - 1);
    while (before > 0 && position[before - 1] >= limit) --before;
    return before;
  }
};

class KeyWalker {
 public:
  // The bytes of working memory that a walker needs.
  static size_t MemoryBytes(const AttentionProblem& p);

  KeyWalker(const AttentionProblem& p, const Sequence& sequence, const Task& task, TileShape shape, char* memory);

  // Fills `tile` with the next keys. None are left if it stays empty.
  void Next(KeyTile& tile);

 private:
  void MarkListedBlocks(int end);
  void SkipHidden(KeyRange& stream) const;
  int CountRun(KeyRange stream, int longest) const;
  bool Jumps(int from, int to) const;
  void Take(KeyRange& stream, KeyTile& tile) const;
  bool SplitLongest();

  const AttentionProblem& p_;
  const Sequence& sequence_;
  const QueryTile& queries_;
  char* const listed_;  // for each block column, whether the tile's block row has it
  const int max_streams_;
  const int share_;                // the keys that a stream gives to a tile
  KeyRange streams_[kMaxStreams];  // what is left to walk, in order; each begins with a visible key
  int count_ = 0;
};

}  // namespace oa::cpu
