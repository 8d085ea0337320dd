// The two products of decode tiles, on a row block: as many rows of each KV head as the registers hold sums for.
// The cache is read where it lies and converted in registers. Scores are [row, key].
#pragma once

#include "cpu/kernels/prefetch.h"

namespace oa::cpu::OA_ISA {

inline constexpr int kBlockRows = 4;
inline constexpr int kKeysPerStep = 4;

// The keys, or the vectors of channels, that go with a row block's rows. Their sums take half of the registers.
template <int Rows>
inline constexpr int kDecodeColumns = 4 * Rows <= kRegisters / 2 ? 4 : 2;

// dots[row][first + key] = queries[row] * keys[key], not yet summed across lanes.
template <class F, int Rows, int Keys>
OA_INLINE void DotBlock(const float* queries, int64_t stride, const char* const (&keys)[Keys], int64_t channels,
                        Lookahead& ahead, Vec (&dots)[Rows][kKeysPerStep], int first) {
  constexpr int kStep = 8 / Keys * kLanes;
  Vec sums[Rows][Keys] = {};
  const auto multiply = [&](int64_t channel, int k, Vec x, Vec y) OA_INLINE_LAMBDA {
    OA_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec query = Load(queries + r * stride + channel);
      AddProduct(sums[r][k], query, x);
      AddProduct(sums[r][k + 1], query, y);
    }
  };
  int64_t channel = 0;
  for (; channel + kStep <= channels; channel += kStep) {
    ahead.Advance<Keys * kStep * F::kBits / 8>();
    OA_UNROLL
    for (int i = 0; i < kStep; i += 2 * kLanes) {
      OA_UNROLL
      for (int k = 0; k < Keys; k += 2) {
        const TwoVectors x = ReadTwo<F>(keys[k] + BytesOf<F>(channel), i);
        const TwoVectors y = ReadTwo<F>(keys[k + 1] + BytesOf<F>(channel), i);
        multiply(channel + i, k, x.low, y.low);
        multiply(channel + i + kLanes, k, x.high, y.high);
      }
    }
  }
  for (; channel < channels; channel += kLanes) {
    ahead.Advance<Keys * kLanes * F::kBits / 8>();
    OA_UNROLL
    for (int k = 0; k < Keys; k += 2) {
      const int count = channels - channel;
      multiply(channel, k, Read<F>(keys[k], channel, count), Read<F>(keys[k + 1], channel, count));
    }
  }
  OA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    OA_UNROLL
    for (int k = 0; k < Keys; ++k) dots[r][first + k] = sums[r][k];
  }
}

