#include "cpu/kernels/append.h"

#include "core/sequence.h"
#include "cpu/kernels/rows.h"
#include "cpu/parallel.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kTokensPerAppend = 32;

void WriteCacheRow(DataType type, const QuantScale& scale, int head, int channels, float* row, char* to) {
  if (scale.data) {
    // A true division, so that ties fall as they do on every other backend.
    for (int i = 0; i < channels; i += kLanes) Store(row + i, Load(row + i) / ReadScales(scale, head, i, channels - i));
    if (channels % 2) row[channels] = 0;  // the spare half of a 4-bit row's last byte
  }
  StoreRow(type, row, channels, to);
}

void CopyRow(const AttentionProblem& p, const QuantScale& scale, int head, int channels, const char* from, char* to) {
  if (p.cache.type == p.type) {
    std::memmove(to, from, RowBytes(p.type, channels));
    return;
  }
  alignas(Vec) float row[kMaxHeadSize];
  LoadRow(p.type, from, channels, row);
  WriteCacheRow(p.cache.type, scale, head, channels, row, to);
}

void AppendTokens(const AttentionProblem& p, int entry, int first) {
  const KvCache& cache = p.cache;
  const Sequence s = ResolveSequence(p, entry);
  Turn turn(p.rotation, p.type);
  alignas(Vec) float row[kMaxHeadSize];
  for (int token = first; token < Min(first + kTokensPerAppend, s.new_keys); ++token) {
    const CacheSlot slot = FindNewSlot(cache, s, entry, token);
    if (slot.block < 0) continue;
    if (p.rotation.width) turn.Select(p.rotation.Row(entry, s.first_token + token, s.new_position + token));
    for (int head = 0; head < p.kv_heads; ++head) {
      const char* key = ElementAt(p.key.data, p.type, p.key.Offset(entry, s.first_token + token, head));
      if (token + 1 < s.new_keys && slot.row + 1 < cache.rows) {
        PrefetchRow(cache.key.Row(slot.block, head, slot.row + 1), RowBytes(cache.type, p.head_size));
        PrefetchRow(cache.value.Row(slot.block, head, slot.row + 1), RowBytes(cache.type, p.value_head_size));
      }
      char* key_row = cache.key.Row(slot.block, head, slot.row);
      if (p.key_norm.weight || p.rotation.width) {
        PrepareHead(p, key, p.key_norm, turn, row);
        WriteCacheRow(cache.type, cache.key_scale, head, p.head_size, row, key_row);
      } else {
        CopyRow(p, cache.key_scale, head, p.head_size, key, key_row);
      }

      const char* value = ElementAt(p.value.data, p.type, p.value.Offset(entry, s.first_token + token, head));
      CopyRow(p, cache.value_scale, head, p.value_head_size, value, cache.value.Row(slot.block, head, slot.row));
    }
  }
}

}  // namespace

void AppendToCache(const AttentionProblem& p, ThreadPool& pool) {
  if (!p.cache.append) return;
  const int64_t parts = CeilDiv(p.key_length, kTokensPerAppend), tasks = p.batch * parts;
  const double tokens = p.Tokens(p.key_length);
  const double bytes = tokens * p.kv_heads * RowBytes(p.type, p.head_size + p.value_head_size);
  ForEachTask(pool, CountWorkers(tasks, CyclesToMove(bytes)), tasks,
              [&](int, int64_t task) { AppendTokens(p, task / parts, task % parts * kTokensPerAppend); });
}

}  // namespace oa::cpu::OA_ISA
