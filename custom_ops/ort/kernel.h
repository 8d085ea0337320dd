// What ONNX Runtime holds for a node, and the tensors of one run of it.
#pragma once

#include <memory>

#include "core/operator.h"
#include "core/settings.h"
#include "ort/api.h"

namespace oa::ort {

class Kernel {
 public:
  Kernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema);
  Kernel(const Kernel&) = delete;
  virtual ~Kernel() = default;

  // May run on several threads at once.
  OrtStatus* Compute(OrtKernelContext* context) const {
    return api_.Guard(schema_.name, [&] { Run(context); });
  }

 protected:
  class ContextCall;
  virtual void Run(OrtKernelContext* context) const = 0;
  // To the session's logger.
  void Log(OrtLoggingLevel level, const std::string& message) const;

  const Api api_;
  const OperatorSchema& schema_;
  std::unique_ptr<Operator> operator_;
  const OrtLogger* logger_ = nullptr;
};

// The part of a call that is the same on every provider.
class Kernel::ContextCall : public Call {
 public:
  ContextCall(const Kernel& kernel, OrtKernelContext* context)
      : kernel_(kernel), api_(kernel.api_), context_(context) {}
  ContextCall(const ContextCall&) = delete;

  Tensor Input(int slot) override;
  void* Output(int slot, const Shape& shape) override;

 protected:
  ~ContextCall() = default;

  const Kernel& kernel_;
  const Api& api_;
  OrtKernelContext* context_;
};

// An execution provider that our operators are registered for.
struct Provider {
  const char* name;
  std::unique_ptr<Kernel> (*create)(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema,
                                    const SessionEntries& entries);
};

template <class Concrete>
std::unique_ptr<Kernel> CreateKernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema,
                                     const SessionEntries& entries) {
  return std::make_unique<Concrete>(api, info, schema, entries);
}

extern const Provider kCpuProvider;
extern const Provider kGpuProvider;     // only in a build with a GPU backend
extern const Provider kPluginProvider;  // likewise

}  // namespace oa::ort
