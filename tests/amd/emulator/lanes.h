// Runs the threads of a block as coroutines. A lane runs until it needs others; a wave runs as far ahead of the other
// waves as the barriers let it, in an order that changes from block to block, so that a missing barrier shows.
#pragma once

#include <functional>

namespace emulator {

inline constexpr int kWaveSize = 64;
inline constexpr int kMaxThreads = 1024;

// What a wave does together, given each lane's operands. Those of a lane that has returned are null.
using Instruction = void (*)(void* const (&lanes)[kWaveSize]);

// Both return when all the lanes have called them. A wave whose lanes disagree aborts the process.
void MeetWave(Instruction instruction, void* operands);
void MeetBlock();

void RunBlock(unsigned block, int threads, const std::function<void()>& kernel);

}  // namespace emulator
