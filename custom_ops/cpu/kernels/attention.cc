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

TileLimits ChooseTileLimits(const AttentionProblem& p, const Options& options) {
  // On Zen 5 with AVX-512, 16 rows against 4,096 keys took 1.4 ms as decode and 1.6 ms as prefill; 32 rows, 3.0 ms
  // and 2.7 ms.
  constexpr int kDecodeRows = Max(kLanes, 8);
  const bool amx = kLanes == 16 && ProductsOf(p, options) == PairProducts::kTiles;
  return {kLanes, kPanelRows, kDecodeRows, amx ? 2 : 1};
}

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
  for (RowList* list : {&memory.rows, &memory.next_rows}) {
    carver.Take(list->query, rows);
    carver.Take(list->head, rows);
    carver.Take(list->input, rows);
    carver.Take(list->output, rows);
  }
  carver.Take(memory.begin, rows);
  carver.Take(memory.end, rows);
  carver.Take(memory.bias_rows, rows);
  carver.Take(memory.panel_reaches, CeilDiv(rows, kNarrowPanelRows));
  carver.Take(memory.queries, Max(schedule.max_decode_rows, kLanes) * PadToLanes(p.head_size));
  carver.Take(memory.sums.max, rows);
  carver.Take(memory.sums.sum, rows);
  carver.Take(memory.sums.values, value_floats);
  carver.Take(memory.key_tiles, 3);
  carver.Take(memory.walker, KeyWalker::MemoryBytes(p));
  carver.Take(memory.lane_sums, schedule.max_decode_rows * kLanes);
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

void RunJob(Job& job, const Schedule& schedule, float* partials) {
  const bool decode = job.task.tile.decode, split = job.task.splits > 1;
  DescribeRows(job);
  decode ? AttendDecode(job) : AttendPrefill(job);
  if (split && !MergeSplits(job, schedule, partials)) return;
  if (job.p.qk) WriteQk(job);
  if (decode || split) WriteOutput(job, 0, job.rows);
}

// One job for a decode task, and one for each KV head of a prefill task.
void RunJobs(const AttentionProblem& p, const Options& options, const Schedule& schedule, const Task& whole,
             const Task* next, const Workspace& memory, float* partials) {
  [[maybe_unused]] const FlushSubnormals flushing;
  const Sequence sequence = ResolveSequence(p, whole.tile.entry);
  Task after = whole;
  if (!whole.tile.decode) after.tile.kv_heads = 1;
  for (const int end = whole.tile.kv_head + whole.tile.kv_heads; after.tile.kv_head < end;) {
    const Task task = after;
    after.tile.kv_head += task.tile.kv_heads;
    Job job{p,        task,   after.tile.kv_head < end ? &after : next,
            sequence, memory, task.tile.rows * task.tile.kv_heads,
            options};
    RunJob(job, schedule, partials);
  }
}

}  // namespace

void RunAttention(const AttentionPlan& plan, const Options& options, ThreadPool& pool, Scratch& scratch) {
  AttentionProblem p = plan.problem;
  p.mask.reaches = ResolveReaches(p, pool, scratch);
  // Memory is taken before anything is written, so that running out of it leaves the cache as it was.
  const Schedule schedule = MakeSchedule(p, ChooseTileLimits(p, options), scratch);
  Workspace counted;
  const size_t worker_bytes = LayOutWorkspace(p, schedule, nullptr, counted);
  const size_t workers_bytes = schedule.workers * worker_bytes;
  const size_t partial_bytes = schedule.partials * PartialFloats(p, schedule) * sizeof(float);
  char* bytes = static_cast<char*>(scratch.Allocate(workers_bytes + partial_bytes));

  CopyCache(plan.before, p, pool);
  AppendToCache(p, pool);
  ClearIdleRows(p);
  ForEachTaskInRuns(pool, schedule.workers, schedule.count, schedule.longest_run,
                    [&](int worker, int64_t index, int64_t next) {
                      Workspace memory;
                      LayOutWorkspace(p, schedule, bytes + worker * worker_bytes, memory);
                      RunJobs(p, options, schedule, schedule.tasks[index], next < 0 ? nullptr : schedule.tasks + next,
                              memory, reinterpret_cast<float*>(bytes + workers_bytes));
                    });
  CopyCache(plan.after, p, pool);
}

}  // namespace oa::cpu::OA_ISA
