#include "core/projection_bias.h"

namespace oa {
namespace {

// K's bias adds the same to all the scores of a row, which the softmax cancels. A row's weights sum to one, so V's bias
// can be added to the output. A cap, a sink or a look at the scores would undo that.
bool CanFold(const AttentionProblem& p) {
  return p.cache.is_input && !p.scoring.Caps() && !p.scoring.HasSink() && !p.qk;
}

void AddToCopy(Call& call, const AttentionProblem& p, const void* bias, int length, int channels, InputView& view) {
  ActivationProblem sum;
  sum.type = p.type;
  sum.rows = p.Tokens(length);
  if (sum.rows == 0) return;
  sum.channels = channels;
  sum.stride = view.token_stride;
  sum.input = view.data;
  sum.bias = bias;
  sum.output = call.scratch().Allocate(RowBytes(p.type, sum.rows * channels));
  call.Activate(sum);
  view = {sum.output, p.Ragged() ? 0 : int64_t{length} * channels, channels, view.head_stride};
}

}  // namespace

ProjectionBias::ProjectionBias(const AttentionProblem& p, const Tensor& bias) {
  if (!bias) return;
  ExpectType(bias, {p.type});
  ExpectShape(bias, {(p.heads + p.kv_heads) * p.head_size + p.kv_heads * p.value_head_size},
              "(the hidden sizes of Q, K and V together)");
  data_ = bias.data;
}

void ProjectionBias::Apply(Call& call, AttentionProblem& p) const {
  if (!data_) return;
  const int queries = p.heads * p.head_size, keys = p.kv_heads * p.head_size;
  const void* value_bias = Advance(data_, p.type, queries + keys);
  if (CanFold(p)) {
    p.query_bias = data_;
    p.value_bias = value_bias;
    if (call.AddsProjectionBias(p)) return;
    p.query_bias = p.value_bias = nullptr;
  }
  if (p.key.data == Advance(p.query.data, p.type, queries) && p.value.data == Advance(p.key.data, p.type, keys) &&
      p.query.token_stride == queries + 2 * keys) {
    AddToCopy(call, p, data_, p.query_length, queries + 2 * keys, p.query);
    p.key = p.value = p.query;
    p.key.data = Advance(p.query.data, p.type, queries);
    p.value.data = Advance(p.key.data, p.type, keys);
  } else {
    AddToCopy(call, p, data_, p.query_length, queries, p.query);
    AddToCopy(call, p, Advance(data_, p.type, queries), p.key_length, keys, p.key);
    AddToCopy(call, p, value_bias, p.key_length, p.kv_heads * p.value_head_size, p.value);
  }
  if (p.cache.is_input) UseInputsAsCache(p);
}

void UseInputsAsCache(AttentionProblem& p) {
  const auto view = [&](const InputView& input) {
    return CacheView{static_cast<char*>(const_cast<void*>(input.data)), RowBytes(p.type, input.batch_stride),
                     RowBytes(p.type, input.head_stride), RowBytes(p.type, input.token_stride)};
  };
  p.cache.key = view(p.key);
  p.cache.value = view(p.value);
  p.cache.is_input = true;
}

}  // namespace oa
