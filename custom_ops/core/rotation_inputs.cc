#include "core/rotation_inputs.h"

namespace oa {

void LookUpByToken(Rotation& rotation, const Tensor& table, int batch, int tokens) {
  const Shape& shape = table.shape;
  const bool fits = shape.rank == 2 ? shape[0] == tokens
                                    : shape.rank == 3 && (shape[0] == batch || shape[0] == 1) && shape[1] == tokens;
  if (!fits) {
    Reject(table.name, " must have a row for each token, (batch or 1, tokens, rotary width / 2) with batch ", batch,
           " and ", tokens, " tokens, but has shape ", shape);
  }
  const bool shared = shape.rank == 2 || shape[0] == 1;
  rotation.lookup = Rotation::Lookup::kToken;
  rotation.batch_stride = shared ? 0 : tokens;
  rotation.rows = int64_t{shared ? 1 : batch} * tokens;
}

void LookUpByIds(Rotation& rotation, const Tensor& ids, int batch, int tokens) {
  ExpectType(ids, {DataType::kInt64, DataType::kInt32});
  ExpectShape(ids, {batch, tokens}, "(batch, tokens)");
  rotation.lookup = Rotation::Lookup::kIds;
  rotation.ids = {ids.data, ids.type};
  rotation.batch_stride = tokens;
}

void CheckRotaryRows(const Rotation& rotation, int entry, int position, int count) {
  if (rotation.width == 0 || count == 0) return;
  const auto has_row = [&](int token) { return rotation.Row(entry, token, position + token) >= 0; };
  if (rotation.lookup == Rotation::Lookup::kIds) {
    for (int token = 0; token < count; ++token) {
      if (has_row(token)) continue;
      Reject("position_ids[", entry, ", ", token, "] must lie in [0, ", rotation.rows,
             "), the rows of cos_cache, but is ", rotation.ids[entry * rotation.batch_stride + token]);
    }
  } else if (!has_row(0) || !has_row(count - 1)) {
    const bool given = rotation.lookup == Rotation::Lookup::kStart;
    Reject("the ", count, " positions ", given ? "from position_ids" : Join("of batch entry ", entry),
           " must lie in [0, ", rotation.rows, "), the rows of cos_cache, but start at ",
           given ? rotation.ids[0] : position);
  }
}

}  // namespace oa
