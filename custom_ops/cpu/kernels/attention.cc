// The attention engine: a tiled online softmax, in memory that does not grow with the number of keys.
//
// The schedule cuts the problem into tasks. A task prepares its query rows, walks its key tiles, multiplying them in
// the decode or the prefill way, and writes its rows of the output. Sums are float32.
#include "cpu/bulk.h"
#include "cpu/kernels/append.h"
#include "cpu/kernels/exports.h"
#include "cpu/kernels/job.h"
#include "cpu/machine.h"
#include "cpu/parallel.h"
#include "cpu/reaches.h"

namespace oa::cpu::OA_ISA {
namespace {

// On Zen 5 with AVX-512, 16 rows against 4,096 keys took 1.4 ms as decode and 1.6 ms as prefill; 32 rows, 3.0 ms
// and 2.7 ms.
constexpr TileLimits kTileLimits{kLanes, kPanelRows, Max(kLanes, 8)};

// Hands out consecutive aligned arrays. With no memory behind it, it just counts their bytes.
class Carver {
 public:
  explicit Carver(char* memory) : memory_(memory) {}

  template <class T>
  void Take(T*& array, size_t count) {
    array = memory_ ? reinterpret_cast<T*>(memory_ + bytes_) : nullptr;
    bytes_ += RoundUp<size_t>(count * sizeof(T), kCacheLine);
  }

  size_t bytes() const { return bytes_; }

 private:
  char* memory_;
  size_t bytes_ = 0;
};

// Returns the bytes that it takes.
size_t LayOutWorkspace(const AttentionProblem& p, const Schedule& schedule, char* start, Workspace& memory) {
  const int rows = PadToLanes(schedule.max_rows);
  const int query_floats = rows * PadToLanes(p.head_size), value_floats = rows * PadToLanes(p.value_head_size);
  Carver carver(start);
  carver.Take(memory.query, rows);
  carver.Take(memory.head, rows);
  carver.Take(memory.begin, rows);
  carver.Take(memory.end, rows);
  carver.Take(memory.bias_rows, rows);
  carver.Take(memory.panel_reaches, CeilDiv(rows, kPanelRows));
  carver.Take(memory.queries, query_floats);
  carver.Take(memory.sums.max, rows);
  carver.Take(memory.sums.sum, rows);
  carver.Take(memory.sums.values, value_floats);
  carver.Take(memory.key_tiles, 2);
  carver.Take(memory.walker, KeyWalker::MemoryBytes(p));
  carver.Take(memory.lane_sums, rows * kLanes);
  carver.Take(memory.bias, p.scoring.bias.data ? kLanes * kScoreStride : 0);
  carver.Take(memory.scores, Max(Min(rows, kPanelRows), schedule.max_decode_rows) * kScoreStride);
  if (schedule.any_prefill) {
    carver.Take(memory.panel_queries, query_floats);
    carver.Take(memory.panel_values, value_floats);
    carver.Take(memory.packed_keys, kMaxTileKeys * PackedStride(p.head_size));
    carver.Take(memory.packed_values, kMaxTileKeys * PackedStride(p.value_head_size));
  }
  return carver.bytes();
}

void NumberRows(Job& job) {
  const QueryTile& tile = job.task.tile;
  const Workspace& memory = job.memory;
  const auto set = [&](int row, int query, int head) {
    const Reach reach = ReachOf(job.p, job.sequence, tile.entry, query);
    memory.query[row] = query;
    memory.head[row] = head;
    memory.begin[row] = reach.some.begin;
    memory.end[row] = reach.some.end;
    Reach& panel = memory.panel_reaches[row / kPanelRows];
    panel = row % kPanelRows ? Combine(panel, reach) : reach;
    job.has_gaps |= reach.HasGaps();
    if (job.p.scoring.bias.data) memory.bias_rows[row] = FindBiasRow(job.p, job.sequence, tile.entry, head, query);
  };
  int row = 0;
  for (int kv_head = tile.kv_head; kv_head < tile.kv_head + tile.kv_heads; ++kv_head) {
    const int first_head = kv_head * job.p.group() + tile.member;
    for (int i = 0, query = tile.first_query, member = tile.skipped; i < tile.rows; ++i) {
      set(row++, query, first_head + member * tile.member_step);
      if (++member == tile.members) member = 0, ++query;
    }
  }
  for (; row % kLanes; ++row) set(row, memory.query[row - 1], memory.head[row - 1]);
  job.reach = memory.panel_reaches[0];
  for (int panel = 1; panel * kPanelRows < row; ++panel) job.reach = Combine(job.reach, memory.panel_reaches[panel]);
}

void PrepareQueries(const Job& job) {
  const AttentionProblem& p = job.p;
  const QueryTile& tile = job.task.tile;
  Turn turn(p.rotation, p.type);
  for (int row = 0; row < job.rows; ++row) {
    const int query = job.memory.query[row], token = job.sequence.first_token + query;
    if (p.rotation.width) turn.Select(p.rotation.Row(tile.entry, token, job.sequence.query_position + query));
    float* to = job.memory.queries + row * job.query_stride();
    if (row + kRowsAhead < job.rows) PrefetchRow(job.QueryRow(row + kRowsAhead), RowBytes(p.type, p.head_size));
    PrepareHead(p, job.QueryRow(row), p.query_norm, turn, to);
    if (p.query_bias)
      AddRow(p.type, Advance(p.query_bias, p.type, job.memory.head[row] * p.head_size), p.head_size, to);
    if (p.cache.key_scale.data) ApplyScales(p.cache.type, p.cache.key_scale, job.KvHead(row), p.head_size, to);
  }
}

void RunJob(Job& job, const Schedule& schedule, float* partials) {
  NumberRows(job);
  PrepareQueries(job);
  job.task.tile.decode ? AttendDecode(job) : AttendPrefill(job);
  if (job.task.splits > 1 && !MergeSplits(job, schedule, partials)) return;
  if (job.p.qk) WriteQk(job);
  WriteOutput(job);
}

}  // namespace

void RunAttention(const AttentionPlan& plan, const Options& options, ThreadPool& pool, Scratch& scratch) {
  AttentionProblem p = plan.problem;
  p.mask.reaches = ResolveReaches(p, pool, scratch);
  // Memory is taken before anything is written, so that running out of it leaves the cache as it was.
  const Schedule schedule = MakeSchedule(p, kTileLimits, scratch);
  Workspace counted;
  const size_t worker_bytes = LayOutWorkspace(p, schedule, nullptr, counted);
  const size_t workers_bytes = schedule.workers * worker_bytes;
  const size_t partial_bytes = schedule.partials * PartialFloats(p, schedule) * sizeof(float);
  char* bytes = static_cast<char*>(scratch.Allocate(workers_bytes + partial_bytes));

  CopyCache(plan.before, p, pool);
  AppendToCache(p, pool);
  ClearIdleRows(p);
  ForEachTask(pool, schedule.workers, schedule.count, [&](int worker, int64_t index) {
    Workspace memory;
    LayOutWorkspace(p, schedule, bytes + worker * worker_bytes, memory);
    const Task& task = schedule.tasks[index];
    Job job{p, task, ResolveSequence(p, task.tile.entry), memory, task.tile.rows * task.tile.kv_heads, options};
    RunJob(job, schedule, reinterpret_cast<float*>(bytes + workers_bytes));
  });
  CopyCache(plan.after, p, pool);
}

}  // namespace oa::cpu::OA_ISA
