#include "cpu/bulk.h"

#include <algorithm>
#include <cstring>

#include "core/sequence.h"
#include "cpu/parallel.h"

namespace oa::cpu {
namespace {

constexpr int64_t kBytesPerTask = 256 << 10;

// Fills rows [begin, end) of one head of `to`. A sliding cache may be moved onto itself, towards its start.
void CopyRows(const CacheView& from, const CacheView& to, int64_t row_bytes, const CopiedRows& rows, int entry,
              int head, int begin, int end) {
  const int copied = std::min(end, rows.count) - begin;
  if (copied > 0) {
    const char* source = from.Row(entry, head, rows.from + begin);
    char* target = to.Row(entry, head, begin);
    if (source != target) std::memmove(target, source, copied * row_bytes);
  }
  const int zero_from = std::max(begin, rows.zero_from);
  if (zero_from < end) std::memset(to.Row(entry, head, zero_from), 0, (end - zero_from) * row_bytes);
}

}  // namespace

void CopyCache(const CacheCopy& copy, const AttentionProblem& p, ThreadPool& pool) {
  if (copy.kind == CacheCopy::Kind::kNone || copy.to_rows == 0) return;
  const int64_t key_bytes = RowBytes(p.cache.type, p.head_size);
  const int64_t value_bytes = RowBytes(p.cache.type, p.value_head_size);
  const bool overlaps = copy.from_key.data == copy.to_key.data || copy.from_value.data == copy.to_value.data;
  const int step = overlaps ? copy.to_rows : static_cast<int>(kBytesPerTask / (key_bytes + value_bytes));
  const int64_t parts = CeilDiv(copy.to_rows, step), heads = int64_t{p.batch} * p.kv_heads;
  const int workers = CountWorkers(heads * parts, CyclesToMove(1.0 * heads * copy.to_rows * (key_bytes + value_bytes)));
  ForEachTask(pool, workers, heads * parts, [&](int, int64_t task) {
    const int entry = task / parts / p.kv_heads, head = task / parts % p.kv_heads;
    const int begin = task % parts * step, end = std::min(begin + step, copy.to_rows);
    const CopiedRows rows = RowsToCopy(copy, p, ResolveSequence(p, entry));
    CopyRows(copy.from_key, copy.to_key, key_bytes, rows, entry, head, begin, end);
    CopyRows(copy.from_value, copy.to_value, value_bytes, rows, entry, head, begin, end);
  });
}

void ClearIdleRows(const AttentionProblem& p) {
  if (!p.lengths.queries) return;
  const auto clear = [&](void* data, int64_t offset, int64_t count) {
    if (count) std::memset(static_cast<char*>(data) + RowBytes(p.type, offset), 0, RowBytes(p.type, count));
  };
  for (int entry = 0; entry < p.batch; ++entry) {
    for (int query = ResolveSequence(p, entry).queries; query < p.query_length; ++query) {
      for (int head = 0; head < p.heads; ++head) {
        clear(p.output.data, p.output.Offset(entry, query, head), p.value_head_size);
        if (p.qk) clear(p.qk, QkOffset(p, entry, head, query), p.lengths.total);
      }
    }
  }
}

}  // namespace oa::cpu
