// Checks the types and shapes of the inputs that the attention operators share, and enters them into a problem.
#pragma once

#include "core/attributes.h"

namespace oa {

// Q, K and V are (batch, tokens, hidden), or (tokens, hidden) if `ragged`; packed if `key` and `value` are absent.
AttentionProblem DescribeTokens(const AttentionAttributes& attributes, const Tensor& query, const Tensor& key,
                                const Tensor& value, bool ragged);
// For memory whose size no input bounds. Once ONNX Runtime's arena has been asked for too much, it takes all that it
// can get at its next growth, which may stall the process.
void ExpectRoom(const Call& call, size_t bytes, const char* what, int total);
// Allocates output 0, shaped like `query` but for its last dimension.
void DescribeOutput(AttentionProblem& p, Call& call, const Tensor& query);
// For a feature, `what`, that pairs each new key with a query.
void ExpectKeysPerQuery(const AttentionProblem& p, const char* what);

// One int32 for each batch entry.
const int32_t* ReadPerEntry(const Tensor& tensor, int batch);
// The running sum of tokens that makes a batch ragged.
void DescribeFirstTokens(AttentionProblem& p, const Tensor& first_tokens);
int ReadTotalLength(const Tensor& total, const AttentionProblem& p);

void DescribeRotation(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& cos, const Tensor& sin,
                      const Tensor& position_ids, int first_channel);
void DescribeNorms(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& query_weight,
                   const Tensor& key_weight);
// Takes the cache's type from `key_cache`, and its scales if it is quantised.
void DescribeCacheType(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& key_scale, const Tensor& value_scale);

// The last dimension of a cache of `channels`.
inline int64_t StoredChannels(DataType type, int channels) {
  return type == DataType::kUInt8 ? RowBytes(type, channels) : channels;
}

}  // namespace oa
