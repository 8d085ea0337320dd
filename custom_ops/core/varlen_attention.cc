// VarlenAttention: its table, and the validation of a call into an attention problem.
#include "core/attention_inputs.h"
#include "core/mask_inputs.h"
#include "core/projection_bias.h"
#include "core/value_checks.h"

namespace oa {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kFirstTokens,
  kTotalLength,
  kPositions,
  kCos,
  kSin,
  kBias,
  kSinks,
  kQueryNorm,
  kKeyNorm,
  kKeyMask,
  kKeyStarts,
  kKeyEnds,
  kQuerySegments,
  kKeySegments,
  kRelativeBias,
  kQkvBias
};

// The tokens of a model keep an axis for the batch, of size 1.
Tensor WithoutBatchAxis(Tensor tensor) {
  const Shape shape = tensor.shape;
  if (shape.rank == 3 && shape[0] == 1) tensor.shape = {shape[1], shape[2]};
  return tensor;
}

// Returns the padded length.
int DescribeLengths(AttentionProblem& p, Call& call) {
  DescribeFirstTokens(p, call.Input(kFirstTokens));
  const int padded = ReadTotalLength(call.Input(kTotalLength), p);
  p.lengths.total = p.query_length = p.key_length = Min(padded, p.lengths.tokens);
  p.cache.rows = p.lengths.tokens;
  if (const Tensor positions = call.Input(kPositions)) {
    ExpectType(positions, {DataType::kInt32});
    ExpectOnePerToken(p, positions);
    p.columns = {positions.As<int32_t>(), padded};
  }
  return padded;
}

// A table without a row for each token is indexed by the token's column.
void RotateByColumn(AttentionProblem& p, int padded) {
  Rotation& rotation = p.rotation;
  if (!rotation.width || rotation.lookup != Rotation::Lookup::kPosition) return;
  if (rotation.rows < padded) {
    Reject("cos_cache must have at least total_sequence_length (", padded, ") rows, but has ", rotation.rows);
  }
  if (!p.columns.data) return;
  rotation.lookup = Rotation::Lookup::kIds;
  rotation.ids = {p.columns.data, DataType::kInt32};
}

void PlaceKeys(AttentionProblem& p, Call& call) {
  if (KeepsKeys(p)) return UseInputsAsCache(p);
  const auto allocate = [&](int channels) {
    const int64_t row = RowBytes(p.type, channels), head = row * p.cache.rows;
    return CacheView{static_cast<char*>(call.scratch().Allocate(head * p.kv_heads)), 0, head, row};
  };
  p.cache.key = allocate(p.head_size);
  p.cache.value = allocate(p.value_head_size);
  p.cache.append = true;
}

class VarlenAttention final : public Operator {
 public:
  explicit VarlenAttention(const Node& node) : attributes_(node) {}

  void Run(Call& call) const override {
    const Tensor query = call.Input(kQuery);
    AttentionProblem p = DescribeTokens(attributes_, WithoutBatchAxis(query), WithoutBatchAxis(call.Input(kKey)),
                                        WithoutBatchAxis(call.Input(kValue)), /*ragged=*/true);
    const int padded = DescribeLengths(p, call);
    DescribeRotation(p, attributes_, call.Input(kCos), call.Input(kSin), {}, 0);
    RotateByColumn(p, padded);
    DescribeNorms(p, attributes_, call.Input(kQueryNorm), call.Input(kKeyNorm));
    DescribeBias(p, call.Input(kBias), call.Input(kRelativeBias), padded, padded);
    DescribeSinks(p, attributes_, call.Input(kSinks));
    DescribeKeyMask(p, call.Input(kKeyMask));
    DescribeKeyRanges(p, call.Input(kKeyStarts), call.Input(kKeyEnds));
    DescribeSegments(p, attributes_, call.Input(kQuerySegments), call.Input(kKeySegments));
    const ProjectionBias qkv_bias(p, call.Input(kQkvBias));
    if (call.CanReadValues() && p.lengths.tokens) CheckValues(p, "total_sequence_length");

    DescribeOutput(p, call, query);
    if (p.lengths.tokens == 0) return;
    PlaceKeys(p, call);
    qkv_bias.Apply(call, p);
    call.Attend({{}, p, {}});
  }

 private:
  AttentionAttributes attributes_;
};

}  // namespace

const OperatorSchema& VarlenAttentionSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {
      "VarlenAttention",
      {{"query", Kind::kData, true},
       {"key"},
       {"value"},
       {"cumulative_sequence_length", Kind::kOther, true},
       {"total_sequence_length", Kind::kHost, true},
       {"token_positions"},
       {"cos_cache"},
       {"sin_cache"},
       {"attention_bias"},
       {"head_sink"},
       {"q_norm_weight"},
       {"k_norm_weight"},
       {"key_mask"},
       {"key_starts"},
       {"key_ends"},
       {"query_segments"},
       {"key_segments"},
       {"relative_bias"},
       {"qkv_bias"}},
      {{"output", Kind::kData, true}},
      {"num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "left_window_size", "right_window_size",
       "segment_union", "softcap", "smooth_softmax", "do_rotary", "rotary_interleaved", "qk_norm_epsilon",
       "q_norm_epsilon", "k_norm_epsilon", "binary_key_mask"},
      /*quantised_cache=*/false,
      Create<VarlenAttention>};
  return schema;
}

}  // namespace oa
