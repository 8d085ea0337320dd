// The mma.sync kernel (block.h), and the choice among its shapes.
#pragma once

#include "gpu/attention/sm80/block.h"
#include "gpu/attention/sm80/prefetch.h"

namespace oa::gpu::sm80 {

template <class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kResident) Attention(const OA_GRID_CONSTANT Arguments arguments) {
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
  if (!Shape::kPrefill && OA_RARELY(job.appends && job.Ragged() && blockIdx.x == gridDim.x - 1)) {
    PoisonStrayTokens<typename Shape::Data>(job);
  }

  if (!kSharesTile || threadIdx.x == 0) tile = FindTile(job, place);
  if (kSharesTile) __syncthreads();
  if (tile.rows > 0 && first_channel < job.problem.value_head_size) block.Run();
}

template <class Shape>
void LaunchShape(const Job& job, const Queue& queue) {
  const int64_t blocks = job.tiling.Items() * Shape::kValueSlices;
  const int64_t sharing = CeilDiv<int64_t>(blocks, queue.device.multiprocessors);
  const Fit fit = Shape::Fitting(job.problem, queue.device, job.tiling.rows, /*alone=*/sharing == 1);
  Launch(Attention<Shape>, queue, {blocks, kThreads, fit.shared_bytes},
         Arguments{job, fit.row_warps, Shape::StagesToUse(job.problem, fit, sharing)});
}

template <class Shape>
AttentionKernel KernelOf(const Job& job, const Device& device, int64_t rows) {
  const AttentionProblem& p = job.problem;
  const Fit fit = Shape::Fitting(p, device, rows, /*alone=*/false);
  if (fit.resident == 0) return {};
  AttentionKernel kernel = {LaunchShape<Shape>, Shape::Rows(fit.row_warps), fit.resident};
  kernel.can_append = !Shape::kPrefill;
  kernel.streams_alone =
      !Shape::kPrefill && fit.row_warps == 1 && Shape::kStageKeys == kSpan && Shape::BytesRead(p) >= 32 << 10;
  return kernel;
}

template <class T, Storage kStorage, int kChannels>
AttentionKernel ChoosePhase(const Job& job, const Device& device, int64_t rows) {
  if constexpr (kStorage == Storage::kPlain && kChannels * sizeof(T) <= 512) {
    const AttentionKernel prefill = KernelOf<Shape<T, kStorage, kChannels, true>>(job, device, rows);
    if (rows > 64 && prefill.launch) return prefill;
  }
  return KernelOf<Shape<T, kStorage, kChannels, false>>(job, device, rows);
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
