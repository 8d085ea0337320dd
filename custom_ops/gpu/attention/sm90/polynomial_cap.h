// Softcap without the special-function unit, which the exponentials already keep busy. While scores stay well below
// the cap, tanh is a short polynomial, and its three multiply-adds fit between the exponentials.
#pragma once

#include "gpu/attention/nvidia/fragment.h"

namespace oa::gpu::sm90 {

// For |x| <= 0.6, x (a + b x^2 + c x^4) is within 2^-13.9 of tanh x, relatively; the instruction promises 2^-11.
// No score needs checking against that range, because the polynomial rises everywhere. A score above the range
// outweighs a reference that Suits by more than RunningSoftmax::TryUpdate accepts. One below it has a weight that is
// off by less than 2^-26 of the reference's.
class PolynomialCap {
 public:
  OA_DEVICE explicit PolynomialCap(const FragmentScoring& scoring) : unit_(scoring.unit * kLog2E) {
    const float inner = scoring.inner, square = inner * inner;
    a_ = 0.99993684f * unit_ * inner;
    b_ = -0.33012763f * unit_ * inner * square;
    c_ = 0.10839655f * unit_ * inner * square * square;
    const bool applies = !scoring.adjusts && square > 0x1p-40f && square < 0x1p40f;
    // Under a large cap, the error of a large score would show.
    edge_ = applies ? fminf(kTanhAtEdge * unit_, 44) : 0;
  }

  // For all the warp's rows, before `kCount` scores in each lane.
  template <int kCount>
  OA_DEVICE bool Suits(const RunningSoftmax& softmax) const {
    static_assert(RunningSoftmax::LargestSum(kCount) <= 1 << kAbove);
    const float low = fminf(softmax.reference[0], softmax.reference[1]) * unit_;
    const float high = fmaxf(softmax.reference[0], softmax.reference[1]) * unit_;
    return __all_sync(~0u, low >= kBelow - edge_ && high <= edge_ - kAbove);
  }

  // What a product must be multiplied by to give its capped score, in powers of two.
  OA_DEVICE float operator()(float product) const {
    const float square = product * product;
    return fmaf(fmaf(c_, square, b_), square, a_);
  }

 private:
  static constexpr float kTanhAtEdge = 0.537f;
  static constexpr int kAbove = 11, kBelow = 18;  // powers of two

  float unit_, a_, b_, c_;
  float edge_;  // the capped score at the end of the range, in powers of two
};

}  // namespace oa::gpu::sm90
