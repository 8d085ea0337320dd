// The tile sizes of the mma.sync kernel, and how many of its blocks and stages fit a GPU.
#pragma once

#include "gpu/attention/sm80/products.h"

namespace oa::gpu::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMaxStages = 4;
// Of a multiprocessor: enough to reach the memory's bandwidth. With more, some are served before others, and the last
// blocks finish alone. On an H200, decode at 32,768 keys takes 39.5 us with 32 KiB, 36.2 with 64 and 37.9 with 96.
inline constexpr int kBytesInFlight = 48 << 10;
inline constexpr int kRingAlignment = 128;
inline constexpr int kTileBytes = RoundUp<int>(sizeof(QueryTile), 16);
// Of K in a stage, at most. With V that is 32 KiB, so that two blocks fit a multiprocessor of Hopper.
inline constexpr int kLargestKeyBytes = 16 << 10;

struct Fit {
  int row_warps;  // 1, 2 or 4
  int stages;
  int resident;  // 0: the block does not fit at all
  size_t shared_bytes;
};

template <class T, Storage kStored, int kChannels, bool kIsPrefill, int kKeyBudget = kLargestKeyBytes>
struct Shape {
  using Data = T;
  static constexpr Storage kStorage = kStored;
  static constexpr bool kQuantised = kStorage != Storage::kPlain;
  static constexpr bool kPrefill = kIsPrefill;
  static constexpr int kBits = Products<T, kStorage>::kBits;

  // The registers hold the sums of 256 channels at most; wider values are shared out over several blocks.
  static constexpr int kKeyChannels = kChannels;
  static constexpr int kValueChannels = Min(kChannels, 256);
  static constexpr int kValueSlices = kChannels / kValueChannels;
  // Two tiles of 16 rows halve the reads of shared memory, where the registers allow them.
  static constexpr int kRowTiles = kPrefill && kChannels * sizeof(T) <= 256 ? 2 : 1;
  static constexpr int kStageKeys = Min(kSpan, Max(16, kKeyBudget / (kChannels * kBits / 8)));
  static constexpr int kStepKeys = kPrefill ? kStageKeys : 16;
  // What the registers allow.
  static constexpr int kResident = kPrefill || kChannels > 128 ? 2 : 3;

  static constexpr int kQueryPitch = kKeyChannels * sizeof(T) + 16;  // padded, to put eight rows on different banks
  static constexpr int kKeyPitch = kKeyChannels * kBits / 8;
  static constexpr int kValuePitch = kValueChannels * kBits / 8;
  static constexpr int kKeyBytes = kStageKeys * kKeyPitch;
  static constexpr int kStageBytes = kKeyBytes + kStageKeys * kValuePitch;
  static constexpr int kResultPitch = kValueChannels + 8;  // floats; see WarpResults

  // The same with half the keys in a stage, for a card with less shared memory.
  using Smaller = Shape<T, kStored, kChannels, kIsPrefill, kKeyBytes / 2>;

  static OA_SHARED constexpr int Rows(int row_warps) { return row_warps * kRowTiles * 16; }

  static constexpr int SharedBytes(int table_bytes, int row_warps, int stages) {
    const int results = kPrefill ? 0 : Min(kWarps, row_warps * kStageKeys / kStepKeys) * 16 * kResultPitch * 4;
    return kTileBytes + table_bytes + Rows(row_warps) * kQueryPitch + kRingAlignment +
           Max(stages * kStageBytes, results);
  }

  // With any options, on every card that multiplies T.
  static constexpr bool FitsEveryCard() {
    for (const Card& card : kCards) {
      if (card.capability < kFirstWithAllTypes && !std::is_same_v<T, Half>) continue;
      if (SharedBytes(sizeof(SpanTable), kPrefill ? kWarps : 1, 2) > card.shared.per_block) return false;
    }
    return true;
  }

  // The fewest rows that cover `rows`, then the most bytes in flight. `alone`: no multiprocessor gets two blocks.
  static Fit Fitting(const AttentionProblem& p, const Device& device, int64_t rows, bool alone) {
    Fit best = {};
    for (int row_warps = kPrefill || rows > 32 ? 4 : rows > 16 ? 2 : 1; row_warps && !best.resident; row_warps /= 2) {
      for (int stages = 2; stages <= (kPrefill ? 2 : kMaxStages); ++stages) {
        const int bytes = SharedBytes(SpanTable::Bytes(p), row_warps, stages);
        const int resident = Min(alone ? 1 : kResident, device.shared.per_multiprocessor / (bytes + kReservedPerBlock));
        if (bytes <= device.shared.per_block && resident * (stages - 1) > best.resident * (best.stages - 1)) {
          best = {row_warps, stages, resident, static_cast<size_t>(bytes)};
        }
      }
      if (kPrefill) break;
    }
    return best;
  }

  // For one stage, without the padding.
  static int64_t BytesRead(const AttentionProblem& p) {
    return kStageKeys * RowBytes(p.cache.type, p.head_size + Min(p.value_head_size, kValueChannels));
  }

  // When a multiprocessor gets `sharing` blocks in all. The unused stages stay allocated: they keep the next kernel's
  // block from starting, and so from prefetching, until this one ends.
  static int StagesToUse(const AttentionProblem& p, const Fit& fit, int64_t sharing) {
    const int64_t bytes = Min<int64_t>(sharing, fit.resident) * BytesRead(p);
    return static_cast<int>(Min<int64_t>(fit.stages, 1 + CeilDiv<int64_t>(kBytesInFlight, bytes)));
  }
};

}  // namespace oa::gpu::sm80
