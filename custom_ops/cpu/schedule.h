// Cuts an attention problem into tasks. The cuts depend on the problem and the instruction set alone, never on the
// number of cores or on which thread takes what, so results repeat bit for bit from one host to another.
#pragma once

#include <atomic>

#include "core/host.h"
#include "core/visibility.h"

namespace oa::cpu {

// Query rows that visit the same keys: those of the heads that share a KV head and a block layout, within one block
// row. They are numbered token by token, so that neighbours see nearly the same keys.
struct QueryTile {
  int entry;
  int kv_head;
  // Each has `rows` rows. A decode tile reads several at once from a cache that interleaves them. A short prefill tile
  // has several, and takes them in turn.
  int kv_heads;
  int member;       // the first head's place in its group
  int members;      // heads to a token
  int member_step;  // between those heads
  int first_query;
  int skipped;  // heads of the first token that belong to the tile before
  int rows;
  bool decode;  // too few rows to fill vectors with, as in decode; or `qk` is wanted, which only that path writes

  OA_SHARED int Query(int row) const { return first_query + (skipped + row) / members; }
};

struct Task {
  QueryTile tile;
  KeyRange keys;
  // A tile with too much of the work is split by keys. Whichever split ends last merges them all, in order.
  int split;
  int splits;
  int first_partial;  // split i keeps its result in slot first_partial + i
  float cycles;
};

struct Schedule {
  Task* tasks = nullptr;
  int64_t count = 0;
  int workers = 1;
  int longest_run = 1;  // of tasks that a worker takes at once
  int max_rows = 0;     // in one task
  int max_decode_rows = 0;
  bool any_prefill = false;
  int partials = 0;
  int max_partial_rows = 0;
  std::atomic<int>* finished_splits = nullptr;  // at each tile's first_partial
};

// What the kernels of one instruction set can do.
struct TileLimits {
  int lanes;
  int panel_rows;   // a prefill tile works best with a multiple of this
  int decode_rows;  // the most for a KV head in a decode tile
  int coarseness;   // of prefill tiles: 2 where the products are so fast that packing keys and merging splits weigh
};

Schedule MakeSchedule(const AttentionProblem& p, const TileLimits& limits, Scratch& scratch);

}  // namespace oa::cpu
