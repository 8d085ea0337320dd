#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>

#include "cpu/machine.h"

namespace oa::cpu {
namespace {

// Less than this, some 3 microseconds, does not repay waking a thread.
constexpr double kCyclesPerWorker = 10'000;

struct Run {
  int64_t begin, end;

  bool Empty() const { return begin >= end; }
};

struct Queue {
  int64_t tasks;
  int workers;
  int longest_run;
  RunTask run;
  const void* state;
  alignas(kCacheLine) std::atomic<int64_t> next{0};
  std::atomic<int> started{0};

  // Half of a worker's share of what is left. The pool may be smaller than `workers`, which shows once each has had
  // time to start.
  int64_t HalfShare() const {
    const int64_t taken = next.load(std::memory_order_relaxed);
    const int sharing = taken < int64_t{workers} * longest_run ? workers : started.load(std::memory_order_relaxed);
    return (tasks - taken) / (2 * sharing);
  }

  // Runs get shorter towards the end, so that the workers end together.
  Run Take() {
    const int64_t count = longest_run > 1 ? std::clamp<int64_t>(HalfShare(), 1, longest_run) : 1;
    const int64_t begin = next.fetch_add(count, std::memory_order_relaxed);
    return {begin, std::min(begin + count, tasks)};
  }
};

void Drain(void* state, size_t worker) {
  Queue& queue = *static_cast<Queue*>(state);
  queue.started.fetch_add(1, std::memory_order_relaxed);
  for (Run run = queue.Take(); !run.Empty();) {
    const int64_t task = run.begin++;
    if (run.Empty() && queue.longest_run > 1 && queue.HalfShare() > 0) run = queue.Take();
    queue.run(queue.state, static_cast<int>(worker), task, run.Empty() ? -1 : run.begin);
    if (run.Empty()) run = queue.Take();
  }
}

}  // namespace

int CountWorkers(int64_t tasks, double cycles) {
  const double wanted = std::min(static_cast<double>(tasks), cycles / kCyclesPerWorker);
  return static_cast<int>(std::clamp<double>(wanted, 1, HardwareThreads()));
}

void RunTasks(ThreadPool& pool, int workers, int64_t tasks, int longest_run, RunTask run, const void* state) {
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) run(state, 0, task, task + 1 < tasks ? task + 1 : -1);
    return;
  }
  Queue queue{tasks, workers, longest_run, run, state};
  pool.ParallelFor(workers, Drain, &queue);
}

}  // namespace oa::cpu
