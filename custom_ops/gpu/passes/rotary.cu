// RotaryEmbedding at the speed of a copy. A block owns a few tokens, with all heads of both tensors. It puts their
// cosines and sines in shared memory once.
// A unit is two vectors of a head: the two halves of some pairs, two neighbouring vectors of interleaved pairs, or
// two vectors past the rotated channels, which are copied.
#include "core/rotation.h"
#include "gpu/common/divisor.h"
#include "gpu/common/numbers.h"
#include "gpu/runtime/backend.h"
#include "gpu/runtime/device.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitsPerThread = 2;
constexpr int kMaxTablePairs = 2048;  // in a block's shared memory; a wider head is cut into slices

struct Arguments {
  RotaryProblem problem;
  int units;  // of a head, in one slice
  int tokens_per_block;
  Divisor by_units, by_pairs, by_heads, by_slices, by_blocks_per_entry;
};

template <class T, int kWidth>
struct Unit {
  VectorOf<T, kWidth> first, second;
  T* output = nullptr;  // of `first`; null: the thread has no unit
  int distance;         // to `second`; 0: there is none
  int table_index;      // negative: not rotated
};

template <class T, int kWidth>
OA_DEVICE Unit<T, kWidth> LoadUnit(const Arguments& arguments, int64_t entry, int first_token, int tokens,
                                   int first_unit, unsigned index) {
  const RotaryProblem& p = arguments.problem;
  const int row = index / arguments.by_units, in_slice = index % arguments.by_units;
  const int token = row / arguments.by_heads, pair = (first_unit + in_slice) * kWidth;
  int head = row % arguments.by_heads;
  const bool second_operand = head >= p.operands[0].heads;
  if (second_operand) head -= p.operands[0].heads;
  const RotaryProblem::Operand& operand = p.operands[second_operand];

  const bool rotated = 2 * pair < p.rotation.width, halves = rotated && !p.rotation.interleaved;
  const int channel = halves ? pair : 2 * pair;
  Unit<T, kWidth> unit;
  if (token >= tokens || channel >= p.head_size) return unit;
  const int64_t offset = operand.input.Offset(entry, first_token + token, head) + channel;
  const T* input = static_cast<const T*>(operand.input.data) + offset;
  unit.output = static_cast<T*>(operand.output.data) + offset;
  unit.distance = halves ? p.rotation.width / 2 : channel + kWidth < p.head_size ? kWidth : 0;
  unit.table_index = rotated ? (token * arguments.units + in_slice) * kWidth : -1;

  unit.first = VectorOf<T, kWidth>::Load(input);
  unit.second = VectorOf<T, kWidth>::Load(input + unit.distance);
  return unit;
}

template <class T, int kWidth>
OA_DEVICE void StoreUnit(Unit<T, kWidth> unit, bool interleaved, const float* cos, const float* sin) {
  if (!unit.output) return;
  if (unit.table_index >= 0) {
    const auto c = Vector<float, kWidth>::Load(cos + unit.table_index);
    const auto s = Vector<float, kWidth>::Load(sin + unit.table_index);
    float turned[2][kWidth];
    const auto turn = [&](int pair, int x_at, int y_at) {
      const float x = (x_at < kWidth ? unit.first : unit.second)[x_at % kWidth];
      const float y = (y_at < kWidth ? unit.first : unit.second)[y_at % kWidth];
      turned[x_at / kWidth][x_at % kWidth] = x * c[pair] - y * s[pair];
      turned[y_at / kWidth][y_at % kWidth] = y * c[pair] + x * s[pair];
    };
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn(i, 2 * i, 2 * i + 1);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn(i, i, kWidth + i);
    }
    unit.first = ToVector<T>(turned[0]);
    unit.second = ToVector<T>(turned[1]);
  }
  unit.first.Store(unit.output);
  if (unit.distance) unit.second.Store(unit.output + unit.distance);
}

