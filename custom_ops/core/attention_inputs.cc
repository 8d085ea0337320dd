#include "core/attention_inputs.h"

#include <cmath>

#include "core/rotation_inputs.h"

namespace oa {
namespace {

int HeadSize(const Tensor& tensor, int heads, const char* heads_name) {
  const int64_t hidden = tensor.shape[tensor.shape.rank - 1];
  if (hidden % heads != 0) {
    Reject("the last dimension of ", tensor.name, " (", hidden, ") must be a multiple of ", heads_name, " (", heads,
           ")");
  }
  if (hidden == 0 || hidden / heads > kMaxHeadSize) {
    Reject("the head size of ", tensor.name, " must lie in [1, ", kMaxHeadSize, "], but is ", hidden / heads);
  }
  return static_cast<int>(hidden / heads);
}

template <class Void>
TokenView<Void> ViewOfHeads(Void* data, const Shape& shape, int head_size) {
  const int64_t hidden = shape[shape.rank - 1];
  return {data, shape.rank == 3 ? shape[1] * hidden : 0, hidden, head_size};
}

InputView SkipHeads(InputView view, DataType type, int heads) {
  view.data = Advance(view.data, type, heads * view.head_stride);
  return view;
}

Shape WithHidden(Shape shape, int heads, int head_size) {
  shape.dims[shape.rank - 1] = int64_t{heads} * head_size;
  return shape;
}

void DescribeSeparate(AttentionProblem& p, const Tensor& query, const Tensor& key, const Tensor& value) {
  const int rank = query.shape.rank;
  const char* layout = rank == 3 ? "(batch, keys, kv_num_heads * head size)" : "(tokens, kv_num_heads * head size)";
  for (const Tensor* tensor : {&key, &value}) {
    ExpectType(*tensor, {p.type});
    ExpectRank(*tensor, rank, layout);
  }
  p.head_size = HeadSize(query, p.heads, "num_heads");
  p.value_head_size = HeadSize(value, p.kv_heads, "kv_num_heads");
  Shape shape = query.shape;
  if (rank == 3) shape.dims[1] = p.key_length = LengthOf(key, 1);
  ExpectShape(key, WithHidden(shape, p.kv_heads, p.head_size), layout);
  ExpectShape(value, WithHidden(shape, p.kv_heads, p.value_head_size), layout);
  p.query = ViewOfHeads<const void>(query.data, query.shape, p.head_size);
  p.key = ViewOfHeads<const void>(key.data, key.shape, p.head_size);
  p.value = ViewOfHeads<const void>(value.data, value.shape, p.value_head_size);
}

void DescribePacked(AttentionProblem& p, const Tensor& query) {
  p.head_size = p.value_head_size =
      HeadSize(query, p.heads + 2 * p.kv_heads, "num_heads + 2 * kv_num_heads, as key and value are absent");
  p.query = ViewOfHeads<const void>(query.data, query.shape, p.head_size);
  p.key = SkipHeads(p.query, p.type, p.heads);
  p.value = SkipHeads(p.key, p.type, p.kv_heads);
}

Shape WithoutOnes(const Shape& shape) {
  Shape squeezed;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (shape[axis] != 1) squeezed.dims[squeezed.rank++] = shape[axis];
  }
  return squeezed;
}

QuantScale DescribeScale(const Tensor& scale, QuantMode mode, int heads, int channels) {
  Require(scale, "for a quantised cache");
  ExpectType(scale, {DataType::kFloat32});
  const Shape shape = WithoutOnes(scale.shape);
  if (mode == QuantMode::kPerTensor) {
    if (shape.rank != 0) Reject(scale.name, " must hold one value for PER_TENSOR, but has shape ", scale.shape);
    return {scale.As<float>(), 0, 0};
  }
  if (!(shape == WithoutOnes({heads, channels})) && !(shape == Shape{int64_t{heads} * channels})) {
    Reject(scale.name, " must hold kv_num_heads (", heads, ") x head size (", channels,
           ") values for PER_CHANNEL, but has shape ", scale.shape);
  }
  return {scale.As<float>(), channels, 1};
}

Norm DescribeNorm(const AttentionProblem& p, const Tensor& weight, float epsilon) {
  ExpectType(weight, {p.type});
  ExpectShape(weight, {p.head_size}, "(head size)");
  return {weight.data, epsilon};
}

}  // namespace

AttentionProblem DescribeTokens(const AttentionAttributes& attributes, const Tensor& query, const Tensor& key,
                                const Tensor& value, bool ragged) {
  ExpectRank(query, ragged ? 2 : 3, ragged ? "(tokens, hidden)" : "(batch, tokens, hidden)");
  ExpectBothOrNeither(key, value);
  AttentionProblem p;
  p.type = p.cache.type = query.type;
  p.heads = attributes.heads;
  p.kv_heads = attributes.kv_heads;
  if (!ragged) p.batch = LengthOf(query, 0);
  p.query_length = p.key_length = LengthOf(query, ragged ? 0 : 1);
  if (key) {
    DescribeSeparate(p, query, key, value);
  } else {
    DescribePacked(p, query);
  }
  const float scale = attributes.scale != 0 ? attributes.scale : 1 / std::sqrt(static_cast<float>(p.head_size));
  p.scoring.cap = attributes.softcap;
  p.scoring.gain = p.scoring.Caps() ? scale / p.scoring.cap : scale;
  p.mask.causal = attributes.causal;
  p.mask.binary_keys = attributes.binary_key_mask;
  p.mask.lookahead = attributes.lookahead;
  p.mask.window = attributes.window;
  return p;
}

