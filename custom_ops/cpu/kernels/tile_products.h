// The products of prefill tiles on tile registers (simd/tiles.h), for pairs of bfloat16.
#pragma once

#include "cpu/kernels/prefill_products.h"
#include "cpu/simd/tiles.h"

#ifdef OA_HAS_TILES
namespace oa::cpu::OA_ISA {

// A panel's layout, a pair of channels or of keys for each row, is just what a right operand must have. K is a left
// operand as it lies, and V once it is transposed. Depths are padded with zeros to whole tiles.
struct TileArithmetic : PackedPairs {
  using Scope = Tiles;
  // Storing a tile takes a Xeon 6 ns to L1 and 24 ns to L2. Narrow panels keep their scores there, for twice the keys.
  static constexpr bool kNarrow = true;
  // Loading tiles from L2 needs the buffers that a prefetch would hold.
  static constexpr bool kProductsFetch = false;
  static constexpr int kKeyStep = 2 * kLanes;
  static constexpr int kTileKeys = kWideTileKeys;
  static constexpr int kBlockKeys = kKeyStep;
  static constexpr int kValueStride = kMaxTileKeys / 2 + 16;

  static constexpr float kSlack = 4;

  // The softmax takes as long as a product here, and cutting the weights short is cheaper than rounding. They are
  // raised by what that takes away on average, so their error is nearly that of rounding.
  static OA_INLINE Vec Weight(Vec power) { return Exp2<3>(power, 1.0028f); }

  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Words low = Words(first) & 0xffff0000, high = Words(second) & 0xffff0000;
    Store(to, low >> 16 | high);
    return sum + (Vec(low) + Vec(high));
  }

  // To [channel, pair of keys].
  static void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    WithRowFormat(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int first = 0; first < count; first += kKeyStep) {
        ForEachVector<2>(channels, [&](int i, int n) OA_INLINE_LAMBDA {
          alignas(Vec) float squares[2][kLanes * kLanes];  // of the even channels and of the odd ones
          for (int pair = 0, key = first; pair < kLanes; ++pair, key += 2) {
            const Words a = key < count ? Words(ReadWords<decltype(format)>(rows[key], i, n)) : Words{};
            const Words b = key < count ? Words(ReadWords<decltype(format)>(rows[key + 1], i, n)) : Words{};
            Store(squares[0] + pair * kLanes, (a & 0xffff) | b << 16);
            Store(squares[1] + pair * kLanes, a >> 16 | (b & 0xffff0000));
          }
          for (int odd = 0; odd < 2; ++odd) {
            ForEachColumn(squares[odd], kLanes, [&](int word, Vec column) OA_INLINE_LAMBDA {
              if (2 * word < n) Store(to + (i + 2 * word + odd) * kValueStride + first / 2, column);
            });
          }
        });
      }
    });
  }

  // `weights` has room for whole tiles of keys.
  template <int Vectors>
  static OA_INLINE Product ValueProduct(float* weights, StridedRows values, int first_key, int keys, int channels,
                                        float* out) {
    const int depth = CeilDiv(keys, 2), row = Vectors * kLanes;
    std::memset(weights + depth * row, 0, sizeof(float) * (PadToLanes(depth) - depth) * row);
    return {weights, values.data + first_key / 2, depth, 1, kValueStride, channels, out};
  }

  // These go straight between tile registers and `out`, which has room for whole tiles of columns.
  template <int Vectors>
  static OA_INLINE void Multiply(const Product& product, Prefetcher&, StoreScores) {
    MultiplySquares<false>(product, Vectors);
  }

  template <int Vectors>
  static OA_INLINE void Multiply(const Product& product, Prefetcher&, AddToValues finish) {
    if (!finish.decay) return MultiplySquares<false>(product, Vectors);
    for (int v = 0; v < Vectors; ++v) {
      const Vec decay = finish.decay[v];
      if (!AnyLane(decay != 1.f)) continue;
      float* at = product.out + v * kLanes;
      for (int left = product.columns; left; --left, at += Vectors * kLanes) Store(at, Load(at) * decay);
    }
    MultiplySquares<true>(product, Vectors);
  }

 private:
  // Two tiles of columns by two vectors at a time.
  template <bool Adds>
  static void MultiplySquares(const Product product, int vectors) {
    const int64_t row = vectors * kLanes;
    for (int column = 0; column < product.columns; column += 2 * kLanes) {
      for (int v = 0; v < vectors; v += 2) {
        const float *left = product.scalars + column * product.column_stride, *right = product.panel + v * kLanes;
        float *upper = product.out + column * row + v * kLanes, *lower = upper + kLanes * row;
        const bool two_left = column + kLanes < product.columns, two_right = v + 1 < vectors;
        if (Adds) {
          Tiles::Fetch<0>(upper, row);
          if (two_right) Tiles::Fetch<1>(upper + kLanes, row);
          if (two_left) Tiles::Fetch<2>(lower, row);
          if (two_left && two_right) Tiles::Fetch<3>(lower + kLanes, row);
        } else {
          Tiles::Clear<0>(), Tiles::Clear<1>(), Tiles::Clear<2>(), Tiles::Clear<3>();
        }
        for (int k = 0; k < product.depth; k += kLanes) {
          Tiles::Stream<4>(left + k, product.column_stride);
          Tiles::Fetch<6>(right + k * row, row);
          Tiles::Multiply<0, 4, 6>();
          if (two_right) Tiles::Fetch<7>(right + k * row + kLanes, row), Tiles::Multiply<1, 4, 7>();
          if (!two_left) continue;
          Tiles::Stream<5>(left + kLanes * product.column_stride + k, product.column_stride);
          Tiles::Multiply<2, 5, 6>();
          if (two_right) Tiles::Multiply<3, 5, 7>();
        }
        Tiles::Put<0>(upper, row);
        if (two_right) Tiles::Put<1>(upper + kLanes, row);
        if (two_left) Tiles::Put<2>(lower, row);
        if (two_left && two_right) Tiles::Put<3>(lower + kLanes, row);
      }
    }
  }
};

}  // namespace oa::cpu::OA_ISA
#endif
