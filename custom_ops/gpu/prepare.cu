// The pass before attention, for calls with many new tokens. Its blocks append K and V, then norm and rotate Q for a
// kernel that would be slow at it, then pack key_mask into bits, which a tile scans 64 times as fast.
#include "gpu/ragged.h"
#include "gpu/spans.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 4;
constexpr int kMaxHeadsInTask = 4;  // asked for together, then worked on in turn

// Some heads of one token, for one group of lanes.
struct Task {
  int token;  // counted through all entries, which follow each other without a gap
  int first_head;
  int end_head;
  bool exists;
};

// The heads of all the tokens of Q, or of K and V, cut into tasks.
struct Tasks {
  Tasks(const Job& job, const Device& device, int length, int heads, int lanes)
      : tokens(static_cast<int>(length ? job.Tokens(length) : 0)), length(length), heads(heads), by_length(length) {
    const int64_t waves =
        CeilDiv<int64_t>(int64_t{tokens} * heads * lanes, kThreads * kResident * device.multiprocessors);
    const int per_token = CeilDiv<int>(heads, Min<int64_t>(Max<int64_t>(waves, 1), kMaxHeadsInTask));
    heads_in_task = CeilDiv(heads, per_token);
    by_tasks_per_token = Divisor(per_token);
    blocks = static_cast<unsigned>(CeilDiv<int64_t>(int64_t{tokens} * per_token * lanes, kThreads));
  }

  OA_DEVICE Task At(unsigned index) const {
    const int token = index / by_tasks_per_token, head = index % by_tasks_per_token * heads_in_task;
    return {token, head, token < tokens ? Min(head + heads_in_task, heads) : head, token < tokens};
  }

  OA_DEVICE TokenOwner Owner(const Job& job, const Task& task) const {
    if (job.Ragged()) return FindOwner(job.problem, task.token);
    const int entry = Min(task.token / by_length, job.problem.batch - 1);
    return {entry, ResolveSequence(job.problem, entry), task.token - entry * length};
  }

  int tokens, length, heads, heads_in_task;
  unsigned blocks;
  Divisor by_length, by_tasks_per_token;
};

struct Arguments {
  Job job;
  int lanes_log2;
  Tasks keys, queries;
};

template <class T>
OA_DEVICE void Prefetch(const InputView& view, int channels, const Task& task, RowLanes lanes) {
  const T* first = static_cast<const T*>(view.data) + view.Offset(0, task.token, 0) + lanes.index * kChunk;
#pragma unroll 1
  for (int head = task.first_head; lanes.index * kChunk < channels && head < task.end_head; ++head) {
    PrefetchToL2(first + head * view.head_stride);
  }
}

template <class T, bool kQuantised>
OA_DEVICE void AppendHeads(const Arguments& arguments, const Task& task, RowLanes lanes) {
  const Job& job = arguments.job;
  const TokenOwner owner = arguments.keys.Owner(job, task);
  if (OA_RARELY(job.Ragged() && task.exists && !owner.HasKey())) {
    const int group = job.problem.group();
    PoisonToken<T>(job, task.token, task.first_head * group, (task.end_head - task.first_head) * group, lanes);
  }
  const NewToken token =
      PlaceToken(job.problem, owner.sequence, owner.entry, owner.token, task.exists && owner.HasKey());
#pragma unroll 1
  for (int head = task.first_head; head < task.first_head + arguments.keys.heads_in_task; ++head) {
    AppendToken<T, kQuantised>(Reread(arguments).job, token, head, head < task.end_head, lanes);
  }
}

template <class T>
OA_DEVICE void TransformHeads(const Arguments& arguments, const Task& task, RowLanes lanes) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  const TokenOwner owner = arguments.queries.Owner(job, task);
  const Sequence& s = owner.sequence;
  const bool real = task.exists && owner.token >= 0 && owner.token < s.queries;
  const int64_t table_row = real && p.rotation.width ? p.rotation.Row(owner.entry, s.first_token + owner.token,
                                                                      s.query_position + owner.token)
                                                     : 0;
