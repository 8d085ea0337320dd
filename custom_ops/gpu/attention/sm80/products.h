// The two matrix products of a warp with mma.sync, on tiles in shared memory. A quantised tile is read as it is stored
// and decoded in registers. That yields its channels in another order, which Q and the output adopt.
#pragma once

#include "gpu/attention/nvidia/fragment.h"
#include "gpu/attention/nvidia/matrices.h"

namespace oa::gpu::sm80 {

enum class Storage { kPlain, kInt8, kFloat8, kInt4 };

// The 16-byte pieces of a K or V row are stored at their offset XOR this, which puts the same piece of eight rows on
// different banks. Padding the rows would too, but copies that straddle 128-byte lines get 8% less bandwidth (H200).
OA_DEVICE constexpr int Swizzle(int pitch, int row) { return row / Max(128 / pitch, 1) % (Min(pitch, 128) / 16) * 16; }

OA_DEVICE int SwizzledOffset(int pitch, int row, int byte) { return row * pitch + (byte ^ Swizzle(pitch, row)); }

// The address `byte` further along a swizzled row, for a multiple of 32.
OA_DEVICE uint32_t Along(uint32_t address, int byte) { return (address ^ byte % 128) + byte / 128 * 128; }

// The tensor cores would truncate, which biases the sums.
OA_DEVICE uint32_t RoundToTf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#define OA_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// One 16 x 8 tile, over 32 bytes of the inner dimension.
template <class T>
OA_DEVICE void Mma(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float* sums) {
  if constexpr (std::is_same_v<T, Half>) {
#if __CUDA_ARCH__ >= 800
    OA_MMA("m16n8k16", "f16");
#else
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    OA_MMA("m16n8k16", "bf16");
  } else {
    OA_MMA("m16n8k8", "tf32");
  }
}
#undef OA_MMA

template <class T>
OA_DEVICE uint32_t PairedFma(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Each digit of `selector` picks one of the eight bytes, or with 8 added, fills a byte with that one's sign.
OA_DEVICE uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (bits & mask) | set, as one instruction; with two constants the compiler would take two.
OA_DEVICE uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// Float8 codes decode to their value divided by this.
OA_DEVICE float CodeUnit(DataType type) {
  return type == DataType::kFloat8 ? 256 : type == DataType::kFloat8Fnuz ? 128 : 1;
}

template <class T, Storage kStorage>
struct Products {
  static constexpr int kBits = kStorage == Storage::kPlain ? 8 * sizeof(T) : kStorage == Storage::kInt4 ? 4 : 8;
  static constexpr int kCodes = kStorage == Storage::kPlain ? 1 : 16 / kBits;  // in half a register

  // Code `i` of each half of `word`, exactly, as two values of T. Integers are placed in the low bits of a number
  // whose last place is worth 1, and that number is subtracted.
  static OA_DEVICE uint32_t Decode(uint32_t word, int i) {
    constexpr bool kHalf = std::is_same_v<T, Half>;
    constexpr uint32_t kBoth = 0x10001, kBase = (kHalf ? 0x6400 : 0x4300) * kBoth;
    constexpr uint32_t kMinusOne = (kHalf ? 0xbc00 : 0xbf80) * kBoth;
    if constexpr (kStorage == Storage::kInt4) {
      return PairedFma<T>(kBase | 8 * kBoth, kMinusOne, MaskAndSet(word >> 4 * i, 15 * kBoth, kBase));
    } else if constexpr (kStorage == Storage::kInt8 && kHalf) {
      return PairedFma<T>(kBase | 128 * kBoth, kMinusOne, Permute(word ^ 0x80808080, kBase, 0x5250 + 0x101 * i));
    } else if constexpr (kStorage == Storage::kInt8) {
      const uint32_t codes = word >> 8 * i;
      return PairedFma<T>(MaskAndSet(codes, 128 * kBoth, kBase), kMinusOne, MaskAndSet(codes, 127 * kBoth, kBase));
    } else if constexpr (kStorage == Storage::kFloat8) {
      // Extended by its sign, so that the shift leaves a copy of that in the top bit.
      const uint32_t codes = Permute(word, 0, 0xa280 + 0x1111 * i);
      if constexpr (kHalf) return codes << 7 & 0xbf80 * kBoth;
      return PairedFma<T>(codes << 4 & 0x87f0 * kBoth, /*2^112*/ 0x7780 * kBoth, /*-0*/ 0x8000 * kBoth);
    } else {
      return word;
    }
  }

  // Where a channel of Q must lie to meet the same channel of a decoded K.
  static OA_DEVICE int QueryPosition(int channel) {
    const int at = channel % (8 * kCodes);
    return channel - at + at % kCodes * 8 + at / kCodes;
  }

  // Where in a tile this lane starts to read, in bytes. The addresses below include it.
  static OA_DEVICE int QueryOffset(int pitch) { return threadIdx.x % 16 * pitch + threadIdx.x % 32 / 16 * 16; }
  static OA_DEVICE int KeyOffset(int pitch) {
    return SwizzledOffset(pitch, threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, threadIdx.x / 8 % 2 * 16);
  }
  static OA_DEVICE int ValueOffset(int pitch) {
    if (std::is_same_v<T, float>) return SwizzledOffset(pitch, FragmentColumn(), FragmentRow() * 4);
    return SwizzledOffset(pitch, threadIdx.x % 16, threadIdx.x % 32 / 16 * 16);
  }

  // scores += Q K^T for kRowTiles x 16 rows and kKeys keys. The pitches and the addresses are in bytes.
  template <int kChannels, int kKeys, int kQueryPitch, int kKeyPitch, int kRowTiles>
  static OA_DEVICE void QueryTimesKeys(uint32_t queries, uint32_t keys, float (&scores)[kRowTiles][kKeys / 2]) {
#pragma unroll
    for (int byte = 0; byte < kChannels * kBits / 8; byte += 32) {
      uint32_t q[kCodes][kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kCodes * kRowTiles; ++i) {
        const int step = i / kRowTiles, m = i % kRowTiles;
        LoadOperand(queries + m * 16 * kQueryPitch + byte * kCodes + step * 32, q[step][m]);
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t k[4];
        LoadOperand(Along(keys, byte) + key * kKeyPitch, k);
#pragma unroll
        for (int i = 0; i < 2 * kCodes; ++i) {
          const int step = i / 2, n = i % 2;
          const auto operand = [&](int j) { return Decode(k[2 * n + j / kCodes], j % kCodes); };
          const uint32_t b0 = operand(2 * step), b1 = operand(2 * step + 1);
#pragma unroll
          for (int m = 0; m < kRowTiles; ++m) Mma<T>(q[step][m], b0, b1, scores[m] + key / 2 + 4 * n);
        }
      }
    }
  }

  // sums += weights V.
  template <int kChannels, int kKeys, int kPitch, int kRowTiles>
  static OA_DEVICE void WeightsTimesValues(const float (&weights)[kRowTiles][kKeys / 2], uint32_t values,
                                           float (&sums)[kRowTiles][kChannels / 2]) {
    if constexpr (std::is_same_v<T, float>) {
      WeightsTimesFloats<kChannels, kKeys, kPitch>(weights, values, sums);
    } else {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t w[kRowTiles][4];
#pragma unroll
        for (int i = 0; i < 4 * kRowTiles; ++i) {
          const float* pair = weights[i / 4] + key / 2 + i % 4 * 2;
          w[i / 4][i % 4] = Pack<T>(pair[0], pair[1]);
        }
#pragma unroll
        for (int byte = 0; byte < kChannels * kBits / 8; byte += 32) {
          uint32_t v[4];
          LoadMatricesTransposed(Along(values, byte) + key * kPitch, v);
#pragma unroll
          for (int i = 0; i < 2 * kCodes; ++i) {
            const uint32_t b0 = Decode(v[i / kCodes * 2], i % kCodes), b1 = Decode(v[i / kCodes * 2 + 1], i % kCodes);
#pragma unroll
            for (int m = 0; m < kRowTiles; ++m) Mma<T>(w[m], b0, b1, sums[m] + 4 * (byte / 16 * kCodes + i));
          }
        }
      }
    }
  }

 private:
  static OA_DEVICE void LoadOperand(uint32_t address, uint32_t (&r)[4]) {
    LoadMatrices(address, r);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& bits : r) bits = RoundToTf32(__uint_as_float(bits));
    }
  }

  // A lane's two weights stand for the inner indices t and t + 4, so it reads the values of those two keys.
  template <int kChannels, int kKeys, int kPitch, int kRowTiles>
  static OA_DEVICE void WeightsTimesFloats(const float (&weights)[kRowTiles][kKeys / 2], uint32_t values,
                                           float (&sums)[kRowTiles][kChannels / 2]) {
    const auto read = [&](uint32_t lane_start, int key, int channel) {
      return RoundToTf32(
          *static_cast<const float*>(__cvta_shared_to_generic(Along(lane_start, 4 * channel) + key * kPitch)));
    };
#pragma unroll
    for (int key = 0; key < kKeys; key += 8) {
      uint32_t w[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        w[i / 4][i % 4] = RoundToTf32(weights[i / 4][key / 2 + i % 2 * 2 + i % 4 / 2]);
      }
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 8) {
        const uint32_t b0 = read(values, key, channel), b1 = read(values ^ Swizzle(kPitch, 1), key + 1, channel);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) Mma<T>(w[m], b0, b1, sums[m] + channel / 2);
      }
    }
  }
};

}  // namespace oa::gpu::sm80
