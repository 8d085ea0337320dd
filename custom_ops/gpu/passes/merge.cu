// The pass that joins the splits of each row, where the attention kernel does not.
#include "gpu/common/merge.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 4;

struct Arguments {
  Job job;
  int lanes;
};

template <class T>
__global__ void __launch_bounds__(kThreads) MergeKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const Job& job = arguments.job;
  const AttentionProblem& p = job.problem;
  const unsigned part = (blockIdx.x * kThreads + threadIdx.x) / arguments.lanes;
  const int parts = job.partials.width / kMergedChannels, channel = part % parts * kMergedChannels, row = part / parts;
  const bool exists = row < job.Tokens(p.query_length) * p.heads && channel < p.value_head_size;
  T* const output = exists ? static_cast<T*>(p.output.data) + int64_t{row} * p.value_head_size : nullptr;
  const MergeTarget<T> target = {output, row % p.heads, channel};
  AwaitPreviousKernel();
  Merge<kInFlight>(job, arguments.lanes, target, [&](int split) {
    const int64_t index = int64_t{row} * job.tiling.splits + split;
    const float* values = job.partials.values + index * job.partials.width + channel;
    return SplitResult{job.partials.softmax[index], Vector<float, kMergedChannels>::Load(values)};
  });
}

}  // namespace

void MergeSplits(const Job& job, const Queue& queue) {
  const AttentionProblem& p = job.problem;
  int lanes = 1;
  while (lanes < 32 && lanes * kInFlight < job.tiling.splits) lanes *= 2;
  const int64_t threads = job.Tokens(p.query_length) * p.heads * (job.partials.width / kMergedChannels) * lanes;
  WithDataType(p.type, [&](auto zero) {
    Launch(MergeKernel<decltype(zero)>, queue, {CeilDiv<int64_t>(threads, kThreads), kThreads}, Arguments{job, lanes});
  });
}

}  // namespace oa::gpu
