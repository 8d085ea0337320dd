#include "core/value_checks.h"

#include <cmath>

#include "core/rotation_inputs.h"
#include "core/visibility.h"

namespace oa {
namespace {

[[noreturn]] void RejectRaggedEntry(const AttentionProblem& p, int entry, SequenceFault fault) {
  const int32_t* first = p.lengths.first_tokens + entry;
  if (fault == SequenceFault::kQueryCount) {
    Reject("cumulative_sequence_length must rise from 0 to the ", p.lengths.tokens, " tokens of query, by at most ",
           p.query_length, " an entry (", p.cache.paging.table ? "attention_metadata" : "total_sequence_length",
           "), but entry ", entry, " runs from ", first[0], " to ", first[1]);
  }
  Reject("past_seqlens[", entry, "] must not be negative and, with its ", first[1] - first[0],
         " new tokens, must not exceed ", p.lengths.total,
         " (what a row of block_table maps, or the bound in attention_metadata), but is ", p.lengths.keys[entry]);
}

[[noreturn]] void RejectEntry(const AttentionProblem& p, int entry, SequenceFault fault, const char* lengths_name) {
  if (p.Ragged()) RejectRaggedEntry(p, entry, fault);
  const Lengths& lengths = p.lengths;
  const int64_t keys = int64_t{lengths.keys[entry]} + lengths.keys_offset;
  const std::string given =
      Join(lengths_name, "[", entry, "] is ", lengths.keys[entry], ", which means ", keys, " keys");
  switch (fault) {
    case SequenceFault::kKeyCount:
      Reject(given, ", but an entry must have between ", lengths.queries ? 0 : 1, " and total_sequence_length (",
             lengths.total, ")");
    case SequenceFault::kQueryCount:
      Reject("query_seqlens[", entry, "] must lie between 0 and both the ", p.query_length, " tokens of query and the ",
             keys, " keys from ", lengths_name, ", but is ", lengths.queries[entry]);
    case SequenceFault::kPaddedChunk:
      Reject(given, ", fewer than the ", p.key_length ? p.key_length : p.query_length,
             " new tokens; only a first prompt, whose length equals total_sequence_length (", lengths.total,
             "), may be padded");
    case SequenceFault::kEvicted:
      Reject(given, ", and the sliding-window past_key of ", lengths.sliding_rows,
             " rows no longer holds all that the first of ", p.query_length, " queries must see");
    default:
      Reject(given, ", but past_key has only ", lengths.past_rows, " rows for those before the new ones");
  }
}

void CheckLayout(const BlockLayout& layout) {
  for (int index = 0; index < layout.layouts; ++index) {
    const int32_t* rows = layout.rows + int64_t{index} * (layout.blocks + 1);
    if (rows[0] != 0) Reject("block_row_indices[", index, ", 0] must be 0, but is ", rows[0]);
    for (int row = 1; row <= layout.blocks; ++row) {
      if (rows[row] >= rows[row - 1] && rows[row] <= layout.width) continue;
      Reject("block_row_indices[", index, ", ", row, "] must lie between the offset before it (", rows[row - 1],
             ") and the width of block_col_indices (", layout.width, "), but is ", rows[row]);
    }
    const int32_t* cols = layout.cols + int64_t{index} * layout.width;
    for (int i = 0; i < rows[layout.blocks]; ++i) {
      if (cols[i] >= 0 && cols[i] < layout.blocks) continue;
      Reject("block_col_indices[", index, ", ", i, "] must lie in [0, ", layout.blocks, "), but is ", cols[i]);
    }
  }
}

void CheckScale(const QuantScale& scale, const char* name, int64_t channels) {
  for (int64_t i = 0; i < (scale.channel_stride ? channels : 1); ++i) {
    if (!(std::isfinite(scale.data[i]) && scale.data[i] > 0)) {
      Reject(name, " must be positive and finite, but value ", i, " is ", scale.data[i]);
    }
  }
}

void CheckKeyMask(const Mask& mask, const Sequence& s, int entry) {
  for (int key = 0; key < s.keys; ++key) {
    const int64_t value = mask.keys.At(entry, s.first_token + key);
    if (!IsBadMaskValue(mask, value)) continue;
    Reject("key_mask, which is the model's attention mask, must hold only 0 and 1, but holds ", value, " at [", entry,
           ", ", key, "]");
  }
}

void CheckColumns(const Columns& columns, const Sequence& s) {
  for (int token = s.first_token, lowest = 0; token < s.first_token + s.queries; lowest = columns.data[token++] + 1) {
    if (columns.data[token] >= lowest && columns.data[token] < columns.count) continue;
    Reject("token_positions[", token, "] must rise within its entry and stay below total_sequence_length, so lie in [",
           lowest, ", ", columns.count, "), but is ", columns.data[token]);
  }
}

// Pages before a window may be unmapped: a server frees them.
void CheckPages(const AttentionProblem& p, const Sequence& s, int entry) {
  const Paging& paging = p.cache.paging;
  if (s.queries == 0) return;
  const int first_key = Min(FirstNeededKey(p, s), paging.slots ? s.keys : s.new_position);
  for (int page = first_key >> paging.size_log2; first_key < s.keys && page <= (s.keys - 1) >> paging.size_log2;
       ++page) {
    if (FindSlot(p.cache, s, entry, page << paging.size_log2).block >= 0) continue;
    Reject("block_table[", entry, ", ", page, "] holds keys that are needed, so it must lie in [0, ", paging.pages,
           "), but is ", paging.table[int64_t{entry} * paging.table_width + page]);
  }
  for (int token = 0; paging.slots && token < s.new_keys; ++token) {
    const int slot = paging.slots[s.first_token + token];
    if (slot == -1 || FindNewSlot(p.cache, s, entry, token).block >= 0) continue;
    Reject("slot_mapping[", s.first_token + token, "] must be -1 or lie in [0, ",
           int64_t{paging.pages} << paging.size_log2, "), but is ", slot);
  }
}

}  // namespace

void CheckValues(const AttentionProblem& p, const char* lengths_name) {
  if (const int32_t* first = p.lengths.first_tokens; first && (first[0] != 0 || first[p.batch] != p.lengths.tokens)) {
    Reject("cumulative_sequence_length must run from 0 to the ", p.lengths.tokens, " tokens of query, but runs from ",
           first[0], " to ", first[p.batch]);
  }
  for (int entry = 0; entry < p.batch; ++entry) {
    const Sequence s = ResolveSequence(p, entry);
    if (s.fault != SequenceFault::kNone) RejectEntry(p, entry, s.fault, lengths_name);
    // Columns that serve as rotary positions are bounded by the tables' rows.
    p.columns.data ? CheckColumns(p.columns, s) : CheckRotaryRows(p.rotation, entry, s.query_position, s.queries);
    if (p.mask.keys && p.mask.binary_keys) CheckKeyMask(p.mask, s, entry);
    if (p.cache.paging.table) CheckPages(p, s, entry);
  }
  if (p.mask.blocks.rows) CheckLayout(p.mask.blocks);
  if (p.cache.key_scale.data) {
    CheckScale(p.cache.key_scale, "k_scale", int64_t{p.kv_heads} * p.head_size);
    CheckScale(p.cache.value_scale, "v_scale", int64_t{p.kv_heads} * p.value_head_size);
  }
}

}  // namespace oa
