// Norm, rotation, quantising and the write to the cache, in one pass over the new keys and values.
#pragma once

#include "core/attention.h"
#include "core/host.h"

namespace oa::cpu::OA_ISA {

void AppendToCache(const AttentionProblem& p, ThreadPool& pool);

}  // namespace oa::cpu::OA_ISA
