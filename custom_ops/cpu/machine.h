// What the kernels need to know about the processor.
#pragma once

#include <cstddef>

namespace oa::cpu {

inline constexpr int kCacheLine = 64;

int HardwareThreads();
size_t Level2CacheBytes();
size_t MemoryBytes();  // with the swap

bool CpuHasAvx2();
bool CpuHasAvx512();
bool CpuHasFastBFloat16Dot();

}  // namespace oa::cpu
