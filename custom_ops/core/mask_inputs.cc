#include "core/mask_inputs.h"

namespace oa {
namespace {

TokenIntegers PerToken(const AttentionProblem& p, const Tensor& tensor) {
  ExpectOnePerToken(p, tensor);
  return {{tensor.data, tensor.type}, 0};
}

TokenIntegers PerQuery(const AttentionProblem& p, const Tensor& tensor) {
  if (p.Ragged()) return PerToken(p, tensor);
  const bool shared = tensor.shape == Shape{1, p.query_length};
  if (!shared) ExpectShape(tensor, {p.batch, p.query_length}, "(batch or 1, tokens)");
  return {{tensor.data, tensor.type}, shared ? 0 : p.query_length};
}

TokenIntegers PerKey(const AttentionProblem& p, const Tensor& tensor, bool may_be_shared) {
  if (p.Ragged()) return PerToken(p, tensor);
  const Shape& shape = tensor.shape;
  const bool shared = may_be_shared && shape[0] == 1;
  if (shape.rank != 2 || (shape[0] != p.batch && !shared) || shape[1] < p.lengths.total) {
    Reject(tensor.name, " must have shape (batch", may_be_shared ? " or 1" : "",
           ", at least total_sequence_length) = (", p.batch, ", at least ", p.lengths.total, "), but has ", shape);
  }
  return {{tensor.data, tensor.type}, shared ? 0 : shape[1]};
}

TokenIntegers DescribeBound(const AttentionProblem& p, const Tensor& bound) {
  if (!bound) return {};
  ExpectType(bound, {DataType::kInt32, DataType::kInt64});
  return PerQuery(p, bound);
}

ScoreBias DescribeMatrix(const AttentionProblem& p, const Tensor& bias, int queries, int keys) {
  constexpr char kLayout[] = "(batch or 1, num_heads or 1, tokens or 1, total_sequence_length)";
  ExpectRank(bias, 4, kLayout);
  const auto unless_one = [&](int axis, int size) { return bias.shape[axis] == 1 ? 1 : size; };
  const int64_t batch = unless_one(0, p.batch), heads = unless_one(1, p.heads), rows = unless_one(2, queries);
  ExpectShape(bias, {batch, heads, rows, keys}, kLayout);
  return {bias.data, 0, batch > 1 ? heads * rows * keys : 0, heads > 1 ? rows * keys : 0, rows > 1 ? keys : 0, false};
}

// Each query's row starts one value before that of the query above it.
ScoreBias DescribeRelative(const AttentionProblem& p, const Tensor& bias, int queries, int keys) {
  constexpr char kLayout[] = "(num_heads or 1, tokens + total_sequence_length - 1)";
  ExpectRank(bias, 2, kLayout);
  const int heads = bias.shape[0] == 1 ? 1 : p.heads, width = Max(queries + keys - 1, 0);
  ExpectShape(bias, {heads, width}, kLayout);
  if (p.key_length == 0 && queries > keys) {
    Reject("relative_bias needs total_sequence_length to be at least the ", queries, " tokens of query, but it is ",
           keys);
  }
  return {bias.data, keys - 1, 0, heads > 1 ? width : 0, -1, true};
}

}  // namespace

void ExpectOnePerToken(const AttentionProblem& p, const Tensor& tensor) {
  if (!(tensor.shape == Shape{1, p.lengths.tokens})) ExpectShape(tensor, {p.lengths.tokens}, "(tokens)");
}

void DescribeKeyMask(AttentionProblem& p, const Tensor& mask) {
  if (!mask) return;
  ExpectType(mask, {DataType::kInt64, DataType::kInt32, DataType::kBool});
  p.mask.keys = PerKey(p, mask, /*may_be_shared=*/false);
}

void DescribeKeyRanges(AttentionProblem& p, const Tensor& starts, const Tensor& ends) {
  p.mask.starts = DescribeBound(p, starts);
  p.mask.ends = DescribeBound(p, ends);
}

void DescribeSegments(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& queries,
                      const Tensor& keys) {
  ExpectBothOrNeither(queries, keys);
  if (attributes.segments != Segments::kLimit) Require(queries, "when segment_union is set");
  if (!queries) return;
  ExpectType(queries, {DataType::kInt32, DataType::kInt64});
  ExpectType(keys, {queries.type});
  p.mask.query_segments = PerQuery(p, queries);
  p.mask.key_segments = PerKey(p, keys, /*may_be_shared=*/true);
  p.mask.segments = attributes.segments;
}

void DescribeBias(AttentionProblem& p, const Tensor& bias, const Tensor& relative_bias, int queries, int keys) {
  if (bias && relative_bias) {
    Reject("attention_bias must be absent when relative_bias is given, but has shape ", bias.shape);
  }
  const Tensor& given = bias ? bias : relative_bias;
  if (!given) return;
  ExpectType(given, {p.type});
  p.scoring.bias = bias ? DescribeMatrix(p, bias, queries, keys) : DescribeRelative(p, relative_bias, queries, keys);
}

void DescribeSinks(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& sinks) {
  p.scoring.zero_sink = attributes.zero_sink && !sinks;
  if (!sinks) return;
  ExpectType(sinks, {p.type});
  ExpectShape(sinks, {p.heads}, "(num_heads)");
  p.scoring.sinks = sinks.data;
}

}  // namespace oa
