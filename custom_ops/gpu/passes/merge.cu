// Joins the splits of each row, in a fixed order. The time goes to latency, not to bytes, so up to 32 lanes share
// the splits of four channels, and each asks for all of its part before it uses any.
#include "gpu/common/query_tile.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 4;
constexpr int kInFlight = 4;

struct Arguments {
  Job job;
  int lanes;
};

template <class T>
__global__ void __launch_bounds__(kThreads) MergeKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  const int lanes = arguments.lanes, splits = job.tiling.splits, groups = job.partials.width / kChannels;
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  const int lane = thread % lanes, channel = thread / lanes % groups * kChannels, row = thread / lanes / groups;
  const bool exists = row < job.Tokens(p.query_length) * p.heads && channel < p.value_head_size;
  const int head = row % p.heads;
  AwaitPreviousKernel();

  float max = -INFINITY, sum = 0, values[kChannels] = {};
  for (int first = lane; exists && first < splits; first += kInFlight * lanes) {
    Partials::Softmax softmax[kInFlight];
    Vector<float, kChannels> parts[kInFlight] = {};
    float new_max = max;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      softmax[j] = {-INFINITY, 0};
      if (first + j * lanes >= splits) continue;
      const int64_t index = int64_t{row} * splits + first + j * lanes;
      softmax[j] = job.partials.softmax[index];
      parts[j] = Vector<float, kChannels>::Load(job.partials.values + index * job.partials.width + channel);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) new_max = fmaxf(new_max, softmax[j].max);
    const float decay = expf(max - FiniteMax(new_max));
    max = new_max;
    sum *= decay;
#pragma unroll
    for (float& value : values) value *= decay;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const float weight = expf(softmax[j].max - FiniteMax(max));
      sum += weight * softmax[j].sum;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) values[i] += weight * parts[j][i];
    }
  }

  const float row_max = MaxOverLanes(max, lanes), weight = expf(max - FiniteMax(row_max));
  sum *= weight;
#pragma unroll
  for (float& value : values) value *= weight;
#pragma unroll 1
  for (int distance = lanes / 2; distance; distance /= 2) {
    sum += ShuffleXor(sum, distance);
#pragma unroll
    for (float& value : values) value += ShuffleXor(value, distance);
  }
  if (!exists || lane != 0) return;
  const float factor = Normaliser<T>(p, head, {row_max, sum});
  T* output = static_cast<T*>(p.output.data) + int64_t{row} * p.value_head_size;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (channel + i < p.value_head_size) output[channel + i] = FromFloat<T>(values[i] * factor);
  }
}

}  // namespace

void MergeSplits(const Job& job, const Queue& queue) {
  const AttentionProblem& p = job.problem;
  int lanes = 1;
  while (lanes < 32 && lanes * kInFlight < job.tiling.splits) lanes *= 2;
  const int64_t threads = job.Tokens(p.query_length) * p.heads * (job.partials.width / kChannels) * lanes;
  WithDataType(p.type, [&](auto zero) {
    Launch(MergeKernel<decltype(zero)>, queue, {CeilDiv<int64_t>(threads, kThreads), kThreads}, Arguments{job, lanes});
  });
}

}  // namespace oa::gpu
