// BiasActivation: its table, and the validation of a call.
#include "core/attributes.h"

namespace oa {
namespace {

enum Input { kInput, kBias, kUp };
enum Halves { kNoHalves, kGateFirst, kUpFirst };

Activation ReadActivation(const Node& node) {
  const std::optional<std::string> name = node.Text("activation");
  if (!name) Reject("attribute activation is required, but is absent");
  if (name == "identity") return Activation::kIdentity;
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  Reject("attribute activation must be gelu, gelu_tanh, silu, relu or identity, but is ", Quoted(*name));
}

class BiasActivation final : public Operator {
 public:
  explicit BiasActivation(const Node& node)
      : activation_(ReadActivation(node)),
        alpha_(ReadFinite(node, "alpha", 1)),
        halves_(static_cast<Halves>(ReadInt(node, "gated", kNoHalves, kNoHalves, kUpFirst))) {}

  void Run(Call& call) const override {
    const Tensor input = call.Input(kInput), up = call.Input(kUp);
    ActivationProblem p;
    p.type = input.type;
    p.activation = activation_;
    p.alpha = alpha_;
    p.stride = p.channels = ChannelsOf(input);
    p.rows = RowsOf(input);
    p.input = input.data;
    p.bias = ReadPerChannel(call.Input(kBias), p.type, p.channels);
    if (up) {
      if (halves_) Reject("up must be absent when attribute gated is ", int{halves_}, ", but has shape ", up.shape);
      ExpectType(up, {p.type});
      ExpectShape(up, input.shape, "of input");
      p.up = up.data;
    }
    if (halves_) SplitChannels(p, input);
    Shape shape = input.shape;
    shape.dims[shape.rank - 1] = p.channels;
    p.output = call.Output(0, shape);
    if (halves_ && p.rows && p.output == input.data) {
      Reject(
          "output must not share the memory of input when gated, but does; the model may declare one shape for both");
    }
    if (p.rows) call.Activate(p);
  }

 private:
  void SplitChannels(ActivationProblem& p, const Tensor& input) const {
    if (p.channels % 2) Reject("the last dimension of input must be even when gated, but its shape is ", input.shape);
    p.channels /= 2;
    p.up = p.input;
    p.up_bias = p.bias;
    for (const void** second :
         {halves_ == kGateFirst ? &p.up : &p.input, halves_ == kGateFirst ? &p.up_bias : &p.bias}) {
      *second = Advance(*second, p.type, p.channels);
    }
  }

  Activation activation_;
  float alpha_;
  Halves halves_;
};

}  // namespace

const OperatorSchema& BiasActivationSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {"BiasActivation",
                                        {{"input", Kind::kData, true}, {"bias"}, {"up"}},
                                        {{"output", Kind::kData, true}},
                                        {"activation", "alpha", "gated"},
                                        /*quantised_cache=*/false,
                                        Create<BiasActivation>,
                                        /*updates_input_cache=*/false,
                                        /*may_overwrite_input=*/true};
  return schema;
}

}  // namespace oa
