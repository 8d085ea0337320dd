// TMA loads, and the barriers that they complete on.
#pragma once

#include <cuda.h>

#include "gpu/attention/sm90/wgmma.h"
#include "gpu/common/query_tile.h"

namespace oa::gpu::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kSwizzleAlignment = 1024;

struct Arguments {
  CUtensorMap keys;  // (channel, row, head, block), in boxes of one panel by `box_rows`
  CUtensorMap values;
  Job job;
  int box_rows;
};

// Each kernel is compiled for three of these. A softcap's branches in the main loop would cost every
// other call up to 5%, and the code for all options 10%, as it outgrows the instruction cache (H200).
enum Variant { kNoOptions, kCappedOnly, kRelativeBiasOnly, kAnyOptions };

Arguments MakeArguments(const Job& job);

// An mbarrier. Uses are numbered from 0.
class Barrier {
 public:
  OA_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals) : "memory");
  }

  OA_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // Once for a whole warp, with no branch.
  OA_DEVICE void ArriveAsWarp() {
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            SharedAddress(this))
        : "memory");
  }

  OA_DEVICE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)), "r"(bytes)
                 : "memory");
  }

  // Use -1 counts as complete.
  OA_DEVICE void Await(unsigned use) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            SharedAddress(this)),
        "r"(use % 2)
        : "memory");
  }

 private:
  uint64_t state_;
};

// One box of a tensor map. What lies outside the tensor arrives as zeros.
OA_DEVICE void LoadBox(const CUtensorMap& map, int panel, int head, CacheSlot slot, const char* to, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(panel * kPanel), "r"(slot.row), "r"(head), "r"(slot.block), "r"(SharedAddress(&done))
      : "memory");
}

OA_DEVICE void PrefetchBox(const CUtensorMap& map, int head, CacheSlot slot) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];" ::"l"(&map), "r"(slot.row),
               "r"(head), "r"(slot.block));
}

// True in one lane of the warp.
OA_DEVICE bool IsElected() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

OA_DEVICE void PrefetchMaps(const Arguments& arguments) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&arguments.keys));
  asm volatile("prefetch.tensormap [%0];" ::"l"(&arguments.values));
}

// Gets Q's memory going before the lengths may be read. For two threads to each row of a tile.
OA_DEVICE void PrefetchQueries(const Job& job, const ItemPlace& place, int thread) {
  const AttentionProblem& p = job.problem;
  const int row = place.index * job.tiling.rows + thread / 2, query = row / job.tiling.by_pack;
  const int64_t offset = p.query.Offset(place.entry, query, place.first_head + row % job.tiling.by_pack);
  if (!job.Ragged() && query < p.query_length) {
    PrefetchToL2(static_cast<const uint16_t*>(p.query.data) + offset + thread % 2 * (p.head_size - 1));
  }
}

// Makes this thread's writes to shared memory visible to the tensor cores and to TMA.
OA_DEVICE void FenceForAsyncReads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// TMA cannot leave out single rows, so a warpgroup replaces the values of dead keys, which may be NaN, with zeros.
// All warpgroups write the same zeros, so none waits for another. `barrier` is a hardware barrier of its own.
template <int kKeys, int kChannels>
OA_DEVICE void ClearDeadValues(const uint64_t* live, char* values, int barrier) {
  const int key = threadIdx.x % kWarpgroup;
  if (key < kKeys && !(live[kKeys > kSpan ? key / kSpan : 0] >> key % kSpan & 1)) {
#pragma unroll 4
    for (int channel = 0; channel < kChannels; channel += kChunk) {
      *reinterpret_cast<uint4*>(values + SwizzledOffset(kKeys, key, channel)) = {};
    }
  }
  FenceForAsyncReads();
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

}  // namespace oa::gpu::sm90
