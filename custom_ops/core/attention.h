// The one description of attention that every operator is validated into and every backend runs.
// It is plain data that can be passed to a GPU kernel; its pointers refer to the backend's own memory.
#pragma once

#include "core/rotation.h"
#include "core/types.h"

namespace oa {

inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxHeads = 1 << 16;
inline constexpr int kMaxLength = 1 << 29;        // tokens in one sequence, so that sums of positions fit an int
inline constexpr int kMaxSparseBlocks = 1 << 16;  // along one side of a layout

// Keys or values: [block, kv head, row, channel]. A block is a batch entry, a page, or with a stride of 0 all the
// tokens of a ragged batch. Strides count bytes.
struct CacheView {
  char* data = nullptr;
  int64_t block_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;

  OA_SHARED char* Row(int64_t block, int64_t head, int64_t row) const {
    return data + block * block_stride + head * head_stride + row * row_stride;
  }
};

// code = saturate(round_half_even(x / scale)); x = code * scale.
struct QuantScale {
  const float* data = nullptr;
  int head_stride = 0;  // both 0 for one scale per tensor
  int channel_stride = 0;

  OA_SHARED float At(int head, int channel) const { return data[head * head_stride + channel * channel_stride]; }
};

// Position j of entry b is row j % size of page table[b, j / size].
struct Paging {
  const int32_t* table = nullptr;  // null: the cache is contiguous
  const int32_t* slots = nullptr;  // optional, per token: page * size + row to write to, or -1 for no write
  int table_width = 0;
  int pages = 0;
  int size_log2 = 0;
};

// Where attention reads its keys and values, after the new ones were appended.
struct KvCache {
  DataType type = DataType::kFloat32;  // the data type, or a quantised one
  CacheView key, value;
  QuantScale key_scale, value_scale;
  int rows = 0;  // in a block
  Paging paging;
  bool append = false;    // false when there is nothing to write
  bool is_input = false;  // `key` and `value` are the node's own inputs
};

// Where the length of each sequence comes from. Read it through ResolveSequence (core/sequence.h).
struct Lengths {
  const int32_t* keys = nullptr;          // per entry; for a ragged batch, the tokens before the call, if any
  int keys_offset = 0;                    // T = keys[entry] + keys_offset
  const int32_t* queries = nullptr;       // optional, per entry: how many of the S tokens are real
  const int32_t* first_tokens = nullptr;  // ragged batch only: running sum of new tokens, batch + 1 long
  int tokens = 0;                         // ragged batch only: tokens of all entries
  int total = 0;                          // no entry has more keys; the width of `qk`
  int past_rows = 0;                      // rows of the cache that was passed in
  int sliding_rows = 0;                   // rows of a sliding-window cache that evicts; 0 otherwise
};

// x * weight / sqrt(mean(x^2) + epsilon) over a head's channels, before the rotation.
struct Norm {
  const void* weight = nullptr;  // in the data type; null: no norm
  float epsilon = 0;
};

// [batch, head, query, key] in the data type. A stride of 0 broadcasts. Read it through FindBiasRow (core/scoring.h).
struct ScoreBias {
  const void* data = nullptr;
  int64_t origin = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  bool relative = false;  // queries are counted by their position, not from the call's first
};

// score = gain * q.k + bias, or with a cap, cap * tanh(gain * q.k) + bias.
// weight = exp(score) / (sum of visible exp(score) + exp(sink)). core/scoring.h computes these.
struct Scoring {
  float gain = 1;  // any finite value, negative too
  float cap = 0;
  ScoreBias bias;
  const void* sinks = nullptr;  // [heads], in the data type
  bool zero_sink = false;       // a sink of 0 on every head

  OA_SHARED bool Caps() const { return cap > 0; }
  OA_SHARED bool HasSink() const { return sinks || zero_sink; }
};

// Where the tokens of a ragged batch stood in its padded form. Windows, key ranges and biases count in these columns.
struct Columns {
  const int32_t* data = nullptr;  // null: each entry's tokens stood at 0, 1, ...
  int count = 0;

  OA_SHARED int At(int token) const { return Min(Max(data[token], 0), count - 1); }
};

// Positions [begin, end).
struct KeyRange {
  int begin;
  int end;

