// qkv_bias, the biases of the projections that made Q, K and V.
#pragma once

#include "core/operator.h"

namespace oa {

class ProjectionBias {
 public:
  // Checks `bias`, which may be absent, against `p`.
  ProjectionBias(const AttentionProblem& p, const Tensor& bias);

  // Leaves the bias to the attention kernel where it can, and otherwise points `p` to copies that have it.
  void Apply(Call& call, AttentionProblem& p) const;

 private:
  const void* data_ = nullptr;
};

// Lets attention read K and V where they arrive, in place of a cache.
void UseInputsAsCache(AttentionProblem& p);

// Whether the keys reach attention as they arrive.
inline bool KeepsKeys(const AttentionProblem& p) {
  return p.cache.type == p.type && p.rotation.width == 0 && !p.key_norm.weight;
}

}  // namespace oa
