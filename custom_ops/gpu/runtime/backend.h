// The GPU backend's entry points. They queue work on `stream` and never synchronise, so a graph can capture them.
// Shapes arrive validated, values do not: a bad one causes no access out of bounds, and its rows come out as NaN.
#pragma once

#include "core/attention.h"
#include "core/host.h"

namespace oa::gpu {

// Each family runs what it can and leaves the rest to the one before it.
#ifdef OA_HIP
inline constexpr char kProviderName[] = "ROCMExecutionProvider";
enum class KernelFamily { kPortable, kMfma, kNewest = kMfma };
#else
inline constexpr char kProviderName[] = "CUDAExecutionProvider";
enum class KernelFamily { kPortable, kSm80, kSm90, kNewest = kSm90 };
#endif

struct Options {
  KernelFamily newest = KernelFamily::kNewest;
  bool tf32 = true;
};

// From ORT_ATTENTION_GPU_KERNELS and ORT_ATTENTION_TF32. Throws Error for a value that is not one of theirs.
Options ReadOptions();

// Throws Error for a problem that Attend must not be given.
void CheckLimits(const AttentionProblem& problem);

void Attend(const AttentionPlan& plan, const Options& options, void* stream, Scratch& scratch);
void Rotate(const RotaryProblem& problem, void* stream);
void Copy(void* to, const void* from, size_t bytes, void* stream);

}  // namespace oa::gpu
