// All calls of the CUDA or HIP runtime.
#include <map>
#include <mutex>
#include <set>

#include "core/error.h"
#include "gpu/attention/amd/choose.h"
#include "gpu/common/platform.h"
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"
#include "gpu/runtime/memory.h"
#ifdef OA_HIP
#include "built_targets.h"
#endif

namespace oa::gpu {
namespace {

using Stream = OA_RUNTIME(Stream_t);

// Clears the error, so that the next call does not report it again.
bool Failed(OA_RUNTIME(Error_t) error) {
  if (error == OA_RUNTIME(Success)) return false;
  static_cast<void>(OA_RUNTIME(GetLastError)());
  return true;
}

void Check(OA_RUNTIME(Error_t) error, const char* action) {
  if (Failed(error)) Fail("could not ", action, ": ", OA_RUNTIME(GetErrorString)(error));
}

#ifdef OA_HIP

// HIP aborts the process when a kernel is missing, so this is decided by name.
Device Describe(int index) {
  hipDeviceProp_t properties;
  Check(hipGetDeviceProperties(&properties, index), "query the GPU");
  const std::string with_features = properties.gcnArchName, target = with_features.substr(0, with_features.find(':'));
  if (Join(" ", kBuiltTargets, " ").find(" " + target + " ") == std::string::npos) {
    Fail("this build has kernels for ", kBuiltTargets, ", but the GPU is ", Quoted(target),
         "; add it to ORT_ATTENTION_HIP_ARCHITECTURES");
  }
  Device device = {};
  device.index = index;
  device.capability = HasMfma(target) ? kMfmaCapability : 0;
  device.multiprocessors = properties.multiProcessorCount;
  device.shared = {kLdsBytes, kLdsBytes};
  device.l2_bytes = properties.l2CacheSize;
  device.memory_bytes = properties.totalGlobalMem;
  return device;
}

void Enqueue(const void* kernel, const Queue& queue, const Grid& grid, const void* arguments) {
  // HIP counts a grid in threads.
  if (grid.blocks * grid.threads > UINT32_MAX) {
    Reject("the call needs ", grid.blocks * grid.threads, " threads, over the limit of ", UINT32_MAX);
  }
  void* parameters[] = {const_cast<void*>(arguments)};
  Check(hipLaunchKernel(kernel, dim3(static_cast<unsigned>(grid.blocks)), dim3(grid.threads), parameters,
                        grid.shared_bytes, static_cast<Stream>(queue.stream)),
        "launch a kernel");
}

#else

constexpr size_t kSharedWithoutAsking = 48 << 10;

__global__ void Probe() {}

void AllowAllResources(const void* kernel, int shared_bytes, bool clusters) {
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve shared memory");
  if (clusters)
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allow clusters");
}

cudaLaunchAttribute ClustersOf(int blocks) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  return attribute;
}

// A cluster lies within one group of multiprocessors, and those differ in size from card to card.
void CountClusters(Device& device) {
  AllowAllResources(reinterpret_cast<const void*>(Probe), device.shared.per_block, true);
  for (int size = 2; size <= kLargestCluster; ++size) {
    cudaLaunchAttribute attribute = ClustersOf(size);
    const cudaLaunchConfig_t config = {dim3(size), dim3(128),  static_cast<size_t>(device.shared.per_block),
                                       nullptr,    &attribute, 1};
    if (Failed(cudaOccupancyMaxActiveClusters(device.clusters + size, Probe, &config))) device.clusters[size] = 0;
  }
}

Device Describe(int index) {
  cudaDeviceProp properties;
  Check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  Device device = {};
  device.index = index;
  device.capability = 10 * properties.major + properties.minor;
  device.multiprocessors = properties.multiProcessorCount;
  device.shared.per_block = static_cast<int>(properties.sharedMemPerBlockOptin);
  device.shared.per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor);
  device.l2_bytes = properties.l2CacheSize;
  device.memory_bytes = properties.totalGlobalMem;
  cudaFuncAttributes compiled;
  if (cudaFuncGetAttributes(&compiled, Probe) != cudaSuccess) {
    Fail("this build has no kernels for a GPU of compute capability ", device.capability / 10, ".",
         device.capability % 10, " (", cudaGetErrorString(cudaGetLastError()),
         "); 7.5 is the oldest supported, and ORT_ATTENTION_CUDA=ON builds for all from there");
  }
  device.code_version = compiled.ptxVersion;
  device.overlaps_launches = compiled.ptxVersion >= 90;
  // Later cards have clusters too, but they were never tried there.
  if (device.capability == 90 && compiled.ptxVersion == 90) CountClusters(device);
  return device;
}

