// BiasActivation at the speed of a copy. A thread asks for all of its chunks before it computes any.
#include "gpu/common/divisor.h"
#include "gpu/common/numbers.h"
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kChunksPerThread = 2;
constexpr int kMaxChunks = 1 << 30;  // in a launch, for Divisor

struct Arguments {
  ActivationProblem problem;
  Divisor by_chunks;  // of a row
};

// `kWhole`: every row is whole aligned chunks.
template <class T, Activation kKind, bool kWhole>
__global__ void __launch_bounds__(kThreads) ActivationKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const ActivationProblem& p = arguments.problem;
  VectorOf<T, kChunk> gates[kChunksPerThread] = {}, ups[kChunksPerThread] = {};
  const auto for_each_chunk = [&](auto use) {
#pragma unroll
    for (int j = 0; j < kChunksPerThread; ++j) {
      const unsigned index = (blockIdx.x * kChunksPerThread + j) * kThreads + threadIdx.x;
      const int row = index / arguments.by_chunks;
      if (row < p.rows) use(j, int64_t{row}, index % arguments.by_chunks * kChunk);
    }
  };
  const auto load = [&](const void* data, int64_t offset, int channel) {
    return FetchChunk<kWhole>(static_cast<const T*>(data) + offset + channel, data ? p.channels - channel : 0);
  };
  AwaitPreviousKernel();
  for_each_chunk([&](int j, int64_t row, int channel) {
    gates[j] = load(p.input, row * p.stride, channel);
    if (p.up) ups[j] = load(p.up, row * p.stride, channel);
  });
  for_each_chunk([&](int j, int64_t row, int channel) {
    const auto bias = load(p.bias, 0, channel);
    Chunk x;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) x.values[i] = Activate<kKind, DeviceMath<T>>(gates[j][i] + bias[i], p.alpha);
    if (p.up) {
      const auto up_bias = load(p.up_bias, 0, channel);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x.values[i] *= ups[j][i] + up_bias[i];
    }
    StoreChunk(static_cast<T*>(p.output) + row * p.channels + channel, p.channels - channel, kWhole, x);
  });
}

}  // namespace

void ApplyActivation(const ActivationProblem& p, void* stream) {
  const Queue queue = {CurrentDevice(), stream};
  const int chunks = CeilDiv(p.channels, kChunk);
  const bool whole = p.channels % kChunk == 0 &&
                     Alignment(p.input, p.bias, p.up, p.up_bias, p.output, RowBytes(p.type, p.stride)) == 16;
  const auto kernel = WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    return WithActivation(p.activation, [&](auto tag) {
      constexpr Activation kKind = decltype(tag)::kValue;
      return whole ? ActivationKernel<T, kKind, true> : ActivationKernel<T, kKind, false>;
    });
  });
  for (int64_t row = 0; row < p.rows; row += kMaxChunks / chunks) {
    ActivationProblem part = p;
    part.rows = Min<int64_t>(p.rows - row, kMaxChunks / chunks);
    part.input = Advance(p.input, p.type, row * p.stride);
    part.up = Advance(p.up, p.type, row * p.stride);
    part.output = static_cast<char*>(p.output) + RowBytes(p.type, row * p.channels);
    Launch(kernel, queue, {CeilDiv<int64_t>(part.rows * chunks, kThreads * kChunksPerThread), kThreads},
           Arguments{part, Divisor(chunks)});
  }
}

}  // namespace oa::gpu
