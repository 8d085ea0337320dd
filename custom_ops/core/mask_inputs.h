// Checks the inputs that hide keys or add to scores, and enters them into a problem that has its lengths.
#pragma once

#include "core/attributes.h"

namespace oa {

// Each of these has a value for each key, or for each query. In a ragged batch that is one for each token.
void DescribeKeyMask(AttentionProblem& p, const Tensor& mask);
void DescribeKeyRanges(AttentionProblem& p, const Tensor& starts, const Tensor& ends);
void DescribeSegments(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& queries,
                      const Tensor& keys);

// Both biases are over `queries` and `keys` columns, which in a ragged batch are those of its padded form.
void DescribeBias(AttentionProblem& p, const Tensor& bias, const Tensor& relative_bias, int queries, int keys);
void DescribeSinks(AttentionProblem& p, const AttentionAttributes& attributes, const Tensor& sinks);

// (tokens) or (1, tokens), of a ragged batch.
void ExpectOnePerToken(const AttentionProblem& p, const Tensor& tensor);

}  // namespace oa
