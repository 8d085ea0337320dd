// Device memory. A session has one allocator for each device: that of its first provider there. So ours also serves the
// provider after us.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "ort/plugin/host.h"

namespace oa::plugin {

class Allocator : public OrtAllocator {
 public:
  // Freeing device memory waits for the device, so a session's allocator `recycles` its blocks instead. A block is
  // handed out again while work on it may still be queued, which is safe only if all users share one stream.
  Allocator(const Host& host, const OrtMemoryInfo* info, bool recycles);
  Allocator(const Allocator&) = delete;
  ~Allocator();

 private:
  void* Take(size_t bytes);
  void Give(void* block);
  void FreeIdleBlocks();

  const OrtMemoryInfo* const info_;
  const int device_;
  const bool recycles_;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> lent_;
  std::multimap<size_t, void*> idle_;
  size_t lent_bytes_ = 0;
  size_t most_lent_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace oa::plugin
