// The products of prefill tiles with Arm's BFMMLA, for pairs of bfloat16.
#pragma once

#include "cpu/kernels/prefill_products.h"

#ifdef OA_SIMD_NEON
namespace oa::cpu::OA_ISA {

// The instruction multiplies two columns by two rows, over two words of depth. The operands are packed as for
// PairArithmetic, and put into that order in registers.
struct MatrixArithmetic : PackedPairs, OnVectors<MatrixArithmetic> {
  template <int Vectors, class Finish>
  static OA_INLINE void Multiply(const Product& product, Prefetcher& prefetcher, Finish finish) {
    int column = 0;
    for (; column + 6 <= product.columns; column += 6) MultiplyBlock<Vectors, 3>(product, column, prefetcher, finish);
    for (; column < product.columns; column += 2) MultiplyBlock<Vectors, 1>(product, column, prefetcher, finish);
  }

 private:
  template <int Vectors, int Pairs, class Finish>
  __attribute__((noinline)) static void MultiplyBlock(const Product& product, int64_t column, Prefetcher& prefetcher,
                                                      Finish finish) {
    prefetcher.Step();
    const int64_t stride = Finish::kAlongChannels ? product.column_stride : product.depth_stride;
    const float *panel = product.panel, *scalars = product.scalars + column * product.column_stride;
    Vec low[Pairs][Vectors] = {}, high[Pairs][Vectors] = {};  // of the first and the last two rows of a vector
    const auto step = [&](bool two_words) OA_INLINE_LAMBDA {
      Vec columns[Pairs];
      OA_UNROLL
      for (int c = 0; c < Pairs; ++c) {
        // Past an odd depth, keys are padded with zeros. Values are not.
        columns[c] =
            Finish::kAlongChannels
                ? Vec(vcombine_f32(vld1_f32(scalars + 2 * c * stride), vld1_f32(scalars + (2 * c + 1) * stride)))
                : ZipLow(Load(scalars + 2 * c), two_words ? Load(scalars + stride + 2 * c) : Vec{});
      }
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec first = Load(panel + v * kLanes), second = two_words ? Load(panel + (Vectors + v) * kLanes) : Vec{};
        const Vec low_rows = ZipLow(first, second), high_rows = ZipHigh(first, second);
        OA_UNROLL
        for (int c = 0; c < Pairs; ++c) {
          AddMatrixProduct(low[c][v], columns[c], low_rows);
          AddMatrixProduct(high[c][v], columns[c], high_rows);
        }
      }
      panel += 2 * Vectors * kLanes;
      scalars += Finish::kAlongChannels ? 2 : 2 * stride;
    };
    for (int left = product.depth / 2; left; --left) step(true);
    if (product.depth % 2) step(false);
    OA_UNROLL
    for (int c = 0; c < Pairs; ++c) {
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* out = product.out + ((column + 2 * c) * Vectors + v) * kLanes;
        finish(out, v, vcombine_f32(vget_low_f32(low[c][v]), vget_low_f32(high[c][v])));
        finish(out + Vectors * kLanes, v, vcombine_f32(vget_high_f32(low[c][v]), vget_high_f32(high[c][v])));
      }
    }
  }
};

}  // namespace oa::cpu::OA_ISA
#endif
