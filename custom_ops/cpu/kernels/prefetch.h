// Fetches a wide task's next key tile, row by row, a little at a time while the current one is multiplied.
// Packing it would otherwise wait for memory, and the hardware cannot foresee a page table or a block layout.
#pragma once

#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {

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

}  // namespace oa::cpu::OA_ISA
