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

void RunTasks(ThreadPool& pool, int workers, int64_t tasks, void (*run)(const void* state, int worker, int64_t task),
              const void* state);

// Calls run(worker, task) for each task, starting them in order. No two calls with one `worker` overlap.
template <class Run>
OA_SHARED void ForEachTask(ThreadPool& pool, int workers, int64_t tasks, const Run& run) {
  const auto call = [](const void* state, int worker, int64_t task) {
    (*static_cast<const Run*>(state))(worker, task);
  };
  RunTasks(pool, workers, tasks, call, &run);
}

// The cycles that moving memory takes, roughly.
OA_SHARED double CyclesToMove(double bytes) { return bytes / 8; }

}  // namespace oa::cpu
