// AddNorm in one pass over memory. A group of threads owns a row and keeps it in registers between the two reductions.
// What does not fit there goes through the output.
#include "gpu/common/numbers.h"
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kHeld = 4;  // chunks, by a thread
constexpr int kFewestLanes = 16;

struct Arguments {
  NormProblem problem;
  int lanes_log2;  // of the threads that share a row
};

// `parts` has room for a value from each wave.
OA_DEVICE float SumOverRow(float value, int lanes, float* parts) {
  value = SumOverLanes(value, Min(lanes, int{kWaveSize}));
  if (lanes <= kWaveSize) return value;
  if (threadIdx.x % kWaveSize == 0) parts[threadIdx.x / kWaveSize] = value;
  __syncthreads();
  value = 0;
  for (int i = 0; i < lanes; i += kWaveSize) value += parts[((threadIdx.x & -lanes) + i) / kWaveSize];
  return value;
}

// `kWhole`: every row is whole aligned chunks.
template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 && kWhole ? 4 : 2)
    NormKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const NormProblem& p = arguments.problem;
  const int lanes = 1 << arguments.lanes_log2, first = (threadIdx.x & (lanes - 1)) * kChunk, step = lanes * kChunk;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> arguments.lanes_log2;
  const int channels = row < p.rows ? p.channels : 0;
  const int64_t offset = row * p.channels;
  const int64_t residual_offset = p.residual_rows == p.rows ? offset : row % p.residual_rows * p.channels;
  T* const output = static_cast<T*>(p.output) + offset;
  float* const parts = reinterpret_cast<float*>(SharedMemory());
  using Packed = VectorOf<T, kChunk>;
  const auto load = [&](const void* data, int64_t start, int channel) {
    return FetchChunk<kWhole>(static_cast<const T*>(data) + start + channel, data ? channels - channel : 0);
  };
  const auto store = [&](T* to, int channel, auto value) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = value(i);
    StoreChunk(to + channel, channels - channel, kWhole, chunk);
  };
  const auto add = [&](const Packed& input, const Packed& residual, int channel) {
    const Packed bias = load(p.bias, 0, channel);
    float sums[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[i] = input[i] + bias[i] + residual[i];
    return ToVector<T>(sums);
  };
  if (p.weight && first < channels) PrefetchToL2(static_cast<const T*>(p.weight) + first);
  AwaitPreviousKernel();

  constexpr int kInRegisters = kWhole ? kHeld : 1;
  Packed held[kInRegisters], residuals[kInRegisters];
#pragma unroll
  for (int j = 0; j < kInRegisters; ++j) {
    held[j] = load(p.input, offset, first + j * step);
    residuals[j] = load(p.residual, residual_offset, first + j * step);
  }
#pragma unroll
  for (int j = 0; j < kInRegisters; ++j) {
    if (first + j * step < channels) held[j] = add(held[j], residuals[j], first + j * step);
  }
#pragma unroll 1
  for (int channel = first + kInRegisters * step; channel < channels; channel += step) {
    const Packed x = add(load(p.input, offset, channel), load(p.residual, residual_offset, channel), channel);
    store(output, channel, [&](int i) { return x[i]; });
  }
  const auto for_each_chunk = [&](auto use) {
#pragma unroll
    for (int j = 0; j < kInRegisters; ++j) {
      if (first + j * step < channels) use(first + j * step, held[j]);
    }
#pragma unroll 1
    for (int channel = first + kInRegisters * step; channel < channels; channel += step)
      use(channel, load(output, 0, channel));
  };

  float mean = 0, squares = 0;
  if (!p.rms) {
    for_each_chunk([&](int, const Packed& x) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) mean += x[i];
    });
    mean = SumOverRow(mean, lanes, parts) / p.channels;
  }
  for_each_chunk([&](int channel, const Packed& x) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (kWhole || channel + i < channels) squares += (x[i] - mean) * (x[i] - mean);
    }
  });
  const float factor = rsqrtf(SumOverRow(squares, lanes, parts + kThreads / kWaveSize) / p.channels + p.epsilon);
  const float weight_offset = p.weight ? p.weight_offset : 1;
  for_each_chunk([&](int channel, const Packed& x) {
    const Packed weight = load(p.weight, 0, channel), shift = load(p.shift, 0, channel);
    if (p.sum) store(static_cast<T*>(p.sum) + offset, channel, [&](int i) { return x[i]; });
    store(output, channel, [&](int i) { return (x[i] - mean) * factor * (weight[i] + weight_offset) + shift[i]; });
  });
}

}  // namespace

void Normalise(const NormProblem& p, void* stream) {
  const Queue queue = {CurrentDevice(), stream};
  // Few rows wait for latency, so they get a thread for each chunk. Many rows want loads in flight instead.
  const int chunks = CeilDiv(p.channels, kChunk);
  const bool few = p.rows * chunks <= int64_t{kHeld} * kThreads * queue.device.multiprocessors;
  int lanes = kFewestLanes;
  while (lanes < kThreads && lanes * (few ? 1 : kHeld) < chunks) lanes *= 2;
  const bool whole =
      p.channels % kChunk == 0 && Alignment(p.input, p.residual, p.bias, p.weight, p.shift, p.output, p.sum) == 16;
  const Grid grid = {CeilDiv<int64_t>(p.rows * lanes, kThreads), kThreads, 2 * sizeof(float) * kThreads / 32};
  WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    Launch(whole ? NormKernel<T, true> : NormKernel<T, false>, queue, grid, Arguments{p, __builtin_ctz(lanes)});
  });
}

}  // namespace oa::gpu
