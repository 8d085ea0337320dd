// gpu/common/platform.h for HIP. Include that instead.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#define OA_RUNTIME(name) hip##name
// Parameters already lie in constant memory.
#define OA_GRID_CONSTANT

namespace oa::gpu {

inline constexpr int kLdsBytes = 64 << 10;

// Only device code may depend on this: one library holds targets of both sizes. Newer compilers name only the family.
#if defined(__AMDGCN_WAVEFRONT_SIZE)
inline constexpr int kWaveSize = __AMDGCN_WAVEFRONT_SIZE;
#elif defined(__GFX9__)
inline constexpr int kWaveSize = 64;
#else
inline constexpr int kWaveSize = 32;
#endif
using WaveMask = std::conditional_t<kWaveSize == 64, uint64_t, uint32_t>;

OA_DEVICE float ShuffleXor(float value, int distance) { return __shfl_xor(value, distance, kWaveSize); }
OA_DEVICE WaveMask Ballot(bool predicate) { return static_cast<WaveMask>(__ballot(predicate)); }

OA_DEVICE char* SharedMemory() {
  extern __shared__ __attribute__((aligned(16))) char shared_memory[];
  return shared_memory;
}

// Left alone, the compiler loads every field of a kernel's only parameter before the outermost loop, and runs out of
// scalar registers. Fields that are read through this are loaded here, from the scalar cache.
template <class Parameter>
OA_DEVICE const Parameter& Reread(const Parameter& parameter) {
#ifdef __HIP_DEVICE_COMPILE__
  auto* segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  return *(const Parameter*)segment;
#else
  return parameter;
#endif
}

// A stream's kernels never overlap.
OA_DEVICE void AwaitPreviousKernel() {}
OA_DEVICE void PrefetchToL2(const void*) {}

OA_DEVICE float HalfBitsToFloat(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

OA_DEVICE uint32_t PackHalves(float low, float high) {
  const auto round = [](float value) -> uint32_t { return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value)); };
  return round(low) | round(high) << 16;
}

OA_DEVICE uint32_t PackBFloat16s(float low, float high) { return RoundToBFloat16(low) | RoundToBFloat16(high) << 16; }

}  // namespace oa::gpu
