// The ring of spans in shared memory through which TMA supplies a block of the kernel for small heads.
#pragma once

#include "gpu/attention/sm90/small_heads_plan.h"

namespace oa::gpu::sm90 {

// The values of a span are used one step later than its keys, so they have one more slot.
struct Stage {
  int slot;
  unsigned use;
  int value_slot;
};

// A stage is released once its keys have been used, together with the values of the stage before.
template <int kChannels>
class Ring {
  static constexpr int kPanels = CeilDiv(kChannels, kPanel);

 public:
  static constexpr int kSlotBytes = kPanels * kSpanPanelBytes;

  OA_DEVICE Ring(const SmallArguments& arguments, Plan& plan, Items items)
      : arguments_(arguments),
        plan_(plan),
        memory_(AlignShared(SharedMemory() + WarpMemory<kChannels>::End(arguments.job.tiling.rows), kSwizzleAlignment)),
        items_(items) {}

  OA_DEVICE char* Keys(Stage stage) const { return memory_ + (2 * stage.slot + 1) * kSlotBytes; }
  OA_DEVICE char* Values(Stage stage) const { return memory_ + 2 * stage.value_slot * kSlotBytes; }

  OA_DEVICE Stage After(Stage stage) const {
    const bool wraps = stage.slot + 1 == arguments_.stages;
    return {wraps ? 0 : stage.slot + 1, stage.use + wraps,
            stage.value_slot == arguments_.stages ? 0 : stage.value_slot + 1};
  }

  // Asks for the spans of the block's items, in order, until `in_flight` stages that this warp has yet to release
  // hold one. For the block's first warp.
  OA_DEVICE void Fill(int in_flight) {
    while (held_ < in_flight && !items_.Done()) {
      const Item::Loads loads = plan_.items[items_.Front()].loads;
      Load({Uniform(loads.first.block), Uniform(loads.first.row) + offset_}, Uniform(loads.head));
      ++held_;
      next_ = After(next_);
      offset_ += kSpan;
      if (offset_ == Uniform(loads.keys)) offset_ = 0, items_.Pop();
    }
  }

  OA_DEVICE void Release(Stage stage) {
    plan_.empty[stage.slot].ArriveAsWarp();
    --held_;
  }

 private:
  OA_DEVICE void Load(CacheSlot slot, int head) const {
    plan_.empty[next_.slot].Await(next_.use - 1);
    __syncwarp();
    if (IsElected()) {
      Barrier& full = plan_.full[next_.slot];
      full.ArriveExpecting(2 * kSlotBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        LoadBox(arguments_.keys, panel, head, slot, Keys(next_) + panel * kSpanPanelBytes, full);
        LoadBox(arguments_.values, panel, head, slot, Values(next_) + panel * kSpanPanelBytes, full);
      }
    }
    __syncwarp();
  }

  const SmallArguments& arguments_;
  Plan& plan_;
  char* const memory_;
  Items items_;
  Stage next_ = {};
  int offset_ = 0;  // of the next span to ask for, in the first of `items_`
  int held_ = 0;
};

// On a guess that the item starts at key 0.
OA_DEVICE void PrefetchFirstItem(const SmallArguments& arguments, int index, int warp) {
  const Job& job = arguments.job;
  if (job.Ragged() || job.tiling.pack > 1 || job.problem.mask.window >= 0) return;
  const ItemPlace place = PlaceItem(job.tiling, index);
  PrefetchQueries(job, place, threadIdx.x);
  if (warp / 2 == 1 && IsElected()) {
    const CacheSlot slot = {place.entry, warp % 2 * kSpan};
    PrefetchBox(arguments.keys, place.first_head / job.by_group, slot);
    PrefetchBox(arguments.values, place.first_head / job.by_group, slot);
  }
  __syncwarp();
}

}  // namespace oa::gpu::sm90