  OA_SHARED bool Empty() const { return end <= begin; }
  OA_SHARED bool Holds(int key) const { return key >= begin && key < end; }
};

// The empty range that changes no Hull.
OA_SHARED KeyRange NoKeys() { return {kMaxLength, 0}; }

OA_SHARED KeyRange Hull(KeyRange a, KeyRange b) { return {Min(a.begin, b.begin), Max(a.end, b.end)}; }

OA_SHARED KeyRange Overlap(KeyRange a, KeyRange b) {
  const KeyRange overlap = {Max(a.begin, b.begin), Min(a.end, b.end)};
  return overlap.Empty() ? NoKeys() : overlap;
}

// A query sees no key outside `some`, and every key in `all`. The two differ only where a segment has gaps.
struct alignas(16) Reach {
  KeyRange some;
  KeyRange all;

  OA_SHARED bool HasGaps() const { return some.begin != all.begin || some.end != all.end; }
};

// Query head h uses layout h % layouts. Block row r sees the block columns cols[rows[r] .. rows[r + 1]), which may
// be unsorted, repeated or above the diagonal.
struct BlockLayout {
  const int32_t* rows = nullptr;  // [layouts, blocks + 1]; null: dense
  const int32_t* cols = nullptr;  // [layouts, width]
  int layouts = 0;
  int blocks = 0;
  int width = 0;
  int block_size = 0;  // any positive value; 16 to 128 in practice
};

// What its segment does to the keys that the band and the range leave to a query.
enum class Segments : uint8_t {
  kLimit,     // it sees only those that are in it
  kAdd,       // it sees all of the segment too
  kAddAhead,  // likewise, but no key before the band or the range starts
};

// core/visibility.h says which keys this leaves to a query. A key that T, the window, `keys` or `blocks` hides from
// every query of the call may hold NaN, in K and in V.
struct Mask {
  bool causal = true;
  bool binary_keys = false;  // a value in `keys` other than 0 and 1 is a fault
  Segments segments = Segments::kLimit;
  int window = -1;     // j > p - window; negative: off
  int lookahead = 0;   // j <= p + lookahead
  TokenIntegers keys;  // 0 hides the key
  BlockLayout blocks;

  const Reach* reaches = nullptr;  // by ReachIndex; set by the backend if NeedsReaches
  TokenIntegers starts, ends;      // of each query's keys
  TokenIntegers query_segments, key_segments;
};

enum class QkOutput : int32_t {
  kNone = 0,
  kScores = 1,   // after scale, softcap and bias; 0 at hidden keys
  kWeights = 2,  // after the softmax
};

// A row that sees no key, or only scores of -inf, gives zeros. So do the rows after Sequence::queries.
struct AttentionProblem {
  DataType type = DataType::kFloat32;
  int batch = 0;
  int query_length = 0;  // S; in a ragged batch, an upper bound
  int key_length = 0;    // L, the new keys; likewise
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_head_size = 0;

  InputView query, key, value;  // indexed by (entry, Sequence::first_token + s, head)
  OutputView output;
  KvCache cache;
  Lengths lengths;

  Norm query_norm, key_norm;
  Rotation rotation;

  Scoring scoring;
  Mask mask;
  Columns columns;
  // [head, channel] in the data type, only for a backend that accepts them: Call::AddsProjectionBias.
  const void* query_bias = nullptr;  // added to Q
  const void* value_bias = nullptr;  // of the KV heads; added to the output of each row that sees a key

  QkOutput qk_mode = QkOutput::kNone;
  void* qk = nullptr;  // [batch, heads, S, total], in the data type

  OA_SHARED int group() const { return heads / kv_heads; }
  OA_SHARED bool Ragged() const { return lengths.first_tokens != nullptr; }
  // Of the whole batch, if an entry that is not ragged has `length`.
  OA_SHARED int64_t Tokens(int length) const { return Ragged() ? lengths.tokens : int64_t{batch} * length; }
};

// Moves the rows of one contiguous cache to another. RowsToCopy (core/sequence.h) says which, for each entry.
struct CacheCopy {
  enum class Kind : int32_t {
    kNone,
    kPast,   // the rows before the new ones; those after the new ones become zero
    kSlide,  // the rows that a sliding-window cache keeps; those after them become zero
  };
  Kind kind = Kind::kNone;
  CacheView from_key, from_value, to_key, to_value;
  int to_rows = 0;
};

// A backend runs `before`, appends the new keys and values, attends, then runs `after`.
// The batch is not empty, but there may be no queries, or no keys.
struct AttentionPlan {
  CacheCopy before;
  AttentionProblem problem;
  CacheCopy after;
};

}  // namespace oa
