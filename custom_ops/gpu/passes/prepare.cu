// The pass before attention, for calls with many new tokens. Its blocks append K and V, then norm and rotate Q for a
// kernel that would be slow at it, then pack key_mask into bits, which a tile scans 64 times as fast.
#include "gpu/common/ragged.h"
#include "gpu/common/spans.h"
#include "gpu/common/whole_rows.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 3;

// How rows are moved: by whole_rows.h, or by token_rows.h.
enum class Rows { kWhole, kAny, kQuantised };

// What a block works on, in the order of the grid.
enum class Part { kKeys, kValues, kQueries, kMask };

OA_DEVICE const InputView& InputOf(const AttentionProblem& p, Part part) {
  return part == Part::kKeys ? p.key : part == Part::kValues ? p.value : p.query;
}

// Some heads of one token, for one group of lanes.
struct Task {
  int token;  // counted through all entries, which follow each other without a gap
  int first_head;
  int end_head;
  bool exists;
};

// The heads of all the tokens of Q, or of K and V, cut into tasks.
struct Tasks {
  Tasks(const Job& job, const Device& device, int length, int heads, int lanes, int most_heads)
      : tokens(static_cast<int>(length ? job.Tokens(length) : 0)), length(length), heads(heads), by_length(length) {
    const int64_t waves =
        CeilDiv<int64_t>(int64_t{tokens} * heads * lanes, kThreads * kResident * device.multiprocessors);
    const int per_token = CeilDiv<int>(heads, Min<int64_t>(Max<int64_t>(waves, 1), most_heads));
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
  unsigned value_blocks;  // 0 if the keys' tasks take the values too
  bool poisons_stray_tokens;
};

template <class T>
OA_DEVICE const T* FirstRow(const InputView& view, const Task& task) {
  return static_cast<const T*>(view.data) + view.Offset(0, task.token, task.first_head);
}

template <class T>
OA_DEVICE void Prefetch(const InputView& view, const Task& task, RowLanes lanes) {
  constexpr int kSector = 32 / sizeof(T);
  const int count = (task.end_head - task.first_head) * static_cast<int>(view.head_stride);
#pragma unroll 1
  for (int i = lanes.index * kSector; i < count; i += lanes.count * kSector) PrefetchToL2(FirstRow<T>(view, task) + i);
}

// Also poisons a token that is nobody's.
template <class T>
OA_DEVICE NewToken PlaceKeys(const Arguments& arguments, const Task& task, RowLanes lanes) {
  const Job& job = arguments.job;
  const TokenOwner owner = arguments.keys.Owner(job, task);
  if (OA_RARELY(job.Ragged() && task.exists && !owner.HasKey() && blockIdx.x < arguments.keys.blocks)) {
    const int group = job.problem.group();
    PoisonToken<T>(job, task.token, task.first_head * group, (task.end_head - task.first_head) * group, lanes);
  }
  return PlaceToken(job.problem, owner.sequence, owner.entry, owner.token, task.exists && owner.HasKey());
}

template <class T>
struct QueryRows {
  OA_DEVICE QueryRows(const Arguments& arguments, const Task& task) {
    const AttentionProblem& p = arguments.job.problem;
    const auto [entry, s, token] = arguments.queries.Owner(arguments.job, task);
    to = static_cast<T*>(arguments.job.prepared_queries) +
         (int64_t{task.token} * p.heads + task.first_head) * p.head_size;
    count = token >= 0 && token < s.queries ? task.end_head - task.first_head : 0;
    table_row = count && p.rotation.width ? p.rotation.Row(entry, s.first_token + token, s.query_position + token) : 0;
  }

