// The codes of a quantised cache, and a chunk of channels on its way into one or out of it.
#pragma once

#include "gpu/common/job.h"
#include "gpu/common/numbers.h"

namespace oa::gpu {

// The two float8 types differ in their exponent bias, their largest value and their codes for NaN and -0.
OA_DEVICE uint32_t EncodeFloat8(float value, bool fnuz) {
  if (value != value) return fnuz ? 0x80 : 0x7f;
  // Scaled so that float8's exponent field, subnormals included, lines up with float32's.
  const float magnitude = fminf(fabsf(value), fnuz ? 240.0f : 448.0f) * (fnuz ? 2 : 1);
  const uint32_t bits = __float_as_uint(magnitude);
  const uint32_t code = magnitude < 0x1p-6f ? static_cast<uint32_t>(rintf(magnitude * 0x1p9f))
                                            : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return fnuz && code == 0 ? 0 : code | (__float_as_uint(value) >> 24 & 0x80);
}

OA_DEVICE float DecodeFloat8(uint32_t code, bool fnuz) {
  if (fnuz ? code == 0x80 : (code & 0x7f) == 0x7f) return NAN;
  return HalfBitsToFloat(static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7)) * (fnuz ? 128 : 256);
}

// The values are already divided by their scales. The first one's code takes the lowest bits.
OA_DEVICE uint64_t Encode(DataType type, const Chunk& chunk) {
  uint64_t codes = 0;
  if (type == DataType::kFloat8 || type == DataType::kFloat8Fnuz) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      codes |= uint64_t{EncodeFloat8(chunk.values[i], type == DataType::kFloat8Fnuz)} << 8 * i;
    }
    return codes;
  }
  const bool bytes = type == DataType::kInt8;
  const float half_range = bytes ? 128 : 8;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float value = chunk.values[i];
    const int code = value != value ? 0 : static_cast<int>(rintf(fminf(fmaxf(value, -half_range), half_range - 1)));
    codes |= bytes ? uint64_t(code & 0xff) << 8 * i : uint64_t(code + 8) << 4 * i;
  }
  return codes;
}

OA_DEVICE Chunk Decode(DataType type, uint64_t codes) {
  Chunk chunk;
  const auto each = [&](int bits, auto decode) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = decode(static_cast<int>(codes >> bits * i & ((1 << bits) - 1)));
  };
  if (type == DataType::kInt8) {
    each(8, [](int code) { return static_cast<int8_t>(code); });
  } else if (type == DataType::kUInt8) {
    each(4, [](int code) { return code - 8; });
  } else {
    each(8, [&](int code) { return DecodeFloat8(code, type == DataType::kFloat8Fnuz); });
  }
  return chunk;
}

// The last channel's scale stands in for those past it.
OA_DEVICE Chunk LoadScales(const QuantScale& scale, int head, int channel, int channels) {
  Chunk scales;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) scales.values[i] = scale.At(head, Min(channel + i, channels - 1));
  return scales;
}

OA_DEVICE void StoreQuantised(const Job& job, char* row, int channel, int channels, const Chunk& scales, Chunk chunk) {
  const DataType type = job.problem.cache.type;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.values[i] /= scales.values[i];
  const uint64_t codes = Encode(type, chunk);
  const int bits = type == DataType::kUInt8 ? 4 : 8;
  char* to = row + channel * bits / 8;
  if (!job.whole_cache) {
    const int bytes = CeilDiv(Min(channels - channel, kChunk) * bits, 8);
    for (int i = 0; i < bytes; ++i) to[i] = static_cast<char>(codes >> 8 * i);
  } else if (bits == 8) {
    *reinterpret_cast<uint64_t*>(to) = codes;
  } else {
    *reinterpret_cast<uint32_t*>(to) = static_cast<uint32_t>(codes);
  }
}

// Of new key number `token` of an entry; negative if its position is outside the rotary tables.
OA_DEVICE int64_t KeyTableRow(const AttentionProblem& p, const Sequence& s, int entry, int token) {
  return p.rotation.width ? p.rotation.Row(entry, s.first_token + token, s.new_position + token) : 0;
}

// A key whose position is outside the rotary tables is NaN, which codes cannot hold. So whoever reads them asks this.
OA_DEVICE bool LacksPosition(const AttentionProblem& p, const Sequence& s, int entry, int token) {
  return KeyTableRow(p, s, entry, token) < 0;
}

// Of the new keys of an entry, those that one of `threads` looks at.
OA_DEVICE bool AnyLacksPosition(const AttentionProblem& p, const Sequence& s, int entry, int threads) {
  bool lacks = false;
#pragma unroll 1
  for (int token = threadIdx.x; p.rotation.width && token < s.new_keys; token += threads) {
    lacks |= LacksPosition(p, s, entry, token);
  }
  return lacks;
}

// Zeros past the row's channels.
OA_DEVICE Chunk LoadQuantised(const Job& job, const char* row, int channel, int channels, const Chunk& scales) {
  const DataType type = job.problem.cache.type;
  const int bits = type == DataType::kUInt8 ? 4 : 8, count = Min(channels - channel, kChunk);
  const char* from = row + channel * bits / 8;
  uint64_t codes = 0;
  if (!job.whole_cache || count <= 0) {
    for (int i = 0; 8 * i < count * bits; ++i) codes |= uint64_t{static_cast<uint8_t>(from[i])} << 8 * i;
  } else {
    codes = bits == 8 ? *reinterpret_cast<const uint64_t*>(from) : *reinterpret_cast<const uint32_t*>(from);
  }
  Chunk chunk = Decode(type, codes);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.values[i] = i < count ? chunk.values[i] * scales.values[i] : 0;
  return chunk;
}

}  // namespace oa::gpu
