// The CPU backend's entry points. Problems arrive fully validated, the values of their inputs included.
#pragma once

#include <string>
#include <vector>

#include "core/attention.h"
#include "core/host.h"
#include "core/rotation.h"
#include "core/rowwise.h"
#include "core/settings.h"

namespace oa::cpu {

// How prefill multiplies a bfloat16 cache, or with `fast_math` a float32 one. AVX2 has no choice.
enum class PairProducts { kAsFloats, kVectors, kTiles, kEmulatedTiles /* by the scalar kernels, for tests */ };

struct Options {
  bool fast_math = false;
  PairProducts pairs = PairProducts::kAsFloats;
  bool streams_through_l2 = false;  // where rows are prefetched to; it changes no result
};

// The fastest for this CPU, unless ORT_ATTENTION_AMX says otherwise. Throws Error for a wrong value.
Options ChooseOptions(const SessionEntries& entries);

// The kernels compiled for one instruction set.
struct Kernels {
  void (*attention)(const AttentionPlan& plan, const Options& options, ThreadPool& pool, Scratch& scratch);
  void (*rotary)(const RotaryProblem& problem, ThreadPool& pool, Scratch& scratch);
  void (*norm)(const NormProblem& problem, ThreadPool& pool);
  void (*activation)(const ActivationProblem& problem, ThreadPool& pool);
};

// The instruction sets that were built and that this CPU has, best first, as ORT_ATTENTION_ISA spells them.
std::vector<std::string> AvailableIsas();

// The best kernels, or those that `isa` names. Throws Error if it names none that can run here.
const Kernels& SelectKernels(const Setting& isa);

}  // namespace oa::cpu
