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
  static constexpr int kKeyStep = 2 * kLanes;
  static constexpr int kTileKeys = kMaxTileKeys;
  static constexpr int kValueStride = kMaxTileKeys / 2 + 16;

  static OA_INLINE Vec StoreWeights(float* to, int, Vec first, Vec second, Vec sum) {
    const Words pairs = RoundToPairs(first, second);
    Store(to, pairs);
    return sum + (Vec(pairs << 16) + Vec(pairs & 0xffff0000));
  }

  // To [channel, pair of keys].
  static void PackValues(DataType type, const char* const* rows, int count, int channels, float* to) {
    WithPairSource(type, [&](auto format) OA_INLINE_LAMBDA {
      for (int first = 0; first < count; first += kKeyStep) {
        ForEachVector(channels, [&](int i, int n) OA_INLINE_LAMBDA {
          alignas(Vec) float square[kLanes * kLanes];
          for (int pair = 0, key = first; pair < kLanes; ++pair, key += 2) {
            Store(square + pair * kLanes, key < count ? ReadPairs<decltype(format)>(rows + key, i, n) : Words{});
          }
          ForEachColumn(square, kLanes, [&](int channel, Vec column) OA_INLINE_LAMBDA {
            Store(to + (i + channel) * kValueStride + first / 2, column);
          });
        });
      }
    });
  }

  // `weights` has room for whole tiles of keys.
  template <int Vectors>
  static OA_INLINE Product ValueProduct(float* weights, const float* values, int first_key, int keys, int channels) {
    const int depth = keys / 2, row = Vectors * kLanes;
    std::memset(weights + depth * row, 0, sizeof(float) * (PadToLanes(depth) - depth) * row);
    return {weights, values + first_key / 2, depth, 1, kValueStride, channels};
  }

  // Like the Multiply of prefill_products.h, two tiles of columns by two vectors at a time.
  template <int Vectors, class Fetch, class Finish>
  static OA_INLINE void Multiply(const Product& product, Fetch fetch, Finish finish) {
    for (int column = 0; column < product.columns; column += 2 * kLanes) {
      for (int i = 0; i < 2 * kLanes; i += 8) fetch();
      OA_UNROLL
      for (int v = 0; v < Vectors; v += 2) {
        alignas(Vec) float sums[2 * kLanes][2 * kLanes];
        const int columns = Min(product.columns - column, 2 * kLanes);
        MultiplySquare(product, column, v, Vectors, columns > kLanes, sums[0]);
        for (int c = 0; c < columns; ++c) {
          finish(((column + c) * Vectors + v) * kLanes, v, Load(sums[c]));
          if (v + 1 < Vectors) finish(((column + c) * Vectors + v + 1) * kLanes, v + 1, Load(sums[c] + kLanes));
        }
      }
    }
  }

 private:
  static OA_INLINE void MultiplySquare(const Product& product, int column, int v, int vectors, bool two_left,
                                       float* sums) {
    const float *left = product.scalars + column * product.column_stride, *right = product.panel + v * kLanes;
    const int row = vectors * kLanes;
    const bool two_right = v + 1 < vectors;
    Tiles::Clear<0>(), Tiles::Clear<1>(), Tiles::Clear<2>(), Tiles::Clear<3>();
    for (int k = 0; k < product.depth; k += kLanes) {
      Tiles::Fetch<4>(left + k, product.column_stride);
      Tiles::Fetch<6>(right + k * row, row);
      Tiles::Multiply<0, 4, 6>();
      if (two_right) Tiles::Fetch<7>(right + k * row + kLanes, row), Tiles::Multiply<1, 4, 7>();
      if (!two_left) continue;
      Tiles::Fetch<5>(left + kLanes * product.column_stride + k, product.column_stride);
      Tiles::Multiply<2, 5, 6>();
      if (two_right) Tiles::Multiply<3, 5, 7>();
    }
    constexpr int kStride = 2 * kLanes;
    Tiles::Put<0>(sums, kStride);
    if (two_right) Tiles::Put<1>(sums + kLanes, kStride);
    if (two_left) Tiles::Put<2>(sums + kLanes * kStride, kStride);
    if (two_left && two_right) Tiles::Put<3>(sums + kLanes * kStride + kLanes, kStride);
  }
};

}  // namespace oa::cpu::OA_ISA
#endif
