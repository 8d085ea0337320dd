// GroupQueryAttention: its table, and the validation of a call into an attention problem.
#include "core/attention_inputs.h"
#include "core/contiguous_cache.h"
#include "core/mask_inputs.h"
#include "core/value_checks.h"

namespace oa {
namespace {

enum Input {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kSeqlensK,
  kTotalLength,
  kCos,
  kSin,
  kPositionIds,
  kBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQuerySeqlens,
  kKeyMask,
  kKeyStarts,
  kKeyEnds,
  kQuerySegments,
  kKeySegments,
  kRelativeBias,
  kQkvBias
};
enum Output { kOutput, kPresentKey, kPresentValue, kOutputQk };

class GroupQueryAttention final : public Operator {
 public:
  explicit GroupQueryAttention(const Node& node)
      : attributes_(node),
        sliding_(ReadFlag(node, "sliding_window_cache", false)),
        microsoft_positions_(ReadFlag(node, "microsoft_positions", false)),
        cache_bits_(ReadInt(node, "kv_cache_bit_width", 0, 0, 8)),
        qk_mode_(static_cast<QkOutput>(ReadInt(node, "qk_output", 0, 0, 2))),
        has_present_key_(node.HasOutput(kPresentKey)),
        has_present_value_(node.HasOutput(kPresentValue)) {
    if (!attributes_.causal && attributes_.local_window >= 0) {
      Reject("local_window_size must be -1 when causal is 0, but is ", attributes_.local_window,
             "; use left_window_size");
    }
    if (sliding_ && attributes_.local_window <= 0) {
      Reject("local_window_size must be positive when sliding_window_cache is 1, but is ", attributes_.local_window);
    }
    if (sliding_ && (attributes_.window != attributes_.local_window || attributes_.segments == Segments::kAdd)) {
      Reject("when sliding_window_cache is 1, local_window_size (", attributes_.local_window,
             ") alone must say how far back a query sees, but ",
             attributes_.segments == Segments::kAdd ? "segment_union" : "left_window_size", " is set");
    }
    if (attributes_.key_quant != QuantMode::kNone && cache_bits_ != 4 && cache_bits_ != 8) {
      Reject("kv_cache_bit_width must be 4 or 8 when k_quant_type is set, but is ", cache_bits_);
    }
    if (!node.HasOutput(kOutputQk)) {
      qk_mode_ = QkOutput::kNone;
    } else if (qk_mode_ == QkOutput::kNone) {
      Reject("qk_output must be 1 or 2 when the node has the output output_qk, but is 0");
    }
  }

  void Run(Call& call) const override {
    const Tensor query = call.Input(kQuery), past_key = call.Input(kPastKey), past_value = call.Input(kPastValue);
    AttentionProblem p = DescribeTokens(attributes_, query, call.Input(kKey), call.Input(kValue), /*ragged=*/false);
    DescribeLengths(p, call, past_key);
    ExpectBothOrNeither(past_key, past_value);
    DescribeCacheType(p, attributes_, past_key, past_value, call.Input(kKeyScale), call.Input(kValueScale));
    CheckCacheBits(p);
    const ContiguousCache cache(p, past_key, past_value, sliding_, attributes_.exact_total);
    DescribePositions(p, call);
    DescribeNorms(p, attributes_, call.Input(kQueryNorm), call.Input(kKeyNorm));
    DescribeBias(p, call.Input(kBias), call.Input(kRelativeBias), p.query_length, p.lengths.total);
    DescribeSinks(p, attributes_, call.Input(kSinks));
    DescribeKeyMask(p, call.Input(kKeyMask));
    DescribeKeyRanges(p, call.Input(kKeyStarts), call.Input(kKeyEnds));
    DescribeSegments(p, attributes_, call.Input(kQuerySegments), call.Input(kKeySegments));
    const ProjectionBias qkv_bias(p, call.Input(kQkvBias));
    if (call.CanReadValues() && !IsEmpty(p)) CheckValues(p, "seqlens_k");
    cache.CheckRoom(call, p);
    const Shape qk_shape = {p.batch, p.heads, p.query_length, p.lengths.total};
    if (qk_mode_ != QkOutput::kNone)
      ExpectRoom(call, RowBytes(p.type, qk_shape.Elements()), "output_qk", p.lengths.total);

    DescribeOutput(p, call, query);
    p.qk_mode = qk_mode_;
    if (qk_mode_ != QkOutput::kNone) p.qk = call.Output(kOutputQk, qk_shape);
    cache.Run(call, p, qkv_bias, has_present_key_, has_present_value_);
  }

