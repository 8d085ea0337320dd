// RotaryEmbedding: one pass from input to output. A token's cosines and sines serve all heads of both operands.
#include "cpu/kernels/operators.h"
#include "cpu/kernels/rows.h"
#include "cpu/parallel.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kRotaryBytesPerTask = 128 << 10;

template <class F>
OA_INLINE void CopyChannels(const char* from, char* to, int begin, int end) {
  if (begin < end) std::memmove(to + BytesOf<F>(begin), from + BytesOf<F>(begin), BytesOf<F>(end - begin));
}

template <class F>
void RotateTokens(const RotaryProblem& p, int64_t first, int64_t end) {
  const Rotation& rotation = p.rotation;
  Turn turn(rotation, p.type);
  for (int64_t i = first; i < end; ++i) {
    const int64_t entry = i / p.tokens, token = i % p.tokens;
    for (int pair = 0; pair == 0 || pair < rotation.width / 2; pair += Turn::kMaxPairs) {
      turn.Select(rotation.Row(entry, token, token), pair);
      for (const RotaryProblem::Operand& operand : p.operands) {
        for (int head = 0; head < operand.heads; ++head) {
          const char* from = ElementAt(operand.input.data, p.type, operand.input.Offset(entry, token, head));
          char* to = ElementAt(operand.output.data, p.type, operand.output.Offset(entry, token, head));
          turn.Apply<F>(from, to);
          if (pair > 0) continue;
          CopyChannels<F>(from, to, 0, rotation.first_channel);
          CopyChannels<F>(from, to, rotation.first_channel + rotation.width, p.head_size);
        }
      }
    }
  }
}

}  // namespace

void RunRotary(const RotaryProblem& p, ThreadPool& pool, Scratch&) {
  const int64_t tokens = int64_t{p.batch} * p.tokens;
  const int64_t token_bytes = RowBytes(p.type, p.head_size) * (int64_t{p.operands[0].heads} + p.operands[1].heads);
  if (token_bytes == 0) return;
  const int64_t step = CeilDiv<int64_t>(kRotaryBytesPerTask, token_bytes), tasks = CeilDiv(tokens, step);
  const auto rotate = WithDataFormat(p.type, [](auto format) { return &RotateTokens<decltype(format)>; });
  ForEachTask(pool, CountWorkers(tasks, CyclesToMove(1.0 * tokens * token_bytes)), tasks,
              [&](int, int64_t task) { rotate(p, task * step, Min((task + 1) * step, tokens)); });
}

}  // namespace oa::cpu::OA_ISA