// scores[row, key] = queries[row] . K[key]
template <class F, int Rows>
void DotKeys(const Job& job, const KeyTile& tile, int first_row, Lookahead& lookahead) {
  constexpr int kKeys = kDecodeColumns<Rows>;
  const int64_t channels = job.p.head_size, stride = job.query_stride(), count = tile.count;
  const int64_t rows = job.rows, head_rows = job.task.tile.rows, head_stride = job.p.cache.key.head_stride;
  Lookahead ahead = lookahead;  // a copy can stay in registers
  for (int64_t row = first_row, offset = 0; row < rows; row += head_rows, offset += head_stride) {
    const float* queries = job.memory.queries + row * stride;
    float* scores = job.memory.scores + row * kScoreStride;
    for (int64_t key = 0; key < count; key += kKeysPerStep) {
      Vec dots[Rows][kKeysPerStep], folded[4] = {};
      OA_UNROLL
      for (int first = 0; first < kKeysPerStep; first += kKeys) {
        const char* keys[kKeys];
        OA_UNROLL
        for (int k = 0; k < kKeys; ++k) keys[k] = tile.key[key + first + k] + offset;
        DotBlock<F>(queries, stride, keys, channels, ahead, dots, first);
      }
      OA_UNROLL
      for (int r = 0; r < Rows; ++r) folded[r] = FoldFour(dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
      StoreFolded<Rows>(folded, scores + key, kScoreStride);
    }
  }
  lookahead = ahead;
}

// values[row] += sum of weights[row, key] * V[key], for the vectors of channels that begin `offset` bytes into V's
// rows. A single vector may have only `channels`.
template <class F, int Rows, int Vectors>
OA_INLINE void AddValueColumns(const float* weights, const char* const* rows, int64_t count, int64_t offset,
                               int channels, Lookahead& ahead, float* values, int64_t stride) {
  constexpr int kBytes = Vectors * kLanes * F::kBits / 8,
                kKeysPerFetch = Min(CeilDiv(Lookahead::kRoundBytes, kBytes), kKeysPerStep);
  Vec sums[Rows][Vectors] = {};
  const auto add = [&](int64_t key) OA_INLINE_LAMBDA {
    const char* value = rows[key] + offset;
    Vec x[Vectors];
    if (Vectors % 2) x[Vectors - 1] = Read<F>(value, (Vectors - 1) * kLanes, channels);
    OA_UNROLL
    for (int v = 0; v + 1 < Vectors; v += 2) {
      const TwoVectors two = ReadTwo<F>(value, v * kLanes);
      x[v] = two.low, x[v + 1] = two.high;
    }
    OA_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec weight = Splat(weights[r * kScoreStride + key]);
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) AddProduct(sums[r][v], weight, x[v]);
    }
  };
  int64_t key = 0;
  for (; key + kKeysPerStep <= count; key += kKeysPerStep) {
    OA_UNROLL
    for (int k = 0; k < kKeysPerStep; ++k) {
      if (k % kKeysPerFetch == 0) ahead.Advance<kKeysPerFetch * kBytes>();
      add(key + k);
    }
  }
  for (; key < count; ++key) add(key);
  OA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* at = values + r * stride + v * kLanes;
      Store(at, Load(at) + sums[r][v]);
    }
  }
}

template <class F, int Rows>
void AddValues(const Job& job, const KeyTile& tile, int first_row, Lookahead& lookahead) {
  constexpr int kVectors = kDecodeColumns<Rows>;
  const int64_t channels = job.p.value_head_size, stride = job.value_stride(), count = tile.count;
  const int64_t rows = job.rows, head_rows = job.task.tile.rows, head_stride = job.p.cache.value.head_stride;
  Lookahead ahead = lookahead;
  for (int64_t row = first_row, offset = 0; row < rows; row += head_rows, offset += head_stride) {
    const float* weights = job.memory.scores + row * kScoreStride;
    float* values = job.memory.sums.values + row * stride;
    int64_t channel = 0;
    // Conversions delay the products, and eight sums leave no slack for that. Twelve are 4% faster on Zen 5 with AVX2.
    if constexpr (kVectors == 2 && F::kBits == 8 && !F::kDecodesTwo) {
      for (; channel + 3 * kLanes <= channels && channel + 4 * kLanes != channels; channel += 3 * kLanes) {
        AddValueColumns<F, Rows, 3>(weights, tile.value, count, offset + BytesOf<F>(channel), kLanes, ahead,
                                    values + channel, stride);
      }
    }
    for (; channel + kVectors * kLanes <= channels; channel += kVectors * kLanes) {
      AddValueColumns<F, Rows, kVectors>(weights, tile.value, count, offset + BytesOf<F>(channel), kLanes, ahead,
                                         values + channel, stride);
    }
    for (; channel < channels; channel += kLanes) {
      AddValueColumns<F, Rows, 1>(weights, tile.value, count, offset + BytesOf<F>(channel), channels - channel, ahead,
                                  values + channel, stride);
    }
  }
  lookahead = ahead;
}

// Multiplies the row block that begins at `first_row` of each of the task's KV heads.
using RowBlockKernel = void (*)(const Job& job, const KeyTile& tile, int first_row, Lookahead& ahead);

struct RowBlockKernels {
  RowBlockKernel dot_keys, add_values;
};

template <int Rows = kBlockRows>
RowBlockKernels ChooseRowBlockKernels(DataType type, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return ChooseRowBlockKernels<Rows - 1>(type, rows);
  }
  return WithFormat(type, [](auto format) {
    return RowBlockKernels{DotKeys<decltype(format), Rows>, AddValues<decltype(format), Rows>};
  });
}

}  // namespace oa::cpu::OA_ISA
