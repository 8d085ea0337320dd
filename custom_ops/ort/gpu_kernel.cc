// Runs a node on ONNX Runtime's GPU provider, on its stream and without synchronising.
#include "gpu/backend.h"
#include "gpu/runtime.h"
#include "ort/kernel.h"
#include "ort/plugin/name.h"

namespace oa::ort {
namespace {

class GpuKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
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

// Under our own provider. Its stream is the neighbour's; if that offers none, the work of the two is ordered by
// waiting.
class PluginKernel final : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  void Run(OrtKernelContext* context) const override {
    const OrtMemoryInfo* memory = nullptr;
    int device = 0;
    void* stream = nullptr;
    api_.Check(api_.AllocatorGetInfo(allocator_, &memory));
    api_.Check(api_.MemoryInfoGetId(memory, &device));
    api_.Check(api_.KernelContext_GetGPUComputeStream(context, &stream));
    gpu::UseDevice(device);
    if (!stream) gpu::AwaitDevice();
    GpuKernel::Run(context);
    if (!stream) gpu::AwaitStream(stream);
  }
};

}  // namespace

const Provider kGpuProvider = {gpu::kProviderName, CreateKernel<GpuKernel>};
const Provider kPluginProvider = {plugin::kProviderName, CreateKernel<PluginKernel>};

}  // namespace oa::ort
