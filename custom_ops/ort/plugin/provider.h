// The plugin provider of one session. It claims our nodes and no others; their kernels are the custom operators that
// RegisterCustomOps lists under its name.
// It makes no stream. A session has one stream for each kind of device, made by the first provider that offers one, so
// our nodes then get the neighbour's.
#pragma once

#include <memory>

#include "ort/plugin/copies.h"
#include "ort/plugin/runs.h"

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
  const std::shared_ptr<Runs> runs_ = std::make_shared<Runs>();  // shared with the allocator, which may outlive us
};

}  // namespace oa::plugin
