#include "cpu/machine.h"

#include <algorithm>
#include <cstdint>
#include <thread>

#if defined(_WIN32)
#include <windows.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace oa::cpu {

int HardwareThreads() {
  static const int threads = std::max(1u, std::thread::hardware_concurrency());
  return threads;
}

size_t MemoryBytes() {
  static const size_t bytes = []() -> size_t {
#if defined(_WIN32)
    MEMORYSTATUSEX status = {};
    status.dwLength = sizeof status;
    // The page file grows on demand, by default to three times the memory.
    if (GlobalMemoryStatusEx(&status)) return std::max<size_t>(status.ullTotalPageFile, 4 * status.ullTotalPhys);
#elif defined(__linux__)
    struct sysinfo info;
    if (sysinfo(&info) == 0) return (size_t{info.totalram} + info.totalswap) * info.mem_unit;
#endif
    return SIZE_MAX;  // macOS adds swap for as long as the disk lasts
  }();
  return bytes;
}

#ifdef __x86_64__
// Not __builtin_cpu_supports, which needs a part of the compiler's runtime that not every toolchain has.
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool HasAll(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

// Whether the operating system saves these groups of registers.
bool SystemSaves(uint64_t groups) {
  if (!HasAll(Leaf(1).ecx, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return HasAll(low, groups);
}

bool SystemGrantsTiles() {
  [[maybe_unused]] constexpr int kTileData = 18;  // XFEATURE_XTILEDATA
#if defined(_WIN32)
  return HasAll(GetEnabledXStateFeatures(), uint64_t{1} << kTileData);
#elif defined(__linux__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

// Each answer is kept, because in a virtual machine the question takes microseconds.
bool CpuHasAvx2() {
  constexpr uint64_t kXmmAndYmm = 0x6;
  static const bool has =
      SystemSaves(kXmmAndYmm) && HasAll(Leaf(1).ecx, bit_AVX | bit_FMA | bit_F16C) && HasAll(Leaf(7).ebx, bit_AVX2);
  return has;
}

bool CpuHasAvx512() {
  constexpr uint64_t kMasksAndZmm = 0xe0;
  static const bool has = CpuHasAvx2() && SystemSaves(kMasksAndZmm) &&
                          HasAll(Leaf(7).ebx, 0u | bit_BMI2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return has;
}

bool CpuIsIntel() {
  static const bool is = Leaf(0).ebx == signature_INTEL_ebx;
  return is;
}

// Intel has the instruction too, but on a Xeon prefill took 149 ms with it and 95 ms in float32.
bool CpuHasFastBFloat16Dot() {
  static const bool has = CpuHasAvx512() && HasAll(Leaf(7, 1).eax, bit_AVX512BF16) && Leaf(0).ebx == signature_AMD_ebx;
  return has;
}

bool MayUseAmx() {
  constexpr unsigned kTilesOfBFloat16 = 1u << 22 | 1u << 24;
  static const bool granted = HasAll(Leaf(7).edx, kTilesOfBFloat16) && SystemGrantsTiles();
  return granted;
}
#else
bool CpuIsIntel() { return false; }

// BFMMLA does four times the work of an FMA. Apple's cores are not known to be faster with it, so they stay in float32.
bool CpuHasFastBFloat16Dot() {
#if defined(__linux__) && defined(__aarch64__)
  static const bool has = [] {
    constexpr uint64_t kCpuId = 1 << 11, kBFloat16 = 1 << 14, kApple = 0x61;  // HWCAP_CPUID, HWCAP2_BF16
    if (!(getauxval(AT_HWCAP) & kCpuId) || !(getauxval(AT_HWCAP2) & kBFloat16)) return false;
    uint64_t id;
    asm volatile("mrs %0, midr_el1" : "=r"(id));
    return (id >> 24 & 0xff) != kApple;
  }();
  return has;
#else
  return false;
#endif
}

bool MayUseAmx() { return false; }
#endif

}  // namespace oa::cpu
