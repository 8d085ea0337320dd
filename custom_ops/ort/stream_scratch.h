// Scratch memory for work on a GPU's stream, which outlasts its call.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "ort/scratch.h"

namespace oa::ort {

// The nodes of a session share one workspace for each stream. It goes only to later calls on the same stream.
class StreamScratch {
  struct Buffer {
    void* data = nullptr;
    size_t bytes = 0;
    bool captured = false;  // a CUDA graph may use it at any time, for as long as the session lives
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
    void Grow(Buffer& buffer, size_t bytes);

    StreamScratch& owner_;
    void* const stream_;
    std::multimap<void*, Workspace>::node_type workspace_;
    size_t used_ = 0;
    bool capturing_ = false;
  };

  StreamScratch(const Api& api, const OrtKernelInfo* info) : allocator_(api, info) {}
  ~StreamScratch();
  static std::shared_ptr<StreamScratch> Of(const Api& api, const OrtKernelInfo* info);

 private:
  const Allocator allocator_;
  std::mutex mutex_;
  std::multimap<void*, Workspace> idle_;  // by stream
  std::vector<void*> outgrown_;           // but not free to go
};

}  // namespace oa::ort
