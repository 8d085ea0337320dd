// The loops that measure this machine's limits.
#include "cpu/kernels/exports.h"
#include "cpu/simd/simd.h"

namespace oa::cpu::OA_ISA {
namespace {

// Stops the compiler from removing the work behind a value.
OA_INLINE void Keep(Vec value) {
  volatile Vec kept = value;
  static_cast<void>(kept);
}

}  // namespace

double MultiplyAddInRegisters(int64_t rounds) {
  constexpr int kChains = kRegisters * 3 / 4;
  const Vec factor = InRegister(Splat(0.999f)), term = InRegister(Splat(0.001f));
  Vec sums[kChains];
  OA_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = Splat(i + 2);
  for (int64_t round = 0; round < rounds; ++round) {
    OA_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = MulAdd(sums[i], factor, term);
  }
  OA_UNROLL
  for (int i = 0; i < kChains; ++i) Keep(sums[i]);
  return 2.0 * kLanes * kChains * rounds;
}

void ReadStreams(const char* from, size_t bytes, int streams) {
  constexpr size_t kStep = 256;
  const size_t length = bytes / streams;
  Words seen{};
  for (size_t at = 0; at + kStep <= length; at += kStep) {
    for (int stream = 0; stream < streams; ++stream) {
      OA_UNROLL
      for (size_t i = 0; i < kStep; i += sizeof(Words)) seen |= Load<Words>(from + stream * length + at + i);
    }
  }
  Keep(Vec(seen));
}

}  // namespace oa::cpu::OA_ISA
