// What the hosts of our kernels need of the GPU's runtime: devices, memory and waiting.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.h"

namespace oa::gpu {

// On the PCI bus. ONNX Runtime tells devices, and so their memory, apart by it.
#ifdef OA_HIP
inline constexpr uint32_t kVendorId = 0x1002;
#else
inline constexpr uint32_t kVendorId = 0x10de;
#endif

// 0 without a driver.
int CountDevices();
// Makes a device the calling thread's current one, and returns the one that was.
int UseDevice(int index);

// Makes a GPU the thread's current one for a while.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : previous_(UseDevice(index)) {}
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    try {
      UseDevice(previous_);
    } catch (const Error&) {  // the device has failed, and its next use says so
    }
  }

 private:
  const int previous_;
};

// On the current device; null if there is no room.
void* AllocateMemory(size_t bytes);
// Waits for the work that may use the memory.
void FreeMemory(void* memory);
// Queues a copy between any two of the host and the devices.
void Transfer(void* to, const void* from, size_t bytes, void* stream);

// Whether the work that is queued on it goes to a graph.
bool IsCapturing(void* stream);
void AwaitStream(void* stream);
// All streams of the current device, whoever made them.
void AwaitDevice();

}  // namespace oa::gpu
