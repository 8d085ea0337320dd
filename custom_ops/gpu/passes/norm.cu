// AddNorm in one pass over memory. A group of threads owns a row and keeps it in registers between the two reductions.
// What does not fit there is added up again in each pass. Instructions are as scarce here as bandwidth, so the number
// of chunks is compiled in, and each value is converted once.
#include "gpu/common/numbers.h"
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"

namespace oa::gpu {
namespace {

constexpr int kFewestThreads = 128, kMostThreads = 512;  // of a block
constexpr int kMostHeld = 4;                             // chunks, by a thread
constexpr int kFewestLanes = 16;
constexpr int kParts = kMostThreads / 32;

struct Arguments {
  NormProblem problem;
  int lanes_log2;  // of the threads that share a row
  int rows_in_block;
};

// `parts` has room for a value from each wave.
OA_DEVICE float SumOverRow(float value, int lanes, float* parts) {
#pragma unroll
  for (int distance = 1; distance < kWaveSize; distance *= 2) {
    if (distance < kFewestLanes || distance < lanes) value += ShuffleXor(value, distance);
  }
  if (lanes <= kWaveSize) return value;
  if (threadIdx.x % kWaveSize == 0) parts[threadIdx.x / kWaveSize] = value;
  __syncthreads();
  parts += (threadIdx.x & -lanes) / kWaveSize;
  value = 0;
#pragma unroll 1
  for (int i = 0; i < lanes / kWaveSize; i += 2) value += parts[i] + parts[i + 1];
  return value;
}

// `kCount` chunks of a row, `step` channels apart. With `kWhole`, each is whole and aligned or lies past the row.
// With `kMixed`, the input and the output have the problem's types, and only the rest has T.
template <class T, bool kMixed, bool kWhole, int kCount>
struct RowPart {
  using Packed = VectorOf<T, kChunk>[kCount];

  int first, step, channels;
  float x[kCount][kChunk];

  OA_DEVICE int Left(int j) const { return channels - first - j * step; }

  // Calls `use` with a value of the input's or the output's type.
  template <class Use>
  static OA_DEVICE void WithType(DataType type, Use use) {
    if constexpr (kMixed) {
      if (type == DataType::kFloat16) return use(Half{});
      if (type == DataType::kBFloat16) return use(BFloat16{});
    }
    use(T{});
  }

  template <class U = T>
  OA_DEVICE void Fetch(const void* data, int64_t offset, VectorOf<U, kChunk> (&to)[kCount]) const {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      to[j] = FetchChunk<kWhole>(static_cast<const U*>(data) + offset + first + j * step, data ? Left(j) : 0);
    }
  }

  // Sets each value to change(value, j, i).
  template <class Change>
  OA_DEVICE void Map(Change change) {
#pragma unroll
    for (int n = 0; n < kCount * kChunk; ++n) {
      x[n / kChunk][n % kChunk] = change(x[n / kChunk][n % kChunk], n / kChunk, n % kChunk);
    }
  }

  template <class U>
  OA_DEVICE void Load(const void* data, int64_t offset) {
    VectorOf<U, kChunk> packed[kCount];
    Fetch<U>(data, offset, packed);
    Map([&](float, int j, int i) { return packed[j][i]; });
  }

  // Leaves the values as they were rounded. Without `data`, it does only that.
  template <class U>
  OA_DEVICE void Store(void* data, int64_t offset) {
    VectorOf<U, kChunk> packed[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      packed[j] = ToVector<U>(x[j]);
      U* to = static_cast<U*>(data) + offset + first + j * step;
      if (kWhole && data && Left(j) > 0) packed[j].Store(to);
#pragma unroll
      for (int i = 0; !kWhole && i < kChunk; ++i) {
        if (data && i < Left(j)) to[i] = FromFloat<U>(x[j][i]);
      }
    }
    Map([&](float, int j, int i) { return packed[j][i]; });
  }

  OA_DEVICE void Add(const NormProblem& p, int64_t offset, int64_t residual_offset, void* sum) {
    Packed residual, bias;
    Fetch(p.residual, residual_offset, residual);
    Fetch(p.bias, 0, bias);
    WithType(p.input_type, [&](auto zero) { Load<decltype(zero)>(p.input, offset); });
    if (p.bias) Map([&](float value, int j, int i) { return value + bias[j][i]; });
    Map([&](float value, int j, int i) { return value + residual[j][i]; });
    Store<T>(sum, offset);
  }

  template <class Term>
  OA_DEVICE float Sum(Term term) {
    float sums[2] = {};
    Map([&](float value, int, int i) { return sums[i % 2] += term(value), value; });
    return sums[0] + sums[1];
  }

  // Past the row, zeros stay.
  OA_DEVICE void Centre(float mean) {
    Map([&](float value, int j, int i) { return value - ((kWhole ? 0 : i) < Left(j) ? mean : 0); });
  }

