// The past and present caches of GroupQueryAttention and SparseAttention: their shapes, and the cheapest plan that
// gets from one to the other.
#pragma once

#include "core/projection_bias.h"

namespace oa {

class ContiguousCache {
 public:
  // Checks the shapes against `p`, which has its sizes, total length and cache type, and enters the row counts.
  // `exact_total`: a cache that is not updated in place must grow by the new keys.
  ContiguousCache(AttentionProblem& p, const Tensor& past_key, const Tensor& past_value, bool sliding,
                  bool exact_total);

  // Throws Error if the cache would grow past the device's memory. Comes before any output is allocated.
  void CheckRoom(const Call& call, const AttentionProblem& p) const;
  // Allocates outputs 1 and 2, where the node has them, and runs the validated problem.
  void Run(Call& call, const AttentionProblem& p, const ProjectionBias& qkv_bias, bool has_present_key,
           bool has_present_value) const;

 private:
  Tensor past_key_, past_value_;
  bool exact_total_;
  int past_rows_ = 0;
  int present_rows_ = 0;
};

// Whether a call has no token to attend from or to append.
inline bool IsEmpty(const AttentionProblem& p) { return p.batch == 0 || (p.query_length == 0 && p.key_length == 0); }

}  // namespace oa
