// Runs a node on ONNX Runtime's GPU provider, on its stream and without synchronising.
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"
#include "gpu/runtime/memory.h"
#include "ort/kernel.h"
#include "ort/plugin/name.h"
#include "ort/scratch.h"

namespace oa::ort {
namespace {

class GpuKernel : public Kernel {
 public:
  GpuKernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema)
      : Kernel(api, info, schema), scratch_(StreamScratch::Of(api_, info)) {}

 protected:
  class GpuCall final : public ContextCall {
   public:
    GpuCall(const GpuKernel& kernel, OrtKernelContext* context)
        : ContextCall(kernel, context),
          options_(kernel.options_),
          stream_(kernel.Stream(context)),
          scratch_(*kernel.scratch_, stream_) {}

    Scratch& scratch() override { return scratch_; }
    bool CanReadValues() const override { return false; }
    size_t MemoryBytes() const override { return gpu::CurrentDevice().memory_bytes; }
    void CheckLimits(const AttentionProblem& problem) const override { gpu::CheckLimits(problem); }
    void Attend(const AttentionPlan& plan) override { gpu::Attend(plan, options_, stream_, scratch_); }
    void Rotate(const RotaryProblem& problem) override { gpu::Rotate(problem, stream_); }
    void Copy(void* to, const void* from, size_t bytes) override { gpu::Copy(to, from, bytes, stream_); }

   private:
    const gpu::Options& options_;
    void* const stream_;
    StreamScratch::Lease scratch_;
  };

  void* Stream(OrtKernelContext* context) const {
    void* stream = nullptr;
    api_.Check(api_.KernelContext_GetGPUComputeStream(context, &stream));
    return stream;
  }

  void Run(OrtKernelContext* context) const override {
    GpuCall call(*this, context);
    operator_->Run(call);
  }

  const gpu::Options options_ = gpu::ReadOptions();
  const std::shared_ptr<StreamScratch> scratch_;
};

// Under our own provider. Its stream is the neighbour's; if that offers none, the work of the two is ordered by
// waiting.
class PluginKernel final : public GpuKernel {
 public:
  PluginKernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema)
      : GpuKernel(api, info, schema) {
    api_.Check(api_.MemoryInfoGetId(Allocator(api_, info).Memory(), &device_));
  }

 private:
  void Run(OrtKernelContext* context) const override {
    void* stream = Stream(context);
    gpu::UseDevice(device_);
    if (!stream) gpu::AwaitDevice();
    GpuKernel::Run(context);
    if (!stream) gpu::AwaitStream(stream);
  }

  int device_ = 0;
};

}  // namespace

const Provider kGpuProvider = {gpu::kProviderName, CreateKernel<GpuKernel>};
const Provider kPluginProvider = {plugin::kProviderName, CreateKernel<PluginKernel>};

}  // namespace oa::ort
