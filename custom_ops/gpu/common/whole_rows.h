// What token_rows.h does, for rows of whole aligned chunks that keep their type, with a quarter of the instructions.
// A lane holds two chunks of a row, which hold eight whole pairs, and it takes several heads of a token at once.
#pragma once

#include "gpu/common/token_rows.h"

namespace oa::gpu {

template <class T>
inline constexpr int kHeadsAtOnce = 8 / sizeof(T);

// Heads that follow each other. Strides count elements.
template <class T>
struct WholeRows {
  const T* from;
  T* to;
  int64_t to_stride;
  int channels;
  int count;  // at most kHeadsAtOnce; 0 for a lane that has none
};

// The first channels of a lane's two chunks. The rotated ones come first.
struct ChunkPair {
  OA_DEVICE ChunkPair(int first_rotated, int width, int channels, int lane) : rotated(2 * kChunk * lane < width) {
    const int at = kChunk * lane - width / 2, rest = channels - width, half = RoundUp(rest / 2, kChunk);
    const auto unrotated = [&](int i) { return at >= half ? channels : i < first_rotated ? i : i + width; };
    channel[0] = rotated ? first_rotated + kChunk * lane : unrotated(at);
    channel[1] = rotated ? channel[0] + width / 2 : unrotated(at + half);
  }

  bool rotated;
  int channel[2];  // past the row if the lane has no such chunk
};

// The columns of a table row for a lane's eight pairs.
template <class T>
OA_DEVICE Chunk LoadTable(const Rotation& rotation, const void* table, int64_t table_row, int lane) {
  using Part = VectorOf<T, kChunk / 2>;
  const T* row = static_cast<const T*>(table) + table_row * rotation.row_stride;
  const int first = rotation.interleaved ? kChunk / 2 * lane : kChunk * lane;
  const Part low = Part::Load(row + first),
             high = Part::Load(row + first + (rotation.interleaved ? rotation.width / 4 : kChunk / 2));
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) chunk.values[i] = low[i], chunk.values[kChunk / 2 + i] = high[i];
  return chunk;
}

// Every lane of a wave must call this. `weights` may be null, and `width` 0. A negative `table_row` gives NaN.
template <class T>
OA_DEVICE void MoveWholeRows(const WholeRows<T>& rows, const T* weights, float epsilon, const Rotation& rotation,
                             int width, int64_t table_row, RowLanes lanes) {
  using Packed = VectorOf<T, kChunk>;
  const ChunkPair own(rotation.first_channel, width, rows.channels, lanes.index);
  const auto holds = [&](int head, int j) { return head < rows.count && own.channel[j] < rows.channels; };
  Packed data[kHeadsAtOnce<T>][2] = {}, own_weights[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kHeadsAtOnce<T>; ++i) {
    if (holds(i / 2, i % 2)) data[i / 2][i % 2] = Packed::Load(rows.from + i / 2 * rows.channels + own.channel[i % 2]);
  }
  const bool rotates = own.rotated && rows.count && table_row >= 0;
  Chunk cos = {}, sin = {};
  if (rotates) {
    cos = LoadTable<T>(rotation, rotation.cos, table_row, lanes.index);
    sin = LoadTable<T>(rotation, rotation.sin, table_row, lanes.index);
  }
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if (weights && holds(0, j)) own_weights[j] = Packed::Load(weights + own.channel[j]);
  }

#pragma unroll
  for (int head = 0; head < kHeadsAtOnce<T>; ++head) {
    if (weights || width) {
      Chunk chunks[2];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) chunks[i % 2].values[i / 2] = data[head][i % 2][i / 2];
      if (weights) {
#pragma unroll
        for (int i = 0; i < 2 * kChunk; ++i) squares += chunks[i % 2].values[i / 2] * chunks[i % 2].values[i / 2];
        const float factor = NormFactor(SumOverLanes(squares, lanes.count), rows.channels, epsilon);
#pragma unroll
        for (int i = 0; i < 2 * kChunk; ++i) chunks[i % 2].values[i / 2] *= factor * own_weights[i % 2][i / 2];
      }
      if (rotates) {
        rotation.interleaved ? TurnChunks<true>(chunks[0], chunks[1], cos.values, sin.values)
                             : TurnChunks<false>(chunks[0], chunks[1], cos.values, sin.values);
      }
      if (table_row < 0) chunks[0].values[0] = NAN;
      data[head][0] = ToVector<T>(chunks[0].values), data[head][1] = ToVector<T>(chunks[1].values);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (holds(head, j)) data[head][j].Store(rows.to + head * rows.to_stride + own.channel[j]);
    }
  }
}

}  // namespace oa::gpu
