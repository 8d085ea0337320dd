// The matrix product of prefill tiles, in float32 or on pairs of bfloat16, and how its operands are packed.
#pragma once

#include "cpu/kernels/prefetch.h"

namespace oa::cpu::OA_ISA {

// out[column, row] = sum over k of panel[k, row] * scalars[k, column], where rows lie along the lanes.
// For Q K^T, k is a channel and a column is a key. For P V it is the other way round.
struct Product {
  const float* panel;
  const float* scalars;
  int depth;
  int64_t depth_stride, column_stride;  // in `scalars`
  int columns;                          // at least 2; even, unless a column may be computed twice
  float* out;
  // Under a window, the first keys are hidden from a panel's second vector and the last ones from its first. A product
  // may skip those corners: these are the columns, or the steps of depth, that lie between them.
  KeyRange shared{0, kMaxLength};
};

// As many columns as leave registers for one row of the panel and a scalar.
template <int Vectors>
inline constexpr int kBlockColumns = Min((kRegisters - 1 - Vectors) / Vectors, 8) / 2 * 2;

// One vector needs eight columns to keep the multipliers busy.
template <int Vectors, int Columns>
inline constexpr bool kSkipsCorners = Vectors == 2 && Columns == 8;

// Columns [first, end), a block at a time. The last block overlaps the one before if it must.
// Not inlined: the loop needs nearly every register, and lost a tenth of its speed to its caller's variables.
template <class Arithmetic, int Vectors, int Columns, class Finish>
__attribute__((noinline)) void MultiplyBlocks(const Product& product, int64_t first, int64_t end,
                                              Prefetcher& prefetcher, Finish finish) {
  // The other thread of a core may take half of its instruction slots, so those of the loop itself count.
  constexpr int kUnrolled = 4;
  const int64_t depth = product.depth, depth_stride = Finish::kAlongChannels ? 1 : product.depth_stride;
  const int64_t column_stride = Finish::kAlongChannels ? product.column_stride : 1;
  for (; first < end; first += Columns) {
    prefetcher.Step();
    const int64_t column = Min(first, end - Columns);
    const float *panel = product.panel, *scalars = product.scalars + column * column_stride;
    Vec sums[Columns][Vectors] = {};
    const auto advance = [&](int64_t steps, int first_vector, int end_vector) OA_INLINE_LAMBDA {
      const auto step = [&](int k) OA_INLINE_LAMBDA {
        Vec rows[Vectors];
        OA_UNROLL
        for (int v = first_vector; v < end_vector; ++v) rows[v] = InRegister(Load(panel + (k * Vectors + v) * kLanes));
        OA_UNROLL
        for (int c = 0; c < Columns; ++c) {
          const Vec scalar = Splat(scalars[k * depth_stride + c * column_stride]);
          OA_UNROLL
          for (int v = first_vector; v < end_vector; ++v) Arithmetic::Accumulate(sums[c][v], rows[v], scalar);
        }
      };
      for (const float* last = panel + (steps & -kUnrolled) * Vectors * kLanes; panel < last;) {
        OA_UNROLL
        for (int k = 0; k < kUnrolled; ++k) step(k);
        panel += kUnrolled * Vectors * kLanes, scalars += kUnrolled * depth_stride;
      }
      for (int k = steps & (kUnrolled - 1); k; --k, panel += Vectors * kLanes, scalars += depth_stride) step(0);
    };
    if constexpr (kSkipsCorners<Vectors, Columns>) {
      const KeyRange shared = product.shared;
      const int64_t begin = Finish::kAlongChannels ? (column + Columns <= shared.begin) * depth : shared.begin;
      const int64_t end =
          Finish::kAlongChannels ? Max(begin, (column < shared.end) * depth) : Min<int64_t>(shared.end, depth);
      advance(begin, 0, 1);
      advance(end - begin, 0, 2);
      advance(depth - end, 1, 2);
    } else {
      advance(depth, 0, Vectors);
    }
    float* out = product.out + column * Vectors * kLanes;
    OA_UNROLL
    for (int c = 0; c < Columns; ++c) {
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) finish(out + (c * Vectors + v) * kLanes, v, sums[c][v]);
    }
  }
}

