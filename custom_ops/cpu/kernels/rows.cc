#include "cpu/kernels/rows.h"

namespace oa::cpu::OA_ISA {
namespace {

void Normalize(const AttentionProblem& p, const Norm& norm, float* row) {
  alignas(Vec) float weight[kMaxHeadSize];
  LoadRow(p.type, norm.weight, p.head_size, weight);
  Vec squares{};
  for (int i = 0; i < p.head_size; i += kLanes) squares = MulAdd(Load(row + i), Load(row + i), squares);
  const float factor = 1 / __builtin_sqrtf(SumOfLanes(squares)[0] / p.head_size + norm.epsilon);
  for (int i = 0; i < p.head_size; i += kLanes) Store(row + i, Load(row + i) * factor * Load(weight + i));
}

}  // namespace

void LoadRow(DataType type, const void* from, int channels, float* to) {
  WithDataFormat(type, [&](auto format) OA_INLINE_LAMBDA {
    ForEachVector(channels,
                  [&](int i, int count) OA_INLINE_LAMBDA { Store(to + i, Read<decltype(format)>(from, i, count)); });
  });
}

void AddRow(DataType type, const void* from, int channels, float* to) {
  WithDataFormat(type, [&](auto format) OA_INLINE_LAMBDA {
    ForEachVector(channels, [&](int i, int count) OA_INLINE_LAMBDA {
      Store(to + i, Load(to + i) + Read<decltype(format)>(from, i, count));
    });
  });
}

void StoreRow(DataType type, const float* from, int channels, void* to) {
  WithFormat(type, [&](auto format) OA_INLINE_LAMBDA {
    ForEachVector(channels,
                  [&](int i, int count) OA_INLINE_LAMBDA { Write<decltype(format)>(to, i, Load(from + i), count); });
  });
}

void ApplyScales(DataType cache_type, const QuantScale& scale, int head, int channels, float* row) {
  const float unit = WithFormat(cache_type, [](auto format) { return decltype(format)::kUnit; });
  for (int i = 0; i < channels; i += kLanes) {
    Store(row + i, Load(row + i) * ReadScales(scale, head, i, channels - i) * unit);
  }
}

void Turn::Select(int64_t row, int first_pair) {
  if (row == row_ && first_pair == first_pair_) return;
  row_ = row;
  first_pair_ = first_pair;
  pairs_ = Min(rotation_.width / 2 - first_pair, kMaxPairs);
  const int64_t offset = row * rotation_.row_stride + first_pair;
  if (row < 0) {
    for (int i = 0; i < PadToLanes(pairs_); ++i) cos_[i] = sin_[i] = __builtin_nanf("");
  } else if (rotation_.angles) {
    ComputeFromAngles(rotation_.angles + offset);
  } else {
    LoadRow(type_, ElementAt(rotation_.cos, type_, offset), pairs_, cos_);
    LoadRow(type_, ElementAt(rotation_.sin, type_, offset), pairs_, sin_);
  }
  if (rotation_.interleaved) Interleave();
}

void Turn::ComputeFromAngles(const float* angles) {
  for (int i = 0; i < pairs_; i += kLanes) {
    const Vec angle = Read<Float32>(angles, i, pairs_ - i);
    Vec sin, cos;
    SinCos(angle, sin, cos);
    Store(sin_ + i, sin);
    Store(cos_ + i, cos);
    if (LargestLane(Abs(angle))[0] <= kLargestAngle) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      sin_[i + lane] = __builtin_sinf(angle[lane]);
      cos_[i + lane] = __builtin_cosf(angle[lane]);
    }
  }
}

void Turn::Interleave() {
  for (int i = PadToLanes(pairs_) - kLanes; i >= 0; i -= kLanes) {
    const Vec c = Load(cos_ + i), s = Load(sin_ + i);
    Store(cos_ + 2 * i, ZipLow(c, c));
    Store(cos_ + 2 * i + kLanes, ZipHigh(c, c));
    Store(sin_ + 2 * i, ZipLow(-s, s));
    Store(sin_ + 2 * i + kLanes, ZipHigh(-s, s));
  }
}

void PrepareHead(const AttentionProblem& p, const void* from, const Norm& norm, const Turn& turn, float* row) {
  LoadRow(p.type, from, p.head_size, row);
  if (norm.weight) Normalize(p, norm, row);
  if (p.rotation.width) turn.rotor().Apply<Float32>(row, row);
}

}  // namespace oa::cpu::OA_ISA
