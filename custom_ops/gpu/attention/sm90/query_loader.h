// The two warps of the Hopper kernel that load the next work item's queries, then rotate them in shared memory.
// A lane looks after whole rows: with so few warps, only independent work within a lane hides latency.
#pragma once

#include "gpu/attention/sm90/pipeline.h"
#include "gpu/common/token_rows.h"

namespace oa::gpu::sm90 {

// These warps keep up only with the plainest rotation, and only while the consumers have another buffer to work on.
// Otherwise a pass of its own over Q costs less.
template <class Shape>
bool RotatesQueries(const Job& job) {
  return Shape::kQueryBuffers > 1 && job.whole_rotation && !job.problem.query_norm.weight;
}

// Copies the 32 rows from `first_row`. Each lane knows where one of them lies; null asks for zeros.
template <class Shape>
OA_DEVICE void CopyRows(const Job& job, const void* own_row, int first_row, char* buffer) {
  constexpr int kLanes = LanesPerRow(Shape::kKeyChannels);
  const int lane = threadIdx.x % 32;
  const auto copy = [&](int step, int alignment) {
    const int row = step + lane / kLanes;
    const auto* from = reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<uintptr_t>(own_row), row));
#pragma unroll
    for (int first = 0; first < Shape::kKeyChannels; first += kLanes * kChunk) {
      const int channel = first + lane % kLanes * kChunk, bytes = 2 * (job.problem.head_size - channel);
      if (channel >= Shape::kKeyChannels) return;
      CopyPadded(buffer + SwizzledOffset(Shape::kRows, first_row + row, channel), from + 2 * channel, from ? bytes : 0,
                 alignment);
    }
  };
  if (OA_RARELY(job.query_alignment < 16)) {
#pragma unroll 1
    for (int step = 0; step < 32; step += 32 / kLanes) copy(step, job.query_alignment);
  } else {
#pragma unroll 8
    for (int step = 0; step < 32; step += 32 / kLanes) copy(step, 16);
  }
}

// In place, two chunks at a time, which hold eight whole pairs. Their tables are asked for a step ahead.
template <class T, int kRows, bool kInterleaved>
OA_DEVICE void RotateRow(const Rotation& rotation, int64_t table_row, char* buffer, int row) {
  using Table = VectorOf<T, kChunk>;
  const auto at = [&](int channel) { return reinterpret_cast<T*>(buffer + SwizzledOffset(kRows, row, channel)); };
  if (table_row < 0) {
    *at(0) = FromFloat<T>(NAN);
    return;
  }
  const T* cos = static_cast<const T*>(rotation.cos) + table_row * rotation.row_stride;
  const T* sin = static_cast<const T*>(rotation.sin) + table_row * rotation.row_stride;
  const int half = rotation.width / 2;
  Table next_cos = Table::Load(cos), next_sin = Table::Load(sin);
#pragma unroll 1
  for (int pair = 0; pair < half; pair += kChunk) {
    const int channel = rotation.first_channel + (kInterleaved ? 2 * pair : pair);
    T* const x_at = at(channel);
    T* const y_at = at(channel + (kInterleaved ? kChunk : half));
    Chunk x = LoadChunk(x_at, kChunk, true), y = LoadChunk(y_at, kChunk, true);
    const Table c = next_cos, s = next_sin;
    if (const int next = pair + kChunk; next < half)
      next_cos = Table::Load(cos + next), next_sin = Table::Load(sin + next);
    TurnChunks<kInterleaved>(x, y, c, s);
    StoreChunk(x_at, kChunk, true, x);
    StoreChunk(y_at, kChunk, true, y);
  }
}

template <class Shape>
OA_DEVICE void LoadQueryTile(const Job& job, const QueryTile& tile, char* buffer) {
  using T = typename Shape::Data;
  constexpr int kRows = Shape::kRows;
  const AttentionProblem& p = job.problem;
  const int thread = threadIdx.x % kQueryLoaders;
#pragma unroll 1
  for (int index = thread; index < kRows; index += kQueryLoaders) {
    const TileRow row = tile.Row(job, index);
    CopyRows<Shape>(job, row.real ? tile.Query<T>(p, row) : nullptr, index - index % 32, buffer);
  }
  CommitCopies();
  AwaitCopies<0>();
  __syncwarp();
#pragma unroll 1
  for (int index = thread; Shape::kQueryBuffers > 1 && p.rotation.width && index < kRows; index += kQueryLoaders) {
    const TileRow row = tile.Row(job, index);
    if (!row.real) continue;
    const int64_t table_row = QueryTableRow(p, tile, row);
    p.rotation.interleaved ? RotateRow<T, kRows, true>(p.rotation, table_row, buffer, index)
                           : RotateRow<T, kRows, false>(p.rotation, table_row, buffer, index);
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
