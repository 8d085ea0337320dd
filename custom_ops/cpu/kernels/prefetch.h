// Fetches the cache a little at a time, while what came before it is multiplied. Memory would otherwise idle
// meanwhile, and the hardware cannot foresee a page table or a block layout.
#pragma once

#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {

enum Locality { kToL2 = 2, kToL1 = 3 };

// For a prefill panel: lists of rows. It takes a few rows at once, which the lists' padding allows.
class Prefetcher {
 public:
  static constexpr int kColumnsPerStep = 8;  // of a product, at most; or keys of the softmax
  static constexpr int kRowsAtOnce = 4;

  OA_INLINE explicit Prefetcher(bool to_l2) : to_l2_(to_l2) {}

  OA_INLINE void Add(const char* const* rows, int count, int bytes) {
    *end_++ = {rows, rows + count, bytes};
    rows_ += count;
  }

  OA_INLINE void AddKeys(const AttentionProblem& p, const KeyTile& tile, int first, int most) {
    if (first >= tile.count) return;
    Add(tile.key + first, Min(most, tile.count - first), RowBytes(p.cache.type, p.head_size));
    Add(tile.value + first, Min(most, tile.count - first), RowBytes(p.cache.type, p.value_head_size));
  }

  // All are on their way after this many columns.
  OA_INLINE void SpreadOver(int columns) { groups_per_step_ = CeilDiv(rows_ * kColumnsPerStep, kRowsAtOnce * columns); }

  OA_INLINE void Step() {
    for (int groups = groups_per_step_; groups && list_ != end_; --groups) {
      const char* const* rows = list_->next;
      to_l2_ ? Fetch<kToL2>(rows, list_->bytes) : Fetch<kToL1>(rows, list_->bytes);
      list_->next = rows + kRowsAtOnce;
      list_ += list_->next >= list_->end;
    }
  }

 private:
  template <Locality To>
  static OA_INLINE void Fetch(const char* const* rows, int64_t bytes) {
    const auto fetch = [=](int64_t at) OA_INLINE_LAMBDA {
      OA_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) __builtin_prefetch(rows[i] + at, 0, To);
    };
    for (int64_t at = 0; at < bytes; at += kCacheLine) fetch(at);
    if (bytes % kCacheLine) fetch(bytes - 1);  // such rows begin within a line, and may reach one more
  }

  struct List {
    const char* const* next;
    const char* const* end;
    int bytes;
  } lists_[4];
  List *list_ = lists_, *end_ = lists_;
  int rows_ = 0, groups_per_step_ = 0;
  const bool to_l2_;
};

// For decode tasks: the keys or the values of a tile, at the pace of the arithmetic. It follows all the streams at
// once, each in the order of addresses, which memory serves fastest: a stream's rows are adjacent, but for holes in a
// key mask.
class Lookahead {
 public:
  static constexpr int kRoundBytes = kMaxStreams * kCacheLine;  // a line from each cursor

  // It fetches `fetched` bytes for each `multiplied` bytes.
  OA_INLINE Lookahead(int streams, int64_t fetched, int64_t multiplied, bool to_l2)
      : to_l2_(to_l2), sharing_(kMaxStreams / streams), pace_(CeilDiv(kCacheLine * fetched, multiplied)) {}

  OA_INLINE void Aim(const char* const* rows, int count) {
    OA_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) {
      const int turn = i & (sharing_ - 1);
      cursors_[i] = reinterpret_cast<uintptr_t>(rows[(i - turn) * count / kMaxStreams]) + turn * pace_;
    }
    done_ = 0;
  }

  // Zen drops prefetches while memory is busy, and a product then waits for each missing line alone. So the one stream
  // that is being multiplied, from `row` on, is fetched a second time, a little ahead.
  OA_INLINE void AimAgain(const char* row) {
    constexpr uintptr_t kAheadBytes = 6 << 10;
    again_ = reinterpret_cast<uintptr_t>(row) + kAheadBytes - cursors_[0];
  }

  // Goes with multiplying this many bytes.
  template <int Bytes>
  OA_INLINE void Advance() {
    constexpr uintptr_t kCallsPerRound = Max(kRoundBytes / Bytes, 1);
    OA_UNROLL
    for (int bytes = 0; bytes < Bytes; bytes += kRoundBytes, done_ += CeilDiv(sharing_ * pace_, kCallsPerRound)) {
      to_l2_ ? Fetch<kToL2>(done_) : Fetch<kToL1>(done_);
      if (kLanes == 16 && again_) Fetch<kToL1>(done_ + again_);
    }
  }

 private:
  template <Locality To>
  OA_INLINE void Fetch(uintptr_t offset) const {
    OA_UNROLL
    for (int i = 0; i < kMaxStreams; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(cursors_[i] + offset), 0, To);
  }

  bool to_l2_;
  int sharing_;  // how many cursors take turns on one stream
  uintptr_t pace_;
  uintptr_t cursors_[kMaxStreams] = {};
  uintptr_t done_ = 0;
  uintptr_t again_ = 0;  // from the cursors to the second fetch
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
