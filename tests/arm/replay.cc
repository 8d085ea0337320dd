// Runs operator calls from standard input through validation and the CPU backend, with no ONNX Runtime, so that the
// case table can check a cross-compiled build under an emulator. test_neon.py speaks the other side.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "core/operator.h"
#include "cpu/backend.h"

namespace oa {
namespace {

// Every message is a sequence of blobs, each after its size.
std::string ReadBlob() {
  uint64_t size = 0;
  if (std::fread(&size, sizeof(size), 1, stdin) != 1) std::exit(0);
  std::string blob(size, '\0');
  if (std::fread(blob.data(), 1, size, stdin) != size) std::exit(1);
  return blob;
}

int64_t ReadNumber() { return std::stoll(ReadBlob()); }

void WriteBlob(const std::string& blob) {
  const uint64_t size = blob.size();
  std::fwrite(&size, sizeof(size), 1, stdout);
  std::fwrite(blob.data(), 1, size, stdout);
}

class ReplayedCall final : public Node, public Call, public Scratch, public ThreadPool {
 public:
  ReplayedCall() : name_(ReadBlob()) {
    for (int64_t left = ReadNumber(); left > 0; --left) {
      const std::string name = ReadBlob();
      attributes_[name] = ReadBlob();
    }
    buffers_.resize(ReadNumber());
    for (std::string& buffer : buffers_) buffer = ReadBlob();
    for (int64_t left = ReadNumber(); left > 0; --left) ReadInput();
    for (int64_t left = ReadNumber(); left > 0; --left) {
      const int64_t slot = ReadNumber();
      outputs_[slot] = buffers_[ReadNumber()].data();
    }
  }

  // Answers with an error's text, or an empty one, and then every buffer as the call left it.
  void RunAndAnswer() {
    try {
      for (const OperatorSchema* schema : AllSchemas()) {
        if (name_ == schema->name) CreateOperator(*(schema_ = schema), *this)->Run(*this);
      }
      WriteBlob("");
    } catch (const Error& error) {
      WriteBlob(error.what());
    }
    for (const std::string& buffer : buffers_) WriteBlob(buffer);
    std::fflush(stdout);
  }

 private:
  void ReadInput() {
    Tensor& tensor = inputs_[ReadNumber()];
    tensor.given = true;
    tensor.data = buffers_[ReadNumber()].data();
    tensor.type = static_cast<DataType>(ReadNumber());
    tensor.shape.rank = ReadNumber();
    for (int axis = 0; axis < tensor.shape.rank; ++axis) tensor.shape.dims[axis] = ReadNumber();
  }

  bool HasAttribute(const char* name) const override { return attributes_.count(name); }
  bool HasOutput(int slot) const override { return outputs_.count(slot); }
  std::optional<std::string> Text(const char* name) const override {
    return HasAttribute(name) ? std::optional(attributes_.at(name)) : std::nullopt;
  }
  std::optional<int64_t> Int(const char* name) const override {
    return HasAttribute(name) ? std::optional<int64_t>(std::stoll(*Text(name))) : std::nullopt;
  }
  std::optional<float> Float(const char* name) const override {
    return HasAttribute(name) ? std::optional<float>(std::stod(*Text(name))) : std::nullopt;
  }

  Tensor Input(int slot) override {
    inputs_[slot].name = schema_->inputs[slot].name;
    return inputs_[slot];
  }
  void* Output(int slot, const Shape&) override { return outputs_.at(slot); }
  Scratch& scratch() override { return *this; }
  bool CanReadValues() const override { return true; }
  size_t MemoryBytes() const override { return SIZE_MAX; }
  void Attend(const AttentionPlan& plan) override { kernels_.attention(plan, options_, *this, *this); }
  void Rotate(const RotaryProblem& problem) override { kernels_.rotary(problem, *this, *this); }
  void Normalise(const NormProblem& problem) override { kernels_.norm(problem, *this); }
  void Activate(const ActivationProblem& problem) override { kernels_.activation(problem, *this); }
  void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  // Filled with NaN, so that a kernel that counts on zeros fails.
  void* Allocate(size_t bytes) override {
    constexpr size_t kAlignment = 64;
    void* memory = std::aligned_alloc(kAlignment, RoundUp(bytes + 1, kAlignment));
    scratch_.emplace_back(memory, std::free);
    return std::memset(memory, 0xff, bytes);
  }

  void ParallelFor(size_t count, void (*task)(void*, size_t), void* state) override {
    std::vector<std::thread> threads;
    for (size_t i = 0; i < count; ++i) threads.emplace_back(task, state, i);
    for (std::thread& thread : threads) thread.join();
  }

  const cpu::Kernels& kernels_ = cpu::SelectKernels(SessionEntries().Isa());
  const cpu::Options options_ = cpu::ChooseOptions(SessionEntries());
  const std::string name_;
  const OperatorSchema* schema_ = nullptr;
  std::map<std::string, std::string> attributes_;
  std::vector<std::string> buffers_;
  std::map<int, Tensor> inputs_;
  std::map<int, void*> outputs_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> scratch_;
};

}  // namespace
}  // namespace oa

int main() {
  for (;;) oa::ReplayedCall().RunAndAnswer();
}
