// Copies to and from the GPU. A session leaves them to its first provider there, also those that a later one needs.
#pragma once

#include "ort/plugin/host.h"

namespace oa::plugin {

// For weights, and for a graph's inputs and outputs.
class DataTransfer : public OrtDataTransferImpl {
 public:
  explicit DataTransfer(const Host& host);

 private:
  const Host& host_;
};

// For the nodes that ONNX Runtime puts between the CPU's and the GPU's. It has kernels to fall back on, but they belong
// to the CPU provider, so their MemcpyFromHost leaves its result on the host.
Owned<OrtKernelRegistry> ListCopyKernels(const Host& host);

}  // namespace oa::plugin