// Calls finish(place in `out`, vector of the panel, sum) for every vector of the result.
template <class Arithmetic, int Vectors, class Finish>
OA_INLINE void Multiply(const Product& product, Prefetcher& prefetcher, Finish finish) {
  constexpr int kColumns = kBlockColumns<Vectors>;
  const int columns = product.columns;
  int wide = columns / kColumns * kColumns;
  // Two blocks of four keep more sums in flight than one of six and one of two.
  if (wide && kColumns == 6 && (columns - wide + 1) / 2 == 1) wide -= kColumns;
  const int narrow = wide + (columns - wide + columns % 2) / 4 * 4, fours = columns < 4 ? 0 : Min(narrow, columns);
  if (wide) MultiplyBlocks<Arithmetic, Vectors, kColumns>(product, 0, wide, prefetcher, finish);
  if (wide < fours) MultiplyBlocks<Arithmetic, Vectors, 4>(product, wide, fours, prefetcher, finish);
  if (fours < columns) MultiplyBlocks<Arithmetic, Vectors, 2>(product, fours, columns, prefetcher, finish);
}

// The ends of the two products.
struct StoreScores {
  static constexpr bool kAlongChannels = true;

  OA_INLINE void operator()(float* at, int, Vec dot) const { Store(at, dot); }
};

struct AddToValues {
  static constexpr bool kAlongChannels = false;
  const Vec* decay;  // of the earlier sums; null if there are none

  OA_INLINE void operator()(float* at, int v, Vec sum) const {
    Store(at, decay ? MulAdd(Load(at), decay[v], sum) : sum);
  }
};

// Keys or values, where a product finds them.
struct StridedRows {
  const float* data;
  int64_t stride;
};

// What the arithmetics that multiply in vector registers share.
template <class Self>
struct OnVectors {
  struct Scope {};                              // what a thread holds while it multiplies
  static constexpr bool kNarrow = false;        // whether its panels always are
  static constexpr bool kProductsFetch = true;  // as the softmax does, for the Prefetcher
  static constexpr int kKeyStep = 2;            // a panel's keys start at a multiple of this
  static constexpr int kTileKeys = 96;          // a wide panel's scores stay in L1
  static constexpr float kSlack = 0;    // how far a row's `max` may lag, in powers of two, to spare rescaling its sums
  static constexpr int kBlockKeys = 6;  // a tile is best a multiple of this

  template <int Vectors>
  static OA_INLINE Product ValueProduct(float* weights, StridedRows values, int first_key, int keys, int channels,
                                        float* out) {
    const float* first = values.data + first_key / Self::kPerWord * values.stride;
    return {weights, first, CeilDiv(keys, Self::kPerWord), values.stride, 1, RoundUp(channels, 2), out};
  }

  template <int Vectors, class Finish>
  static OA_INLINE void Multiply(const Product& product, Prefetcher& prefetcher, Finish finish) {
    OA_ISA::Multiply<Self, Vectors>(product, prefetcher, finish);
  }
};

// An arithmetic works on 32-bit words, each of which holds `kPerWord` terms of a sum.
struct FloatArithmetic : OnVectors<FloatArithmetic> {
  static constexpr int kPerWord = 1;

  static OA_INLINE void Accumulate(Vec& sum, Vec a, Vec b) { AddProduct(sum, a, b); }

  template <class Use>
  static OA_INLINE void WithRowFormat(DataType type, Use use) {
    WithDataFormat(type, use);
  }

  // A vector of words from `count` channels, of which read(first, count) gives a vector.
  template <class Read>
  static OA_INLINE Vec ToWords(int count, Read read) {
    return read(0, count);
  }

  static OA_INLINE bool ReadsKeysInPlace(const AttentionProblem& p, const KeyTile&) {
    return p.cache.type == DataType::kFloat32;
  }

  static OA_INLINE Vec Weight(Vec power) { return Exp2(power); }

  // Takes the weights of two keys, and returns `sum` with both added.
  static OA_INLINE Vec StoreWeights(float* to, int stride, Vec first, Vec second, Vec sum) {
    Store(to, first);
    Store(to + stride, second);
    return sum + (first + second);
  }

  static void PackKeys(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int64_t stride = PackedStride(channels);
    WithFormat(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; row += 4, to += 4 * stride) {
        const char* const from[] = {rows[row], rows[row + 1], rows[row + 2], rows[row + 3]};
        ForEachVector(channels, [&](int i, int n) OA_INLINE_LAMBDA {
          OA_UNROLL
          for (int r = 0; r < 4; ++r) Store(to + r * stride + i, Read<decltype(format)>(from[r], i, n));
        });
      }
    });
  }

  static OA_INLINE void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    PackKeys(type, rows, count, channels, to);
  }
};

// Two vectors as bfloat16: one after the other, or lane by lane.
#ifdef OA_SIMD_AVX512
OA_INLINE Words RoundToBFloat16(Vec low, Vec high) { return Words(_mm512_cvtne2ps_pbh(high, low)); }

