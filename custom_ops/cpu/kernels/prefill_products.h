// The matrix product of prefill tiles, in float32 or on pairs of bfloat16, and how its operands are packed.
#pragma once

#include "cpu/kernels/job.h"

namespace oa::cpu::OA_ISA {

// An arithmetic works on 32-bit words, each of which holds `kPerWord` terms of a sum.
struct FloatArithmetic {
  static constexpr int kPerWord = 1;

  static OA_INLINE Vec Accumulate(Vec a, Vec b, Vec sum) { return MulAdd(a, b, sum); }
  static OA_INLINE void PackQuery(float*, int) {}

  // Takes the weights of two keys, and returns `sum` with both added.
  static OA_INLINE Vec StoreWeights(float* to, int stride, Vec first, Vec second, Vec sum) {
    Store(to, first);
    Store(to + stride, second);
    return sum + (first + second);
  }

  static void PackKeys(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(channels);
    WithFormat(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; ++row, to += stride) {
        const char* from = rows[row];
        ForEachVector(channels,
                      [&](int i, int n) OA_INLINE_LAMBDA { Store(to + i, Read<decltype(format)>(from, i, n)); });
      }
    });
  }

  static OA_INLINE void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    PackKeys(type, rows, count, channels, to);
  }
};

#ifdef OA_SIMD_AVX512
// For a bfloat16 cache. Queries and weights are rounded to bfloat16, as on a GPU's tensor cores; sums stay float32.
struct PairArithmetic {
  static constexpr int kPerWord = 2;

  static OA_INLINE Vec Accumulate(Vec a, Vec b, Vec sum) { return MulAddPairs(a, b, sum); }

  static OA_INLINE void PackQuery(float* row, int channels) {
    for (int i = 0; i < channels; i += kLanes) Write<BFloat16>(row, i, Load(row + i));
  }

  // The sum is of the rounded weights, so that they still add up to one.
  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Vec pairs = Vec((Words(first) + 0x8000) >> 16 | ((Words(second) + 0x8000) & 0xffff0000));
    Store(to, pairs);
    return MulAddPairs(pairs, Vec(Words{} + 0x3f803f80), sum);
  }

  // A word holds two channels of a key, as the cache does.
  static void PackKeys(DataType, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(CeilDiv(channels, 2)), bytes = 2 * channels;
    for (int row = 0; row < count; ++row, to += stride) {
      for (int i = 0; i < bytes; i += sizeof(Vec)) {
        Store(to + i / sizeof(float), LoadFewBytes(rows[row] + i, Min<int>(bytes - i, sizeof(Vec))));
      }
    }
  }

  // A word holds one channel of two keys.
  static void PackValues(DataType, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(channels);
    for (int row = 0; row < count; row += 2, to += stride) {
      const char *first = rows[row], *second = rows[row + 1];
      ForEachVector(channels, [&](int i, int n) OA_INLINE_LAMBDA {
        Store(to + i, Words(Read<BFloat16>(first, i, n)) >> 16 | Words(Read<BFloat16>(second, i, n)));
      });
    }
  }
};
#endif

// out[column, row] = sum over k of panel[k, row] * scalars[k, column], where rows lie along the lanes.
// For Q K^T, k is a channel and a column is a key. For P V it is the other way round.
struct Product {
  const float* panel;
  const float* scalars;
  int depth;
  int64_t depth_stride, column_stride;  // in `scalars`
  int columns;                          // even
};

// As many columns as leave registers for one row of the panel and a scalar.
template <int Vectors>
inline constexpr int kBlockColumns = Min((kRegisters - 1 - Vectors) / Vectors, 8) / 2 * 2;

// Not inlined: the loop needs nearly every register, and lost a tenth of its speed to its caller's variables.
template <class Arithmetic, int Vectors, int Columns, class Finish>
__attribute__((noinline)) void MultiplyBlock(const Product& product, int first, Finish finish) {
  const float* panel = product.panel;
  const float* scalars = product.scalars + first * product.column_stride;
  Vec sums[Columns][Vectors] = {};
  int k = product.depth;
  do {
    Vec rows[Vectors];
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) rows[v] = InRegister(Load(panel + v * kLanes));
    OA_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Vec scalar = Splat(scalars[c * product.column_stride]);
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[c][v] = Arithmetic::Accumulate(rows[v], scalar, sums[c][v]);
    }
    panel += Vectors * kLanes;
    scalars += product.depth_stride;
  } while (--k);
  OA_UNROLL
  for (int c = 0; c < Columns; ++c) {
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) finish(((first + c) * Vectors + v) * kLanes, v, sums[c][v]);
  }
}

// Calls finish(offset in out, vector of the panel, sum) for every vector of the result.
// Between blocks it calls fetch(), which is where prefetches are spread.
template <class Arithmetic, int Vectors, class Fetch, class Finish>
OA_INLINE void Multiply(const Product& product, Fetch fetch, Finish finish) {
  constexpr int kColumns = kBlockColumns<Vectors>;
  int column = 0;
  // Two blocks of four keep more sums in flight than one of six and one of two.
  for (int left; (left = product.columns - column) >= kColumns && (kColumns != 6 || left != 8); column += kColumns) {
    fetch();
    MultiplyBlock<Arithmetic, Vectors, kColumns>(product, column, finish);
  }
  for (; column + 4 <= product.columns; column += 4) {
    fetch();
    MultiplyBlock<Arithmetic, Vectors, 4>(product, column, finish);
  }
  if (column < product.columns) MultiplyBlock<Arithmetic, Vectors, 2>(product, column, finish);
}

}  // namespace oa::cpu::OA_ISA