  T* to;
  int count;  // 0 for padding
  int64_t table_row;
};

template <class T>
OA_DEVICE void MoveWhole(const Arguments& arguments, Part part, const Task& task, RowLanes lanes) {
  const AttentionProblem& p = arguments.job.problem;
  WholeRows<T> rows = {FirstRow<T>(InputOf(p, part), task), nullptr, p.head_size,
                       part == Part::kValues ? p.value_head_size : p.head_size, 0};
  int64_t table_row;
  if (part == Part::kQueries) {
    const QueryRows<T> queries(arguments, task);
    rows.to = queries.to, rows.count = queries.count, table_row = queries.table_row;
  } else {
    const NewToken token = PlaceKeys<T>(arguments, task, lanes);
    const CacheView& cache = part == Part::kKeys ? p.cache.key : p.cache.value;
    rows.to = reinterpret_cast<T*>(cache.Row(token.slot.block, task.first_head, token.slot.row));
    rows.to_stride = cache.head_stride / int{sizeof(T)};
    rows.count = token.slot.block < 0 ? 0 : task.end_head - task.first_head;
    table_row = part == Part::kKeys ? token.table_row : 0;
  }
  const Norm norm = part == Part::kQueries ? p.query_norm : part == Part::kKeys ? p.key_norm : Norm{};
  const Rotation& rotation = Reread(arguments).job.problem.rotation;
  MoveWholeRows(rows, static_cast<const T*>(norm.weight), norm.epsilon, rotation,
                part == Part::kValues ? 0 : rotation.width, table_row, lanes);
}

template <class T, bool kQuantised>
OA_DEVICE void AppendHeads(const Arguments& arguments, const Task& task, RowLanes lanes) {
  const NewToken token = PlaceKeys<T>(arguments, task, lanes);
#pragma unroll 1
  for (int head = task.first_head; head < task.first_head + arguments.keys.heads_in_task; ++head) {
    AppendToken<T, kQuantised>(Reread(arguments).job, token, head, head < task.end_head, lanes);
  }
}

template <class T>
OA_DEVICE void TransformHeads(const Arguments& arguments, const Task& task, RowLanes lanes) {
  const QueryRows<T> rows(arguments, task);
#pragma unroll 1
  for (int i = 0; i < arguments.queries.heads_in_task; ++i) {
    const Job& job = Reread(arguments).job;
    const int channels = job.problem.head_size;
    const GlobalRow<T> from = {FirstRow<T>(job.problem.query, task) + i * channels, channels, job.whole_inputs};
    TransformRow<T>(job, job.problem.query_norm, from, i < rows.count, rows.table_row, lanes, channels,
                    [&](int channel, const Chunk& chunk) {
                      if (i < rows.count)
                        StoreChunk(rows.to + i * channels + channel, channels - channel, job.whole_inputs, chunk);
                    });
  }
}

OA_DEVICE void PackKeyMask(const Job& job, unsigned block) {
  const unsigned word = block * (kThreads / kSpan) + threadIdx.x / kSpan;
  const int entry = word / job.Spans(), key = word % job.Spans() * kSpan + threadIdx.x % kSpan;
  const bool exists = entry < job.problem.batch;
  const Mask& mask = job.problem.mask;
  const Sequence s = ResolveSequence(job.problem, exists ? entry : 0);
  const int64_t value = exists && key < s.keys ? mask.keys.At(entry, s.first_token + key) : 0;
  const WaveMask unmasked = Ballot(value != 0), bad = Ballot(IsBadMaskValue(mask, value));
  if (!exists || key % kWaveSize != 0) return;
  reinterpret_cast<WaveMask*>(&job.key_bits[word].unmasked)[key % kSpan / kWaveSize] = unmasked;
  reinterpret_cast<WaveMask*>(&job.key_bits[word].bad)[key % kSpan / kWaveSize] = bad;
}

template <class T, Rows kRows>
__global__ void __launch_bounds__(kThreads, kResident) PrepareKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const Job& job = arguments.job;
  Part part = Part::kKeys;
  unsigned block = blockIdx.x;
  const auto pass = [&](Part passed, unsigned blocks, Part next) {
    if (part == passed && block >= blocks) part = next, block -= blocks;
  };
  pass(Part::kKeys, arguments.keys.blocks, Part::kValues);
  pass(Part::kValues, arguments.value_blocks, Part::kQueries);
  pass(Part::kQueries, arguments.queries.blocks, Part::kMask);

  const RowLanes lanes = {1 << arguments.lanes_log2, static_cast<int>(threadIdx.x) & ((1 << arguments.lanes_log2) - 1)};
  const Task task = (part == Part::kQueries ? arguments.queries : arguments.keys)
                        .At(block * (kThreads >> arguments.lanes_log2) + (threadIdx.x >> arguments.lanes_log2));
  if (part != Part::kMask) Prefetch<T>(InputOf(job.problem, part), task, lanes);
  if (kRows != Rows::kWhole && part == Part::kKeys) Prefetch<T>(job.problem.value, task, lanes);
  AwaitPreviousKernel();

  if (job.next_item && blockIdx.x == 0 && threadIdx.x == 0) *job.next_item = 0;
  if (part == Part::kMask) {
    if (job.key_bits) PackKeyMask(Reread(arguments).job, block);
    if (arguments.poisons_stray_tokens && block == 0 && threadIdx.x < kWaveSize)
      PoisonTokensOfBadEntries<T>(Reread(arguments).job);
  } else if constexpr (kRows == Rows::kWhole) {
    MoveWhole<T>(Reread(arguments), part, task, lanes);
  } else if (part == Part::kKeys) {
    AppendHeads<T, kRows == Rows::kQuantised>(Reread(arguments), task, lanes);
  } else if constexpr (kRows == Rows::kAny) {
    TransformHeads<T>(Reread(arguments), task, lanes);
  }
}

template <class T, Rows kRows>
void LaunchPrepare(const Job& job, const Queue& queue, bool poisons_stray_tokens) {
  const AttentionProblem& p = job.problem;
  const int lanes = LanesPerRow(CeilDiv(Max(p.head_size, p.value_head_size), kRows == Rows::kWhole ? 2 : 1));
  const auto tasks = [&](bool wanted, int length, int heads) {
    return Tasks(job, queue.device, wanted ? length : 0, heads, lanes, kHeadsAtOnce<T>);
  };
  const Tasks keys = tasks(p.cache.append && !job.appends, p.key_length, p.kv_heads);
  const Tasks queries = tasks(job.prepared_queries, p.query_length, p.heads);
  const unsigned value_blocks = kRows == Rows::kWhole ? keys.blocks : 0;
  const int64_t mask_blocks =
      job.key_bits ? CeilDiv<int64_t>(int64_t{p.batch} * job.Spans(), kThreads / kSpan) : poisons_stray_tokens;
  const int64_t blocks = mask_blocks + keys.blocks + value_blocks + queries.blocks;
  Launch(PrepareKernel<T, kRows>, queue, {Max<int64_t>(blocks, job.next_item != nullptr), kThreads},
         Arguments{job, __builtin_ctz(lanes), keys, queries, value_blocks, poisons_stray_tokens});
}

}  // namespace

void Prepare(const Job& job, const Queue& queue, bool poisons_stray_tokens) {
  const AttentionProblem& p = job.problem;
  WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    if (p.cache.type != p.type) return LaunchPrepare<T, Rows::kQuantised>(job, queue, poisons_stray_tokens);
    if (job.whole_inputs && job.whole_cache && job.whole_rotation)
      return LaunchPrepare<T, Rows::kWhole>(job, queue, poisons_stray_tokens);
    LaunchPrepare<T, Rows::kAny>(job, queue, poisons_stray_tokens);
  });
}

}  // namespace oa::gpu
