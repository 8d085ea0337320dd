// Prefill on Hopper, in float16 and bfloat16. One persistent block on each multiprocessor takes work items,
// longest first. One warpgroup loads (key_loader.h, query_loader.h) for two warpgroups that compute (consumer.h).
#pragma once

#include "gpu/attention/sm90/consumer.h"
#include "gpu/attention/sm90/key_loader.h"
#include "gpu/attention/sm90/query_loader.h"

namespace oa::gpu::sm90 {

inline constexpr int kThreads = 3 * kWarpgroup;

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1) Attention(const OA_GRID_CONSTANT Arguments arguments) {
  auto& shared = *reinterpret_cast<Shared<Shape>*>(AlignShared(SharedMemory(), kSwizzleAlignment));
  if (threadIdx.x == 0) {
    shared.queries.Init(kQueryLoaders);
    shared.keys.Init(1);
    shared.values.Init(1);
    // Several lanes write a plan, and every lane of LoadKeys and of the consumers reads it.
    shared.plans.Init(32, 32 * (kConsumerWarps + 1));
    for (Barrier& barrier : shared.announced) barrier.Init(1);
    FenceForAsyncReads();
    PrefetchMaps(arguments);
  }
  if (threadIdx.x >= kWarpgroup) {
    PrefetchQueries(arguments.job, PlaceItem(arguments.job.tiling, blockIdx.x), threadIdx.x - kWarpgroup);
  }
  __syncthreads();
  AwaitPreviousKernel();

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kLoaderRegisters));
    if (warp == 0) {
      Planner<Shape>(arguments, shared).Run();
    } else if (warp == 1) {
      LoadKeys(arguments, shared);
    } else {
      LoadQueries(arguments.job, shared);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kConsumerRegisters));
    Consumer<Shape>(arguments.job, shared, warp / 4 - 1).Run();
  }
}

template <class Shape>
void LaunchShape(const Job& job, const Queue& queue) {
  const int64_t blocks = Min<int64_t>(job.tiling.Items(), queue.device.multiprocessors);
  Launch(Attention<Shape>, queue, {blocks, kThreads, sizeof(Shared<Shape>) + kSwizzleAlignment}, MakeArguments(job));
}

template <class Shape>
AttentionKernel KernelOf(const Job& job) {
  AttentionKernel kernel = {"sm90", LaunchShape<Shape>, Shape::kRows};
  kernel.persistent = kernel.needs_key_bits = true;
  kernel.transforms_queries = RotatesQueries<Shape>(job);
  return kernel;
}

// Heads are padded with zeros to the next sizes listed here, in shared memory only.
template <class T, Variant kVariant>
AttentionKernel Choose(const Job& job) {
  const auto fits = [&p = job.problem](int key, int value) { return p.head_size <= key && p.value_head_size <= value; };
  if (fits(64, 64)) return KernelOf<Shape<T, 64, 64, kVariant>>(job);
  if (fits(96, 96)) return KernelOf<Shape<T, 96, 96, kVariant>>(job);
  if (fits(128, 128)) return KernelOf<Shape<T, 128, 128, kVariant>>(job);
  if (fits(192, 128)) return KernelOf<Shape<T, 192, 128, kVariant>>(job);
  if (fits(256, 256)) return KernelOf<Shape<T, 256, 256, kVariant>>(job);
  // Wider heads always get kAnyOptions: there the products outweigh what the options cost.
  constexpr int kWidest = kVariant == kAnyOptions ? kMaxHeadSize : 256;
  return KernelOf<Shape<T, kWidest, kWidest, kVariant>>(job);
}

}  // namespace oa::gpu::sm90