 private:
  void DescribeLengths(AttentionProblem& p, Call& call, const Tensor& past_key) const {
    p.lengths.keys = ReadPerEntry(call.Input(kSeqlensK), p.batch);
    p.lengths.keys_offset = 1;
    p.lengths.total = ReadTotalLength(call.Input(kTotalLength), p);
    if (sliding_) ExpectKeysPerQuery(p, "sliding_window_cache");
    if (const Tensor queries = call.Input(kQuerySeqlens)) {
      if (!attributes_.causal) Reject("query_seqlens needs causal to be 1, but it is 0");
      Require(past_key, "with query_seqlens");
      ExpectKeysPerQuery(p, "query_seqlens");
      p.lengths.queries = ReadPerEntry(queries, p.batch);
    }
  }

  // ONNX Runtime's operator takes the first batch x tokens values of wider ids. Its CPU kernel, unlike CUDA's, counts a
  // first prompt up from the very first.
  void DescribePositions(AttentionProblem& p, Call& call) const {
    Tensor ids = call.Input(kPositionIds);
    const bool like_microsoft = microsoft_positions_ && ids;
    if (like_microsoft && ids.shape.rank >= 2 && ids.shape[0] == p.batch &&
        ids.shape.Elements() >= p.Tokens(p.query_length)) {
      ids.shape = {p.batch, p.query_length};
    }
    DescribeRotation(p, attributes_, call.Input(kCos), call.Input(kSin), ids, 0);
    const bool first_prompt = p.query_length == p.lengths.total && !p.lengths.queries;
    if (like_microsoft && first_prompt && call.CanReadValues()) p.rotation.lookup = Rotation::Lookup::kStart;
  }

  void CheckCacheBits(const AttentionProblem& p) const {
    const int bits = p.cache.type == DataType::kUInt8 ? 4 : 8;
    if (p.cache.type != p.type && cache_bits_ != bits) {
      Reject("kv_cache_bit_width must be ", bits, " for a past_key of type ", p.cache.type, ", but is ", cache_bits_);
    }
  }

  AttentionAttributes attributes_;
  bool sliding_, microsoft_positions_;
  int cache_bits_;
  QkOutput qk_mode_;
  bool has_present_key_, has_present_value_;
};

}  // namespace

const OperatorSchema& GroupQueryAttentionSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {"GroupQueryAttention",
                                        {{"query", Kind::kData, true},
                                         {"key"},
                                         {"value"},
                                         {"past_key", Kind::kCache},
                                         {"past_value", Kind::kCache},
                                         {"seqlens_k", Kind::kOther, true},
                                         {"total_sequence_length", Kind::kHost, true},
                                         {"cos_cache"},
                                         {"sin_cache"},
                                         {"position_ids"},
                                         {"attention_bias"},
                                         {"head_sink"},
                                         {"k_scale"},
                                         {"v_scale"},
                                         {"q_norm_weight"},
                                         {"k_norm_weight"},
                                         {"query_seqlens"},
                                         {"key_mask"},
                                         {"key_starts"},
                                         {"key_ends"},
                                         {"query_segments"},
                                         {"key_segments"},
                                         {"relative_bias"},
                                         {"qkv_bias"}},
                                        {{"output", Kind::kData, true},
                                         {"present_key", Kind::kCache},
                                         {"present_value", Kind::kCache},
                                         {"output_qk", Kind::kData}},
                                        {"num_heads",
                                         "kv_num_heads",
                                         "scale",
                                         "causal",
                                         "local_window_size",
                                         "sliding_window_cache",
                                         "softcap",
                                         "do_rotary",
                                         "rotary_interleaved",
                                         "smooth_softmax",
                                         "qk_output",
                                         "k_quant_type",
                                         "v_quant_type",
                                         "kv_cache_bit_width",
                                         "qk_norm_epsilon",
                                         "q_norm_epsilon",
                                         "k_norm_epsilon",
                                         "left_window_size",
                                         "right_window_size",
                                         "segment_union",
                                         "binary_key_mask",
                                         "exact_total",
                                         "microsoft_positions"},
                                        /*quantised_cache=*/true,
                                        Create<GroupQueryAttention>};
  return schema;
}

}  // namespace oa
