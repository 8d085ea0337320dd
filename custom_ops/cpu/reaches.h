// The pass that reduces a mask to a Reach for each query (core/visibility.h).
#pragma once

#include "core/attention.h"
#include "core/host.h"

namespace oa::cpu {

// For Mask::reaches. Null if the problem needs none.
const Reach* ResolveReaches(const AttentionProblem& p, ThreadPool& pool, Scratch& scratch);

}  // namespace oa::cpu
