// From a task's sums to the output: merging splits, the sink, and the final division.
#include "cpu/kernels/job.h"

namespace oa::cpu::OA_ISA {
namespace {

Sums PartialSums(const AttentionProblem& p, const Schedule& schedule, float* partials, int slot) {
  float* start = partials + slot * PartialFloats(p, schedule);
  const int rows = PadToLanes(schedule.max_partial_rows);
  return {start, start + rows, start + 2 * rows};
}

void CopySums(const Job& job, const Sums& from, const Sums& to) {
  std::memcpy(to.max, from.max, sizeof(float) * job.rows);
  std::memcpy(to.sum, from.sum, sizeof(float) * job.rows);
  std::memcpy(to.values, from.values, sizeof(float) * job.rows * job.value_stride());
}

void AddSums(const Job& job, const Sums& from, const Sums& to) {
  const int stride = job.value_stride();
  for (int row = 0; row < job.rows; ++row) {
    const Vec max = Splat(Max(from.max[row], to.max[row]));
    const Vec from_factor = Exp(from.max[row] - Pivot(max)), to_factor = Exp(to.max[row] - Pivot(max));
    to.max[row] = max[0];
    to.sum[row] = to.sum[row] * to_factor[0] + from.sum[row] * from_factor[0];
    for (int i = row * stride; i < (row + 1) * stride; i += kLanes) {
      Store(to.values + i, MulAdd(Load(from.values + i), from_factor, Load(to.values + i) * to_factor));
    }
  }
}

struct ScalarMath {
  DataType type;

  static float Exp(float x) { return __builtin_expf(x); }
  static float Divide(float a, float b) { return a / b; }
  float Read(const void* data, int i) const {
    return WithDataFormat(type, [&](auto format) { return ReadOne<decltype(format)>(data, i); });
  }
};

}  // namespace

size_t PartialFloats(const AttentionProblem& p, const Schedule& schedule) {
  return 2 * PadToLanes(schedule.max_partial_rows) + schedule.max_partial_rows * PadToLanes(p.value_head_size);
}

bool MergeSplits(const Job& job, const Schedule& schedule, float* partials) {
  const Task& task = job.task;
  const auto slot = [&](int split) { return PartialSums(job.p, schedule, partials, task.first_partial + split); };
  CopySums(job, job.memory.sums, slot(task.split));
  if (schedule.finished_splits[task.first_partial].fetch_add(1, std::memory_order_acq_rel) + 1 < task.splits) {
    return false;
  }
  CopySums(job, slot(0), job.memory.sums);
  for (int split = 1; split < task.splits; ++split) AddSums(job, slot(split), job.memory.sums);
  return true;
}

float RowFactor(const Job& job, int row) {
  const Sums& sums = job.memory.sums;
  return WeightFactor(job.p.scoring, job.memory.rows.head[row], sums.max[row], sums.sum[row], ScalarMath{job.p.type});
}

void WriteOutput(const Job& job, int first_row, int rows) {
  const AttentionProblem& p = job.p;
  // Copies are not read again after each store.
  const Scoring scoring = p.scoring;
  const Sums sums = job.memory.sums;
  const RowList list = job.memory.rows;
  const int channels = p.value_head_size, stride = job.value_stride(), head_rows = job.task.tile.rows;
  for (int row = 0; p.cache.value_scale.data && row < rows; ++row) {
    ApplyScales(p.cache.type, p.cache.value_scale, job.KvHead(first_row + row), channels, sums.values + row * stride);
  }
  WithDataFormat(p.type, [&](auto format) {
    using F = decltype(format);
    const float* values = sums.values;
    for (int row = first_row, last = first_row + rows; row < last;) {
      const void* bias = Advance(p.value_bias, p.type, job.KvHead(row) * channels);
      for (const int end = Min(row + head_rows, last); row < end; ++row, values += stride) {
        const float factor = WeightFactor(scoring, list.head[row], sums.max[row], sums.sum[row], ScalarMath{p.type});
        char* output = list.output[row];
        // A row that saw no key may have multiplied its weights of 0 with a NaN that another row sees.
        if (sums.sum[row] == 0) {
          std::memset(output, 0, BytesOf<F>(channels));
          continue;
        }
        ForEachVector(channels, [&](int i, int count) OA_INLINE_LAMBDA {
          const Vec x = Load(values + i);
          Write<F>(output, i, bias ? MulAdd(x, Splat(factor), Read<F>(bias, i, count)) : x * factor, count);
        });
      }
    }
  });
}

}  // namespace oa::cpu::OA_ISA
