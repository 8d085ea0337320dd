// The tokens of a ragged batch, which lie end to end: whose each one is, and what becomes of one that is nobody's.
#pragma once

#include "gpu/common/token_rows.h"

namespace oa::gpu {

struct TokenOwner {
  int entry;
  Sequence sequence;
  int token;  // within the entry

  OA_DEVICE bool HasKey() const { return token >= 0 && token < sequence.new_keys; }
};

// Where every entry decodes, the first guess spares a search, each step of which waits for memory.
OA_DEVICE TokenOwner FindOwner(const AttentionProblem& p, int token) {
  const int32_t* first = p.lengths.first_tokens;
  int entry = Min(token, p.batch - 1);
  Sequence s = ResolveRaggedSequence(p, entry);
  if (OA_RARELY((!TokenOwner{entry, s, token - s.first_token}.HasKey()))) {
    entry = FindEntry(p.batch, token, [&](int candidate) { return first[candidate]; });
    s = ResolveRaggedSequence(p, entry);
  }
  return {entry, s, token - s.first_token};
}

// No tile computes a token that belongs to no valid entry.
template <class T>
OA_DEVICE void PoisonToken(const Job& job, int token, int first_head, int heads, RowLanes lanes) {
  const AttentionProblem& p = job.problem;
  const int splits = job.tiling.splits;
  T* output = static_cast<T*>(p.output.data) + p.output.Offset(0, token, first_head);
#pragma unroll 1
  for (int i = lanes.index; i < heads * p.value_head_size; i += lanes.count) output[i] = FromFloat<T>(NAN);
#pragma unroll 1
  for (int i = lanes.index; job.tiling.UsesPartials() && i < heads * splits; i += lanes.count) {
    job.partials.softmax[(int64_t{token} * p.heads + first_head) * splits + i] = {0, NAN};
  }
}

// For one whole wave, in a ragged batch.
template <class T>
OA_DEVICE void PoisonTokensOfBadEntries(const Job& job) {
  const AttentionProblem& p = job.problem;
  const int lane = threadIdx.x % kWaveSize;
  bool bad = p.lengths.first_tokens[0] != 0 || p.lengths.first_tokens[p.batch] != p.lengths.tokens;
  for (int entry = lane; entry < p.batch; entry += kWaveSize) {
    bad |= ResolveRaggedSequence(p, entry).fault != SequenceFault::kNone;
  }
  if (!OA_RARELY(Ballot(bad))) return;
#pragma unroll 1
  for (int token = lane; token < p.lengths.tokens; token += kWaveSize) {
    if (!FindOwner(p, token).HasKey()) PoisonToken<T>(job, token, 0, p.heads, {1, 0});
  }
}

}  // namespace oa::gpu
