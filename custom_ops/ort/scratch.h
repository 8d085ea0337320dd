// Scratch memory from a provider's allocator. KernelContext_GetScratchBuffer is of no use: it crashes 1.20 on the CPU,
// and on a GPU it aborts the process when memory runs out.
#pragma once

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

}  // namespace oa::ort
