#include "cpu/machine.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <thread>

namespace oa::cpu {

int HardwareThreads() {
  static const int threads = std::max(1u, std::thread::hardware_concurrency());
  return threads;
}

size_t Level2CacheBytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 512 << 10;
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
#endif

}  // namespace oa::cpu
