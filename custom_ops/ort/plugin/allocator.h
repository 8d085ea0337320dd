// Device memory. A session has one allocator for each device: that of its first provider there. So ours also serves the
// provider after us.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "ort/plugin/host.h"
#include "ort/plugin/runs.h"

namespace oa::plugin {

class Allocator : public OrtAllocator {
 public:
  // Freeing device memory waits for the device, so the allocator of a session's `runs` recycles its blocks instead.
  // Work on a block may still be queued then. That is safe within a run, which has one stream; while runs overlap, it
  // waits.
  Allocator(const Host& host, const OrtMemoryInfo* info, std::shared_ptr<const Runs> runs = nullptr);
  Allocator(const Allocator&) = delete;
  ~Allocator();

 private:
  void* Take(size_t bytes);
  void Give(void* block);
  void FreeIdleBlocks();

  const OrtMemoryInfo* const info_;
  const int device_;
  const std::shared_ptr<const Runs> runs_;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> lent_;
  std::multimap<size_t, void*> idle_;
  size_t lent_bytes_ = 0;
  size_t most_lent_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace oa::plugin
