// RotaryEmbedding: one pass from input to output. A token's cosines and sines serve all heads of both operands.
#include "cpu/kernels/exports.h"
#include "cpu/kernels/rows.h"
#include "cpu/parallel.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kRotaryTasksPerThread = 4;
constexpr int64_t kMinRotaryTaskBytes = 64 << 10;
constexpr int64_t kMaxRotaryTaskBytes = 1 << 20;
// A tensor this large is not in the cache, and its output would not stay there. So it is fetched ahead, and written
// past the cache. On Zen 5 that took 32 MiB from 2.2 ms to 1.3, but 8 MiB from 0.18 ms to 0.24.
constexpr int64_t kStreamedBytes = 16 << 20;
constexpr int kRotaryPrefetchBytes = 4096;

using Operand = RotaryProblem::Operand;

// Streaming stores must fill whole cache lines.
bool CanStream(const RotaryProblem& p) {
  uintptr_t bits = RowBytes(p.type, p.head_size);
  for (const Operand& operand : p.operands) bits |= reinterpret_cast<uintptr_t>(operand.output.data);
  return bits % kCacheLine == 0 && p.head_size <= kMaxHeadSize;
}

template <class F>
OA_INLINE void RotateHeads(const RotaryProblem& p, const Operand operand, int64_t entry, int64_t token,
                           const Turn::Rotor rotor, bool stream) {
  constexpr int kElement = F::kBits / 8;
  const int bytes = kElement * p.head_size;
  const int first = kElement * p.rotation.first_channel, end = first + kElement * p.rotation.width;
  // With heads outermost, what follows a row in memory is needed only for the next token.
  const int ahead = operand.input.head_stride < operand.input.token_stride ? kRotaryPrefetchBytes : bytes;
  alignas(Vec) char staged[kMaxHeadSize * sizeof(float)];
  for (int head = 0; head < operand.heads; ++head) {
    const char* from =
        static_cast<const char*>(operand.input.data) + kElement * operand.input.Offset(entry, token, head);
    char* output = static_cast<char*>(operand.output.data) + kElement * operand.output.Offset(entry, token, head);
    char* to = stream ? staged : output;
    rotor.Apply<F>(from, to);
    if (first > 0) std::memmove(to, from, first);
    if (end < bytes) std::memmove(to + end, from + end, bytes - end);
    if (!stream) continue;
    PrefetchRow(from + ahead, bytes);
    for (int at = 0; at < bytes; at += sizeof(Vec)) StoreStreaming(output + at, Load(staged + at));
  }
}

template <class F>
void RotateTokens(const RotaryProblem& p, int64_t first, int64_t end, bool stream) {
  Turn turn(p.rotation, p.type);
  for (int64_t i = first; i < end; ++i) {
    const int64_t entry = i / p.tokens, token = i % p.tokens;
    int pair = 0;
    do {
      turn.Select(p.rotation.Row(entry, token, token), pair);
      for (const Operand& operand : p.operands) RotateHeads<F>(p, operand, entry, token, turn.rotor(), stream);
    } while ((pair += Turn::kMaxPairs) < p.rotation.width / 2);
  }
  if (stream) FinishStreaming();
}

}  // namespace

void RunRotary(const RotaryProblem& p, ThreadPool& pool, Scratch&) {
  const int64_t tokens = int64_t{p.batch} * p.tokens;
  const int64_t bytes = tokens * RowBytes(p.type, p.head_size) * (int64_t{p.operands[0].heads} + p.operands[1].heads);
  const int64_t share = bytes / (kRotaryTasksPerThread * HardwareThreads());
  const int64_t wanted_tasks = Max<int64_t>(bytes / Min(Max(share, kMinRotaryTaskBytes), kMaxRotaryTaskBytes), 1);
  const int64_t step = CeilDiv(tokens, wanted_tasks), tasks = CeilDiv(tokens, step);
  const bool stream = bytes >= kStreamedBytes && CanStream(p);
  const auto rotate = WithDataFormat(p.type, [](auto format) { return &RotateTokens<decltype(format)>; });
  ForEachTask(pool, CountWorkers(tasks, CyclesToMove(bytes)), tasks,
              [&](int, int64_t task) { rotate(p, task * step, Min((task + 1) * step, tokens), stream); });
}

}  // namespace oa::cpu::OA_ISA
