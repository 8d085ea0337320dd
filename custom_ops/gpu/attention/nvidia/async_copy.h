// Copies from global to shared memory that bypass the registers.
#pragma once

#include "gpu/common/numbers.h"

namespace oa::gpu {

OA_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

OA_DEVICE char* AlignShared(char* pointer, unsigned alignment) { return pointer + -SharedAddress(pointer) % alignment; }

// 16 aligned bytes; zeros, without reading, if not `wanted`.
OA_DEVICE void CopyAsync(uint32_t to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(to),
      "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

// Fills 16 bytes from the first `bytes` of `from`, then with zeros. `alignment` divides both `from` and `bytes`.
OA_DEVICE void CopyPadded(char* to, const char* from, int bytes, int alignment) {
  if (!OA_RARELY(alignment < 16)) return CopyAsync(SharedAddress(to), from, bytes > 0);
  if (alignment >= 4) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to + i)), "l"(from + i),
                   "r"(i < bytes ? 4 : 0)
                   : "memory");
    }
    return;
  }
#pragma unroll 4
  for (int i = 0; i < 16; ++i) to[i] = i < bytes ? from[i] : 0;
}

OA_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most `kPending` of this thread's groups are unfinished.
template <int kPending>
OA_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace oa::gpu
