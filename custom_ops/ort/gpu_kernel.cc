// Runs a node on ONNX Runtime's GPU provider, on its stream and without synchronising.
#include "gpu/backend.h"
#include "ort/kernel.h"

namespace oa::ort {
namespace {

class GpuKernel final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  class GpuCall final : public ContextCall {
   public:
    GpuCall(const GpuKernel& kernel, OrtKernelContext* context)
        : ContextCall(kernel, context), options_(kernel.options_) {
      api_.Check(api_.KernelContext_GetGPUComputeStream(context, &stream_));
      api_.Check(api_.AllocatorGetInfo(kernel.allocator_, &memory_));
    }

    bool CanReadValues() const override { return false; }
    void Attend(const AttentionPlan& plan) override { gpu::Attend(plan, options_, stream_, *this); }
    void Rotate(const RotaryProblem& problem) override { gpu::Rotate(problem, stream_); }
    void Copy(void* to, const void* from, size_t bytes) override { gpu::Copy(to, from, bytes, stream_); }

   private:
    // The arena ties this memory to the stream. So it can be freed as soon as the work is queued, like any
    // intermediate tensor: only later work on the same stream gets it, and a captured graph keeps that order.
    OrtStatus* AllocateBuffer(size_t bytes, void** buffer) override {
      return api_.KernelContext_GetScratchBuffer(context_, memory_, bytes, buffer);
    }

    const gpu::Options& options_;
    void* stream_ = nullptr;
    const OrtMemoryInfo* memory_ = nullptr;
  };

  void Run(OrtKernelContext* context) const override {
    GpuCall call(*this, context);
    operator_->Run(call);
  }

  const gpu::Options options_ = gpu::ReadOptions();
};

}  // namespace

const Provider kGpuProvider = {gpu::kProviderName, CreateKernel<GpuKernel>};

}  // namespace oa::ort
