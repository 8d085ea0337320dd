// Hopper's asynchronous matrix products, issued by a warpgroup for 64 rows.
// Operands in shared memory are cut into panels 64 channels wide, whose rows of 128 bytes are swizzled as TMA does it.
#pragma once

#include "gpu/attention/nvidia/async_copy.h"

namespace oa::gpu::sm90 {

inline constexpr int kPanel = 64;
inline constexpr int kPanelRowBytes = 128;

// The byte offset of a channel in a tile of `rows` rows.
OA_DEVICE int SwizzledOffset(int rows, unsigned row, unsigned channel) {
  return (channel / kPanel * rows + row) * kPanelRowBytes + (channel % kPanel * 2 ^ row % 8 * 16);
}

// The low word of an operand's descriptor; adding n moves it by 16 n bytes.
OA_DEVICE uint32_t Descriptor(const void* tile, int panel_bytes) {
  return (SharedAddress(tile) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16;
}

// The high word: eight rows take 1024 bytes, and the swizzle is 128 bytes wide.
OA_DEVICE uint64_t FullDescriptor(uint32_t descriptor) { return uint64_t{1024 >> 4 | 1u << 30} << 32 | descriptor; }

OA_DEVICE void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OA_DEVICE void CommitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
OA_DEVICE void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the calls above.
template <int kCount>
OA_DEVICE void Pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
OA_DEVICE void Pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <class T>
OA_DEVICE uint32_t AddPairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// clang-format off
#define OA_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OA_NAMES_48 OA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OA_NAMES_64 OA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OA_NAMES_80 OA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OA_NAMES_96 OA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OA_NAMES_128 OA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OA_FOUR(use, i) use(d[i]), use(d[i + 1]), use(d[i + 2]), use(d[i + 3])
#define OA_EIGHT(use, i) OA_FOUR(use, i), OA_FOUR(use, i + 4)
#define OA_SUMS_32(use) OA_EIGHT(use, 0), OA_EIGHT(use, 8)
#define OA_SUMS_48(use) OA_SUMS_32(use), OA_EIGHT(use, 16)
#define OA_SUMS_64(use) OA_SUMS_48(use), OA_EIGHT(use, 24)
#define OA_SUMS_80(use) OA_SUMS_64(use), OA_EIGHT(use, 32)
#define OA_SUMS_96(use) OA_SUMS_80(use), OA_EIGHT(use, 40)
#define OA_SUMS_128(use) OA_SUMS_96(use), OA_EIGHT(use, 48), OA_EIGHT(use, 56)
#define OA_WGMMA_OF(type, n, use, adds, operands, ...)                                                               \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." \
               type "." type " {" OA_NAMES_##n "}, " operands "; }"                                               \
               : OA_SUMS_##n(use) : __VA_ARGS__)
#define OA_WGMMA(n, ...)                                                                   \
  if constexpr (kColumns == n && std::is_same_v<T, Half>) OA_WGMMA_OF("f16", n, __VA_ARGS__); \
  if constexpr (kColumns == n && std::is_same_v<T, BFloat16>) OA_WGMMA_OF("bf16", n, __VA_ARGS__)
// clang-format on

// d = a b^T, or d += a b^T, over 16 channels of two operands in shared memory.
template <class T, int kColumns, bool kAdds>
OA_DEVICE void MultiplyShared(uint32_t a, uint32_t b, float* d) {
  static_assert(kColumns == 64 || kColumns == 128);
  if constexpr (kAdds) {
    OA_WGMMA(64, "+f", "1", "%32, %33, adds, 1, 1, 0, 0", "l"(FullDescriptor(a)), "l"(FullDescriptor(b)));
    OA_WGMMA(128, "+f", "1", "%64, %65, adds, 1, 1, 0, 0", "l"(FullDescriptor(a)), "l"(FullDescriptor(b)));
  } else {
    OA_WGMMA(64, "=f", "0", "%32, %33, adds, 1, 1, 0, 0", "l"(FullDescriptor(a)), "l"(FullDescriptor(b)));
    OA_WGMMA(128, "=f", "0", "%64, %65, adds, 1, 1, 0, 0", "l"(FullDescriptor(a)), "l"(FullDescriptor(b)));
  }
}

#define OA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(FullDescriptor(b))

// The same for 64 keys, with a in registers.
template <class T, bool kAdds>
OA_DEVICE void MultiplyRegistersByKeys(const uint32_t* a, uint32_t b, float* d) {
  constexpr int kColumns = 64;
  if constexpr (kAdds) {
    OA_WGMMA(64, "+f", "1", "{%32, %33, %34, %35}, %36, adds, 1, 1, 0", OA_INPUTS);
  } else {
    OA_WGMMA(64, "=f", "0", "{%32, %33, %34, %35}, %36, adds, 1, 1, 0", OA_INPUTS);
  }
}

// d += a b, or d = a b unless `adds`, over 16 rows of b, with a in registers.
template <class T, int kColumns>
OA_DEVICE void MultiplyRegisters(const uint32_t* a, uint32_t b, float* d, bool adds = true) {
  static_assert(kColumns % 16 == 0 && kColumns >= 32 && (kColumns <= 96 || kColumns == 128));
  OA_WGMMA(32, "+f", "%21", "{%16, %17, %18, %19}, %20, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
  OA_WGMMA(48, "+f", "%29", "{%24, %25, %26, %27}, %28, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
  OA_WGMMA(64, "+f", "%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
  OA_WGMMA(80, "+f", "%45", "{%40, %41, %42, %43}, %44, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
  OA_WGMMA(96, "+f", "%53", "{%48, %49, %50, %51}, %52, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
  OA_WGMMA(128, "+f", "%69", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", OA_INPUTS, "r"(uint32_t{adds}));
}

#undef OA_INPUTS

}  // namespace oa::gpu::sm90
