// What the portable kernels need of the GPU's language and runtime: CUDA's here, and the same for HIP in hip.h.
#pragma once

#include <cstdint>

#ifdef OA_HIP
#include <hip/hip_runtime.h>
#endif

#define OA_DEVICE __device__ __forceinline__

namespace oa::gpu {

// For a GPU that has no instruction for it.
OA_DEVICE uint32_t RoundToBFloat16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace oa::gpu

#ifdef OA_HIP
#include "gpu/common/hip.h"
#else
#include <cuda_runtime.h>

// A name that the two runtimes share but for its prefix.
#define OA_RUNTIME(name) cuda##name
// Lets a kernel refer to its parameter without copying it to local memory.
#define OA_GRID_CONSTANT __grid_constant__

namespace oa::gpu {

inline constexpr int kWaveSize = 32;
using WaveMask = uint32_t;

// Every lane of the wave must take part in these.
OA_DEVICE float ShuffleXor(float value, int distance) { return __shfl_xor_sync(~0u, value, distance); }
OA_DEVICE WaveMask Ballot(bool predicate) { return __ballot_sync(~0u, predicate); }

OA_DEVICE char* SharedMemory() {
  extern __shared__ __align__(16) char shared_memory[];
  return shared_memory;
}

// Marks where a long kernel may load the fields of its only parameter again. Here they are operands, and cost nothing.
template <class Parameter>
OA_DEVICE const Parameter& Reread(const Parameter& parameter) {
  return parameter;
}

// From Hopper on, a kernel is launched while the one before it still runs. Every kernel calls this before it touches
// global memory: it lets the next one be launched, then waits for that kernel's results.
OA_DEVICE void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A hint, which may be given before AwaitPreviousKernel.
OA_DEVICE void PrefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

OA_DEVICE float HalfBitsToFloat(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values, rounded to nearest even, `low` in the low half.
OA_DEVICE uint32_t PackHalves(float low, float high) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(bits)
      : "f"(low), "f"(high));
#endif
  return bits;
}

OA_DEVICE uint32_t PackBFloat16s(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return RoundToBFloat16(low) | RoundToBFloat16(high) << 16;
#endif
}

}  // namespace oa::gpu
#endif
