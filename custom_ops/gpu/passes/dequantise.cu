// Copies the visible rows of a quantised cache to a contiguous one of the data type, a block for each span of a head.
// A prompt reads every key hundreds of times, so this costs less than decoding it on each read.
#include "gpu/common/spans.h"
#include "gpu/common/token_rows.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Job job;
  KvCache to;
  Divisor by_spans, by_kv_heads;
};

struct Rows {
  Sequence sequence;
  int entry;
  int head;
  KeyRange keys;
};

// A key without a page or a position becomes NaN.
template <class T>
OA_DEVICE void DequantiseRows(const Arguments& arguments, const Rows& rows, bool values) {
  const Job& job = arguments.job;
  const KvCache& cache = job.problem.cache;
  const CacheView &from = values ? cache.value : cache.key, &to = values ? arguments.to.value : arguments.to.key;
  const int channels = values ? job.problem.value_head_size : job.problem.head_size, lanes = LanesPerRow(channels);
#pragma unroll 1
  for (int channel = threadIdx.x % lanes * kChunk; channel < channels; channel += lanes * kChunk) {
    const Chunk scales = LoadScales(values ? cache.value_scale : cache.key_scale, rows.head, channel, channels);
#pragma unroll 1
    for (int key = rows.keys.begin + threadIdx.x / lanes; key < rows.keys.end; key += kThreads / lanes) {
      const CacheSlot slot = FindSlot(Reread(arguments).job.problem.cache, rows.sequence, rows.entry, key);
      Chunk chunk = {NAN};
      const int token = key - rows.sequence.new_position;
      if (slot.block >= 0 && (values || token < 0 || !LacksPosition(job.problem, rows.sequence, rows.entry, token)))
        chunk = LoadQuantised(job, from.Row(slot.block, rows.head, slot.row), channel, channels, scales);
      T* row = reinterpret_cast<T*>(to.Row(rows.entry, rows.head, key - rows.sequence.origin));
      StoreChunk(row + channel, channels - channel, channels % kChunk == 0, chunk);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) DequantiseKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const AttentionProblem& p = arguments.job.problem;
  const int block = blockIdx.x / 2, column = block / arguments.by_spans, entry = column / arguments.by_kv_heads;
  AwaitPreviousKernel();
  const Sequence s = ResolveSequence(p, entry);
  const int first = s.origin + block % arguments.by_spans * kSpan;
  const KeyRange keys = {Max(first, FirstNeededKey(p, s)), Min(first + kSpan, s.keys)};
  if (s.queries == 0 || keys.end <= keys.begin) return;
  DequantiseRows<T>(Reread(arguments), {s, entry, column % arguments.by_kv_heads, keys}, blockIdx.x % 2);
}

}  // namespace

void DequantiseCache(const Job& job, const KvCache& to, const Queue& queue) {
  const AttentionProblem& p = job.problem;
  const int spans = CeilDiv(to.rows, kSpan);
  WithDataType(p.type, [&](auto zero) {
    Launch(DequantiseKernel<decltype(zero)>, queue, {int64_t{2} * p.batch * p.kv_heads * spans, kThreads},
           Arguments{job, to, Divisor(spans), Divisor(p.kv_heads)});
  });
}

}  // namespace oa::gpu
