// What is done to a score: the scale, the cap, the bias and the sink. Every engine calls these, on floats or on
// vectors.
#pragma once

#include "core/sequence.h"

namespace oa {

// From a product q.k that was multiplied by Scoring::gain, to its score before the bias. Only if `scoring.Caps()`.
template <class Value, class Tanh>
OA_SHARED Value Capped(float cap, Value gained, Tanh tanh) {
  return tanh(gained) * cap;
}

// From a product q.k to its score before the bias.
template <class Value, class Tanh>
OA_SHARED Value Score(float gain, float cap, Value product, Tanh tanh) {
  return cap > 0 ? Capped(cap, product * gain, tanh) : product * gain;
}

// Where the bias of one query and head lies. Its keys follow each other, unless `scattered`.
struct BiasRow {
  int64_t offset;  // in elements of ScoreBias::data
  bool scattered;

  // For a key of the entry.
  OA_SHARED int64_t At(const Columns& columns, const Sequence& s, int key) const {
    return offset + (scattered ? columns.At(s.first_token + key) : key);
  }
};

// For a real query.
OA_SHARED BiasRow FindBiasRow(const AttentionProblem& p, const Sequence& s, int entry, int head, int query) {
  const ScoreBias& bias = p.scoring.bias;
  const int64_t matrix = bias.origin + entry * bias.batch_stride + head * bias.head_stride;
  if (!p.columns.data) {
    const int row = bias.relative ? s.query_position + query : query;
    return {matrix + row * bias.query_stride, false};
  }
  const int first = p.columns.At(s.first_token), last = p.columns.At(s.first_token + s.keys - 1);
  const bool scattered = last - first != s.keys - 1;
  return {matrix + p.columns.At(s.first_token + query) * bias.query_stride + (scattered ? 0 : first), scattered};
}

// What to multiply a row's exp(score - max) by, given their sum. A sum of NaN, which marks a fault, gives NaN.
// `math` has Exp, Divide and Read(data, i), which converts an element of the data type.
template <class Math>
OA_SHARED float WeightFactor(const Scoring& scoring, int head, float max, float sum, Math math) {
  float total = sum;
  if (scoring.HasSink()) total += math.Exp((scoring.sinks ? math.Read(scoring.sinks, head) : 0) - max);
  const float factor = math.Divide(1, total);
  return sum == 0 ? 0 : factor;
}

}  // namespace oa
