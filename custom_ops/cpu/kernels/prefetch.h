// Fetches the next key tile a little at a time while the current one is multiplied.
//
// Left alone, memory would idle during the arithmetic, and the hardware cannot foresee a page table or a block layout.
#pragma once

#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {

class Prefetcher {
 public:
  // The whole tile is on its way after `steps` calls of Step.
  OA_INLINE Prefetcher(const Job& job, const KeyTile& tile, int steps)
      : keys_(job, job.p.cache.key, job.p.head_size, tile.key, tile.count, steps),
        values_(job, job.p.cache.value, job.p.value_head_size, tile.value, tile.count, steps) {}

  OA_INLINE void Step() {
    keys_.Step();
    values_.Step();
  }

 private:
  class Stream {
   public:
    OA_INLINE Stream(const Job& job, const CacheView& view, int channels, const char* const* rows, int count, int steps)
        : row_(rows), last_row_(rows + count) {
      span_ = (job.task.tile.kv_heads - 1) * view.head_stride + RowBytes(job.p.cache.type, channels);
      if (count && rows[count - 1] - rows[0] == (count - 1) * span_) {
        span_ *= count;
        last_row_ = rows + 1;
      }
      const int lines = (last_row_ - row_) * CeilDiv<int64_t>(span_ + kCacheLine / 2, kCacheLine);
      lines_per_step_ = CeilDiv(lines, steps);
    }

    OA_INLINE void Step() {
      for (int line = 0; line < lines_per_step_; ++line, at_ += kCacheLine) {
        if (at_ >= end_) {
          if (row_ == last_row_) return;
          const uintptr_t start = reinterpret_cast<uintptr_t>(*row_++);
          at_ = start & -uintptr_t{kCacheLine};
          end_ = start + span_;
        }
        __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
      }
    }

   private:
    const char* const* row_;
    const char* const* last_row_;
    int64_t span_;  // adjacent bytes from each row's start
    int lines_per_step_;
    uintptr_t at_ = 0;
    uintptr_t end_ = 0;
  };

  Stream keys_, values_;
};

}  // namespace oa::cpu::OA_ISA
