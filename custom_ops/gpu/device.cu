#include <map>
#include <mutex>
#include <set>

#include "core/error.h"
#include "gpu/backend.h"
#include "gpu/device.h"
#include "gpu/platform.h"

namespace oa::gpu {
namespace {

constexpr size_t kSharedWithoutAsking = 48 << 10;

void Check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again by the next call
  Fail("could not ", action, ": ", cudaGetErrorString(error));
}

__global__ void Probe() {}

Device Describe(int index) {
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, attribute, index), "query the GPU");
    return value;
  };
  Device device;
  device.index = index;
  device.capability = 10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
  device.multiprocessors = read(cudaDevAttrMultiProcessorCount);
  device.shared_per_block = read(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device.shared_per_multiprocessor = read(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device.l2_bytes = read(cudaDevAttrL2CacheSize);
  cudaFuncAttributes compiled;
  if (cudaFuncGetAttributes(&compiled, Probe) != cudaSuccess) {
    Fail("this build has no kernels for a GPU of compute capability ", device.capability / 10, ".",
         device.capability % 10, " (", cudaGetErrorString(cudaGetLastError()),
         "); 8.0 is the oldest supported, and ORT_ATTENTION_CUDA=ON builds for all from there");
  }
  device.overlaps_launches = compiled.ptxVersion >= 90;
  return device;
}

void AllowAllSharedMemory(const void* kernel, const Device& device) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, device.index})) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_per_block),
        "reserve shared memory");
  allowed.insert({kernel, device.index});
}

}  // namespace

const Device& CurrentDevice() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index = 0;
  Check(cudaGetDevice(&index), "find the GPU");
  const std::lock_guard lock(mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second : devices[index] = Describe(index);
}

void LaunchUntyped(const void* kernel, const Queue& queue, const Grid& grid, const void* arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) Reject("the call needs ", grid.blocks, " thread blocks, over the limit of ", INT32_MAX);
  if (grid.shared_bytes > kSharedWithoutAsking) AllowAllSharedMemory(kernel, queue.device);
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = &overlap;
  config.numAttrs = queue.device.overlaps_launches;
  void* parameters[] = {const_cast<void*>(arguments)};
  Check(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel");
}

void Copy(void* to, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)), "copy a cache");
}

}  // namespace oa::gpu
