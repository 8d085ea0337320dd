#include "lanes.h"

#include <hip/hip_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

dim3 threadIdx, blockIdx;

namespace emulator {
namespace {

enum class State { kUnborn, kReady, kAtInstruction, kAtBarrier, kReturned };

struct Lane {
  jmp_buf context;
  State state;
  Instruction instruction;
  void* operands;
};

Lane lanes[kMaxThreads];
// The odd size keeps the tops of the stacks in different sets of the processor's cache.
alignas(64) char stacks[kMaxThreads][(64 << 10) + 704];
jmp_buf scheduler;
const std::function<void()>* current_kernel;

// Not swapcontext, which makes a system call each time.
void Pause(State state) {
  Lane& lane = lanes[threadIdx.x];
  lane.state = state;
  if (!_setjmp(lane.context)) _longjmp(scheduler, 1);
}

void Live() {
  for (;;) {
    (*current_kernel)();
    Pause(State::kReturned);
  }
}

void Start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof(stacks[thread])};
  makecontext(&context, Live, 0);
  setcontext(&context);
}

void Resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (lanes[threadIdx.x].state == State::kUnborn) Start(threadIdx.x);
  _longjmp(lanes[threadIdx.x].context, 1);
}

// Up to the next barrier. False if all its lanes have returned.
bool RunWave(int wave, bool backwards) {
  for (;;) {
    void* operands[kWaveSize] = {};
    const Lane* leader = nullptr;
    for (int step = 0; step < kWaveSize; ++step) {
      const int index = backwards ? kWaveSize - 1 - step : step;
      const Lane& lane = lanes[wave * kWaveSize + index];
      if (lane.state != State::kReturned) Resume(wave * kWaveSize + index);
      if (lane.state == State::kReturned) continue;
      if (leader && (lane.state != leader->state || lane.instruction != leader->instruction)) {
        std::fprintf(stderr, "emulator: the lanes of wave %d in block %u wait for different things\n", wave,
                     blockIdx.x);
        std::abort();
      }
      leader = &lane;
      operands[index] = lane.operands;
    }
    if (!leader || leader->state == State::kAtBarrier) return leader;
    if (leader->instruction) leader->instruction(operands);
  }
}

struct Shuffle {
  float value;
  int distance;
  float result;

  static void Execute(void* const (&lanes)[kWaveSize]) {
    for (int lane = 0; lane < kWaveSize; ++lane) {
      auto* own = static_cast<Shuffle*>(lanes[lane]);
      if (!own) continue;
      const auto* other = static_cast<const Shuffle*>(lanes[(lane ^ own->distance) % kWaveSize]);
      own->result = other ? other->value : NAN;
    }
  }
};

void ExecuteBallot(void* const (&lanes)[kWaveSize]) {
  uint64_t bits = 0;
  for (int lane = 0; lane < kWaveSize; ++lane) bits |= lanes[lane] ? *static_cast<uint64_t*>(lanes[lane]) << lane : 0;
  for (void* vote : lanes) {
    if (vote) *static_cast<uint64_t*>(vote) = bits;
  }
}

}  // namespace

void MeetWave(Instruction instruction, void* operands) {
  lanes[threadIdx.x].instruction = instruction;
  lanes[threadIdx.x].operands = operands;
  Pause(State::kAtInstruction);
}

void MeetBlock() {
  lanes[threadIdx.x].instruction = nullptr;
  Pause(State::kAtBarrier);
}

void RunBlock(unsigned block, int threads, const std::function<void()>& kernel) {
  blockIdx.x = block;
  current_kernel = &kernel;
  for (int thread = 0; thread < threads; ++thread) {
    if (lanes[thread].state == State::kReturned) lanes[thread].state = State::kReady;
  }
  const int waves = threads / kWaveSize;
  for (bool running = true; running;) {
    running = false;
    for (int step = 0; step < waves; ++step) running |= RunWave(block % 2 ? waves - 1 - step : step, block / 2 % 2);
  }
}

}  // namespace emulator

float __shfl_xor(float value, int distance, int width) {
  if (width != emulator::kWaveSize) std::abort();
  emulator::Shuffle shuffle = {value, distance, 0};
  emulator::MeetWave(emulator::Shuffle::Execute, &shuffle);
  return shuffle.result;
}

uint64_t __ballot(int predicate) {
  uint64_t vote = predicate != 0;
  emulator::MeetWave(emulator::ExecuteBallot, &vote);
  return vote;
}
