#include "ort/stream_scratch.h"

#include "gpu/runtime/memory.h"

namespace oa::ort {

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

StreamScratch::~StreamScratch() {
  for (const auto& [stream, workspace] : idle_) {
    for (const Buffer& buffer : workspace) allocator_.Free(buffer.data);
  }
  for (void* data : outgrown_) allocator_.Free(data);
}

void* StreamScratch::Lease::Allocate(size_t bytes) {
  if (!workspace_) {
    capturing_ = gpu::IsCapturing(stream_);
    const std::lock_guard lock(owner_.mutex_);
    const auto idle = owner_.idle_.find(stream_);
    workspace_ = owner_.idle_.extract(idle != owner_.idle_.end() ? idle : owner_.idle_.emplace(stream_, Workspace()));
  }
  Workspace& workspace = workspace_.mapped();
  if (used_ == workspace.size()) workspace.emplace_back();
  Buffer& buffer = workspace[used_++];
  if (!buffer.data || buffer.bytes < bytes) Grow(buffer, bytes);
  buffer.captured |= capturing_;
  return buffer.data;
}

// Giving a buffer back takes a wait for the stream. An eighth to spare makes that rare, if sizes creep up.
void StreamScratch::Lease::Grow(Buffer& buffer, size_t bytes) {
  const size_t roomy = buffer.bytes + buffer.bytes / 8;
  if (buffer.data && (buffer.captured || capturing_)) {
    const std::lock_guard lock(owner_.mutex_);
    owner_.outgrown_.push_back(buffer.data);
  } else if (buffer.data) {
    gpu::AwaitStream(stream_);
    owner_.allocator_.Free(buffer.data);
  }
  buffer = {};
  if (bytes < roomy) bytes = roomy;
  buffer = {owner_.allocator_.Allocate(bytes), bytes};
}

}  // namespace oa::ort
