// The operators, independent of any runtime: their tables, and the interfaces through which a host runs them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/attention.h"
#include "core/host.h"
#include "core/rowwise.h"
#include "core/tensor.h"

namespace oa {

inline constexpr char kDomain[] = "ai.ort_attention";
inline constexpr int kOpset = 1;

// A node as it stands in the graph. The getters throw Error for an attribute of another type.
class Node {
 public:
  virtual bool HasAttribute(const char* name) const = 0;
  virtual std::optional<int64_t> Int(const char* name) const = 0;
  virtual std::optional<float> Float(const char* name) const = 0;
  virtual std::optional<std::string> Text(const char* name) const = 0;
  virtual bool HasOutput(int slot) const = 0;

 protected:
  ~Node() = default;
};

// One run of a node on one backend.
class Call {
 public:
  virtual Tensor Input(int slot) = 0;
  // Only for a slot that the node has.
  virtual void* Output(int slot, const Shape& shape) = 0;
  virtual Scratch& scratch() = 0;
  // False on a GPU, where reading a value would synchronise: its kernels guard themselves instead.
  virtual bool CanReadValues() const = 0;
  // Throws Error for sizes past this backend's own limits. Comes before any output is allocated.
  virtual void CheckLimits(const AttentionProblem&) const {}
  // All that the backend's device has, used or not.
  virtual size_t MemoryBytes() const = 0;
  // Whether Attend would honour the `query_bias` and `value_bias` of this problem.
  virtual bool AddsProjectionBias(const AttentionProblem&) const { return true; }

  virtual void Attend(const AttentionPlan& plan) = 0;
  virtual void Rotate(const RotaryProblem& problem) = 0;
  virtual void Normalise(const NormProblem& problem) = 0;
  virtual void Activate(const ActivationProblem& problem) = 0;
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;

 protected:
  ~Call() = default;
};

// A node whose attributes were accepted. Run validates a call, then hands it to the backend; it keeps no state.
class Operator {
 public:
  virtual ~Operator() = default;
  virtual void Run(Call& call) const = 0;
};

struct Slot {
  enum class Kind {
    kData,    // has the node's data type
    kCache,   // has the node's cache type
    kSum,     // has the type of the node's residual stream
    kResult,  // has the type that the node gives its result
    kOther,   // its type is checked on each call
    kHost,    // likewise, and stays in host memory
  };
  const char* name;
  Kind kind = Kind::kOther;
  bool required = false;
};

struct OperatorSchema {
  const char* name;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<const char*> attributes;
  bool quantised_cache;
  std::unique_ptr<Operator> (*create)(const Node& node);
  bool updates_input_cache = false;  // even when the node has no cache outputs
  bool may_overwrite_input = false;  // on the CPU, output 0 may have the memory of an input 0 of the same shape
};

template <class Concrete>
std::unique_ptr<Operator> Create(const Node& node) {
  return std::make_unique<Concrete>(node);
}

const OperatorSchema& RotaryEmbeddingSchema();
const OperatorSchema& GroupQueryAttentionSchema();
const OperatorSchema& SparseAttentionSchema();
const OperatorSchema& PagedAttentionSchema();
const OperatorSchema& VarlenAttentionSchema();
const OperatorSchema& AddNormSchema();
const OperatorSchema& BiasActivationSchema();
const std::vector<const OperatorSchema*>& AllSchemas();

// Throws Error for a bad attribute, or one that belongs to a related operator and would otherwise be ignored.
std::unique_ptr<Operator> CreateOperator(const OperatorSchema& schema, const Node& node);

}  // namespace oa
