// What the kernels need to know about the processor.
#pragma once

#include <cstddef>

namespace oa::cpu {

inline constexpr int kCacheLine = 64;

int HardwareThreads();
size_t MemoryBytes();  // with the swap

bool CpuIsIntel();
bool CpuHasAvx2();
bool CpuHasAvx512();
bool CpuHasFastBFloat16Dot();
// The first call asks the operating system, which must make room for the tiles in every thread's saved state.
bool MayUseAmx();

}  // namespace oa::cpu
