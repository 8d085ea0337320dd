// Fetches the cache a little at a time, while what came before it is multiplied. Memory would otherwise idle
// meanwhile, and the hardware cannot foresee a page table or a block layout.
#pragma once

#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {

// For prefill tasks: the next key tile, row by row.
class Prefetcher {
 public:
  // The whole tile is on its way after `steps` calls of Step.
  OA_INLINE Prefetcher(const AttentionProblem& p, const KeyTile& tile, int steps)
      : tile_(tile),
        key_bytes_(RowBytes(p.cache.type, p.head_size)),
        value_bytes_(RowBytes(p.cache.type, p.value_head_size)),
        rows_per_step_(CeilDiv(tile.count, steps)) {}

  OA_INLINE void Step() {
    for (const int end = Min(row_ + rows_per_step_, tile_.count); row_ < end; ++row_) {
      PrefetchRow(tile_.key[row_], key_bytes_);
      PrefetchRow(tile_.value[row_], value_bytes_);
    }
  }

 private:
  const KeyTile& tile_;
  const int key_bytes_;
  const int value_bytes_;
  const int rows_per_step_;
  int row_ = 0;
};

// For decode tasks: the keys or the values of a tile, at the pace of the arithmetic. It follows all the streams at
// once, each in the order of addresses, which memory serves fastest: a stream's rows are adjacent, but for holes in a
// key mask.
class Lookahead {
 public:
  static constexpr int kRoundBytes = kMaxStreams * kCacheLine;  // a line from each cursor

  // It fetches `fetched` bytes for each `multiplied` bytes.
  OA_INLINE Lookahead(int streams, int64_t fetched, int64_t multiplied)
      : sharing_(kMaxStreams / streams), pace_(CeilDiv(kCacheLine * fetched, multiplied)) {}

  OA_INLINE void Aim(const char* const* rows, int count) {
    OA_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) {
      const int turn = i & (sharing_ - 1);
      cursors_[i] = reinterpret_cast<uintptr_t>(rows[(i - turn) * count / kMaxStreams]) + turn * pace_;
    }
    done_ = 0;
  }

  // Goes with multiplying this many bytes.
  template <int Bytes>
  OA_INLINE void Advance() {
    constexpr uintptr_t kCallsPerRound = Max(kRoundBytes / Bytes, 1);
    OA_UNROLL
    for (int bytes = 0; bytes < Bytes; bytes += kRoundBytes, done_ += CeilDiv(sharing_ * pace_, kCallsPerRound)) {
      OA_UNROLL
      for (int i = 0; i < kMaxStreams; ++i) __builtin_prefetch(reinterpret_cast<const void*>(cursors_[i] + done_));
    }
  }

 private:
  int sharing_;  // how many cursors take turns on one stream
  uintptr_t pace_;
  uintptr_t cursors_[kMaxStreams] = {};
  uintptr_t done_ = 0;
};

// Reads a byte from each line of a tile's rows. A prefetch may be dropped while memory is busy, and a product would
// then wait for the missing lines one after another. This waits for them all at once.
OA_INLINE void AwaitRows(const char* const* rows, int count, int64_t bytes) {
  const int share = count / kMaxStreams;
  for (int row = 0; row < share; ++row) {
    const volatile char* from[kMaxStreams];
    OA_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) from[i] = rows[i * share + row];
    for (int64_t at = 0; at < bytes; at += kCacheLine) {
      OA_UNROLL
      for (int i = 0; i < kMaxStreams; ++i) static_cast<void>(from[i][at]);
    }
  }
}

}  // namespace oa::cpu::OA_ISA
