// AddNorm: its table, and the validation of a call.
#include <algorithm>

#include "core/attributes.h"

namespace oa {
namespace {

enum Input { kInput, kResidual, kBias, kWeight, kShift, kOutputLike };
enum Output { kOutput, kSum };

// It may lack leading axes of the input, or have 1 there.
void CheckResidual(const Tensor& residual, const Tensor& input) {
  if (residual.type != input.type && residual.type != DataType::kFloat32) {
    Reject("residual must have the type of input, ", input.type, ", or float32, but has ", residual.type);
  }
  const int64_t *first = residual.shape.dims, *end = first + residual.shape.rank;
  while (first + 1 < end && *first == 1) ++first;
  const int rank = input.shape.rank;
  if (first == end || residual.shape.rank > rank || !std::equal(first, end, input.shape.dims + rank - (end - first))) {
    Reject("residual must have the shape of input, ", input.shape, ", or its last dimensions, but has ",
           residual.shape);
  }
}

class AddNorm final : public Operator {
 public:
  explicit AddNorm(const Node& node)
      : epsilon_(ReadEpsilon(node, "epsilon", 1e-5f)),
        weight_offset_(ReadFinite(node, "weight_offset", 0)),
        rms_(ReadFlag(node, "rms", false)),
        has_sum_(node.HasOutput(kSum)) {}

  void Run(Call& call) const override {
    const Tensor input = call.Input(kInput);
    NormProblem p;
    p.type = p.input_type = p.output_type = input.type;
    p.channels = ChannelsOf(input);
    p.rows = RowsOf(input);
    p.input = input.data;
    if (const Tensor residual = call.Input(kResidual)) {
      CheckResidual(residual, input);
      p.type = residual.type;
      p.residual = residual.data;
      p.residual_rows = RowsOf(residual);
    }
    if (const Tensor like = call.Input(kOutputLike)) {
      if (like.type != p.type && p.type != DataType::kFloat32) {
        Reject("output_like must have the type of input, ", p.type, ", unless residual is float32, but has ",
               like.type);
      }
      p.output_type = like.type;
    }
    p.bias = ReadPerChannel(call.Input(kBias), p.type, p.channels);
    p.weight = ReadPerChannel(call.Input(kWeight), p.type, p.channels);
    p.shift = ReadPerChannel(call.Input(kShift), p.type, p.channels);
    p.epsilon = epsilon_;
    p.weight_offset = p.weight ? weight_offset_ : 0;
    p.rms = rms_;
    p.output = call.Output(kOutput, input.shape);
    if (has_sum_) p.sum = call.Output(kSum, input.shape);
    if (p.rows) call.Normalise(p);
  }

 private:
  float epsilon_, weight_offset_;
  bool rms_, has_sum_;
};

}  // namespace

const OperatorSchema& AddNormSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {"AddNorm",
                                        {{"input", Kind::kData, true},
                                         {"residual", Kind::kSum},
                                         {"bias"},
                                         {"weight"},
                                         {"shift"},
                                         {"output_like", Kind::kResult}},
                                        {{"output", Kind::kResult, true}, {"sum", Kind::kSum}},
                                        {"epsilon", "rms", "weight_offset"},
                                        /*quantised_cache=*/false,
                                        Create<AddNorm>,
                                        /*updates_input_cache=*/false,
                                        /*may_overwrite_input=*/true};
  return schema;
}

}  // namespace oa
