// The mma.sync kernel (block.h), and the choice among its shapes.
#pragma once

#include "gpu/attention/sm80/block.h"
#include "gpu/attention/sm80/prefetch.h"

namespace oa::gpu::sm80 {

template <class Shape>
OA_DEVICE void RunBlock(const Arguments& arguments) {
  const Job& job = arguments.job;
  const int first_channel = blockIdx.x % Shape::kValueSlices * Shape::kValueChannels;
  const ItemPlace place = PlaceItem(job.tiling, blockIdx.x / Shape::kValueSlices);
  if (threadIdx.x == 0) reinterpret_cast<SpanTable*>(SharedMemory() + kTileBytes)->faulty = 0;
  __syncthreads();
  const int kv_head = place.first_head / job.by_group;
  if constexpr (!Shape::kPrefill) Prefetch<Shape>(job, place, kv_head);
  // Some blocks have no registers to spare for their tile.
  QueryTile own_tile;
  constexpr bool kSharesTile = Shape::kPrefill || Shape::kQuantised;
  QueryTile& tile = kSharesTile ? *reinterpret_cast<QueryTile*>(SharedMemory()) : own_tile;
  Block<Shape> block(arguments, tile, kv_head, first_channel);
  AwaitPreviousKernel();
  if (!Shape::kPrefill && OA_RARELY(job.appends && job.Ragged() && blockIdx.x == gridDim.x - 1 && threadIdx.x < 32)) {
    PoisonTokensOfBadEntries<typename Shape::Data>(job);
  }

  if (!kSharesTile || threadIdx.x == 0) tile = FindTile(job, place);
  if (kSharesTile) __syncthreads();
  if (tile.rows > 0 && first_channel < job.problem.value_head_size) block.Run();
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kResident) Attention(const OA_GRID_CONSTANT Arguments arguments) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 10 * kFirstWithAllTypes || std::is_same_v<typename Shape::Data, Half>)
    RunBlock<Shape>(arguments);
#endif
}

template <class Shape>
void LaunchShape(const Job& job, const Queue& queue) {
  const int64_t blocks = job.tiling.Items() * Shape::kValueSlices;
  const int64_t sharing = CeilDiv<int64_t>(blocks, queue.device.multiprocessors);
  const Fit fit = Shape::Fitting(job.problem, queue.device, job.tiling.rows, /*alone=*/sharing == 1);
  Launch(Attention<Shape>, queue, {blocks, kThreads, fit.shared_bytes, job.tiling.clustered ? job.tiling.splits : 1},
         Arguments{job, fit.row_warps, Shape::StagesToUse(job.problem, fit, sharing)});
}

template <class Shape>
AttentionKernel KernelOf(const Job& job, const Device& device, int64_t rows) {
  const AttentionProblem& p = job.problem;
  const Fit fit = Shape::Fitting(p, device, rows, /*alone=*/false);
  if constexpr (!Shape::FitsEveryCard() && Shape::kStageKeys > 16) {
    // A prefill block that is alone on its multiprocessor has no other to hide its latencies behind.
    const AttentionKernel smaller = KernelOf<typename Shape::Smaller>(job, device, rows);
    if (fit.resident == 0 || (Shape::kPrefill && smaller.launch && smaller.resident > fit.resident)) return smaller;
  } else {
    static_assert(Shape::FitsEveryCard() || (std::is_same_v<typename Shape::Data, Half> && Shape::kKeyChannels > 128),
                  "only heads of more than 128 channels may outgrow the T4");
  }
  if (fit.resident == 0) return {};
  AttentionKernel kernel = {Shape::kPrefill ? "sm80, prefill" : "sm80, decode", LaunchShape<Shape>,
                            Shape::Rows(fit.row_warps), fit.resident};
  kernel.can_append = !Shape::kPrefill;
  kernel.can_cluster = !Shape::kPrefill && Shape::kValueSlices == 1;
  kernel.streams_alone =
      !Shape::kPrefill && fit.row_warps == 1 && Shape::kStageKeys == kSpan && Shape::BytesRead(p) >= 32 << 10;
  return kernel;
}

template <class T, Storage kStorage, int kChannels>
AttentionKernel ChoosePhase(const Job& job, const Device& device, int64_t rows) {
  AttentionKernel decode = KernelOf<Shape<T, kStorage, kChannels, false>>(job, device, rows);
  if constexpr (kStorage == Storage::kPlain && kChannels * sizeof(T) <= 512) {
    if (rows <= 64) return decode;
    const AttentionKernel prefill = KernelOf<Shape<T, kStorage, kChannels, true>>(job, device, rows);
    if (prefill.launch) return prefill;
    decode.slow_because = "this GPU has too little shared memory for a prefill tile of this head size";
  }
  return decode;
}

// Heads are padded with zeros to the next size listed here, in shared memory only.
template <class T, Storage kStorage>
AttentionKernel Choose(const Job& job, const Device& device, int64_t rows) {
  const int channels = Max(job.problem.head_size, job.problem.value_head_size);
  if (channels <= 64) return ChoosePhase<T, kStorage, 64>(job, device, rows);
  if (channels <= 128) return ChoosePhase<T, kStorage, 128>(job, device, rows);
  if (channels <= 256) return ChoosePhase<T, kStorage, 256>(job, device, rows);
  if constexpr (kStorage == Storage::kPlain && sizeof(T) == 2) return ChoosePhase<T, kStorage, 512>(job, device, rows);
  return {};
}

}  // namespace oa::gpu::sm80
