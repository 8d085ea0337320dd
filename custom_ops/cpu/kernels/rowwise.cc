// AddNorm and BiasActivation. A row is read from memory once, and its further passes stay in L1.
#include "core/rowwise.h"

#include <type_traits>

#include "cpu/kernels/exports.h"
#include "cpu/kernels/rows.h"
#include "cpu/parallel.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kValuesPerRowTask = 8 << 10;

// Calls run(first row, end) for parts of `rows`.
template <class Run>
void ShareRows(ThreadPool& pool, int64_t rows, int channels, double cycles_per_vector, const Run& run) {
  const int64_t step = CeilDiv(kValuesPerRowTask, channels), tasks = CeilDiv(rows, step);
  ForEachTask(pool, CountWorkers(tasks, cycles_per_vector * rows * channels / kLanes), tasks,
              [&](int, int64_t task) { run(task * step, Min((task + 1) * step, rows)); });
}

// The sum over a row of term(channel, count), which must be 0 in the lanes from `count` on.
template <class Term>
OA_INLINE float SumOverRow(int channels, Term term) {
  Vec sums[4] = {};
  int channel = 0;
  for (; channel + 4 * kLanes <= channels; channel += 4 * kLanes) {
    OA_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(channel + i * kLanes, kLanes);
  }
  ForEachVector(channels - channel, [&](int i, int count) OA_INLINE_LAMBDA { sums[0] += term(channel + i, count); });
  return SumOfLanes((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

OA_INLINE Vec FirstLanes(Vec x, int count) { return count >= kLanes ? x : LoadFewBytes(&x, sizeof(float) * count); }

template <class F, class In = F, class Out = F>
void NormaliseRows(const NormProblem& problem, int64_t first, int64_t end) {
  const NormProblem p = problem;  // a copy is not read again after each store
  for (int64_t row = first; row < end; ++row) {
    const char* input = ElementAt(p.input, p.input_type, row * p.channels);
    const void* residual = Advance(p.residual, p.type, row % p.residual_rows * p.channels);
    char* output = ElementAt(p.output, p.output_type, row * p.channels);
    char* sum = p.sum ? ElementAt(p.sum, p.type, row * p.channels) : output;
    const auto add = [&](int i, int count) OA_INLINE_LAMBDA {
      Vec x = Read<In>(input, i, count);
      if (p.bias) x += Read<F>(p.bias, i, count);
      if (residual) x += Read<F>(residual, i, count);
      return x;
    };
    // A narrower output cannot hold the sum between the passes.
    const bool is_stored = std::is_same_v<F, Out> || p.sum;
    const auto summed = [&](int i, int count)
                            OA_INLINE_LAMBDA { return is_stored ? Read<F>(sum, i, count) : add(i, count); };
    const float total = SumOverRow(p.channels, [&](int i, int count) OA_INLINE_LAMBDA {
      const Vec x = add(i, count);
      if (is_stored) Write<F>(sum, i, x, count);
      return F::kBits == 32 ? x : Read<F>(sum, i, count);
    });
    // A second pass, since the mean of the squares less the square of the mean would cancel.
    const float mean = p.rms ? 0 : total / p.channels;
    const float squares = SumOverRow(p.channels, [&](int i, int count) OA_INLINE_LAMBDA {
      const Vec x = FirstLanes(summed(i, count) - mean, count);
      return x * x;
    });
    const float factor = 1 / __builtin_sqrtf(squares / p.channels + p.epsilon);
    ForEachVector(p.channels, [&](int i, int count) OA_INLINE_LAMBDA {
      Vec x = (summed(i, count) - mean) * factor;
      if (p.weight) x *= Read<F>(p.weight, i, count) + p.weight_offset;
      if (p.shift) x += Read<F>(p.shift, i, count);
      Write<Out>(output, i, x, count);
    });
  }
}

struct VectorMath {
  static OA_INLINE Vec Of(float x) { return Splat(x); }
  static OA_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return OA_ISA::MulAdd(a, b, c); }
  static OA_INLINE Vec Divide(Vec a, Vec b) { return a / b; }
  static OA_INLINE Vec Exp(Vec x) { return OA_ISA::Exp(x); }
};

template <class F, Activation kKind>
void ActivateRows(const ActivationProblem& problem, int64_t first, int64_t end) {
  const ActivationProblem p = problem;
  const auto biased = [](const void* row, const void* bias, int i, int count) OA_INLINE_LAMBDA {
    return bias ? Read<F>(row, i, count) + Read<F>(bias, i, count) : Read<F>(row, i, count);
  };
  for (int64_t row = first; row < end; ++row) {
    const void *input = ElementAt(p.input, p.type, row * p.stride), *up = Advance(p.up, p.type, row * p.stride);
    char* output = ElementAt(p.output, p.type, row * p.channels);
    ForEachVector(p.channels, [&](int i, int count) OA_INLINE_LAMBDA {
      const Vec x = Activate<kKind, VectorMath>(biased(input, p.bias, i, count), p.alpha);
      Write<F>(output, i, up ? x * biased(up, p.up_bias, i, count) : x, count);
    });
  }
}

}  // namespace

void RunNorm(const NormProblem& p, ThreadPool& pool) {
  const auto run = WithDataFormat(p.input_type, [&](auto in) {
    using In = decltype(in);
    if (!p.IsMixed()) return &NormaliseRows<In>;
    return WithDataFormat(p.output_type, [](auto out) { return &NormaliseRows<Float32, In, decltype(out)>; });
  });
  ShareRows(pool, p.rows, p.channels, 8, [&](int64_t first, int64_t end) { run(p, first, end); });
}

void RunActivation(const ActivationProblem& p, ThreadPool& pool) {
  const auto run = WithDataFormat(p.type, [&](auto format) {
    return WithActivation(p.activation,
                          [](auto tag) { return &ActivateRows<decltype(format), decltype(tag)::kValue>; });
  });
  ShareRows(pool, p.rows, p.channels, 12, [&](int64_t first, int64_t end) { run(p, first, end); });
}

}  // namespace oa::cpu::OA_ISA
