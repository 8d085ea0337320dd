// Tile registers: squares of kLanes x kLanes words. With AVX-512 they are AMX's. The scalar kernels emulate them, so
// that the code above is tested on any processor.
#pragma once

#include "cpu/simd/simd.h"

#if defined(OA_SIMD_AVX512) || defined(OA_SIMD_SCALAR)
#define OA_HAS_TILES

namespace oa::cpu::OA_ISA {

#ifdef OA_SIMD_AVX512

// The calling thread may use tiles while one of these lives. Strides count words.
class Tiles {
 public:
  OA_INLINE Tiles() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const configuration;
    asm volatile("ldtilecfg %0" ::"m"(configuration));
  }
  OA_INLINE ~Tiles() { asm volatile("tilerelease"); }

  template <int Tile>
  static OA_INLINE void Clear() {
    asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
  }

  template <int Tile>
  static OA_INLINE void Fetch(const float* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
  }

  // For what need not stay in L1.
  template <int Tile>
  static OA_INLINE void Stream(const float* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
  }

  template <int Tile>
  static OA_INLINE void Put(float* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "n"(Tile) : "memory");
  }

  // Sums[i, j] += the dot products of the bfloat16 pairs Left[i, k] and Right[k, j], over k.
  template <int Sums, int Left, int Right>
  static OA_INLINE void Multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
  }
};

#else

class Tiles {
 public:
  Tiles() {}

  template <int Tile>
  static void Clear() {
    for (Vec& row : tiles_[Tile]) row = Vec{};
  }

  template <int Tile>
  static void Fetch(const float* from, int64_t stride) {
    for (int i = 0; i < kLanes; ++i) tiles_[Tile][i] = Load(from + i * stride);
  }

  template <int Tile>
  static void Stream(const float* from, int64_t stride) {
    Fetch<Tile>(from, stride);
  }

  template <int Tile>
  static void Put(float* to, int64_t stride) {
    for (int i = 0; i < kLanes; ++i) Store(to + i * stride, tiles_[Tile][i]);
  }

  template <int Sums, int Left, int Right>
  static void Multiply() {
    for (int i = 0; i < kLanes * kLanes; ++i) {
      const Words left = Words{} + Words(tiles_[Left][i / kLanes])[i % kLanes],
                  right = Words(tiles_[Right][i % kLanes]);
      tiles_[Sums][i / kLanes] += Vec(left << 16) * Vec(right << 16) + Vec(left & 0xffff0000) * Vec(right & 0xffff0000);
    }
  }

 private:
  static inline thread_local Vec tiles_[8][kLanes];
};

#endif

}  // namespace oa::cpu::OA_ISA
#endif
