#include "ort/scratch.h"

#include "core/types.h"

namespace oa::ort {

Allocator::Allocator(const Api& api, const OrtKernelInfo* info) : api_(api) {
  api_.Check(api_.KernelInfoGetAllocator(info, OrtMemTypeDefault, &allocator_));
}

Allocator::~Allocator() { api_.ReleaseAllocator(allocator_); }

void* Allocator::Allocate(size_t bytes) const {
  void* buffer = nullptr;
  OrtStatus* status = api_.AllocatorAlloc(allocator_, Max<size_t>(bytes, 1), &buffer);
  if (status || !buffer) {
    Fail("out of memory for ", bytes, " bytes of scratch", status ? ": " + api_.Consume(status) : "");
  }
  return buffer;
}

void Allocator::Free(void* buffer) const noexcept {
  if (OrtStatus* status = api_.AllocatorFree(allocator_, buffer)) api_.ReleaseStatus(status);
}

const OrtMemoryInfo* Allocator::Memory() const {
  const OrtMemoryInfo* memory = nullptr;
  api_.Check(api_.AllocatorGetInfo(allocator_, &memory));
  return memory;
}

OwnedScratch::~OwnedScratch() {
  for (void* buffer : buffers_) allocator_.Free(buffer);
}

void* OwnedScratch::Allocate(size_t bytes) {
  buffers_.reserve(buffers_.size() + 1);
  return buffers_.emplace_back(allocator_.Allocate(bytes));
}

std::shared_ptr<StreamScratch> StreamScratch::Of(const Api& api, const OrtKernelInfo* info) {
  static std::mutex mutex;
  static std::map<const OrtMemoryInfo*, std::weak_ptr<StreamScratch>> all;
  const auto fresh = std::make_shared<StreamScratch>(api, info);
  const std::lock_guard lock(mutex);
  for (auto entry = all.begin(); entry != all.end();)
    entry = entry->second.expired() ? all.erase(entry) : std::next(entry);
  std::weak_ptr<StreamScratch>& known = all[fresh->allocator_.Memory()];
  if (auto shared = known.lock()) return shared;
  known = fresh;
  return fresh;
}

StreamScratch::Lease::~Lease() {
  if (!workspace_) return;
  const std::lock_guard lock(owner_.mutex_);
  owner_.idle_.insert(std::move(workspace_));
}

void* StreamScratch::Lease::Allocate(size_t bytes) {
  const std::lock_guard lock(owner_.mutex_);
  if (!workspace_) {
    const auto idle = owner_.idle_.find(stream_);
    workspace_ = owner_.idle_.extract(idle != owner_.idle_.end() ? idle : owner_.idle_.emplace(stream_, Workspace()));
  }
  Workspace& workspace = workspace_.mapped();
  if (used_ == workspace.size()) workspace.emplace_back();
  Buffer& buffer = workspace[used_++];
  if (!buffer.data || buffer.bytes < bytes) {
    // The outgrown buffer may still be in use. Doubling keeps all of those together smaller than the new one.
    const size_t grown = Max(bytes, 2 * buffer.bytes);
    buffer = {owner_.buffers_.Allocate(grown), grown};
  }
  return buffer.data;
}

}  // namespace oa::ort
