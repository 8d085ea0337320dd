// The matrix product of prefill tiles, in float32 or on pairs of bfloat16, and how its operands are packed.
#pragma once

#include "cpu/kernels/job.h"

namespace oa::cpu::OA_ISA {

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

// What the arithmetics that multiply in vector registers share.
template <class Self>
struct OnVectors {
  struct Scope {};                    // what a thread holds while it multiplies
  static constexpr int kKeyStep = 2;  // a panel's keys start at a multiple of this
  // A panel's scores stay in L1, and blocks of six or eight keys divide it. On Zen 5, 64 and 128 are no faster.
  static constexpr int kTileKeys = 96;

  template <int Vectors>
  static OA_INLINE Product ValueProduct(float* weights, const float* values, int first_key, int keys, int channels) {
    const int stride = PackedStride(channels);
    return {
        weights, values + first_key / Self::kPerWord * stride, keys / Self::kPerWord, stride, 1, RoundUp(channels, 2)};
  }

  template <int Vectors, class Fetch, class Finish>
  static OA_INLINE void Multiply(const Product& product, Fetch fetch, Finish finish) {
    OA_ISA::Multiply<Self, Vectors>(product, fetch, finish);
  }
};

// An arithmetic works on 32-bit words, each of which holds `kPerWord` terms of a sum.
struct FloatArithmetic : OnVectors<FloatArithmetic> {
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

// Operands as pairs of bfloat16, from a cache of that type or of float32. Queries and weights are rounded too, as on a
// GPU's tensor cores. Sums stay float32, and add up the rounded weights, so that those still make one.
struct PackedPairs {
  static constexpr int kPerWord = 2;

  template <class Use>
  static OA_INLINE void WithPairSource(DataType type, Use use) {
    type == DataType::kFloat32 ? use(Float32{}) : use(BFloat16{});
  }

  // Of weights, which are never near the largest float.
  static OA_INLINE Words RoundToPairs(Vec first, Vec second) {
    return (Words(first) + 0x8000) >> 16 | ((Words(second) + 0x8000) & 0xffff0000);
  }

  // One vector of channels of two rows.
  template <class F>
  static OA_INLINE Words ReadPairs(const char* const* rows, int channel, int count) {
    const auto read = [&](int row) OA_INLINE_LAMBDA {
      const Vec x = Read<F>(rows[row], channel, count);
      return F::kBits == 16 ? Words(x) : BFloat16::Round(x) & 0xffff0000;
    };
    return read(0) >> 16 | read(1);
  }

  // `from` may be `to`, which gets zeros up to a whole vector of words.
  template <class F>
  static OA_INLINE void PackRow(const void* from, int channels, float* to) {
    for (int i = 0; i < channels; i += 2 * kLanes) {
      if (F::kBits == 16 && i + 2 * kLanes <= channels) {
        Store(to + i / 2, Load(static_cast<const char*>(from) + 2 * i));
        continue;
      }
      const Vec low = Read<F>(from, i, channels - i),
                high = i + kLanes < channels ? Read<F>(from, i + kLanes, channels - i - kLanes) : Vec{};
      Write<BFloat16>(to, i, low);
      Write<BFloat16>(to, i + kLanes, high);
    }
  }

  static OA_INLINE void PackQuery(float* row, int channels) { PackRow<Float32>(row, channels, row); }

  // A word holds two channels of a key.
  static void PackKeys(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(CeilDiv(channels, 2));
    WithPairSource(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; ++row) PackRow<decltype(format)>(rows[row], channels, to + row * stride);
    });
  }
};

#ifdef OA_SIMD_AVX512
struct PairArithmetic : PackedPairs, OnVectors<PairArithmetic> {
  static OA_INLINE Vec Accumulate(Vec a, Vec b, Vec sum) { return MulAddPairs(a, b, sum); }

  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Vec pairs = Vec(RoundToPairs(first, second));
    Store(to, pairs);
    return MulAddPairs(pairs, Vec(Words{} + 0x3f803f80), sum);
  }

  // A word holds one channel of two keys.
  static void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(channels);
    WithPairSource(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; row += 2, to += stride) {
        ForEachVector(channels, [&](int i, int n)
                                    OA_INLINE_LAMBDA { Store(to + i, ReadPairs<decltype(format)>(rows + row, i, n)); });
      }
    });
  }
};
#endif

}  // namespace oa::cpu::OA_ISA
