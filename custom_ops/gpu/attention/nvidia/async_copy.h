// Copies from global to shared memory that bypass the registers. Before Ampere they are plain copies.
#pragma once

#include "gpu/common/numbers.h"

namespace oa::gpu {

OA_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

OA_DEVICE char* AlignShared(char* pointer, unsigned alignment) { return pointer + -SharedAddress(pointer) % alignment; }

// 16 aligned bytes; zeros, without reading, if not `wanted`.
OA_DEVICE void CopyAsync(uint32_t to, const void* from, bool wanted) {
#if __CUDA_ARCH__ < 800
  const uint4 bytes = wanted ? *static_cast<const uint4*>(from) : uint4{};
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(bytes.x), "r"(bytes.y), "r"(bytes.z),
               "r"(bytes.w));
#else
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(to),
      "l"(from), "r"(uint32_t{wanted})
      : "memory");
#endif
}

// Fills 16 bytes from the first `bytes` of `from`, then with zeros. `alignment` divides both `from` and `bytes`.
OA_DEVICE void CopyPadded(char* to, const char* from, int bytes, int alignment) {
  if (!OA_RARELY(alignment < 16)) return CopyAsync(SharedAddress(to), from, bytes > 0);
#if __CUDA_ARCH__ >= 800
  if (alignment >= 4) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to + i)), "l"(from + i),
                   "r"(i < bytes ? 4 : 0)
                   : "memory");
    }
    return;
  }
#endif
#pragma unroll 4
  for (int i = 0; i < 16; ++i) to[i] = i < bytes ? from[i] : 0;
}

// 16 aligned bytes to global memory. The compiler would split some plain stores into four.
OA_DEVICE void StoreWhole(void* to, uint4 bytes, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w), "r"(uint32_t{wanted}));
}

OA_DEVICE void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Until at most `kPending` of this thread's groups are unfinished.
template <int kPending>
OA_DEVICE void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace oa::gpu
