// The plugin provider of one session. It claims our nodes and no others; their kernels are the custom operators that
// RegisterCustomOps lists under its name.
// It makes no stream. A session has one stream for each kind of device, made by the first provider that offers one, so
// our nodes then get the neighbour's.
#pragma once

#include <mutex>

#include "ort/plugin/copies.h"

namespace oa::plugin {

class Provider : public OrtEp {
 public:
  Provider(const Host& host, int device);
  Provider(const Provider&) = delete;

 private:
  void ClaimNodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) const;

  const Host& host_;
  const int device_;
  const Owned<OrtKernelRegistry> copy_kernels_;
  // Runs take turns, and each ends with the device idle. Concurrent ones would have a stream each, and the allocator
  // could pass a block from one to the other too early.
  std::mutex running_;
};

}  // namespace oa::plugin