  OA_DEVICE void Finish(const NormProblem& p, int64_t offset, float factor, const Packed& weight, const Packed& shift) {
    const float base = (p.weight ? p.weight_offset : 1) * factor;
    Map([&](float value, int j, int i) { return fmaf(value, fmaf(weight[j][i], factor, base), shift[j][i]); });
    WithType(p.output_type, [&](auto zero) { Store<decltype(zero)>(p.output, offset); });
  }
};

// `kWhole`: every row is whole aligned chunks, and the registers hold all of it.
template <class T, bool kMixed, bool kWhole, int kHeld>
__global__ void __launch_bounds__(kMostThreads) NormKernel(const OA_GRID_CONSTANT Arguments arguments) {
  using Part = RowPart<T, kMixed, kWhole, kHeld>;
  const NormProblem& p = arguments.problem;
  const int lanes = 1 << arguments.lanes_log2, first = (threadIdx.x & (lanes - 1)) * kChunk, step = lanes * kChunk;
  const int64_t row = int64_t{blockIdx.x} * arguments.rows_in_block + (threadIdx.x >> arguments.lanes_log2);
  const int channels = row < p.rows ? p.channels : 0;
  const int64_t offset = row * p.channels;
  int64_t residual_offset = offset;
  if (OA_RARELY(p.residual && p.residual_rows != p.rows)) residual_offset = row % p.residual_rows * p.channels;
  float* const parts = reinterpret_cast<float*>(SharedMemory());
  const auto for_the_rest = [&](void* sum, auto use) {
#pragma unroll 1
    for (int channel = first + kHeld * step; !kWhole && channel < channels; channel += kHeld * step) {
      Part part = {channel, step, channels, {}};
      const NormProblem& p = Reread(arguments).problem;
      part.Add(p, offset, residual_offset, sum);
      use(p, part);
    }
  };
  AwaitPreviousKernel();

  Part held = {first, step, channels, {}};
  typename Part::Packed weight, shift;
  const auto fetch_weights = [&](const Part& part) { part.Fetch(p.weight, 0, weight), part.Fetch(p.shift, 0, shift); };
  if (kHeld == 1) fetch_weights(held);
  held.Add(p, offset, residual_offset, p.sum);
  if (kHeld > 1) fetch_weights(held);

  float mean = 0;
  if (!p.rms) {
    const auto same = [](float value) { return value; };
    mean = held.Sum(same);
    for_the_rest(nullptr, [&](const NormProblem&, Part& part) { mean += part.Sum(same); });
    mean = __fdividef(SumOverRow(mean, lanes, parts), p.channels);
    held.Centre(mean);
  }
  const auto square = [](float value) { return value * value; };
  float squares = held.Sum(square);
  for_the_rest(p.sum, [&](const NormProblem&, Part& part) { part.Centre(mean), squares += part.Sum(square); });
  const float factor = rsqrtf(__fdividef(SumOverRow(squares, lanes, parts + kParts), p.channels) + p.epsilon);
  held.Finish(p, offset, factor, weight, shift);
  for_the_rest(nullptr, [&](const NormProblem& p, Part& part) {
    part.Centre(mean), fetch_weights(part);
    part.Finish(p, offset, factor, weight, shift);
  });
}

template <class T, bool kMixed>
auto ChooseKernel(bool whole, int held) {
  if (!whole || held > kMostHeld) return NormKernel<T, kMixed, false, 1>;
  const decltype(&NormKernel<T, kMixed, true, 1>) kernels[kMostHeld] = {
      NormKernel<T, kMixed, true, 1>, NormKernel<T, kMixed, true, 2>, NormKernel<T, kMixed, true, 3>,
      NormKernel<T, kMixed, true, 4>};
  return kernels[held - 1];
}

}  // namespace

void Normalise(const NormProblem& p, void* stream) {
  const Queue queue = {CurrentDevice(), stream};
  // Few rows wait for latency, so they get a thread for each chunk. Many rows want loads in flight instead.
  const int chunks = CeilDiv(p.channels, kChunk);
  const bool whole =
      p.channels % kChunk == 0 && Alignment(p.input, p.residual, p.bias, p.weight, p.shift, p.output, p.sum) == 16;
  const bool few = p.rows * chunks <= int64_t{1024} * queue.device.multiprocessors;
  int most = few || !whole ? 1 : p.type == DataType::kFloat32 ? 2 : kMostHeld;
  int lanes = kFewestLanes;
  while (lanes < kMostThreads && lanes * most < chunks) lanes *= 2;
  const int threads = Max(lanes, kFewestThreads);
  const Grid grid = {CeilDiv<int64_t>(p.rows, threads / lanes), threads, 2 * sizeof(float) * kParts};
  const int held = CeilDiv(chunks, lanes);
  const auto plain = [&](auto zero) { return ChooseKernel<decltype(zero), false>(whole, held); };
  const auto kernel = p.IsMixed() ? ChooseKernel<float, true>(whole, held) : WithDataType(p.type, plain);
  Launch(kernel, queue, grid, Arguments{p, __builtin_ctz(lanes), threads / lanes});
}

}  // namespace oa::gpu
