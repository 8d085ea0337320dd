// The part of HIP that the kernels use, on the CPU, with waves of 64 lanes. For tests only.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lanes.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time, so any static variable is shared by its lanes.
#define __shared__

struct dim3 {
  explicit dim3(unsigned x = 0) : x(x) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx;

inline void __syncthreads() { emulator::MeetBlock(); }
float __shfl_xor(float value, int distance, int width);
uint64_t __ballot(int predicate);

inline void atomicOr(unsigned long long* word, unsigned long long bits) { *word |= bits; }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
// As the hardware does it.
#define __expf(x) exp2f((x) * 1.44269504f)

using floatx4 = float __attribute__((vector_size(16)));
using halfx4 = _Float16 __attribute__((vector_size(8)));
using shortx4 = short __attribute__((vector_size(8)));
floatx4 __builtin_amdgcn_mfma_f32_16x16x16f16(halfx4 a, halfx4 b, floatx4 c, int, int, int);
floatx4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(shortx4 a, shortx4 b, floatx4 c, int, int, int);
floatx4 __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, floatx4 c, int, int, int);

enum hipError_t { hipSuccess = 0, hipErrorInvalidValue = 1, hipErrorOutOfMemory = 2 };
enum hipMemcpyKind { hipMemcpyDeviceToDevice = 3, hipMemcpyDefault = 4 };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone = 0 };
using hipStream_t = struct Stream*;

struct hipDeviceProp_t {
  char gcnArchName[256];
  int multiProcessorCount;
  int l2CacheSize;
  size_t totalGlobalMem;
};

extern "C" {
const char* hipGetErrorString(hipError_t error);
hipError_t hipGetLastError();
hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDevice(int* index);
hipError_t hipSetDevice(int index);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index);
hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind kind);
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream);
inline hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus*) { return hipSuccess; }
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipDeviceSynchronize();
// Only for a kernel with one parameter, a large struct.
hipError_t hipLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes,
                           hipStream_t stream);
}
