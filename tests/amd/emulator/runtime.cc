// One small GPU whose memory is the host's. Work is done at once.
#include <hip/hip_runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace oa::gpu {
alignas(16) char shared_memory[64 << 10];
}

namespace {

// Reads as NaN in every floating-point type.
constexpr int kPoison = 0xff;

struct Mapping {
  char* start;
  size_t bytes;
};

std::mutex mutex;
std::map<void*, Mapping>& mappings = *new std::map<void*, Mapping>;  // tensors may be freed while the process exits

}  // namespace

const char* hipGetErrorString(hipError_t error) { return error == hipErrorOutOfMemory ? "out of memory" : "bad value"; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int* index) { return *index = 0, hipSuccess; }
hipError_t hipSetDevice(int index) { return index == 0 ? hipSuccess : hipErrorInvalidValue; }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipDeviceSynchronize() { return hipSuccess; }

// Enough compute units that short decodes are split, and few enough that prompts are not.
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {"gfx90a:sramecc+:xnack-", /*multiProcessorCount=*/8, /*l2CacheSize=*/1 << 20,
                 /*totalGlobalMem=*/size_t{16} << 30};
  return hipSuccess;
}

// The memory ends, to within 16 bytes, at a page that faults.
hipError_t hipMalloc(void** memory, size_t bytes) {
  const size_t page = getpagesize(), padded = (bytes + 15) / 16 * 16, usable = (padded + page - 1) / page * page;
  void* start = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return hipErrorOutOfMemory;
  char* first = static_cast<char*>(start) + page;
  if (mprotect(first, usable, PROT_READ | PROT_WRITE)) return munmap(start, usable + 2 * page), hipErrorOutOfMemory;
  std::memset(first, kPoison, usable);
  *memory = first + usable - padded;
  const std::lock_guard lock(mutex);
  mappings[*memory] = {static_cast<char*>(start), usable + 2 * page};
  return hipSuccess;
}

hipError_t hipFree(void* memory) {
  const std::lock_guard lock(mutex);
  const auto found = mappings.extract(memory);
  if (!found) return hipErrorInvalidValue;
  munmap(found.mapped().start, found.mapped().bytes);
  return hipSuccess;
}

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  if (bytes) std::memcpy(to, from, bytes);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t) {
  return hipMemcpy(to, from, bytes, kind);
}

hipError_t hipLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes,
                           hipStream_t) {
  using oa::gpu::shared_memory;
  if (threads.x % emulator::kWaveSize || threads.x > emulator::kMaxThreads || shared_bytes > sizeof(shared_memory)) {
    return hipErrorInvalidValue;
  }
  // The parameter's type is unknown here. All large structs are passed alike, so the largest that HIP allows stands in
  // for it, filled up with what follows it on the caller's stack.
  struct Parameter {
    char bytes[4096];
  };
  const Parameter parameter = *static_cast<const Parameter*>(parameters[0]);
  const auto function = reinterpret_cast<void (*)(Parameter)>(const_cast<void*>(kernel));
  const std::lock_guard lock(mutex);
  for (unsigned block = 0; block < blocks.x; ++block) {
    std::memset(shared_memory, kPoison, shared_bytes);
    emulator::RunBlock(block, threads.x, [&] { function(parameter); });
  }
  return hipSuccess;
}
