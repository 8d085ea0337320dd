// The descriptions of AddNorm and BiasActivation, which work on each row of a tensor by itself, and the activations.
#pragma once

#include "core/types.h"

namespace oa {

// Rows are contiguous. Any pointer but `input` and `output` may be null.
struct NormProblem {
  bool IsMixed() const { return input_type != type || output_type != type; }

  DataType type = DataType::kFloat32;  // of all other tensors; float32 if the types are mixed
  DataType input_type = DataType::kFloat32;
  DataType output_type = DataType::kFloat32;
  int64_t rows = 0;
  int channels = 0;
  const void* input = nullptr;
  const void* residual = nullptr;
  int64_t residual_rows = 1;  // they repeat
  const void* bias = nullptr;
  const void* weight = nullptr;
  const void* shift = nullptr;
  void* output = nullptr;
  void* sum = nullptr;
  float epsilon = 0;
  float weight_offset = 0;
  bool rms = false;  // the mean is not subtracted
};

enum class Activation : int32_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };

// output = activation(input + bias) * (up + up_bias). The output's rows are contiguous, and the others' `stride` apart.
struct ActivationProblem {
  DataType type = DataType::kFloat32;
  int64_t rows = 0;
  int channels = 0;
  int64_t stride = 0;
  const void* input = nullptr;
  const void* bias = nullptr;
  const void* up = nullptr;
  const void* up_bias = nullptr;
  void* output = nullptr;
  Activation activation = Activation::kIdentity;
  float alpha = 1;  // of kSilu
};

// `Math` gives, for its Value: Of(float), MulAdd, Divide, and Exp, which is only asked about values up to 0.
template <Activation kKind, class Math, class Value>
OA_SHARED Value Activate(Value x, float alpha) {
  const Value zero = Math::Of(0);
  if constexpr (kKind == Activation::kIdentity) {
    return x;
  } else if constexpr (kKind == Activation::kRelu) {
    return x < zero ? zero : x;
  } else if constexpr (kKind == Activation::kGelu) {
    // x Phi(x) = max(x, 0) - |x| Phi(-|x|). The polynomial is a minimax fit of ln Phi(-a) on [0, 6], which leaves Phi
    // within 4e-8, with one exponential and no division.
    const Value size = x < zero ? -x : x, edge = Math::Of(6), a = size > edge ? edge : size;
    Value log = Math::MulAdd(Math::Of(6.13694767e-06f), a, Math::Of(-3.99667139e-05f));
    log = Math::MulAdd(log, a, Math::Of(-0.000282174667f));
    log = Math::MulAdd(log, a, Math::Of(0.00510383887f));
    log = Math::MulAdd(log, a, Math::Of(-0.0365057846f));
    log = Math::MulAdd(log, a, Math::Of(-0.318268434f));
    log = Math::MulAdd(log, a, Math::Of(-0.797887848f));
    log = Math::MulAdd(log, a, Math::Of(-0.693147181f));
    return Math::MulAdd(-a, Math::Exp(log), x < zero ? zero : x);
  } else {
    // x sigmoid(y), where (1 + tanh u) / 2 is sigmoid(2 u).
    const Value y = kKind == Activation::kSilu
                        ? x * alpha
                        : x * Math::MulAdd(x * x, Math::Of(1.59576912f * 0.044715f), Math::Of(1.59576912f));
    const Value decay = Math::Exp(y < zero ? y : -y);
    return Math::Divide(y < zero ? x * decay : x, decay + 1.f);
  }
}

template <Activation kKind>
struct ActivationTag {
  static constexpr Activation kValue = kKind;
};

// Calls use(ActivationTag<kind>).
template <class Use>
inline __attribute__((always_inline)) auto WithActivation(Activation kind, Use use) {
  if (kind == Activation::kRelu) return use(ActivationTag<Activation::kRelu>{});
  if (kind == Activation::kGelu) return use(ActivationTag<Activation::kGelu>{});
  if (kind == Activation::kGeluTanh) return use(ActivationTag<Activation::kGeluTanh>{});
  if (kind == Activation::kSilu) return use(ActivationTag<Activation::kSilu>{});
  return use(ActivationTag<Activation::kIdentity>{});
}

}  // namespace oa
