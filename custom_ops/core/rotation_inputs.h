// The ways in which a token finds its row of a rotary table, shared by RotaryEmbedding and the attention operators.
#pragma once

#include "core/rotation.h"
#include "core/tensor.h"

namespace oa {

// `table` is (batch or 1, tokens, width), or (tokens, width).
void LookUpByToken(Rotation& rotation, const Tensor& table, int batch, int tokens);
// `ids` is (batch, tokens).
void LookUpByIds(Rotation& rotation, const Tensor& ids, int batch, int tokens);

// Checks that `count` tokens of an entry, the first at `position`, all have a row. Reads the ids.
void CheckRotaryRows(const Rotation& rotation, int entry, int position, int count);

}  // namespace oa