void ExpectRoom(const Call& call, size_t bytes, const char* what, int total) {
  if (bytes <= call.MemoryBytes()) return;
  Fail("out of memory: with total_sequence_length ", total, ", ", what, " takes ", bytes, " bytes, but the device has ",
       call.MemoryBytes());
}

void DescribeOutput(AttentionProblem& p, Call& call, const Tensor& query) {
  call.CheckLimits(p);
  const Shape shape = WithHidden(query.shape, p.heads, p.value_head_size);
  p.output = ViewOfHeads(call.Output(0, shape), shape, p.value_head_size);
  if (p.Ragged()) p.output.batch_stride = 0;
}

void ExpectKeysPerQuery(const AttentionProblem& p, const char* what) {
  if (p.key_length == 0 || p.key_length == p.query_length) return;
  Reject(what, " needs key to have as many tokens as query (", p.query_length, ") or none, but it has ", p.key_length);
}

const int32_t* ReadPerEntry(const Tensor& tensor, int batch) {
  ExpectType(tensor, {DataType::kInt32});
  if (!(tensor.shape == Shape{batch, 1}) && !(tensor.shape == Shape{1, batch})) ExpectShape(tensor, {batch}, "(batch)");
  return tensor.As<int32_t>();
}

void DescribeFirstTokens(AttentionProblem& p, const Tensor& first_tokens) {
  ExpectType(first_tokens, {DataType::kInt32});
  if (first_tokens.shape.rank != 1 || first_tokens.shape[0] == 0) {
    Reject(first_tokens.name, " must have shape (batch + 1), but has ", first_tokens.shape);
  }
  p.batch = LengthOf(first_tokens, 0) - 1;
  p.lengths.first_tokens = first_tokens.As<int32_t>();
  p.lengths.tokens = p.query_length;
  if (p.batch == 0 && p.lengths.tokens != 0) {
    Reject(first_tokens.name, " must describe the ", p.lengths.tokens, " tokens of query, but has no entry");
  }
}

int ReadTotalLength(const Tensor& total, const AttentionProblem& p) {
  ExpectType(total, {DataType::kInt32});
  if (total.shape.rank != 0) ExpectShape(total, {1}, "of a scalar, or one value");
  const int value = *total.As<int32_t>();
  const int lowest = p.batch && p.query_length ? 1 : 0;
  if (value < lowest || value > kMaxLength) {
    Reject(total.name, " must lie in [", lowest, ", ", kMaxLength, "], but is ", value);
  }
  return value;
}

void DescribeRotation(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& cos, const Tensor& sin,
                      const Tensor& position_ids, int first_channel) {
  if (!attributes.rotary) return;
  for (const Tensor* table : {&cos, &sin}) {
    Require(*table, "when do_rotary is 1");
    ExpectType(*table, {p.type});
  }
  Rotation& rotation = p.rotation;
  if (cos.shape.rank == 3) {
    ExpectKeysPerQuery(p, "a cos_cache with a row for each token");
    if (position_ids) Reject("position_ids must be absent when cos_cache has a row for each token, shape ", cos.shape);
    LookUpByToken(rotation, cos, p.Ragged() ? 1 : p.batch, p.Ragged() ? p.lengths.tokens : p.query_length);
  } else {
    ExpectRank(cos, 2, "(positions, rotary width / 2)");
    rotation.rows = cos.shape[0];
    if (position_ids) {
      ExpectKeysPerQuery(p, "position_ids");
      LookUpByIds(rotation, position_ids, p.batch, p.query_length);
    } else if (!p.Ragged() && rotation.rows < p.lengths.total) {
      Reject("cos_cache must have at least total_sequence_length (", p.lengths.total, ") rows, but has ",
             rotation.rows);
    }
  }
  ExpectShape(sin, cos.shape, "of cos_cache");
  rotation.row_stride = cos.shape[cos.shape.rank - 1];
  if (rotation.row_stride == 0 || rotation.row_stride > (p.head_size - first_channel) / 2) {
    Reject("cos_cache must be between 1 and ", (p.head_size - first_channel) / 2, " wide for head size ", p.head_size,
           first_channel ? Join(" and rotary_offset ", first_channel) : "", ", but has shape ", cos.shape);
  }
  rotation.width = static_cast<int>(2 * rotation.row_stride);
  rotation.first_channel = first_channel;
  rotation.interleaved = attributes.interleaved;
  rotation.cos = cos.data;
  rotation.sin = sin.data;
}

void DescribeNorms(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& query_weight,
                   const Tensor& key_weight) {
  ExpectBothOrNeither(query_weight, key_weight);
  if (!query_weight) return;
  p.query_norm = DescribeNorm(p, query_weight, attributes.query_epsilon);
  p.key_norm = DescribeNorm(p, key_weight, attributes.key_epsilon);
}

void DescribeCacheType(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& key_scale, const Tensor& value_scale) {
  if (attributes.key_quant == QuantMode::kNone) {
    if (key_cache && key_cache.type != p.type) {
      Reject(key_cache.name, " must have the type of query, ", p.type, ", unless k_quant_type is set, but has ",
             key_cache.type);
    }
    return;
  }
  Require(key_cache, "when k_quant_type is set, to give the cache its type (it may have no rows)");
  ExpectType(key_cache, {DataType::kInt8, DataType::kUInt8, DataType::kFloat8, DataType::kFloat8Fnuz});
  ExpectType(value_cache, {key_cache.type});
  p.cache.type = key_cache.type;
  p.cache.key_scale = DescribeScale(key_scale, attributes.key_quant, p.kv_heads, p.head_size);
  p.cache.value_scale = DescribeScale(value_scale, attributes.value_quant, p.kv_heads, p.value_head_size);
}

}  // namespace oa
