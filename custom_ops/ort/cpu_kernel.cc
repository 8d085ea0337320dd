// Runs a node on ONNX Runtime's CPU provider, with its thread pool and its allocator.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/machine.h"
#include "ort/kernel.h"
#include "ort/scratch.h"

namespace oa::ort {
namespace {

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema, const SessionEntries& entries)
      : Kernel(api, info, schema),
        kernels_(cpu::SelectKernels(entries.Isa())),
        options_(cpu::ChooseOptions(entries)),
        allocator_(api_, info) {}

 private:
  class CpuCall final : public ContextCall, public ThreadPool {
   public:
    CpuCall(const CpuKernel& kernel, OrtKernelContext* context)
        : ContextCall(kernel, context),
          kernels_(kernel.kernels_),
          options_(kernel.options_),
          scratch_(kernel.allocator_) {}

    Scratch& scratch() override { return scratch_; }
    bool CanReadValues() const override { return true; }
    size_t MemoryBytes() const override { return cpu::MemoryBytes(); }
    void Attend(const AttentionPlan& plan) override { kernels_.attention(plan, options_, *this, scratch_); }
    void Rotate(const RotaryProblem& problem) override { kernels_.rotary(problem, *this, scratch_); }
    void Normalise(const NormProblem& problem) override { kernels_.norm(problem, *this); }
    void Activate(const ActivationProblem& problem) override { kernels_.activation(problem, *this); }
    void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

    void ParallelFor(size_t count, void (*task)(void*, size_t), void* state) override {
      if (count) api_.Check(api_.KernelContext_ParallelFor(context_, task, count, /*num_batch=*/0, state));
    }

   private:
    const cpu::Kernels& kernels_;
    const cpu::Options& options_;
    OwnedScratch scratch_;
  };

  void Run(OrtKernelContext* context) const override {
    CpuCall call(*this, context);
    operator_->Run(call);
  }

  const cpu::Kernels& kernels_;
  const cpu::Options options_;
  const Allocator allocator_;
};

}  // namespace

const Provider kCpuProvider = {"CPUExecutionProvider", CreateKernel<CpuKernel>};

}  // namespace oa::ort
