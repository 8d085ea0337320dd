// What one instruction set offers to the rest of the backend, through IsaKernels.
#pragma once

#include "core/attention.h"
#include "core/host.h"
#include "core/rowwise.h"
#include "cpu/backend.h"

namespace oa::cpu::OA_ISA {

void RunAttention(const AttentionPlan& plan, const Options& options, ThreadPool& pool, Scratch& scratch);
void RunRotary(const RotaryProblem& problem, ThreadPool& pool, Scratch& scratch);
void RunNorm(const NormProblem& problem, ThreadPool& pool);
void RunActivation(const ActivationProblem& problem, ThreadPool& pool);

double MultiplyAddInRegisters(int64_t rounds);
void ReadStreams(const char* from, size_t bytes, int streams);

}  // namespace oa::cpu::OA_ISA
