// The mma.sync kernel (block.h), and the choice among its shapes.
#pragma once

#include "gpu/sm80/block.h"

namespace oa::gpu::sm80 {

// Gets a narrow block's first keys on their way while it waits for the kernel before it and finds its bearings.
// The length read here may be stale, which for a hint does no harm.
template <class Shape>
OA_DEVICE void Prefetch(const Job& job, const ItemPlace& place, int kv_head, int stages) {
  const AttentionProblem& p = job.problem;
  if (job.Ragged()) return;
  const auto first_token = [&](const InputView& view, int head, int channels) {
    const auto* first = static_cast<const typename Shape::Data*>(view.data) + view.Offset(place.entry, 0, head);
    if (threadIdx.x * 16 < channels) PrefetchToL2(first + threadIdx.x * 16);
  };
  first_token(p.query, place.first_head, job.tiling.pack * p.head_size);
  if (job.appends) first_token(p.key, kv_head, p.head_size), first_token(p.value, kv_head, p.value_head_size);
  if (p.mask.blocks.rows || p.lengths.sliding_rows) return;
  const int keys = Min(Max(__ldcg(p.lengths.keys + place.entry), 0), Min(p.lengths.total, p.cache.rows));
  const int begin = p.mask.window < 0 ? 0 : Max(keys - p.query_length - p.mask.window, 0);
  const CacheView& view = threadIdx.x < kSpan ? p.cache.key : p.cache.value;
  const int bytes = RowBytes(p.cache.type, threadIdx.x < kSpan ? p.head_size : p.value_head_size);
  // Enough to bridge the gap between two kernels, but a short call's own first reads must not queue behind it.
  const int spans = stages == kMaxStages && keys - begin > 16 * job.tiling.splits * kSpan ? 4 : 2;
  int key = FirstSpanFrom(job.tiling, place.split, begin) * kSpan + threadIdx.x % kSpan;
#pragma unroll 1
  for (int i = 0; i < spans && key < keys; ++i, key += job.tiling.splits * kSpan) {
    const char* row = view.Row(place.entry, kv_head, key);
#pragma unroll
    for (int byte = 0; byte < Shape::kKeyPitch; byte += 128) {
      if (byte < bytes) PrefetchToL2(row + byte);
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kResident) Attention(const OA_GRID_CONSTANT Arguments arguments) {
  const Job& job = arguments.job;
  const int first_channel = blockIdx.x % Shape::kValueSlices * Shape::kValueChannels;
  const ItemPlace place = PlaceItem(job.tiling, blockIdx.x / Shape::kValueSlices);
  if (threadIdx.x == 0) reinterpret_cast<SpanTable*>(SharedMemory() + kTileBytes)->faulty = 0;
  __syncthreads();
  const int kv_head = place.first_head / job.by_group;
  if constexpr (!Shape::kWide) Prefetch<Shape>(job, place, kv_head, arguments.stages);
  // A wide block has no registers to spare for its tile.
  QueryTile own_tile;
  QueryTile& tile = Shape::kWide ? *reinterpret_cast<QueryTile*>(SharedMemory()) : own_tile;
  Block<Shape> block(arguments, tile, kv_head, first_channel);
  AwaitPreviousKernel();

  if (!Shape::kWide || threadIdx.x == 0) tile = FindTile(job, place);
  if (Shape::kWide) __syncthreads();
  if (tile.rows > 0 && first_channel < job.problem.value_head_size) block.Run();
}

template <class Shape>
void LaunchShape(const Job& job, const Queue& queue) {
  const Fit fit =
      Shape::Fitting(job.problem, queue.device, job.tiling.rows, job.tiling.Items() <= queue.device.multiprocessors);
  Launch(Attention<Shape>, queue, {job.tiling.Items() * Shape::kValueSlices, kThreads, fit.shared_bytes},
         Arguments{job, fit.row_warps, fit.stages});
}

template <class Shape>
AttentionKernel KernelOf(const Job& job, const Device& device, int64_t rows) {
  const Fit fit = Shape::Fitting(job.problem, device, rows, /*alone=*/false);
  if (fit.resident == 0) return {};
  return {LaunchShape<Shape>,
          Shape::Rows(fit.row_warps),
          fit.resident,
          /*persistent=*/false,
          /*can_append=*/!Shape::kWide,
          /*streams_alone=*/!Shape::kWide && fit.row_warps == 1 && Shape::kStageKeys == kSpan &&
              Shape::kStageBytes >= 32 << 10};
}

template <class T, Storage kStorage, int kChannels>
AttentionKernel ChooseWidth(const Job& job, const Device& device, int64_t rows) {
  if constexpr (kStorage == Storage::kPlain && kChannels * sizeof(T) <= 512) {
    const AttentionKernel wide = KernelOf<Shape<T, kStorage, kChannels, true>>(job, device, rows);
    if (rows > 64 && wide.launch) return wide;
  }
  return KernelOf<Shape<T, kStorage, kChannels, false>>(job, device, rows);
}

// Heads are padded with zeros to the next size listed here, in shared memory only.
template <class T, Storage kStorage>
AttentionKernel Choose(const Job& job, const Device& device, int64_t rows) {
  const int channels = Max(job.problem.head_size, job.problem.value_head_size);
  if (channels <= 64) return ChooseWidth<T, kStorage, 64>(job, device, rows);
  if (channels <= 128) return ChooseWidth<T, kStorage, 128>(job, device, rows);
  if (channels <= 256) return ChooseWidth<T, kStorage, 256>(job, device, rows);
  if constexpr (kStorage == Storage::kPlain && sizeof(T) == 2) return ChooseWidth<T, kStorage, 512>(job, device, rows);
  return {};
}

}  // namespace oa::gpu::sm80
