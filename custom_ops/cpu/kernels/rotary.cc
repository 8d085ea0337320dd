// RotaryEmbedding: one pass from input to output. A token's cosines and sines serve all heads of both operands.
#include "cpu/kernels/operators.h"
#include "cpu/kernels/rows.h"
#include "cpu/parallel.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kRotaryTasksPerThread = 4;
constexpr int64_t kMaxRotaryTaskBytes = 1 << 20;
constexpr int kRotaryPrefetchBytes = 4096;
// An output this large would not stay in the cache anyway, and writing past it spares reading each line first:
// on Zen 5, 32 MiB took 1.3 ms instead of 1.8, but 8 MiB 0.24 ms instead of 0.18.
constexpr int64_t kStreamedBytes = 16 << 20;

using Operand = RotaryProblem::Operand;

template <class F>
OA_INLINE void CopyUnrotated(const RotaryProblem& p, const char* from, char* to) {
  const int first = BytesOf<F>(p.rotation.first_channel), end = first + BytesOf<F>(p.rotation.width);
  const int rest = BytesOf<F>(p.head_size) - end;
  if (first) std::memmove(to, from, first);
  if (rest) std::memmove(to + end, from + end, rest);
}

// Streaming stores must fill whole cache lines.
bool CanStream(const RotaryProblem& p) {
  uintptr_t bits = RowBytes(p.type, p.head_size);
  for (const Operand& operand : p.operands) bits |= reinterpret_cast<uintptr_t>(operand.output.data);
  return bits % kCacheLine == 0 && p.head_size <= kMaxHeadSize;
}

template <class F>
OA_INLINE void RotateHeads(const RotaryProblem& p, const Operand& operand, int64_t entry, int64_t token,
                           const Turn& turn, bool stream) {
  const int bytes = BytesOf<F>(p.head_size);
  // With heads outermost, what follows a row in memory is needed only for the next token.
  const int ahead = operand.input.head_stride < operand.input.token_stride ? kRotaryPrefetchBytes : bytes;
  alignas(Vec) char staged[kMaxHeadSize * sizeof(float)];
  for (int head = 0; head < operand.heads; ++head) {
    const char* from = ElementAt(operand.input.data, p.type, operand.input.Offset(entry, token, head));
    char* to = ElementAt(operand.output.data, p.type, operand.output.Offset(entry, token, head));
    PrefetchRow(from + ahead, bytes);
    if (!stream) PrefetchRow(to + ahead, bytes);
    turn.Apply<F>(from, stream ? staged : to);
    CopyUnrotated<F>(p, from, stream ? staged : to);
    for (int at = 0; stream && at < bytes; at += sizeof(Vec)) StoreStreaming(to + at, Load(staged + at));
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
      for (const Operand& operand : p.operands) RotateHeads<F>(p, operand, entry, token, turn, stream);
    } while ((pair += Turn::kMaxPairs) < p.rotation.width / 2);
  }
  if (stream) FinishStreaming();
}

}  // namespace

void RunRotary(const RotaryProblem& p, ThreadPool& pool, Scratch&) {
  const int64_t tokens = int64_t{p.batch} * p.tokens;
  const int64_t bytes = tokens * RowBytes(p.type, p.head_size) * (int64_t{p.operands[0].heads} + p.operands[1].heads);
  const int64_t wanted_tasks = Max<int64_t>(kRotaryTasksPerThread * HardwareThreads(), bytes / kMaxRotaryTaskBytes);
  const int64_t step = CeilDiv(tokens, wanted_tasks), tasks = CeilDiv(tokens, step);
  const bool stream = bytes >= kStreamedBytes && CanStream(p);
  const auto rotate = WithDataFormat(p.type, [](auto format) { return &RotateTokens<decltype(format)>; });
  ForEachTask(pool, CountWorkers(tasks, CyclesToMove(bytes)), tasks,
              [&](int, int64_t task) { rotate(p, task * step, Min((task + 1) * step, tokens), stream); });
}

}  // namespace oa::cpu::OA_ISA
