// The rotary embedding that a node applies, and the description of a RotaryEmbedding node.
#pragma once

#include "core/types.h"

namespace oa {

// Pair i < width / 2 is channels (i, i + width / 2), or (2i, 2i + 1) if interleaved, counted from `first_channel`.
// With c and s from column i of the token's table row, (x, y) becomes (x c - y s, y c + x s).
struct Rotation {
  int width = 0;  // 0: no rotation
  int first_channel = 0;
  bool interleaved = false;

  const void* cos = nullptr;  // in the node's data type
  const void* sin = nullptr;
  const float* angles = nullptr;  // in place of cos and sin; RotaryEmbedding only
  int64_t rows = 0;
  int64_t row_stride = 0;

  enum class Lookup : int32_t {
    kPosition,  // the token's position in its sequence
    kToken,     // the table has a row for each token
    kIds,       // ids[batch, token]
    kStart,     // ids[0] + token
  };
  Lookup lookup = Lookup::kPosition;
  Integers ids;
  int64_t batch_stride = 0;  // in rows for kToken, in ids for kIds

  // The table row of a token, or -1 if it lies outside the table. In a ragged batch, `token` counts from the
  // first token of the whole batch.
  OA_SHARED int64_t Row(int64_t batch, int64_t token, int64_t position) const {
    int64_t row = position;
    if (lookup == Lookup::kToken) row = batch * batch_stride + token;
    if (lookup == Lookup::kIds) row = ids[batch * batch_stride + token];
    if (lookup == Lookup::kStart) row = ids[0] >= 0 && ids[0] < rows ? ids[0] + token : -1;
    return row >= 0 && row < rows ? row : -1;
  }
};

// A validated, non-empty RotaryEmbedding call. Operand 0 is `input`; operand 1 is `key`, with no heads if absent.
struct RotaryProblem {
  struct Operand {
    InputView input;
    OutputView output;
    int heads = 0;
  };

  DataType type = DataType::kFloat32;
  int batch = 0;
  int tokens = 0;
  int head_size = 0;
  Operand operands[2];
  Rotation rotation;
};

}  // namespace oa
