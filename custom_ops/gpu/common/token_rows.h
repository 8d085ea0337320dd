// Norm, rotation, quantising and the cache write, in one pass over a head's row. A group of lanes shares a row,
// a chunk of channels each. Every lane of a wave must make these calls, with `active` false if it has no row.
#pragma once

#include "gpu/common/quantised.h"
#include "gpu/common/query_tile.h"

namespace oa::gpu {

struct RowLanes {
  int count;  // a power of two, within a wave
  int index;
};

OA_SHARED constexpr int LanesPerRow(int channels) {
  int lanes = 1;
  while (lanes < 32 && lanes * kChunk < channels) lanes *= 2;
  return lanes;
}

template <class T>
struct GlobalRow {
  const T* data;
  int channels;  // 0: reads as zeros
  bool whole;

  OA_DEVICE Chunk Load(int channel) const { return LoadChunk(data + channel, channels - channel, whole); }
  OA_DEVICE float At(int channel) const { return ToFloat(data[channel]); }
};

OA_DEVICE float NormFactor(float squares, int channels, float epsilon) {
  return rsqrtf(__fdividef(squares, channels) + epsilon);
}

template <class T>
struct NormedRow {
  GlobalRow<T> row, weight;
  float factor;

  OA_DEVICE Chunk Load(int channel) const {
    Chunk chunk = row.Load(channel);
    if (!weight.data) return chunk;
    const Chunk weights = weight.Load(channel);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] *= factor * weights.values[i];
    return chunk;
  }

  OA_DEVICE float At(int channel) const { return row.At(channel) * (weight.data ? factor * weight.At(channel) : 1); }
};

template <class T>
OA_DEVICE NormedRow<T> Normed(const Job& job, const Norm& norm, const GlobalRow<T>& source, bool active,
                              RowLanes lanes) {
  const int channels = job.problem.head_size;
  NormedRow<T> row = {source, {static_cast<const T*>(norm.weight), channels, job.whole_inputs}, 1};
  if (!norm.weight) return row;
  float squares = 0;
#pragma unroll 1
  for (int channel = lanes.index * kChunk; active && channel < channels; channel += lanes.count * kChunk) {
    const Chunk chunk = source.Load(channel);
#pragma unroll
    for (float value : chunk.values) squares += value * value;
  }
  row.factor = NormFactor(SumOverLanes(squares, lanes.count), channels, norm.epsilon);
  return row;
}

OA_DEVICE void Turn(float& x, float& y, float cos, float sin) {
  const float turned_x = x * cos - y * sin;
  y = y * cos + x * sin;
  x = turned_x;
}

// Two chunks that hold eight whole pairs: one member of each, or if interleaved, four pairs each.
template <bool kInterleaved, class Table>
OA_DEVICE void TurnChunks(Chunk& x, Chunk& y, const Table& cos, const Table& sin) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float* neighbours = (i < kChunk / 2 ? x : y).values + 2 * i % kChunk;
    Turn(kInterleaved ? neighbours[0] : x.values[i], kInterleaved ? neighbours[1] : y.values[i], cos[i], sin[i]);
  }
}

// The chunk is rotated throughout, and so is its partner. `at` counts from the first rotated channel.
template <class T>
OA_DEVICE void RotateWholeChunk(const Rotation& rotation, const T* cos, const T* sin, const NormedRow<T>& row, int at,
                                Chunk& x) {
  if (rotation.interleaved) {
    const auto c = VectorOf<T, kChunk / 2>::Load(cos + at / 2), s = VectorOf<T, kChunk / 2>::Load(sin + at / 2);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) Turn(x.values[2 * i], x.values[2 * i + 1], c[i], s[i]);
    return;
  }
  const int half = rotation.width / 2, pair = at < half ? at : at - half;
  const auto c = VectorOf<T, kChunk>::Load(cos + pair), s = VectorOf<T, kChunk>::Load(sin + pair);
  const Chunk y = row.Load(rotation.first_channel + (at < half ? at + half : pair));
  const float sign = at < half ? -1 : 1;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) x.values[i] = x.values[i] * c[i] + sign * y.values[i] * s[i];
}

template <class T>
OA_DEVICE void RotateChannels(const Rotation& rotation, const T* cos, const T* sin, const NormedRow<T>& row, int first,
                              Chunk& x) {
  const int half = rotation.width / 2;
  // Not unrolled, to keep this rare path small: the chunk shifts along, so that its indices stay constant.
#pragma unroll 1
  for (int at = first; at < first + kChunk; ++at) {
    float value = x.values[0];
    if (at >= 0 && at < rotation.width) {
      const bool second = rotation.interleaved ? at % 2 : at >= half;
      const int distance = rotation.interleaved ? 1 : half, pair = rotation.interleaved ? at / 2 : at - second * half;
      const float partner = row.At(rotation.first_channel + (second ? at - distance : at + distance));
      value = value * ToFloat(cos[pair]) + (second ? partner : -partner) * ToFloat(sin[pair]);
    }
#pragma unroll
    for (int i = 0; i + 1 < kChunk; ++i) x.values[i] = x.values[i + 1];
    x.values[kChunk - 1] = value;
  }
}

