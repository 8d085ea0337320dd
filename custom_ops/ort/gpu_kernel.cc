// Runs a node on ONNX Runtime's GPU provider, on its stream and without synchronising.
#include <atomic>
#include <set>

#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"
#include "gpu/runtime/memory.h"
#include "ort/kernel.h"
#include "ort/library.h"
#include "ort/plugin/name.h"
#include "ort/stream_scratch.h"

namespace oa::ort {
namespace {

// From the CUDA provider's cuda_resource.h.
constexpr int kCudaResourceVersion = 3, kUseTf32Resource = 10011;

// True for the first to ask about these words, in this process.
bool IsNews(const std::string& words) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  return said.insert(words).second;
}

class GpuKernel : public Kernel {
 public:
  GpuKernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema, const SessionEntries& entries)
      : Kernel(api, info, schema), tf32_(entries.Tf32().Flag()), scratch_(StreamScratch::Of(api_, info)) {
    api_.Check(api_.MemoryInfoGetId(Allocator(api_, info).Memory(), &device_));
    const gpu::DeviceScope scope(device_);
    gpu::CurrentDevice();  // refuses a card that this build has no kernels for
  }

 protected:
  class GpuCall final : public ContextCall {
   public:
    GpuCall(const GpuKernel& kernel, OrtKernelContext* context)
        : ContextCall(kernel, context),
          node_(kernel),
          stream_(kernel.Stream(context)),
          scratch_(*kernel.scratch_, stream_) {}

    Scratch& scratch() override { return scratch_; }
    bool CanReadValues() const override { return false; }
    size_t MemoryBytes() const override { return gpu::CurrentDevice().memory_bytes; }
    void CheckLimits(const AttentionProblem& problem) const override { gpu::CheckLimits(problem); }
    bool AddsProjectionBias(const AttentionProblem& p) const override { return gpu::AddsProjectionBias(p, Options(p)); }
    void Attend(const AttentionPlan& plan) override {
      node_.Report(gpu::Attend(plan, Options(plan.problem), stream_, scratch_));
    }
    void Rotate(const RotaryProblem& problem) override { gpu::Rotate(problem, stream_); }
    void Normalise(const NormProblem& problem) override { gpu::Normalise(problem, stream_); }
    void Activate(const ActivationProblem& problem) override { gpu::ApplyActivation(problem, stream_); }
    void Copy(void* to, const void* from, size_t bytes) override { gpu::Copy(to, from, bytes, stream_); }

   private:
    gpu::Options Options(const AttentionProblem& p) const {
      gpu::Options options = node_.options_;
      if (p.type == DataType::kFloat32) options.tf32 = node_.tf32_ ? *node_.tf32_ : node_.ProviderUsesTf32(context_);
      return options;
    }

    const GpuKernel& node_;
    void* const stream_;
    StreamScratch::Lease scratch_;
  };

  void* Stream(OrtKernelContext* context) const {
    void* stream = nullptr;
    api_.Check(api_.KernelContext_GetGPUComputeStream(context, &stream));
    return stream;
  }

  virtual bool ProviderUsesTf32(OrtKernelContext* context) const {
    void* flag = nullptr;
    if (gpu::kHasTf32)
      api_.Check(api_.KernelContext_GetResource(context, kCudaResourceVersion, kUseTf32Resource, &flag));
    return flag != nullptr;
  }

  void Run(OrtKernelContext* context) const override {
    GpuCall call(*this, context);
    operator_->Run(call);
  }

  int device_ = 0;

 private:
  void Report(gpu::Choice choice) const {
    if (!choice.kernel || last_kernel_.exchange(choice.kernel, std::memory_order_relaxed) == choice.kernel) return;
    newest_gpu_kernel = choice.kernel;
    const std::string words = Join("attention runs on the kernel '", choice.kernel, "'");
    Log(ORT_LOGGING_LEVEL_INFO, words);
    if (choice.slow_because && IsNews(words + choice.slow_because)) {
      Log(ORT_LOGGING_LEVEL_WARNING,
          Join(words, ", which is several times slower than the best, because ", choice.slow_because));
    }
  }

  const gpu::Options options_ = gpu::ReadOptions();
  const std::optional<bool> tf32_;
  const std::shared_ptr<StreamScratch> scratch_;
  mutable std::atomic<const char*> last_kernel_{nullptr};
};

// Under our own provider. Its stream is the neighbour's; if that offers none, the work of the two is ordered by
// waiting.
class PluginKernel final : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  bool ProviderUsesTf32(OrtKernelContext*) const override { return true; }

  void Run(OrtKernelContext* context) const override {
    void* stream = Stream(context);
    gpu::UseDevice(device_);
    if (!stream) gpu::AwaitDevice();
    GpuKernel::Run(context);
    if (!stream) gpu::AwaitStream(stream);
  }
};

}  // namespace

const Provider kGpuProvider = {gpu::kProviderName, CreateKernel<GpuKernel>};
const Provider kPluginProvider = {plugin::kProviderName, CreateKernel<PluginKernel>};

}  // namespace oa::ort