// A token whose position is outside the table gets NaN.
template <class T>
OA_DEVICE void FillTables(const Arguments& arguments, int entry, int first_token, int tokens, int first_pair, int pairs,
                          float* cos, float* sin) {
  const Rotation& rotation = arguments.problem.rotation;
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * pairs; i += kThreads) {
    const int pair = first_pair + i % arguments.by_pairs;
    if (2 * pair >= rotation.width) continue;
    const int64_t row = rotation.Row(entry, first_token + i / arguments.by_pairs, 0),
                  at = row * rotation.row_stride + pair;
    float c = NAN, s = NAN;
    if (rotation.angles) {
      sincosf(rotation.angles[at], &s, &c);
    } else if (row >= 0) {
      c = ToFloat(static_cast<const T*>(rotation.cos)[at]);
      s = ToFloat(static_cast<const T*>(rotation.sin)[at]);
    }
    cos[i] = c;
    sin[i] = s;
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) RotaryKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const RotaryProblem& p = arguments.problem;
  const int block = blockIdx.x / arguments.by_slices, entry = block / arguments.by_blocks_per_entry;
  const int first_token = block % arguments.by_blocks_per_entry * arguments.tokens_per_block;
  const int tokens = Min(arguments.tokens_per_block, p.tokens - first_token);
  const int first_unit = blockIdx.x % arguments.by_slices * arguments.units, pairs = arguments.units * kWidth;
  const unsigned count = tokens * (p.operands[0].heads + p.operands[1].heads) * arguments.units;
  float* cos = reinterpret_cast<float*>(SharedMemory());
  float* sin = cos + arguments.tokens_per_block * pairs;

  AwaitPreviousKernel();
  // First: behind the data, these few dependent reads would take 7% longer in all (H200).
  FillTables<T>(arguments, entry, first_token, tokens, first_unit * kWidth, pairs, cos, sin);

  for (unsigned base = 0; base < count; base += kThreads * kUnitsPerThread) {
    Unit<T, kWidth> units[kUnitsPerThread];
#pragma unroll
    for (int j = 0; j < kUnitsPerThread; ++j) {
      units[j] =
          LoadUnit<T, kWidth>(arguments, entry, first_token, tokens, first_unit, base + j * kThreads + threadIdx.x);
    }
    if (base == 0) __syncthreads();
#pragma unroll
    for (int j = 0; j < kUnitsPerThread; ++j) StoreUnit(units[j], p.rotation.interleaved, cos, sin);
  }
}

template <class T, int kWidth>
void LaunchRotary(const RotaryProblem& p, const Queue& queue) {
  const int head_units = CeilDiv(p.head_size, 2 * kWidth), units = Min(head_units, kMaxTablePairs / kWidth);
  const int64_t token_units = (int64_t{p.operands[0].heads} + p.operands[1].heads) * units;
  const int filling = static_cast<int>(Max<int64_t>(kThreads * kUnitsPerThread / token_units, 1));
  const int tokens = Min(Min(filling, kMaxTablePairs / (units * kWidth)), p.tokens);
  const int slices = CeilDiv(head_units, units), blocks_per_entry = CeilDiv(p.tokens, tokens);
  const Arguments arguments = {p,
                               units,
                               tokens,
                               Divisor(units),
                               Divisor(units * kWidth),
                               Divisor(token_units / units),
                               Divisor(slices),
                               Divisor(blocks_per_entry)};
  const int64_t blocks = int64_t{p.batch} * blocks_per_entry * slices;
  Launch(RotaryKernel<T, kWidth>, queue, {blocks, kThreads, 2 * sizeof(float) * tokens * units * kWidth}, arguments);
}

}  // namespace

void Rotate(const RotaryProblem& p, void* stream) {
  const Queue queue = {CurrentDevice(), stream};
  const int alignment =
      Alignment(p.operands[0].input.data, p.operands[0].output.data, p.operands[1].input.data,
                p.operands[1].output.data, RowBytes(p.type, p.head_size), RowBytes(p.type, p.rotation.width / 2));
  WithDataType(p.type, [&](auto zero) {
    using T = decltype(zero);
    if (alignment == 16) return LaunchRotary<T, 16 / sizeof(T)>(p, queue);
    if (alignment == 8) return LaunchRotary<T, 8 / sizeof(T)>(p, queue);
    LaunchRotary<T, 1>(p, queue);
  });
}

}  // namespace oa::gpu
