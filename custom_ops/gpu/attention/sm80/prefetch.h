// Gets a decode block's first data on its way while it waits for the kernel before it and finds its bearings.
// The lengths and pages read here may be stale, which for a hint does no harm.
#pragma once

#include "gpu/attention/sm80/shape.h"

namespace oa::gpu::sm80 {

template <class Shape>
OA_DEVICE void PrefetchInputs(const Job& job, const ItemPlace& place, int kv_head) {
  const AttentionProblem& p = job.problem;
  // In a ragged batch, a guess that every entry decodes.
  const int token = job.Ragged() ? Min(place.entry, p.lengths.tokens - 1) : 0;
  const auto first_token = [&](const InputView& view, int head, int channels) {
    const auto* first = static_cast<const typename Shape::Data*>(view.data) + view.Offset(place.entry, token, head);
    if (threadIdx.x * 16 < channels) PrefetchToL2(first + threadIdx.x * 16);
  };
  first_token(p.query, place.first_head, job.tiling.pack * p.head_size);
  if (job.appends) first_token(p.key, kv_head, p.head_size), first_token(p.value, kv_head, p.value_head_size);

  const auto scales = [&](const QuantScale& scale, int channels) {
    const int channel = threadIdx.x * 8;
    if (channel < channels) PrefetchToL2(scale.data + kv_head * scale.head_stride + channel * scale.channel_stride);
  };
  if constexpr (Shape::kQuantised)
    scales(p.cache.key_scale, p.head_size), scales(p.cache.value_scale, p.value_head_size);
}

// Only one span: the block's own first reads, and the kernel before it, would queue behind more.
template <class Shape>
OA_DEVICE void PrefetchKeys(const Job& job, const ItemPlace& place, int kv_head) {
  static_assert(kThreads == 2 * kSpan);
  const AttentionProblem& p = job.problem;
  const auto read = [](const int32_t* from) { return __ldcg(from); };
  const int held = p.cache.paging.table ? p.lengths.total : Min(p.lengths.total, p.cache.rows);
  const int keys = Min(Max(read(p.lengths.keys + place.entry), 0), held);
  const int begin = Band(p.mask, keys - p.query_length - 1, keys).begin;
  const int key = FirstSpanFrom(job.tiling, place.split, begin) * kSpan + threadIdx.x % kSpan;
  if (key >= keys) return;
  const CacheSlot slot = FindSlot(p.cache, {}, place.entry, key, read);
  if (slot.block < 0) return;
  const char* row = (threadIdx.x < kSpan ? p.cache.key : p.cache.value).Row(slot.block, kv_head, slot.row);
  const int bytes = RowBytes(p.cache.type, threadIdx.x < kSpan ? p.head_size : p.value_head_size);
#pragma unroll
  for (int byte = 0; byte < Shape::kKeyPitch; byte += 128) {
    if (byte < bytes) PrefetchToL2(row + byte);
  }
}

template <class Shape>
OA_DEVICE void Prefetch(const Job& job, const ItemPlace& place, int kv_head) {
  if (job.tiling.compact) return;  // the entry is not known yet
  PrefetchInputs<Shape>(job, place, kv_head);
  const AttentionProblem& p = job.problem;
  if (!p.mask.blocks.rows && !p.lengths.sliding_rows && p.lengths.keys) PrefetchKeys<Shape>(job, place, kv_head);
}

}  // namespace oa::gpu::sm80
