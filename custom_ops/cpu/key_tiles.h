// Finds the keys that a task visits, and where they lie.
//
// This is all that dense, windowed, padded, block-sparse and paged attention differ in. A key that is masked, in an
// unlisted block or out of range never enters a tile, so it costs no time and its NaN cannot reach a sum. Only the
// two ends of each row's range are left for the kernels to mask.
#pragma once

#include "cpu/schedule.h"

namespace oa::cpu {

inline constexpr int kMaxTileKeys = 128;
// The kernels take keys in groups of up to this many. The last key's rows are repeated to fill the last group.
inline constexpr int kKeyGroup = 16;

struct KeyTile {
  int count;
  int position[kMaxTileKeys];     // ascending
  const char* key[kMaxTileKeys];  // the rows of the task's first KV head
  const char* value[kMaxTileKeys];

  // How many of the keys lie before `limit`.
  OA_SHARED int CountBefore(int limit) const {
    if (position[count - 1] < limit) return count;
    int before = 0;
    while (position[before] < limit) ++before;
    return before;
  }
};

class KeyWalker {
 public:
  // The bytes of working memory that a walker needs.
  static size_t MemoryBytes(const AttentionProblem& p);

  KeyWalker(const AttentionProblem& p, const Sequence& sequence, const Task& task, char* memory);

  // Fills `tile` with the next keys, at most `capacity`: a multiple of kKeyGroup. None are left if it stays empty.
  // For narrow query tiles, which are fetched ahead by address, it ends early where the rows jump.
  void Next(KeyTile& tile, int capacity);

 private:
  void MarkListedBlocks();
  int FindRun(int longest);
  bool Jumps(int from, int to) const;

  const AttentionProblem& p_;
  const Sequence& sequence_;
  const QueryTile& queries_;
  char* const listed_;  // for each block column, whether the tile's block row has it
  int position_;
  const int end_;
};

}  // namespace oa::cpu
