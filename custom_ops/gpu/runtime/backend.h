// The GPU backend's entry points. They queue work on `stream` and never synchronise, so a graph can capture them.
// Shapes arrive validated, values do not: a bad one causes no access out of bounds, and its rows come out as NaN.
#pragma once

#include "core/attention.h"
#include "core/host.h"
#include "core/rowwise.h"
#include "gpu/runtime/cards.h"

namespace oa::gpu {

// Each family runs what it can and leaves the rest to the one before it.
#ifdef OA_HIP
inline constexpr char kProviderName[] = "ROCMExecutionProvider";
enum class KernelFamily { kPortable, kMfma, kNewest = kMfma };
inline constexpr bool kHasTf32 = false;
#else
inline constexpr char kProviderName[] = "CUDAExecutionProvider";
enum class KernelFamily { kPortable, kSm80, kSm90, kNewest = kSm90 };
inline constexpr bool kHasTf32 = true;
#endif

struct Options {
  KernelFamily newest = KernelFamily::kNewest;
  bool tf32 = true;
  const Card* card = nullptr;  // whose limits apply in place of the real ones
};

// From ORT_ATTENTION_GPU_KERNELS and ORT_ATTENTION_GPU_LIMITS. Throws Error for a value that is not one of theirs.
Options ReadOptions();

// Throws Error for a problem that Attend must not be given.
void CheckLimits(const AttentionProblem& problem);

// Which attention kernel ran, for the log.
struct Choice {
  const char* kernel = nullptr;        // null: there were no queries
  const char* slow_because = nullptr;  // null: it is the one to expect
};

bool AddsProjectionBias(const AttentionProblem& problem, const Options& options);
Choice Attend(const AttentionPlan& plan, const Options& options, void* stream, Scratch& scratch);
void Rotate(const RotaryProblem& problem, void* stream);
void Normalise(const NormProblem& problem, void* stream);
void ApplyActivation(const ActivationProblem& problem, void* stream);
void Copy(void* to, const void* from, size_t bytes, void* stream);

}  // namespace oa::gpu