#pragma unroll 1
  for (int head = task.first_head; head < task.first_head + arguments.queries.heads_in_task; ++head) {
    const bool active = real && head < task.end_head;
    const GlobalRow<T> from = {static_cast<const T*>(p.query.data) + p.query.Offset(0, task.token, head), p.head_size,
                               job.whole_inputs};
    T* to = static_cast<T*>(job.prepared_queries) + (int64_t{task.token} * p.heads + head) * p.head_size;
    TransformRow<T>(job, p.query_norm, from, active, table_row, lanes, p.head_size,
                    [&](int channel, const Chunk& chunk) {
                      if (active) StoreChunk(to + channel, p.head_size - channel, job.whole_inputs, chunk);
                    });
  }
}

OA_DEVICE void PackKeyMask(const Job& job, unsigned block) {
  const unsigned word = block * (kThreads / kSpan) + threadIdx.x / kSpan;
  const int entry = word / job.Spans(), key = word % job.Spans() * kSpan + threadIdx.x % kSpan;
  const bool exists = entry < job.problem.batch;
  const WaveMask bits =
      Ballot(exists && key < job.problem.lengths.total && KeyIsUnmasked(job.problem.mask, entry, key));
  if (exists && key % kWaveSize == 0) reinterpret_cast<WaveMask*>(job.key_bits + word)[key % kSpan / kWaveSize] = bits;
}

template <class T, bool kQuantised>
__global__ void __launch_bounds__(kThreads, kResident) PrepareKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  const RowLanes lanes = {1 << arguments.lanes_log2, static_cast<int>(threadIdx.x) & ((1 << arguments.lanes_log2) - 1)};
  const auto own_task = [&](const Tasks& tasks, unsigned block) {
    return tasks.At(block * (kThreads >> arguments.lanes_log2) + (threadIdx.x >> arguments.lanes_log2));
  };
  const unsigned first_query_block = arguments.keys.blocks,
                 first_mask_block = first_query_block + arguments.queries.blocks;
  if (blockIdx.x < first_query_block) {
    const Task task = own_task(arguments.keys, blockIdx.x);
    Prefetch<T>(p.key, p.head_size, task, lanes);
    Prefetch<T>(p.value, p.value_head_size, task, lanes);
    AwaitPreviousKernel();
    AppendHeads<T, kQuantised>(arguments, task, lanes);
  } else if (!kQuantised && blockIdx.x < first_mask_block) {
    const Task task = own_task(arguments.queries, blockIdx.x - first_query_block);
    Prefetch<T>(p.query, p.head_size, task, lanes);
    AwaitPreviousKernel();
    TransformHeads<T>(arguments, task, lanes);
  } else {
    AwaitPreviousKernel();
    if (job.key_bits) PackKeyMask(job, blockIdx.x - first_mask_block);
  }
  if (job.next_item && blockIdx.x == 0 && threadIdx.x == 0) *job.next_item = 0;
}

}  // namespace

void Prepare(const Job& job, const Queue& queue) {
  const AttentionProblem& p = job.problem;
  const int lanes = LanesPerRow(Max(p.head_size, p.value_head_size));
  const Arguments arguments = {
      job, __builtin_ctz(lanes),
      Tasks(job, queue.device, p.cache.append && !job.appends ? p.key_length : 0, p.kv_heads, lanes),
      Tasks(job, queue.device, job.prepared_queries ? p.query_length : 0, p.heads, lanes)};
  const int64_t mask_blocks = job.key_bits ? CeilDiv<int64_t>(int64_t{p.batch} * job.Spans(), kThreads / kSpan) : 0;
  const int64_t blocks = mask_blocks + arguments.keys.blocks + arguments.queries.blocks;
  WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    Launch(p.cache.type == p.type ? PrepareKernel<T, false> : PrepareKernel<T, true>, queue,
           {Max<int64_t>(blocks, job.next_item != nullptr), kThreads}, arguments);
  });
}

}  // namespace oa::gpu