// Calls store(channel, chunk) for the chunks of [0, `channels`) of a query or key, normed and rotated; zeros if the
// lane is not active, and NaN if `table_row` is negative.
template <class T, class Store>
OA_DEVICE void TransformRow(const Job& job, const Norm& norm, const GlobalRow<T>& source, bool active,
                            int64_t table_row, RowLanes lanes, int channels, Store store) {
  const AttentionProblem& p = job.problem;
  const auto row = Normed<T>(job, norm, source, active, lanes);
  const Rotation& rotation = p.rotation;
  const T* cos = static_cast<const T*>(rotation.cos) + table_row * rotation.row_stride;
  const T* sin = static_cast<const T*>(rotation.sin) + table_row * rotation.row_stride;
#pragma unroll 1
  for (int base = 0; base < channels; base += lanes.count * kChunk) {
    const int channel = base + lanes.index * kChunk, at = channel - rotation.first_channel;
    Chunk chunk = {};
    if (active && channel < p.head_size) {
      chunk = row.Load(channel);
      if (table_row < 0) {
        chunk.values[0] = NAN;
      } else if (at >= 0 && at < rotation.width) {
        if (!OA_RARELY(!job.whole_rotation)) {
          RotateWholeChunk(rotation, cos, sin, row, at, chunk);
        } else {
          RotateChannels(rotation, cos, sin, row, at, chunk);
        }
      }
    }

    if (channel < channels) store(channel, chunk);
  }
}

OA_DEVICE int64_t QueryTableRow(const AttentionProblem& p, const QueryTile& tile, const TileRow& row) {
  if (!row.real || !p.rotation.width) return 0;
  return p.rotation.Row(tile.entry, tile.Token(row), tile.sequence.query_position + row.query);
}

// Reads a row of the tile from global memory.
template <class T, class Store>
OA_DEVICE void TransformQuery(const Job& job, const QueryTile& tile, int index, RowLanes lanes, int channels,
                              Store store) {
  const AttentionProblem& p = job.problem;
  const TileRow row = tile.Row(job, index);
  TransformRow<T>(job, p.query_norm, GlobalRow<T>{tile.Query<T>(p, row), p.head_size, job.whole_inputs}, row.real,
                  QueryTableRow(p, tile, row), lanes, channels, store);
}

// `kQuantised` only leaves out code: false promises a cache of the data type.
template <class T, bool kQuantised>
OA_DEVICE void StoreInCache(const Job& job, char* row, const QuantScale& scale, int head, int channel, int channels,
                            const Chunk& chunk) {
  if (kQuantised && job.problem.cache.type != job.problem.type) {
    return StoreQuantised(job, row, channel, channels, LoadScales(scale, head, channel, channels), chunk);
  }
  StoreChunk(reinterpret_cast<T*>(row) + channel, channels - channel, job.whole_cache, chunk);
}

// Where a new key and its value come from, and where they go.
struct NewToken {
  int entry;
  int token;  // in the inputs
  CacheSlot slot;
  int64_t table_row;
};

// Of new key number `token` of an entry.
OA_DEVICE NewToken PlaceToken(const AttentionProblem& p, const Sequence& s, int entry, int token, bool active) {
  if (!active) return {entry, 0, {-1, 0}, 0};
  return {entry, s.first_token + token, FindNewSlot(p.cache, s, entry, token), KeyTableRow(p, s, entry, token)};
}

template <class T, bool kQuantised>
OA_DEVICE void AppendToken(const Job& job, const NewToken& token, int head, bool active, RowLanes lanes) {
  const AttentionProblem& p = job.problem;
  const CacheSlot slot = token.slot;
  active &= slot.block >= 0;
  const auto input = [&](const InputView& view, int channels) {
    return GlobalRow<T>{static_cast<const T*>(view.data) + view.Offset(token.entry, token.token, head),
                        active ? channels : 0, job.whole_inputs};
  };
  const GlobalRow<T> values = input(p.value, p.value_head_size);
  // In flight while the key is worked on; a cache of the data type takes it as it is.
  const int own_channel = lanes.index * kChunk;
  const bool forwards = !kQuantised && job.whole_inputs && job.whole_cache && own_channel < values.channels;
  VectorOf<T, kChunk> value;
  if (forwards) value = VectorOf<T, kChunk>::Load(values.data + own_channel);

  TransformRow<T>(job, p.key_norm, input(p.key, p.head_size), active, token.table_row, lanes, p.head_size,
                  [&](int channel, const Chunk& chunk) {
                    if (!active) return;
                    StoreInCache<T, kQuantised>(job, p.cache.key.Row(slot.block, head, slot.row), p.cache.key_scale,
                                                head, channel, p.head_size, chunk);
                  });
  char* value_row = p.cache.value.Row(slot.block, head, slot.row);
  if (forwards) value.Store(reinterpret_cast<T*>(value_row) + own_channel);
  const int stride = lanes.count * kChunk;
#pragma unroll 1
  for (int channel = own_channel + forwards * stride; channel < values.channels; channel += stride) {
    StoreInCache<T, kQuantised>(job, value_row, p.cache.value_scale, head, channel, values.channels,
                                values.Load(channel));
  }
}

}  // namespace oa::gpu
