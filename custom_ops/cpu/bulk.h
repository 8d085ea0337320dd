// The steps of an attention plan that only move or clear bytes.
#pragma once

#include "core/attention.h"
#include "core/host.h"

namespace oa::cpu {

OA_SHARED int64_t QkOffset(const AttentionProblem& p, int64_t entry, int64_t head, int64_t query) {
  return ((entry * p.heads + head) * p.query_length + query) * p.lengths.total;
}

void CopyCache(const CacheCopy& copy, const AttentionProblem& p, ThreadPool& pool);

// Zeroes the outputs of the rows after each entry's real queries.
void ClearIdleRows(const AttentionProblem& p);

}  // namespace oa::cpu
