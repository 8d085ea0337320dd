#include "cpu/machine.h"

#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <thread>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace oa::cpu {

int HardwareThreads() {
  static const int threads = std::max(1u, std::thread::hardware_concurrency());
  return threads;
}

size_t MemoryBytes() {
  static const size_t bytes = [] {
    struct sysinfo info;
    return sysinfo(&info) == 0 ? (size_t{info.totalram} + info.totalswap) * info.mem_unit : SIZE_MAX;
  }();
  return bytes;
}

#ifdef __x86_64__
// Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
bool CpuHasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool CpuHasAvx512() {
  return CpuHasAvx2() && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// Intel has the instruction too, but on a Xeon prefill took 149 ms with it and 95 ms in float32.
bool CpuHasFastBFloat16Dot() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

bool MayUseAmx() {
  static const bool granted = [] {
    constexpr unsigned kTilesOfBFloat16 = 1u << 22 | 1u << 24;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    unsigned unused, features;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) &&
           (features & kTilesOfBFloat16) == kTilesOfBFloat16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
}
#else
bool CpuHasFastBFloat16Dot() { return false; }
bool MayUseAmx() { return false; }
#endif

}  // namespace oa::cpu
