// The softmax of 16 rows, in the register layout that mma.sync and wgmma share: of each 16 x 8 tile, a lane holds
// columns 2 (lane % 4) and the next, of row lane / 4 (elements 0 and 1) and of the row 8 below (elements 2 and 3).
// Scores and sums are flat arrays of such tiles. `row` is always the lane's upper row, counted within the query tile.
#pragma once

#include "gpu/common/spans.h"

namespace oa::gpu {

inline constexpr float kLog2E = 1.4426950408889634f;

OA_DEVICE int FragmentRow() { return threadIdx.x % 32 / 4; }
OA_DEVICE int FragmentColumn() { return threadIdx.x % 4 * 2; }

OA_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same value, but not to the compiler, which would otherwise prepare a rare branch's arithmetic on every pass.
OA_DEVICE int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
OA_DEVICE T* Opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// The approximation is as precise as a 16-bit type.
template <class T>
OA_DEVICE float Tanh(float x) {
  if constexpr (std::is_same_v<T, float>) return 1 - __fdividef(2, Exp2(2 * kLog2E * x) + 1);
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Multiplies the scores by `factor`, and adds the bias of the keys from `first_key` on. `kRolled` only leaves out the
// code of the faster ways.
template <class T, int kTiles, bool kRolled = false>
OA_DEVICE void AddBias(const Job& job, const QueryTile& tile, int row, int first_key, float factor, float* scores) {
  constexpr int kAhead = 4 * kSpan;  // keys: a bias is large and read once, so it comes from far
  const AttentionProblem& p = job.problem;
  const T* const data = static_cast<const T*>(p.scoring.bias.data);
  const int key = first_key + FragmentColumn(), keys = tile.sequence.keys;
  if (tile.last_query < tile.first_query) return;
  BiasRow rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    TileRow at = tile.Row(job, row + 8 * half);
    at.query = tile.NearestQuery(at);
    rows[half] = tile.Bias(p, at);
    const int ahead = key + kAhead + FragmentColumn() * kTiles;
    if (p.scoring.bias.query_stride > 0 && ahead < keys) PrefetchToL2(data + rows[half].offset + ahead);
  }
  const auto add = [&](auto bias) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) scores[i] = fmaf(scores[i], factor, bias(i / 2 % 2, i / 4 * 8, i % 2));
  };
  const T* const from[2] = {data + rows[0].offset + key, data + rows[1].offset + key};
  const auto any = [&](int half, int at) {
    return ToFloat(data[rows[half].At(p.columns, tile.sequence, Min(at, keys - 1))]);
  };
  if constexpr (kTiles <= 2) {
    add([&](int half, int pair, int i) { return any(half, key + pair + i); });
  } else if (kRolled || OA_RARELY(rows[0].scattered || first_key + 8 * kTiles > keys)) {
    // Not unrolled, to spare registers: the scores shift along, so that their indices stay constant.
#pragma unroll 1
    for (int pair = key; pair < key + 8 * kTiles; pair += 8) {
      float done[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) done[i] = fmaf(scores[i], factor, any(i / 2, pair + i % 2));
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] = i + 4 < 4 * kTiles ? scores[i + 4] : done[i % 4];
    }
  } else if (job.paired_bias) {
    add([&](int half, int pair, int i) { return VectorOf<T, 2>::Load(from[half] + pair)[i]; });
  } else if (from[1] + 8 == from[0]) {
    // A relative bias gives the lower row the values of the upper one, a tile later. The compiler loads them once.
    add([&](int half, int pair, int i) { return ToFloat(from[0][pair + i - 8 * half]); });
  } else {
    add([&](int half, int pair, int i) { return ToFloat(from[half][pair + i]); });
  }
}

// Score (core/scoring.h) on fragments, in two steps. Unless a bias must be added, the last factor, the gain or the cap,
// is left out here and joins the multiplication that the exponential needs anyway.
struct FragmentScoring {
  // The products are too small by `key_unit`.
  OA_DEVICE explicit FragmentScoring(const AttentionProblem& p, float key_unit = 1) {
    inner = p.scoring.gain * key_unit;
    factor = p.scoring.Caps() ? p.scoring.cap : inner;
    biased = p.scoring.bias.data;
    adjusts = biased || !(factor > 0);
    unit = adjusts ? 1 : factor;
  }

  // For a positive last factor and no bias left to add, which lets the compiler leave out Adjust.
  static OA_DEVICE FragmentScoring Unadjusted(const AttentionProblem& p, bool capped, bool biased = false) {
    FragmentScoring scoring(p);
    scoring.biased = biased;
    scoring.adjusts = false;
    scoring.unit = capped ? p.scoring.cap : p.scoring.gain;
    return scoring;
  }

  // Of the scores [first, end), if `capped`. Each call stays a branch of its own, so the assembler leaves it where it
  // is.
  template <class T, int kCount>
  OA_DEVICE void Cap(bool capped, float (&scores)[kCount], int first = 0, int end = kCount) const {
    if (!Opaque(capped)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= first && i < end) scores[i] = Capped(/*cap=*/1, scores[i] * inner, [](float x) { return Tanh<T>(x); });
    }
  }

  // After Cap, and only if `adjusts`.
  template <class T, int kTiles>
  OA_DEVICE void Adjust(const Job& job, const QueryTile& tile, int row, int first_key, float* scores) const {
    if (biased) {
      AddBias<T, kTiles>(job, tile, row, first_key, factor, scores);
      return __syncwarp();  // or the assembler takes the caller's loop for divergent
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) scores[i] *= factor;
  }

  float inner;  // what a product is multiplied by inside the cap
  float factor;
  bool biased, adjusts;
  float unit;  // what a score in the registers must be multiplied by; positive
};

