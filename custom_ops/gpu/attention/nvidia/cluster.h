// Blocks that run together and read each other's shared memory. Only code for Hopper and later has them.
#pragma once

#include "gpu/common/platform.h"

namespace oa::gpu {

#if __CUDA_ARCH__ >= 900

// For all threads of the cluster. It orders no memory.
OA_DEVICE void MeetCluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Likewise, and each then sees what the others wrote to their own shared memory.
OA_DEVICE void ShareWithCluster() {
#if CUDART_VERSION >= 12080  // this fence need not wait for global memory
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  MeetCluster();
}

// The same place in the shared memory of another block.
template <class T>
OA_DEVICE const T* InBlock(int rank, const T* own) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

#else

OA_DEVICE void MeetCluster() { __builtin_unreachable(); }
OA_DEVICE void ShareWithCluster() { __builtin_unreachable(); }

template <class T>
OA_DEVICE const T* InBlock(int, const T* own) {
  return own;
}

#endif

}  // namespace oa::gpu
