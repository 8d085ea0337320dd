// Scratch memory from a provider's allocator. KernelContext_GetScratchBuffer is of no use: it crashes 1.20 on the CPU,
// and on a GPU it aborts the process when memory runs out.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/host.h"
#include "ort/api.h"

namespace oa::ort {

// The allocator of a node's device.
class Allocator {
 public:
  Allocator(const Api& api, const OrtKernelInfo* info);
  Allocator(const Allocator&) = delete;
  ~Allocator();

  void* Allocate(size_t bytes) const;
  void Free(void* buffer) const noexcept;
  // The same for all the nodes that share the memory.
  const OrtMemoryInfo* Memory() const;

 private:
  const Api api_;
  OrtAllocator* allocator_ = nullptr;
};

// Frees all that it allocated when it is destroyed. That suits work which is done when the call returns.
class OwnedScratch final : public Scratch {
 public:
  explicit OwnedScratch(const Allocator& allocator) : allocator_(allocator) {}
  OwnedScratch(const OwnedScratch&) = delete;
  ~OwnedScratch();

  void* Allocate(size_t bytes) override;

 private:
  const Allocator& allocator_;
  std::vector<void*> buffers_;
};

// Work on a stream outlasts its call, and a captured graph repeats it at any time. So its memory is kept for as long as
// any node of the session lives, and goes only to later calls on the same stream, of whichever node.
class StreamScratch {
  struct Buffer {
    void* data = nullptr;
    size_t bytes = 0;
  };
  using Workspace = std::vector<Buffer>;  // a call's n-th allocation takes the n-th buffer

 public:
  // A workspace for one call. Threads that share a stream each get their own.
  class Lease final : public Scratch {
   public:
    Lease(StreamScratch& owner, void* stream) : owner_(owner), stream_(stream) {}
    Lease(const Lease&) = delete;
    ~Lease();

    void* Allocate(size_t bytes) override;

   private:
    StreamScratch& owner_;
    void* const stream_;
    std::multimap<void*, Workspace>::node_type workspace_;
    size_t used_ = 0;
  };

  StreamScratch(const Api& api, const OrtKernelInfo* info) : allocator_(api, info) {}
  static std::shared_ptr<StreamScratch> Of(const Api& api, const OrtKernelInfo* info);

 private:
  const Allocator allocator_;
  std::mutex mutex_;
  OwnedScratch buffers_{allocator_};
  std::multimap<void*, Workspace> idle_;  // by stream
};

}  // namespace oa::ort
