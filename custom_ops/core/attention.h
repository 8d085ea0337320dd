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

// Keys or values: [block, kv head, row, channel]. A block is a batch entry, or a page. Strides count bytes.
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
  // False when there is nothing to write: no new keys, or `key` and `value` above are the node's own inputs.
  bool append = false;
};

// Where the length of each sequence comes from. Read it through ResolveSequence (core/sequence.h).
struct Lengths {
  const int32_t* keys = nullptr;          // per entry; for a ragged batch, the tokens before the call
  int keys_offset = 0;                    // T = keys[entry] + keys_offset
  const int32_t* queries = nullptr;       // optional, per entry: how many of the S tokens are real
  const int32_t* first_tokens = nullptr;  // ragged batch only: running sum of new tokens, batch + 1 long
  int tokens = 0;                         // ragged batch only: tokens of all entries
  int total = 0;                          // no entry has more keys; the width of `bias` and `qk`
  int past_rows = 0;                      // rows of the cache that was passed in
  int sliding_rows = 0;                   // rows of a sliding-window cache that evicts; 0 otherwise
};

// x * weight / sqrt(mean(x^2) + epsilon) over a head's channels, before the rotation.
struct Norm {
  const void* weight = nullptr;  // in the data type; null: no norm
  float epsilon = 0;
};

// [batch, head, query, key position] in the data type, with rows `Lengths::total` wide. A stride of 0 broadcasts.
struct ScoreBias {
  const void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;

  OA_SHARED int64_t Offset(int64_t batch, int64_t head, int64_t query, int64_t total) const {
    return batch * batch_stride + head * head_stride + query * total;
  }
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

// Key j is visible to the query at position p if j < T, it lies in VisibleKeys (core/sequence.h), its `keys` entry
// is not 0, and its block is listed. A key that no query of the call can see may hold NaN, in K and in V.
struct Mask {
  bool causal = true;
  int window = -1;  // j > p - window; negative: off
  Integers keys;    // [batch, key position]
  int64_t keys_stride = 0;
  BlockLayout blocks;
};

enum class QkOutput : int32_t {
  kNone = 0,
  kScores = 1,   // after scale, softcap and bias; 0 at hidden keys
  kWeights = 2,  // after the softmax
};

// score = softcap(scale * q.k) + bias; weight = exp(score) / (sum of visible exp(score) + exp(sink)).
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

  float scale = 1;    // any finite value, negative too
  float softcap = 0;  // 0: off
  ScoreBias bias;
  const void* sinks = nullptr;  // [heads], in the data type
  bool zero_sink = false;       // a sink of 0 on every head
  Mask mask;

  QkOutput qk_mode = QkOutput::kNone;
  void* qk = nullptr;  // [batch, heads, S, total], in the data type

  OA_SHARED int group() const { return heads / kv_heads; }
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
