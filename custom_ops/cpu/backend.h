// The CPU backend's entry points. Problems arrive fully validated, the values of their inputs included.
#pragma once

#include <string>
#include <vector>

#include "core/attention.h"
#include "core/host.h"
#include "core/rotation.h"

namespace oa::cpu {

// The kernels compiled for one instruction set.
struct Kernels {
  void (*attention)(const AttentionPlan& plan, ThreadPool& pool, Scratch& scratch);
  void (*rotary)(const RotaryProblem& problem, ThreadPool& pool, Scratch& scratch);
};

// The instruction sets that were built and that this CPU has, best first, as ORT_ATTENTION_ISA spells them.
std::vector<std::string> AvailableIsas();

// The best kernels, or those that ORT_ATTENTION_ISA names now. Throws Error if it names none that can run here.
// Called when a session is created.
const Kernels& SelectKernels();

}  // namespace oa::cpu
