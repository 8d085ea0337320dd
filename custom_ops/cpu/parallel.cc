#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>

#include "cpu/machine.h"

namespace oa::cpu {
namespace {

// Less than this, some 3 microseconds, does not repay waking a thread.
constexpr double kCyclesPerWorker = 10'000;

struct Queue {
  int64_t tasks;
  void (*run)(const void* state, int worker, int64_t task);
  const void* state;
  alignas(kCacheLine) std::atomic<int64_t> next{0};
};

void Drain(void* state, size_t worker) {
  Queue& queue = *static_cast<Queue*>(state);
  for (int64_t task; (task = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.tasks;) {
    queue.run(queue.state, static_cast<int>(worker), task);
  }
}

}  // namespace

int CountWorkers(int64_t tasks, double cycles) {
  const double wanted = std::min(static_cast<double>(tasks), cycles / kCyclesPerWorker);
  return static_cast<int>(std::clamp<double>(wanted, 1, HardwareThreads()));
}

void RunTasks(ThreadPool& pool, int workers, int64_t tasks, void (*run)(const void* state, int worker, int64_t task),
              const void* state) {
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) run(state, 0, task);
    return;
  }
  Queue queue{tasks, run, state};
  pool.ParallelFor(workers, Drain, &queue);
}

}  // namespace oa::cpu