void AllowAllResourcesOnce(const void* kernel, const Device& device) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int> > allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, device.index})) return;
  const Device& whole = CurrentDevice();  // `device` may have another card's limits
  AllowAllResources(kernel, whole.shared.per_block, whole.clusters[2] > 0);
  allowed.insert({kernel, device.index});
}

void Enqueue(const void* kernel, const Queue& queue, const Grid& grid, const void* arguments) {
  if (grid.shared_bytes > kSharedWithoutAsking || grid.cluster > 1) AllowAllResourcesOnce(kernel, queue.device);
  cudaLaunchAttribute attributes[2] = {{}, ClustersOf(grid.cluster)};
  cudaLaunchAttribute& overlap = attributes[0];
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = attributes;
  config.numAttrs = grid.cluster > 1 ? 2 : queue.device.overlaps_launches;
  void* parameters[] = {const_cast<void*>(arguments)};
  Check(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel");
}

#endif

}  // namespace

const Device& CurrentDevice() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index = 0;
  Check(OA_RUNTIME(GetDevice)(&index), "find the GPU");
  const std::lock_guard lock(mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second : devices[index] = Describe(index);
}

void LaunchUntyped(const void* kernel, const Queue& queue, const Grid& grid, const void* arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) Reject("the call needs ", grid.blocks, " thread blocks, over the limit of ", INT32_MAX);
  Enqueue(kernel, queue, grid, arguments);
}

void Copy(void* to, const void* from, size_t bytes, void* stream) {
  Check(OA_RUNTIME(MemcpyAsync)(to, from, bytes, OA_RUNTIME(MemcpyDeviceToDevice), static_cast<Stream>(stream)),
        "copy a cache");
}

int CountDevices() {
  int count = 0;
  return Failed(OA_RUNTIME(GetDeviceCount)(&count)) ? 0 : count;
}

int UseDevice(int index) {
  int previous = 0;
  Check(OA_RUNTIME(GetDevice)(&previous), "find the GPU");
  if (previous != index) Check(OA_RUNTIME(SetDevice)(index), "select the GPU");
  return previous;
}

void* AllocateMemory(size_t bytes) {
  void* memory = nullptr;
  return Failed(OA_RUNTIME(Malloc)(&memory, bytes)) ? nullptr : memory;
}

void FreeMemory(void* memory) { Failed(OA_RUNTIME(Free)(memory)); }

void Transfer(void* to, const void* from, size_t bytes, void* stream) {
  Check(OA_RUNTIME(MemcpyAsync)(to, from, bytes, OA_RUNTIME(MemcpyDefault), static_cast<Stream>(stream)),
        "copy a tensor");
}

bool IsCapturing(void* stream) {
  OA_RUNTIME(StreamCaptureStatus) status = OA_RUNTIME(StreamCaptureStatusNone);
  // The default stream cannot be captured, and asking about it fails while another is.
  if (stream) Check(OA_RUNTIME(StreamIsCapturing)(static_cast<Stream>(stream), &status), "query the stream");
  return status != OA_RUNTIME(StreamCaptureStatusNone);
}

void AwaitStream(void* stream) { Check(OA_RUNTIME(StreamSynchronize)(static_cast<Stream>(stream)), "run on the GPU"); }

void AwaitDevice() { Check(OA_RUNTIME(DeviceSynchronize)(), "run on the GPU"); }

}  // namespace oa::gpu
