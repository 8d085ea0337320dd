// Hands tasks to the host's thread pool.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host.h"
#include "core/types.h"

namespace oa::cpu {

// How many workers `tasks` tasks deserve, if one thread would need about `cycles` for them all. The pool's size is
// unknown, so this is an upper bound: a worker that starts late finds nothing to do, and touches no memory.
int CountWorkers(int64_t tasks, double cycles);

using RunTask = void (*)(const void* state, int worker, int64_t task, int64_t next);
void RunTasks(ThreadPool& pool, int workers, int64_t tasks, int longest_run, RunTask run, const void* state);

// Calls run(worker, task, next) for each task. No two calls with one `worker` overlap. A worker takes runs of up to
// `longest_run` neighbouring tasks; `next` is the one that it does afterwards, or -1 if that is still open.
template <class Run>
OA_SHARED void ForEachTaskInRuns(ThreadPool& pool, int workers, int64_t tasks, int longest_run, const Run& run) {
  const auto call = [](const void* state, int worker, int64_t task, int64_t next) {
    (*static_cast<const Run*>(state))(worker, task, next);
  };
  RunTasks(pool, workers, tasks, longest_run, call, &run);
}

// Calls run(worker, task) for each task, starting them in order.
template <class Run>
OA_SHARED void ForEachTask(ThreadPool& pool, int workers, int64_t tasks, const Run& run) {
  ForEachTaskInRuns(pool, workers, tasks, 1, [&](int worker, int64_t task, int64_t) { run(worker, task); });
}

// The cycles that moving memory takes, roughly.
OA_SHARED double CyclesToMove(double bytes) { return bytes / 8; }

}  // namespace oa::cpu
