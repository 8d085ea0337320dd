// Moves a cache that is not updated in place. A head's rows are contiguous, so they move as one run of words.
#include "gpu/common/job.h"
#include "gpu/common/platform.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 4;
constexpr int kWordsPerBlock = kThreads * kWordsPerThread;

struct Arguments {
  CacheCopy copy;
  AttentionProblem problem;
  unsigned blocks_per_head;
};

template <class Word>
__global__ void __launch_bounds__(kThreads) CopyKernel(const OA_GRID_CONSTANT Arguments arguments) {
  AwaitPreviousKernel();
  const CacheCopy& copy = arguments.copy;
  const AttentionProblem& p = arguments.problem;
  const unsigned plane = blockIdx.x / arguments.blocks_per_head;
  const int entry = plane / 2 / p.kv_heads, head = plane / 2 % p.kv_heads;
  const CacheView& source = plane % 2 ? copy.from_value : copy.from_key;
  const CacheView& target = plane % 2 ? copy.to_value : copy.to_key;
  const Sequence s = ResolveSequence(p, entry);
  // The target of a slide may be the caller's only copy, which a bad length must not wipe.
  if (s.fault != SequenceFault::kNone && copy.kind == CacheCopy::Kind::kSlide) return;

  const CopiedRows rows = RowsToCopy(copy, p, s);
  const int64_t row_words = target.row_stride / sizeof(Word);
  const auto* from = reinterpret_cast<const Word*>(source.Row(entry, head, rows.from));
  auto* to = reinterpret_cast<Word*>(target.Row(entry, head, 0));
  const int64_t first = int64_t{blockIdx.x % arguments.blocks_per_head} * kWordsPerBlock + threadIdx.x;
  Word words[kWordsPerThread] = {};
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) {
    if (first + j * kThreads < rows.count * row_words) words[j] = from[first + j * kThreads];
  }
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) {
    const int64_t i = first + j * kThreads;
    if (i < rows.count * row_words || (i >= rows.zero_from * row_words && i < copy.to_rows * row_words))
      to[i] = words[j];
  }
}

template <class Word>
void LaunchCopy(const CacheCopy& copy, const AttentionProblem& p, const Queue& queue) {
  const int64_t words = Max(copy.to_key.row_stride, copy.to_value.row_stride) / sizeof(Word) * copy.to_rows;
  const int64_t blocks_per_head = CeilDiv<int64_t>(words, kWordsPerBlock);
  Launch(CopyKernel<Word>, queue, {2 * blocks_per_head * p.batch * p.kv_heads, kThreads},
         Arguments{copy, p, static_cast<unsigned>(blocks_per_head)});
}

}  // namespace

void CopyCache(const CacheCopy& copy, const AttentionProblem& problem, const Queue& queue) {
  if (copy.kind == CacheCopy::Kind::kNone) return;
  const int alignment = Alignment(copy.from_key.data, copy.from_value.data, copy.to_key.data, copy.to_value.data,
                                  copy.to_key.row_stride, copy.to_value.row_stride);
  if (alignment == 16) return LaunchCopy<uint4>(copy, problem, queue);
  if (alignment >= 4) return LaunchCopy<uint32_t>(copy, problem, queue);
  LaunchCopy<uint8_t>(copy, problem, queue);
}

}  // namespace oa::gpu
