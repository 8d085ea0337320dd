#include "ort/plugin/memory.h"

#include "core/types.h"

namespace oa::plugin {
namespace {

// Eight sizes to each doubling, so that a cache that grows by a token usually fits the block that it just left.
size_t BlockSize(size_t bytes) {
  size_t step = 256;
  while (step < bytes / 16) step *= 2;
  return Max(bytes, RoundUp(bytes, step));
}

}  // namespace

Allocator::Allocator(const Host& host, const OrtMemoryInfo* info, bool recycles)
    : OrtAllocator{},
      info_(info),
      device_(host.ep.MemoryDevice_GetDeviceId(host.ep.MemoryInfo_GetMemoryDevice(info))),
      recycles_(recycles) {
  version = kApiVersion;
  Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info_; };
  // Null is this interface's only way to fail.
  Alloc = Reserve = [](OrtAllocator* self, size_t bytes) -> void* {
    try {
      return bytes ? static_cast<Allocator*>(self)->Take(bytes) : nullptr;
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  Free = [](OrtAllocator* self, void* block) { static_cast<Allocator*>(self)->Give(block); };
}

Allocator::~Allocator() { FreeIdleBlocks(); }

void* Allocator::Take(size_t bytes) {
  const size_t size = recycles_ ? BlockSize(bytes) : bytes;
  const std::lock_guard lock(mutex_);
  void* block = nullptr;
  if (const auto found = idle_.find(size); found != idle_.end()) {
    block = found->second;
    idle_.erase(found);
    idle_bytes_ -= size;
  } else {
    const DeviceScope scope(device_);
    // Sizes that are no longer asked for must not pile up.
    if (idle_bytes_ > 2 * most_lent_bytes_) FreeIdleBlocks();
    if (!(block = gpu::AllocateMemory(size))) {
      FreeIdleBlocks();
      if (!(block = gpu::AllocateMemory(size))) return nullptr;
    }
  }
  lent_[block] = size;
  most_lent_bytes_ = Max(most_lent_bytes_, lent_bytes_ += size);
  return block;
}

void Allocator::Give(void* block) {
  const std::lock_guard lock(mutex_);
  const auto loan = lent_.extract(block);
  if (!loan) return;
  lent_bytes_ -= loan.mapped();
  idle_bytes_ += loan.mapped();
  idle_.emplace(loan.mapped(), block);
  if (!recycles_) FreeIdleBlocks();
}

void Allocator::FreeIdleBlocks() {
  for (const auto& [size, block] : idle_) gpu::FreeMemory(block);
  idle_.clear();
  idle_bytes_ = 0;
}

DataTransfer::DataTransfer(const Host& host) : OrtDataTransferImpl{}, host_(host) {
  ort_version_supported = kApiVersion;
  Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<DataTransfer*>(self); };
  CanCopy = [](const OrtDataTransferImpl* base, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    const auto& self = *static_cast<const DataTransfer*>(base);
    return self.IsOurs(from) ? self.IsOurs(to) || self.IsHost(to) : self.IsHost(from) && self.IsOurs(to);
  };
  CopyTensors = [](OrtDataTransferImpl* base, const OrtValue** from, OrtValue** to, OrtSyncStream** streams,
                   size_t count) noexcept {
    const auto& self = *static_cast<const DataTransfer*>(base);
    return self.host_.Guard([&] {
      for (size_t i = 0; i < count; ++i) self.Copy(from[i], to[i], streams ? streams[i] : nullptr);
    });
  };
}

bool DataTransfer::IsOurs(const OrtMemoryDevice* device) const {
  return !IsHost(device) && host_.ep.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         host_.ep.MemoryDevice_GetVendorId(device) == gpu::kVendorId;
}

bool DataTransfer::IsHost(const OrtMemoryDevice* device) const {
  return host_.ep.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         host_.ep.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

// The stream, if there is one, is our neighbour's.
void DataTransfer::Copy(const OrtValue* from, OrtValue* to, OrtSyncStream* stream) const {
  const void* source = nullptr;
  void* target = nullptr;
  size_t bytes = 0;
  host_.Check(host_.api.GetTensorData(from, &source));
  host_.Check(host_.api.GetTensorMutableData(to, &target));
  host_.Check(host_.api.GetTensorSizeInBytes(from, &bytes));
  if (bytes == 0 || source == target) return;

  const OrtMemoryDevice* from_device = host_.ep.Value_GetMemoryDevice(from);
  const OrtMemoryDevice* to_device = host_.ep.Value_GetMemoryDevice(to);
  const DeviceScope scope(host_.ep.MemoryDevice_GetDeviceId(IsOurs(from_device) ? from_device : to_device));
  void* const handle = stream ? host_.api.SyncStream_GetHandle(stream) : nullptr;
  if (!handle) gpu::AwaitDevice();
  gpu::Transfer(target, source, bytes, handle);
  // The host's side may be read or freed as soon as we return.
  if (!handle || !host_.ep.MemoryDevice_AreEqual(from_device, to_device)) gpu::AwaitStream(handle);
}

}  // namespace oa::plugin
