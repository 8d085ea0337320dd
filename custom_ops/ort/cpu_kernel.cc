// Runs a node on ONNX Runtime's CPU provider, with its thread pool and its allocator.
#include <cstring>

#include "cpu/backend.h"
#include "ort/kernel.h"

namespace oa::ort {
namespace {

class CpuKernel final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  class CpuCall final : public ContextCall, public ThreadPool {
   public:
    CpuCall(const CpuKernel& kernel, OrtKernelContext* context)
        : ContextCall(kernel, context), kernels_(kernel.kernels_), allocator_(kernel.allocator_) {}

    bool CanReadValues() const override { return true; }
    void Attend(const AttentionPlan& plan) override { kernels_.attention(plan, *this, *this); }
    void Rotate(const RotaryProblem& problem) override { kernels_.rotary(problem, *this, *this); }
    void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

    void ParallelFor(size_t count, void (*task)(void*, size_t), void* state) override {
      if (count) api_.Check(api_.KernelContext_ParallelFor(context_, task, count, /*num_batch=*/0, state));
    }

   private:
    // Not KernelContext_GetScratchBuffer, which crashes 1.20 on the CPU.
    OrtStatus* AllocateBuffer(size_t bytes, void** buffer) override {
      return api_.AllocatorAlloc(allocator_, bytes, buffer);
    }

    const cpu::Kernels& kernels_;
    OrtAllocator* allocator_;
  };

  void Run(OrtKernelContext* context) const override {
    CpuCall call(*this, context);
    operator_->Run(call);
  }

  const cpu::Kernels& kernels_ = cpu::SelectKernels();
};

}  // namespace

const Provider kCpuProvider = {"CPUExecutionProvider", CreateKernel<CpuKernel>};

}  // namespace oa::ort
