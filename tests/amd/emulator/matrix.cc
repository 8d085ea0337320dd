// The 16 x 16 MFMA instructions, D = A B + C, with the layout that AMD gives for CDNA 2 and 3. If a lane holds n values
// of A, then A[i][k] is value k % n of lane 16 * (k / n) + i, and B[k][j] is value k % n of lane 16 * (k / n) + j.
// C[i][j] and D[i][j] are value i % 4 of lane 16 * (i / 4) + j.
#include <hip/hip_runtime.h>

#include <cstdlib>
#include <vector>

namespace {

template <int kHeld>
struct Operands {
  float a[kHeld], b[kHeld];
  floatx4 c;

  static void Execute(void* const (&lanes)[emulator::kWaveSize]) {
    const auto lane = [&](int index) -> Operands& {
      if (!lanes[index]) std::abort();  // the hardware would use whatever the lane's registers hold
      return *static_cast<Operands*>(lanes[index]);
    };
    float d[16][16] = {};
    for (int k = 0; k < 4 * kHeld; ++k) {
      float b[16];
      for (int j = 0; j < 16; ++j) b[j] = lane(16 * (k / kHeld) + j).b[k % kHeld];
      for (int i = 0; i < 16; ++i) {
        const float a = lane(16 * (k / kHeld) + i).a[k % kHeld];
        for (int j = 0; j < 16; ++j) d[i][j] += a * b[j];
      }
    }
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 16; ++j) lane(16 * (i / 4) + j).c[i % 4] += d[i][j];
    }
  }

  floatx4 Run() {
    emulator::MeetWave(Execute, this);
    return c;
  }
};

template <class Widen>
floatx4 MultiplyShorts(shortx4 a, shortx4 b, floatx4 c, Widen widen) {
  Operands<4> operands;
  for (int i = 0; i < 4; ++i) operands.a[i] = widen(a[i]), operands.b[i] = widen(b[i]);
  operands.c = c;
  return operands.Run();
}

// A table, because the compiler's conversion is a slow call. As on gfx90a, a subnormal counts as 0.
const std::vector<float> kHalves = [] {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    values.push_back(__builtin_bit_cast(_Float16, uint16_t(bits & 0x7c00 ? bits : 0)));
  }
  return values;
}();

}  // namespace

floatx4 __builtin_amdgcn_mfma_f32_16x16x16f16(halfx4 a, halfx4 b, floatx4 c, int, int, int) {
  return MultiplyShorts(shortx4(a), shortx4(b), c, [](uint16_t bits) { return kHalves[bits]; });
}

floatx4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(shortx4 a, shortx4 b, floatx4 c, int, int, int) {
  return MultiplyShorts(a, b, c, [](uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); });
}

floatx4 __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, floatx4 c, int, int, int) {
  return Operands<1>{{a}, {b}, c}.Run();
}
