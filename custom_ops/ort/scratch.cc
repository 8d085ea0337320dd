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
  if (!buffer) return;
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

}  // namespace oa::ort