OA_INLINE Words RoundToPairs(Vec first, Vec second) {
  const Words order = Words(LaneNumbers()) * 0x10001 + (kLanes << 16);
  return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(RoundToBFloat16(first, second))));
}

// As the processors that multiply pairs can write it.
struct NativeBFloat16 : BFloat16 {
  static OA_INLINE void Encode(void* to, Vec x) { Store(to, _mm512_cvtneps_pbh(x)); }
};
#else
OA_INLINE Words RoundToBFloat16(Vec low, Vec high) {
  Words both;
  Write<BFloat16>(&both, 0, low);
  Write<BFloat16>(&both, kLanes, high);
  return both;
}

OA_INLINE Words RoundToPairs(Vec first, Vec second) {
  return BFloat16::Round(first) >> 16 | (BFloat16::Round(second) & 0xffff0000);
}

using NativeBFloat16 = BFloat16;
#endif

// Operands as pairs of bfloat16, from a cache of that type or of float32. Queries and weights are rounded too, as on a
// GPU's tensor cores. Sums stay float32, and add up the rounded weights, so that those still make one.
struct PackedPairs {
  static constexpr int kPerWord = 2;

  template <class Use>
  static OA_INLINE void WithRowFormat(DataType type, Use use) {
    type == DataType::kFloat32 ? use(Float32{}) : use(NativeBFloat16{});
  }

  // Its error of 1e-4 is far below that of the rounding.
  static OA_INLINE Vec Weight(Vec power) { return Exp2<3>(power); }

  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Words pairs = RoundToPairs(first, second);
    Store(to, pairs);
    return sum + (Vec(pairs << 16) + Vec(pairs & 0xffff0000));
  }

  // One vector of channels of two rows.
  template <class F>
  static OA_INLINE Words ReadPairs(const char* const* rows, int channel, int count) {
    const Vec first = Read<F>(rows[0], channel, count), second = Read<F>(rows[1], channel, count);
    return F::kBits == 16 ? Words(first) >> 16 | Words(second) : RoundToPairs(first, second);
  }

  template <class Read>
  static OA_INLINE Vec ToWords(int count, Read read) {
    return Vec(RoundToBFloat16(read(0, count), count > kLanes ? read(kLanes, count - kLanes) : Vec{}));
  }

  // Up to two vectors of a row's channels, and then zeros.
  template <class F>
  static OA_INLINE Vec ReadWords(const char* row, int channel, int count) {
    if (F::kBits == 16)
      return count == 2 * kLanes ? Load(row + 2 * channel) : LoadFewBytes(row + 2 * channel, 2 * count);
    return ToWords(count, [&](int i, int n) OA_INLINE_LAMBDA { return Read<F>(row, channel + i, n); });
  }

  // The products may read whole squares of aligned vectors.
  static OA_INLINE bool ReadsKeysInPlace(const AttentionProblem& p, const KeyTile& tile) {
    const uintptr_t bytes = reinterpret_cast<uintptr_t>(tile.key[0]) | p.cache.key.row_stride | 2 * p.head_size;
    return p.cache.type == DataType::kBFloat16 && bytes % sizeof(Vec) == 0 && tile.count % kLanes == 0;
  }

  // A word holds two channels of a key.
  static void PackKeys(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(CeilDiv(channels, 2));
    WithRowFormat(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; ++row, to += stride) {
        ForEachVector<2>(channels, [&](int i, int n) OA_INLINE_LAMBDA {
          Store(to + i / 2, ReadWords<decltype(format)>(rows[row], i, n));
        });
      }
    });
  }

  // A word holds one channel of two keys.
  static void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    const int stride = PackedStride(channels);
    WithRowFormat(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int row = 0; row < count; row += 2, to += stride) {
        ForEachVector(channels, [&](int i, int n)
                                    OA_INLINE_LAMBDA { Store(to + i, ReadPairs<decltype(format)>(rows + row, i, n)); });
      }
    });
  }
};

#ifdef OA_SIMD_AVX512
struct PairArithmetic : PackedPairs, OnVectors<PairArithmetic> {
  static OA_INLINE void Accumulate(Vec& sum, Vec a, Vec b) { sum = MulAddPairs(a, b, sum); }

  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Vec pairs = Vec(RoundToPairs(first, second));
    Store(to, pairs);
    return MulAddPairs(pairs, Vec(Words{} + 0x3f803f80), sum);
  }
};
#endif

}  // namespace oa::cpu::OA_ISA
