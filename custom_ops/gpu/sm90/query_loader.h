// The two warps of the Hopper kernel that load the next work item's queries, then norm and rotate them in shared
// memory. A lane looks after whole rows: with so few warps, only independent work within a lane hides latency.
#pragma once

#include "gpu/sm90/pipeline.h"
#include "gpu/token_rows.h"

namespace oa::gpu::sm90 {

template <class T>
struct SwizzledRow {
  char* tile;
  int row;

  OA_DEVICE T* Address(int channel) const { return reinterpret_cast<T*>(tile + SwizzledOffset(kRows, row, channel)); }
  OA_DEVICE Chunk Load(int channel) const { return LoadChunk(Address(channel), kChunk, true); }
  OA_DEVICE float At(int channel) const { return ToFloat(*Address(channel)); }
  OA_DEVICE void Store(int channel, const Chunk& chunk) const { StoreChunk(Address(channel), kChunk, true, chunk); }
  OA_DEVICE void Set(int channel, float value) const { *Address(channel) = FromFloat<T>(value); }
};

// Copies the 32 rows from `first_row`. Each lane knows where one of them lies; null asks for zeros.
template <class Shape>
OA_DEVICE void CopyRows(const Job& job, const void* own_row, int first_row, char* buffer) {
  constexpr int kLanes = LanesPerRow(Shape::kKeyChannels);
  const int lane = threadIdx.x % 32, channel = lane % kLanes * kChunk, bytes = 2 * (job.problem.head_size - channel);
  const auto copy = [&](int step, int alignment) {
    const int row = step + lane / kLanes;
    const auto* from = reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<uintptr_t>(own_row), row));
    if (channel >= Shape::kKeyChannels) return;
    CopyPadded(buffer + SwizzledOffset(kRows, first_row + row, channel), from + 2 * channel, from ? bytes : 0,
               alignment);
  };
  if (OA_RARELY(job.query_alignment < 16)) {
#pragma unroll 1
    for (int step = 0; step < 32; step += 32 / kLanes) copy(step, job.query_alignment);
  } else {
#pragma unroll 8
    for (int step = 0; step < 32; step += 32 / kLanes) copy(step, 16);
  }
}

// What TransformRow does with many lanes, by one lane and in place, so both members of a pair are read first.
template <class T>
OA_DEVICE void TransformInPlace(const Job& job, const SwizzledRow<T>& stored, int64_t table_row) {
  const AttentionProblem& p = job.problem;
  const Rotation& rotation = p.rotation;
  if (table_row < 0) return stored.Set(0, NAN);
  const auto row = Normed<T>(job, p.query_norm, stored, true, {1, 0});
  const T* cos = static_cast<const T*>(rotation.cos) + table_row * rotation.row_stride;
  const T* sin = static_cast<const T*>(rotation.sin) + table_row * rotation.row_stride;
  const int first = rotation.first_channel, half = rotation.width / 2;

  if (job.whole_rotation && !rotation.interleaved) {
#pragma unroll 1
    for (int pair = 0; pair < half; pair += kChunk) {
      const auto c = VectorOf<T, kChunk>::Load(cos + pair), s = VectorOf<T, kChunk>::Load(sin + pair);
      Chunk x = row.Load(first + pair), y = row.Load(first + half + pair);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) Turn(x.values[i], y.values[i], c[i], s[i]);
      stored.Store(first + pair, x);
      stored.Store(first + half + pair, y);
    }
  } else if (job.whole_rotation) {
#pragma unroll 1
    for (int at = 0; at < rotation.width; at += kChunk) {
      Chunk x = row.Load(first + at);
      RotateInterleavedChunk(cos, sin, at, x);
      stored.Store(first + at, x);
    }
  } else {
#pragma unroll 1
    for (int pair = 0; pair < half; ++pair) {
      const int x_at = first + (rotation.interleaved ? 2 * pair : pair),
                y_at = x_at + (rotation.interleaved ? 1 : half);
      float x = row.At(x_at), y = row.At(y_at);
      Turn(x, y, ToFloat(cos[pair]), ToFloat(sin[pair]));
      stored.Set(x_at, x);
      stored.Set(y_at, y);
    }
  }
  if (!p.query_norm.weight) return;
  const int step = rotation.width % kChunk ? 1 : kChunk;
#pragma unroll 1
  for (int i = 0; i < p.head_size - rotation.width; i += step) {
    const int channel = i < first ? i : i + rotation.width;
    step == 1 ? stored.Set(channel, row.At(channel)) : stored.Store(channel, row.Load(channel));
  }
}

template <class Shape>
OA_DEVICE void LoadQueryTile(const Job& job, const QueryTile& tile, char* buffer) {
  using T = typename Shape::Data;
  const AttentionProblem& p = job.problem;
  const int thread = threadIdx.x % kQueryLoaders;
#pragma unroll 1
  for (int index = thread; index < kRows; index += kQueryLoaders) {
    const TileRow row = tile.Row(job, index);
    CopyRows<Shape>(job, row.real ? tile.Query<T>(p, row) : nullptr, index - index % 32, buffer);
    const int64_t first = Max<int64_t>(QueryTableRow(p, tile, row), 0) * p.rotation.row_stride;
    for (int pair = 0; pair < p.rotation.width / 2; pair += 16) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(p.rotation.cos) + first + pair));
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(p.rotation.sin) + first + pair));
    }
  }
  CommitCopies();
  AwaitCopies<0>();
  __syncwarp();
#pragma unroll 1
  for (int index = thread; TransformsQueries(p) && index < kRows; index += kQueryLoaders) {
    const TileRow row = tile.Row(job, index);
    if (row.real) TransformInPlace(job, SwizzledRow<T>{buffer, index}, QueryTableRow(p, tile, row));
  }
}

template <class Shape>
OA_DEVICE void LoadQueries(const Job& job, Shared<Shape>& shared) {
  for (unsigned item = 0;; ++item) {
    shared.announced[item % kItemRing].Await(item / kItemRing);
    const QueryTile& tile = shared.items[item % kItemRing];
    const bool last = tile.rows <= 0;

    shared.queries.AwaitEmpty(item);
    if (!last) LoadQueryTile<Shape>(job, tile, shared.query_data[shared.queries.Slot(item)]);
    FenceForAsyncReads();
    shared.queries.Full(item).Arrive();
    if (last) return;
  }
}

}  // namespace oa::gpu::sm90
