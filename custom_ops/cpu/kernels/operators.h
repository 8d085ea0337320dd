// The whole-tensor steps that one instruction set provides.
#pragma once

#include "core/attention.h"
#include "core/host.h"

namespace oa::cpu::OA_ISA {

void RunAttention(const AttentionPlan& plan, ThreadPool& pool, Scratch& scratch);
void RunRotary(const RotaryProblem& problem, ThreadPool& pool, Scratch& scratch);

// Norm, rotation, quantising and the write to the cache, in one pass over the new keys and values.
void AppendToCache(const AttentionProblem& p, ThreadPool& pool);

}  // namespace oa::cpu::OA_ISA
