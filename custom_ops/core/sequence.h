// What an attention problem means for one batch entry: its lengths, and where its rows lie.
// Host validation and every kernel use these functions, so they cannot disagree.
#pragma once

#include "core/attention.h"

namespace oa {

enum class SequenceFault : int32_t {
  kNone,
  kKeyCount,     // T is outside [1, total]
  kQueryCount,   // query_seqlens is outside [0, min(S, T)], or the running sum of tokens is out of order
  kPaddedChunk,  // fewer keys than new tokens, outside a first prompt
  kCacheRows,    // the past or the new rows do not fit the cache
  kEvicted,      // a sliding-window cache no longer holds a key that a query needs
};

struct Sequence {
  SequenceFault fault = SequenceFault::kNone;  // if set, all counts are 0: nothing is read or appended
  int first_token = 0;                         // of this entry, in a ragged batch
  int queries = 0;                             // real query rows
  int query_position = 0;                      // of query 0; negative when queries outnumber keys of their own length
  int keys = 0;                                // T
  int new_position = 0;                        // of the first new key
  int new_keys = 0;
  int origin =
      0;  // the position that cache row 0 holds; not 0 in a sliding-window cache, or if all entries share a block
};

// The first position that a sliding-window cache of `rows` holds once it has seen `tokens`.
OA_SHARED int SlidingOrigin(int tokens, int rows, int window) {
  const int step = rows - window + 1;
  return tokens <= rows ? 0 : RoundUp(tokens - rows, step);
}

OA_SHARED Sequence FaultySequence(SequenceFault fault) {
  Sequence sequence;
  sequence.fault = fault;
  return sequence;
}

OA_SHARED Sequence ResolveRaggedSequence(const AttentionProblem& p, int entry) {
  const int first = p.lengths.first_tokens[entry], end = p.lengths.first_tokens[entry + 1];
  if (first < 0 || end < first || end > p.lengths.tokens || end - first > p.query_length) {
    return FaultySequence(SequenceFault::kQueryCount);
  }
  const int past = p.lengths.keys ? p.lengths.keys[entry] : 0;
  if (past < 0 || past > p.lengths.total - (end - first)) return FaultySequence(SequenceFault::kKeyCount);
  Sequence s;
  s.first_token = first;
  s.queries = s.new_keys = end - first;
  s.query_position = s.new_position = past;
  s.keys = past + s.queries;
  if (!p.lengths.keys) s.origin = -first;
  return s;
}

OA_SHARED Sequence ResolveSequence(const AttentionProblem& p, int entry) {
  if (p.Ragged()) return ResolveRaggedSequence(p, entry);
  const int64_t keys = int64_t{p.lengths.keys[entry]} + p.lengths.keys_offset;
  const bool may_be_empty = p.lengths.queries || p.lengths.total == 0;
  if (keys < (may_be_empty ? 0 : 1) || keys > p.lengths.total) return FaultySequence(SequenceFault::kKeyCount);

  Sequence s;
  s.keys = static_cast<int>(keys);
  s.queries = p.query_length;
  s.new_keys = p.key_length;
  if (p.lengths.queries) {
    s.queries = p.lengths.queries[entry];
    if (s.queries < 0 || s.queries > Min(p.query_length, s.keys)) return FaultySequence(SequenceFault::kQueryCount);
    if (s.new_keys) s.new_keys = s.queries;
  }

  // Only a first prompt, which fills `total` by itself, may be padded on the right.
  const bool own_keys = p.key_length != 0 && p.key_length != p.query_length;
  const int chunk = p.key_length ? s.new_keys : p.mask.causal ? s.queries : 0;
  if (s.keys < chunk && chunk != p.lengths.total) return FaultySequence(SequenceFault::kPaddedChunk);
  s.new_position = Max(s.keys - s.new_keys, 0);
  s.query_position = own_keys ? s.keys - s.queries : Max(s.keys - s.queries, 0);

  if (p.lengths.sliding_rows) {
    s.origin = SlidingOrigin(s.new_position, p.lengths.sliding_rows, p.mask.window);
    if (s.queries && Max(s.query_position - p.mask.window + 1, 0) < s.origin) {
      return FaultySequence(SequenceFault::kEvicted);
    }
  }
  const int past_rows = s.new_position - s.origin;
  if (past_rows > p.lengths.past_rows || past_rows + s.new_keys > p.cache.rows) {
    return FaultySequence(SequenceFault::kCacheRows);
  }
  return s;
}

// Arguments for CacheView::Row. A negative block means that there is no such row.
struct CacheSlot {
  int block;
  int row;
};

struct PlainRead {
  OA_SHARED int operator()(const int32_t* from) const { return *from; }
};

// Where the key at `position` lies. Rows are contiguous to the end of the block.
template <class Read = PlainRead>
OA_SHARED CacheSlot FindSlot(const KvCache& cache, const Sequence& s, int entry, int position, Read read = {}) {
  const Paging& paging = cache.paging;
  if (!paging.table) return {entry, position - s.origin};
  const int page = read(paging.table + int64_t{entry} * paging.table_width + (position >> paging.size_log2));
  return {page >= 0 && page < paging.pages ? page : -1, position & (cache.rows - 1)};
}

// Where new key number `token` of an entry is written.
OA_SHARED CacheSlot FindNewSlot(const KvCache& cache, const Sequence& s, int entry, int token) {
  if (!cache.paging.slots) return FindSlot(cache, s, entry, s.new_position + token);
  const int slot = cache.paging.slots[s.first_token + token];
  const int page = slot >> cache.paging.size_log2;
  return {slot >= 0 && page < cache.paging.pages ? page : -1, slot & (cache.rows - 1)};
}

// Rows [0, count) of the target come from rows [from, from + count), and rows [zero_from, to_rows) become zero.
struct CopiedRows {
  int from;
  int count;
  int zero_from;
};

OA_SHARED CopiedRows RowsToCopy(const CacheCopy& copy, const AttentionProblem& p, const Sequence& s) {
  if (copy.kind == CacheCopy::Kind::kPast) {
    const int past = s.new_position - s.origin;
    return {0, past, past + s.new_keys};
  }
  const int origin = SlidingOrigin(s.keys, p.lengths.sliding_rows, p.mask.window);
  return {origin - s.origin, s.keys - origin, s.keys - origin};
}

}  // namespace oa