// Of a bit for each key of a span, those of the lane's 16 columns, side by side.
OA_DEVICE uint32_t LaneBits(uint64_t keys) {
  const auto gather = [](uint32_t word) { return (word >> FragmentColumn() & 0x03030303) * 0x01041040; };
  return __byte_perm(gather(keys), gather(keys >> 32), 0x73);
}

// LaneBits of RangeBits, in a third of the instructions. The upper half is undefined.
OA_DEVICE uint32_t LaneBits(KeyRange range, int first_key) {
  const auto from = [first = first_key + FragmentColumn()](int key) {
    const int ahead = Max(key - first, 0);
    return __funnelshift_lc(0, ~0u, ahead / 8u * 2 + Min(ahead & 7, 2));
  };
  return from(range.begin) & ~from(range.end);
}

// `visible(half)` gives LaneBits of the keys that the upper or lower row sees. Replacing a hidden score, rather than
// adding to it, also gets rid of a NaN.
template <int kTiles, class Visible>
OA_DEVICE void HideKeys(float* scores, Visible visible) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t bits = visible(half);
    __syncwarp();  // or the assembler takes the caller's loop for divergent
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      if (!(bits & 1u << i)) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
  }
}

struct RunningSoftmax {
  // A row's reference moves only when a score passes it by this many powers of two. Weights stay far from float16's
  // limit, and after the first keys the sums almost never need rescaling.
  static constexpr int kSlack = 6;

  // Of a row's weights in one lane, out of `count` scores.
  static OA_SHARED constexpr int LargestSum(int count) { return count / 2 << kSlack; }

  float reference[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // of this lane's columns
  float decay[2];         // what the last Update asks the earlier sums of values to be multiplied by

  // For rows that hold leftovers: their scores would keep moving the references, which costs the whole warp time.
  OA_DEVICE void IgnoreRowsFrom(int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) reference[half] = FragmentRow() + 8 * half < row ? -INFINITY : INFINITY;
  }

  // Turns scores into weights.
  template <int kTiles>
  OA_DEVICE void Update(const FragmentScoring& scoring, float* scores) {
    const float unit = scoring.unit * kLog2E;
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int j = 1; j < kTiles; ++j) {
        even = fmaxf(even, scores[4 * j + 2 * half]);
        odd = fmaxf(odd, scores[4 * j + 2 * half + 1]);
      }
      const float max = MaxOverLanes(fmaxf(even, odd), 4);
      const bool moves = (max - reference[half]) * unit > kSlack;
      // Before the first reference the sums are zeros, and need no rescaling.
      decay[half] = moves && reference[half] != -INFINITY ? Exp2((reference[half] - max) * unit) : 1;
      if (moves) reference[half] = max;
      offset[half] = FiniteMax(reference[half]);
    }
    // A bias may be the type's lowest value, which must be subtracted before it is multiplied.
    if (OA_RARELY(scoring.biased)) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] -= offset[i / 2 % 2];
      offset[0] = offset[1] = 0;
    }
    float sums[4] = {sum[0] * decay[0], 0, sum[1] * decay[1], 0};
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      scores[i] = Exp2(fmaf(scores[i], unit, -offset[i / 2 % 2] * unit));
      sums[i % 4] = i == 1 || i == 3 ? scores[i] : sums[i % 4] + scores[i];
    }
    sum[0] = sums[0] + sums[1];
    sum[1] = sums[2] + sums[3];
  }

  // The short way, where no bias applies; it calls put(i, weight 2i, weight 2i + 1). It trusts the references
  // instead of finding the maxima, and sees from the sums whether they had to move. If so, it returns false and has
  // changed nothing. A row that has no reference yet gets infinite weights or NaN, and fails too.
  template <int kCount, class Put>
  OA_DEVICE bool TryUpdate(const FragmentScoring& scoring, const float (&scores)[kCount], Put put) {
    return TryUpdate(scoring, scores, put, [&](float) { return scoring.unit * kLog2E; });
  }

  // `factor(score)` takes a score to powers of two.
  template <int kCount, class Put, class Factor>
  OA_DEVICE bool TryUpdate(const FragmentScoring& scoring, const float (&scores)[kCount], Put put,
                           const Factor& factor) {
    const float unit = scoring.unit * kLog2E;
    float sums[4];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float weights[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        weights[j] = Exp2(fmaf(scores[i + j], factor(scores[i + j]), -reference[i / 2 % 2] * unit));
        sums[i % 4 + j] = i < 4 ? weights[j] : sums[i % 4 + j] + weights[j];
      }
      put(i / 2, weights[0], weights[1]);
    }
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    if (__any_sync(~0u, !(upper <= LargestSum(kCount) && lower <= LargestSum(kCount)))) return false;
    sum[0] += upper;
    sum[1] += lower;
    return true;
  }

  // Whether TryUpdate is exact for all the warp's rows even under a bias, and likely to succeed.
  OA_DEVICE bool HasModerateReferences(const FragmentScoring& scoring) const {
    return __all_sync(~0u, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * scoring.unit < 1024);
  }

  // Whether any row of the warp needs Rescale.
  OA_DEVICE bool Moved() const { return __any_sync(~0u, decay[0] != 1 || decay[1] != 1); }

  template <int kCount>
  OA_DEVICE void Rescale(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= decay[i / 2 % 2];
  }
};

}  // namespace oa::gpu
