// The current GPU, and launching kernels on it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/runtime/cards.h"

namespace oa::gpu {

inline constexpr int kReservedPerBlock = 1024;  // of shared memory, by NVIDIA's driver

inline constexpr int kLargestCluster = 16;  // blocks

struct Device {
  int index;
  int capability;  // 80 for sm_80
  int multiprocessors;
  int code_version;  // the capability that the kernels were compiled for, which may be lower
  SharedLimits shared;
  int l2_bytes;
  size_t memory_bytes;
  int clusters[kLargestCluster + 1];  // by their size: how many run at once, with one block on each multiprocessor
  bool overlaps_launches;             // see AwaitPreviousKernel
};

// The device that the provider made current. Throws Error if this build has no kernels for it.
const Device& CurrentDevice();

struct Queue {
  const Device& device;
  void* stream;
};

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;  // neighbouring blocks that form one
};

void LaunchUntyped(const void* kernel, const Queue& queue, const Grid& grid, const void* arguments);

template <class Arguments>
void Launch(void (*kernel)(Arguments), const Queue& queue, const Grid& grid, const Arguments& arguments) {
  LaunchUntyped(reinterpret_cast<const void*>(kernel), queue, grid, &arguments);
}

// The largest power of two, up to 16, that divides all these addresses and byte counts.
template <class... Values>
int Alignment(Values... values) {
  const uintptr_t bits = (uintptr_t{16} | ... | (uintptr_t)values);
  return static_cast<int>(bits & -bits);
}

}  // namespace oa::gpu
