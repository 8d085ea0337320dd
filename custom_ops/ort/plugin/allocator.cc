#include "ort/plugin/allocator.h"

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

Allocator::Allocator(const Host& host, const OrtMemoryInfo* info, std::shared_ptr<const Runs> runs)
    : OrtAllocator{},
      info_(info),
      device_(host.ep.MemoryDevice_GetDeviceId(host.ep.MemoryInfo_GetMemoryDevice(info))),
      runs_(std::move(runs)) {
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
  const size_t size = runs_ ? BlockSize(bytes) : bytes;
  const std::lock_guard lock(mutex_);
  void* block = nullptr;
  if (const auto found = idle_.find(size); found != idle_.end()) {
    if (runs_->Overlap()) {
      const gpu::DeviceScope scope(device_);
      gpu::AwaitDevice();
    }
    block = found->second;
    idle_.erase(found);
    idle_bytes_ -= size;
  } else {
    const gpu::DeviceScope scope(device_);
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
  if (!runs_) FreeIdleBlocks();
}

void Allocator::FreeIdleBlocks() {
  for (const auto& [size, block] : idle_) gpu::FreeMemory(block);
  idle_.clear();
  idle_bytes_ = 0;
}

}  // namespace oa::plugin
