// The thin SIMD layer under the kernels. Arithmetic and comparisons are the compiler's own vector operators; each
// target's header adds the few operations that those cannot say, and portable.h documents them.
//
// The build compiles simd/ and kernels/ once for each instruction set, with OA_ISA naming a namespace of its own.
// That code must instantiate no template or inline function from elsewhere unless it is always inlined: the linker
// keeps one copy of each, and might keep the one that this CPU cannot run.
#pragma once

#include <cstdint>
#include <cstring>

#define OA_INLINE inline __attribute__((always_inline))
#define OA_INLINE_LAMBDA __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define OA_UNROLL  // unrolled, the instrumented kernels take minutes to compile
#else
#define OA_UNROLL _Pragma("GCC unroll 32")
#endif

namespace oa::cpu::OA_ISA {

#if defined(OA_SIMD_AVX512)
inline constexpr int kLanes = 16;
#elif defined(OA_SIMD_AVX2)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using TwoHalves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

inline constexpr float kInfinity = __builtin_inff();

// Loads and stores need no alignment.
template <class T = Vec>
OA_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
OA_INLINE void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// Makes the compiler load a value once, where it would fold the load into each of several uses.
OA_INLINE Vec InRegister(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// While one of these lives, the thread's subnormal results become 0. On x86 each would cost over a hundred cycles.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  OA_INLINE FlushSubnormals() {
    asm volatile("stmxcsr %0" : "=m"(saved_));
    Set(saved_ | 0x8000);
  }
  OA_INLINE ~FlushSubnormals() { Set(saved_); }

 private:
  static OA_INLINE void Set(uint32_t control) { asm volatile("ldmxcsr %0" ::"m"(control) : "memory"); }

  uint32_t saved_;
#endif
};

#ifndef OA_SIMD_AVX512
// These touch only the first `bytes`, fewer than a vector's. The rest load as zeros. AVX-512 has masks for this.
OA_INLINE Vec LoadFewBytes(const void* from, int bytes) {
  Vec x{};
  std::memcpy(&x, from, bytes);
  return x;
}

OA_INLINE void StoreFewBytes(void* to, Vec x, int bytes) { std::memcpy(to, &x, bytes); }
#endif

OA_INLINE Vec Splat(float x) { return x - Vec{}; }
OA_INLINE Ints LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kNumbers);
}
OA_INLINE Vec ToFloat(Ints x) { return __builtin_convertvector(x, Vec); }
OA_INLINE Vec Abs(Vec x) { return Vec(Words(x) & 0x7fffffff); }
OA_INLINE int PadToLanes(int count) { return (count + kLanes - 1) & -kLanes; }

}  // namespace oa::cpu::OA_ISA

#if defined(OA_SIMD_AVX512)
#include "cpu/simd/avx512.h"
#elif defined(OA_SIMD_AVX2)
#include "cpu/simd/avx2.h"
#elif defined(OA_SIMD_NEON)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif
