// Fills a stage with K and V. Each warp loads a quarter of the keys, which lie together even in a paged cache.
#pragma once

#include "gpu/attention/sm80/shape.h"

namespace oa::gpu::sm80 {

// The same value, but the compiler must keep it in a register: left alone, it works out the whole address again for
// every stage, which costs as much as the stage's arithmetic.
template <class Value>
OA_DEVICE Value Kept(Value value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// One warp's rows of K, or of V, 16 bytes a lane.
template <class Shape, int kPitch>
class RowLoader {
  static constexpr int kPieces = kPitch / 16;
  static constexpr int kRounds = Shape::kStageKeys / kWarps * kPieces / 32;

 public:
  OA_DEVICE RowLoader(const CacheView& view, const char* first_row, int bytes, const char* to, int to_row)
      : view_(view),
        from_(Kept(reinterpret_cast<uintptr_t>(first_row + OwnRow() * view.row_stride + OwnByte()))),
        to_(Kept(SharedAddress(to) + SwizzledOffset(kPitch, to_row + OwnRow(), OwnByte()))),
        bytes_(bytes - OwnByte()) {}

  // `slot` counts from `first_row`, and `stage` from `to`, in bytes. Bit i of `live` stands for row i.
  template <bool kAllLive = false>
  OA_DEVICE void LoadAligned(CacheSlot slot, int stage, uint32_t live) const {
    const char* from = Source(slot);
    live >>= OwnRow();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = i * 32 / kPieces, byte = i * 32 % kPieces * 16;
      CopyAsync(Target(stage, i), Advance(from, row, view_.row_stride) + byte,
                byte < bytes_ && (kAllLive || live >> row & 1));
    }
  }

  // Whether the rows fill the tile's width and follow each other without a gap.
  OA_DEVICE bool Dense(int bytes) const { return bytes == 16 * kPieces && view_.row_stride == bytes; }

  // Dense rows that are all live: every offset is a constant.
  OA_DEVICE void LoadDense(CacheSlot slot, int stage) const {
    const char* from = Source(slot);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      CopyAsync(Target(stage, i), from + i * 32 * 16, true);
    }
  }

  OA_DEVICE void LoadUnaligned(CacheSlot slot, int stage, uint32_t live, int alignment) const {
#pragma unroll 1
    for (int i = 0; i < kRounds; ++i) {
      const int row = i * 32 / kPieces, byte = i * 32 % kPieces * 16;
      CopyPadded(static_cast<char*>(__cvta_shared_to_generic(Target(stage, i))),
                 Source(slot) + row * view_.row_stride + byte, live >> (OwnRow() + row) & 1 ? bytes_ - byte : 0,
                 alignment);
    }
  }

 private:
  static OA_DEVICE int OwnRow() { return threadIdx.x % 32 / kPieces; }
  static OA_DEVICE int OwnByte() { return threadIdx.x % 32 % kPieces * 16; }

  // The lane's row and the round's have no bit in common, so their swizzles combine.
  OA_DEVICE uint32_t Target(int stage, int round) const {
    return ((to_ + stage) ^ Swizzle(kPitch, round * 32 / kPieces)) + round * 32 * 16;
  }

  OA_DEVICE const char* Source(CacheSlot slot) const {
    return Advance(reinterpret_cast<const char*>(from_) + static_cast<uint32_t>(slot.block) * view_.block_stride,
                   slot.row, view_.row_stride);
  }

  // One instruction, which the compiler would expand into several. A row is far shorter than 2 GiB.
  static OA_DEVICE const char* Advance(const char* from, int rows, int64_t stride) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(rows), "r"(static_cast<int>(stride)));
    return from;
  }

  const CacheView& view_;
  const uintptr_t from_;
  const uint32_t to_;
  const int bytes_;
};

template <class Shape>
class StageLoader {
  static constexpr int kRows = Shape::kStageKeys / kWarps;
  static constexpr uint32_t kAllRows = (1u << kRows) - 1;
  static OA_DEVICE int Bytes(int channels) { return (channels * Shape::kBits + 7) / 8; }

 public:
  OA_DEVICE StageLoader(const Job& job, int kv_head, int warp, int first_channel, const char* ring)
      : job_(job),
        first_row_(warp * kRows),
        keys_(job.problem.cache.key, job.problem.cache.key.Row(0, kv_head, 0), Bytes(job.problem.head_size), ring,
              first_row_),
        values_(job.problem.cache.value, job.problem.cache.value.Row(0, kv_head, 0) + Bytes(first_channel),
                Bytes(job.problem.value_head_size - first_channel), ring + Shape::kKeyBytes, first_row_),
        dense_rows_(Kept(job.cache_alignment == 16 && keys_.Dense(Bytes(job.problem.head_size)) &&
                                 values_.Dense(Bytes(job.problem.value_head_size))
                             ? kAllRows
                             : ~0u)) {}

  // The keys from `offset` on in a span, to the stage that starts `stage` bytes into the ring.
  OA_DEVICE void Load(const QueryTile& tile, const SpanTable& table, int span, int first_key, int offset,
                      int stage) const {
    const unsigned key = offset + first_row_;
    const uint32_t live = reinterpret_cast<const uint16_t*>(table.live + span)[key / 16] >> key % 16 & kAllRows;
    CacheSlot slot = table.Slot(job_.problem.cache, tile, span, first_key, key / kPageRun);
    slot.row += key % kPageRun;
    if (live == dense_rows_) {
      keys_.LoadDense(slot, stage);
      values_.LoadDense(slot, stage);
    } else if (job_.cache_alignment == 16) {
      keys_.LoadAligned(slot, stage, live);
      values_.LoadAligned(slot, stage, live);
    } else {
      keys_.LoadUnaligned(slot, stage, live, job_.cache_alignment);
      values_.LoadUnaligned(slot, stage, live, job_.cache_alignment);
    }
  }

  OA_DEVICE void LoadLive(CacheSlot slot, int stage) const {
    keys_.template LoadAligned</*kAllLive=*/true>(slot, stage, 0);
    values_.template LoadAligned</*kAllLive=*/true>(slot, stage, 0);
  }

 private:
  const Job& job_;
  const int first_row_;
  const RowLoader<Shape, Shape::kKeyPitch> keys_;
  const RowLoader<Shape, Shape::kValuePitch> values_;
  const uint32_t dense_rows_;  // the live bits that allow LoadDense; no value of them, if the layout does not
};

}  // namespace oa::gpu::sm80
