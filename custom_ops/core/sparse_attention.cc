// SparseAttention: its table, and the validation of a call into an attention problem.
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
  kRows,
  kCols,
  kTotalLength,
  kKeyLengths,
  kCos,
  kSin,
  kKeyMask
};
enum Output { kOutput, kPresentKey, kPresentValue };

void DescribeLayout(AttentionProblem& p, const Tensor& rows, const Tensor& cols, int block_size) {
  ExpectType(rows, {DataType::kInt32});
  ExpectType(cols, {DataType::kInt32});
  ExpectRank(rows, 2, "(layouts, blocks + 1)");
  ExpectRank(cols, 2, "(layouts, entries)");
  ExpectShape(cols, {rows.shape[0], cols.shape[1]}, "(layouts, entries)");
  const int layouts = LengthOf(rows, 0), blocks = LengthOf(rows, 1) - 1;
  if (layouts == 0 || p.heads % layouts != 0) {
    Reject("num_heads (", p.heads, ") must be a multiple of the layouts in block_row_indices (", layouts, ")");
  }
  if (int64_t{blocks} * block_size < p.lengths.total) {
    Reject("block_row_indices must cover total_sequence_length (", p.lengths.total, "), but has ", blocks,
           " blocks of sparse_block_size ", block_size);
  }
  if (blocks > kMaxSparseBlocks) {
    Reject("block_row_indices must have at most ", kMaxSparseBlocks, " blocks, but has ", blocks);
  }
  p.mask.blocks = {rows.As<int32_t>(), cols.As<int32_t>(), layouts, blocks, LengthOf(cols, 1), block_size};
}

class SparseAttention final : public Operator {
 public:
  explicit SparseAttention(const Node& node)
      : attributes_(node),
        block_size_(ReadRequiredInt(node, "sparse_block_size", 1, kMaxLength)),
        has_present_key_(node.HasOutput(kPresentKey)),
        has_present_value_(node.HasOutput(kPresentValue)) {}

  void Run(Call& call) const override {
    const Tensor query = call.Input(kQuery), past_key = call.Input(kPastKey), past_value = call.Input(kPastValue);
    AttentionProblem p = DescribeTokens(attributes_, query, call.Input(kKey), call.Input(kValue), /*ragged=*/false);
    if (p.key_length != p.query_length) {
      Reject("key must have as many tokens as query (", p.query_length, "), but has ", p.key_length);
    }
    p.lengths.keys = ReadPerEntry(call.Input(kKeyLengths), p.batch);
    p.lengths.total = ReadTotalLength(call.Input(kTotalLength), p);
    DescribeCacheType(p, attributes_, past_key, past_value, {}, {});
    const ContiguousCache cache(p, past_key, past_value, /*sliding=*/false, attributes_.exact_total);
    DescribeLayout(p, call.Input(kRows), call.Input(kCols), block_size_);
    DescribeRotation(p, attributes_, call.Input(kCos), call.Input(kSin), {}, 0);
    DescribeKeyMask(p, call.Input(kKeyMask));
    if (call.CanReadValues() && !IsEmpty(p)) CheckValues(p, "key_total_sequence_lengths");

    DescribeOutput(p, call, query);
    cache.Run(call, p, ProjectionBias(p, {}), has_present_key_, has_present_value_);
  }

 private:
  AttentionAttributes attributes_;
  int block_size_;
  bool has_present_key_, has_present_value_;
};

}  // namespace

const OperatorSchema& SparseAttentionSchema() {
  using Kind = Slot::Kind;
  static const OperatorSchema schema = {
      "SparseAttention",
      {{"query", Kind::kData, true},
       {"key"},
       {"value"},
       {"past_key", Kind::kCache},
       {"past_value", Kind::kCache},
       {"block_row_indices", Kind::kOther, true},
       {"block_col_indices", Kind::kOther, true},
       {"total_sequence_length", Kind::kHost, true},
       {"key_total_sequence_lengths", Kind::kOther, true},
       {"cos_cache"},
       {"sin_cache"},
       {"key_mask"}},
      {{"output", Kind::kData, true}, {"present_key", Kind::kCache}, {"present_value", Kind::kCache}},
      {"num_heads", "kv_num_heads", "sparse_block_size", "scale", "do_rotary", "rotary_interleaved", "binary_key_mask",
       "exact_total"},
      /*quantised_cache=*/false,
      Create<SparseAttention>};
  return schema;
}

}  // namespace oa
