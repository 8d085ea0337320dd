// The pass before attention, for calls with many new tokens: appends K and V, a group of lanes for each token and head.
// Its last blocks pack key_mask into bits, which a tile scans 64 times as fast.
#include "gpu/spans.h"
#include "gpu/token_rows.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 4;
constexpr int kMaxRowsPerGroup = 4;  // asked for together, then worked on in turn

struct Arguments {
  Job job;
  int lanes_log2;
  int rows_per_group;
  unsigned append_blocks;
  Divisor by_kv_heads, by_key_length;
};

// No tile computes a token of a ragged batch that belongs to no valid entry.
template <class T>
OA_DEVICE void PoisonToken(const Job& job, int token, int kv_head, RowLanes lanes) {
  const AttentionProblem& p = job.problem;
  const int head = kv_head * p.group(), splits = job.tiling.splits;
  T* output = static_cast<T*>(p.output.data) + p.output.Offset(0, token, head);
  for (int i = lanes.index; i < p.group() * p.value_head_size; i += lanes.count) output[i] = FromFloat<T>(NAN);
  for (int i = lanes.index; splits > 1 && i < p.group() * splits; i += lanes.count) {
    job.partials.softmax[(int64_t{token} * p.heads + head) * splits + i] = {0, NAN};
  }
}

template <class T>
OA_DEVICE void PrefetchRow(const Arguments& arguments, int row, RowLanes lanes) {
  const AttentionProblem& p = arguments.job.problem;
  const int flat_token = row / arguments.by_kv_heads, head = row % arguments.by_kv_heads,
            channel = lanes.index * kChunk;
  if (flat_token >= arguments.job.Tokens(p.key_length)) return;
  // Entries follow each other without a gap, so the tokens can be counted through.
  if (channel < p.head_size)
    PrefetchToL2(static_cast<const T*>(p.key.data) + p.key.Offset(0, flat_token, head) + channel);
  if (channel < p.value_head_size) {
    PrefetchToL2(static_cast<const T*>(p.value.data) + p.value.Offset(0, flat_token, head) + channel);
  }
}

// In a ragged batch. Where every entry decodes, the first guess spares a search, each step of which waits for memory.
OA_DEVICE int EntryOfToken(const AttentionProblem& p, int token) {
  const int32_t* first = p.lengths.first_tokens;
  const int guess = Min(token, p.batch - 1), begin = first[guess], end = first[guess + 1];
  return begin <= token && token < end ? guess : FindEntry(p.batch, token, [&](int entry) { return first[entry]; });
}

template <class T, bool kQuantised>
OA_DEVICE void AppendRow(const Arguments& arguments, int row, RowLanes lanes) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  const int flat_token = row / arguments.by_kv_heads, head = row % arguments.by_kv_heads;
  const bool exists = flat_token < job.Tokens(p.key_length);
  const int entry = job.Ragged() ? EntryOfToken(p, flat_token) : Min(flat_token / arguments.by_key_length, p.batch - 1);
  const Sequence s = ResolveSequence(p, entry);
  const int token = flat_token - (job.Ragged() ? s.first_token : entry * p.key_length);
  const bool active = exists && token >= 0 && token < s.new_keys;
  if (OA_RARELY(job.Ragged() && exists && !active)) PoisonToken<T>(job, flat_token, head, lanes);
  AppendToken<T, kQuantised>(job, s, entry, token, head, active, lanes);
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
  const bool appends = blockIdx.x < arguments.append_blocks;
  const RowLanes lanes = {1 << arguments.lanes_log2, static_cast<int>(threadIdx.x) & ((1 << arguments.lanes_log2) - 1)};
  const int groups = kThreads >> arguments.lanes_log2, rows = groups * arguments.rows_per_group;
  const int first_row = blockIdx.x * rows + (threadIdx.x >> arguments.lanes_log2);
#pragma unroll 1
  for (int i = 0; appends && i < rows; i += groups) PrefetchRow<T>(arguments, first_row + i, lanes);
  AwaitPreviousKernel();

  if (job.next_item && blockIdx.x == 0 && threadIdx.x == 0) *job.next_item = 0;
  if (appends) {
#pragma unroll 1
    for (int i = 0; i < rows; i += groups) AppendRow<T, kQuantised>(Reread(arguments), first_row + i, lanes);
  } else if (job.key_bits) {
    PackKeyMask(job, blockIdx.x - arguments.append_blocks);
  }
}

}  // namespace

void Prepare(const Job& job, const Queue& queue) {
  const AttentionProblem& p = job.problem;
  const int lanes = LanesPerRow(Max(p.head_size, p.value_head_size));
  const int64_t rows = p.cache.append && !job.appends ? job.Tokens(p.key_length) * p.kv_heads : 0;
  const int64_t waves = CeilDiv<int64_t>(rows * lanes, kThreads * kResident * queue.device.multiprocessors);
  const int rows_per_group = static_cast<int>(Min<int64_t>(Max<int64_t>(waves, 1), kMaxRowsPerGroup));
  const int64_t append_blocks = CeilDiv<int64_t>(rows * lanes, kThreads * rows_per_group);
  const int64_t mask_blocks = job.key_bits ? CeilDiv<int64_t>(int64_t{p.batch} * job.Spans(), kThreads / kSpan) : 0;
  const Grid grid = {Max<int64_t>(append_blocks + mask_blocks, job.next_item != nullptr), kThreads};
  const Arguments arguments = {job,
                               __builtin_ctz(lanes),
                               rows_per_group,
                               static_cast<unsigned>(append_blocks),
                               Divisor(p.kv_heads),
                               Divisor(p.key_length)};
  WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    Launch(p.cache.type == p.type ? PrepareKernel<T, false> : PrepareKernel<T, true>, queue, grid, arguments);
  });
}

}  // namespace oa::gpu
