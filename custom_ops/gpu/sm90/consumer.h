// A computing warpgroup of the Hopper kernel, which owns 64 rows. It issues Q K^T for one tile together with the
// product of the tile before's weights and V, and does the softmax while they run. The two warpgroups issue in turns,
// so that one's softmax also overlaps the other's products.
#pragma once

#include "gpu/nvidia/fragment_output.h"
#include "gpu/sm90/pipeline.h"

namespace oa::gpu::sm90 {

template <class Shape>
class Consumer {
  using T = typename Shape::Data;
  using Tile = KeyTile<Shape::kSpans>;
  static constexpr int kScores = Shape::kKeys / 2, kSums = Shape::kValueChannels / 2;
  // Hardware barriers; each warpgroup adds its number.
  static constexpr int kTurnBarrier = 1, kGroupBarrier = 3;

 public:
  OA_DEVICE Consumer(const Job& job, Shared<Shape>& shared, int group)
      : job_(job), shared_(shared), group_(group), scoring_(job.problem, job.problem.scale) {}

  OA_DEVICE void Run() {
    if (group_ == 1) PassTurn();
    for (unsigned item = 0;; ++item) {
      shared_.queries.AwaitFull(item);
      const QueryTile& tile = shared_.items[item % kItemRing];
      if (tile.rows <= 0) break;
      Attend(tile, item);
    }
    if (group_ == 0) AwaitTurn();
  }

 private:
  OA_DEVICE void AwaitTurn() const { asm volatile("bar.sync %0, 256;" ::"r"(kTurnBarrier + group_) : "memory"); }
  OA_DEVICE void PassTurn() const { asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarrier + 1 - group_) : "memory"); }
  OA_DEVICE int Row() const { return group_ * 64 + threadIdx.x / 32 % 4 * 16 + FragmentRow(); }

  OA_DEVICE void Attend(const QueryTile& tile, unsigned item) {
    const uint32_t queries =
        Descriptor(shared_.query_data[shared_.queries.Slot(item)] + group_ * 64 * kPanelRowBytes, 16);
    RunningSoftmax softmax;
    float scores[kScores], sums[kSums] = {};
    uint32_t weights[kScores / 2];

    uint32_t flags = AwaitKeys();
    MultiplyKeys(queries, scores);
    AwaitProducts<0>();
    Weigh(tile, item, flags, softmax, scores);
    Narrow(scores, weights);
    while (!(flags & Tile::kLast)) {
      const unsigned previous = tiles_++;
      if (OA_RARELY(flags & Tile::kDirty)) ClearDeadValues(previous);
      flags = AwaitKeys();
      AwaitTurn();
      MultiplyKeys(queries, scores);
      MultiplyValues(previous, weights, sums);
      PassTurn();
      AwaitProducts<1>();
      Weigh(tile, item, flags, softmax, scores);
      // Besides saving work, the branch keeps the assembler from moving the wait for V's product up before the softmax.
      if (softmax.Moved()) {
        AwaitProducts<0>();
        Pin(sums);
        softmax.Rescale(sums);
      }
      FinishValues(previous, weights, sums);
      Narrow(scores, weights);
    }
    const unsigned last = tiles_++;
    if (OA_RARELY(flags & Tile::kDirty)) ClearDeadValues(last);
    MultiplyValues(last, weights, sums);
    FinishValues(last, weights, sums);
    WriteRows<T>(job_, tile, Row(), softmax, scoring_.Unit(), flags & Tile::kFaulty, sums);
  }

  OA_DEVICE uint32_t AwaitKeys() const {
    shared_.keys.AwaitFull(tiles_);
    return shared_.key_tiles[tiles_ % kPlannedTiles].flags;
  }

  OA_DEVICE void MultiplyKeys(uint32_t queries, float (&scores)[kScores]) const {
    const uint32_t keys = Descriptor(shared_.key_data[shared_.keys.Slot(tiles_)], 16);
    BeginProducts();
    MultiplyShared<T, Shape::kKeys, false>(queries, keys, scores);
#pragma unroll
    for (int channel = 16; channel < Shape::kKeyChannels; channel += 16) {
      const int panel = channel / kPanel, byte = channel % kPanel * 2;
      MultiplyShared<T, Shape::kKeys, true>(queries + (panel * kRows * kPanelRowBytes + byte) / 16,
                                            keys + (panel * Shape::kPanelBytes + byte) / 16, scores);
    }
    CommitProducts();
  }

  // Once the products are done: releases their operands, and turns them into weights.
  OA_DEVICE void Weigh(const QueryTile& tile, unsigned item, uint32_t flags, RunningSoftmax& softmax,
                       float (&scores)[kScores]) const {
    Pin(scores);
    shared_.keys.Release(tiles_);
    if (flags & Tile::kLast) shared_.queries.Release(item);
    const Tile& keys = shared_.key_tiles[tiles_ % kPlannedTiles];
    if (OA_RARELY(scoring_.adjusts)) {
#pragma unroll
      for (int i = 0; i < Shape::kSpans; ++i) {
        scoring_.Adjust<T, kSpan / 8>(job_, tile, Row(), keys.first_key[i], scores + i * kSpan / 2);
      }
    }
    if (OA_RARELY(flags & Tile::kMasked)) {
#pragma unroll
      for (int i = 0; i < Shape::kSpans; ++i) {
        HideKeys<kSpan / 8>(
            job_, tile, Row(), keys.first_key[i], 0, keys.live[i],
            [&](int block_row) { return keys.listed[i][block_row]; }, scores + i * kSpan / 2);
      }
    }
    softmax.Update<Shape::kKeys / 8>(job_.problem, scoring_, scores);
    Pin(scores);
  }

  static OA_DEVICE void Narrow(const float (&scores)[kScores], uint32_t (&weights)[kScores / 2]) {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) weights[i] = Pack<T>(scores[2 * i], scores[2 * i + 1]);
  }

  // TMA cannot leave out single rows. Both warpgroups write the same zeros, so neither waits for the other.
  OA_DEVICE void ClearDeadValues(unsigned n) const {
    shared_.values.AwaitFull(n);
    const int key = threadIdx.x % kWarpgroup;
    if (key < Shape::kKeys && !(shared_.key_tiles[n % kPlannedTiles].live[key / kSpan] >> key % kSpan & 1)) {
#pragma unroll 4
      for (int channel = 0; channel < Shape::kValueChannels; channel += kChunk) {
        char* to = shared_.value_data[shared_.values.Slot(n)] + SwizzledOffset(Shape::kKeys, key, channel);
        *reinterpret_cast<uint4*>(to) = {};
      }
    }
    FenceForAsyncReads();
    asm volatile("bar.sync %0, 128;" ::"r"(kGroupBarrier + group_) : "memory");
  }

  OA_DEVICE void MultiplyValues(unsigned n, uint32_t (&weights)[kScores / 2], float (&sums)[kSums]) const {
    constexpr int kColumns = Min(Shape::kValueChannels, 128);
    const uint32_t values = Descriptor(shared_.value_data[shared_.values.Slot(n)], Shape::kPanelBytes);
    shared_.values.AwaitFull(n);
    Pin(weights);
    Pin(sums);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < Shape::kValueChannels; channel += kColumns) {
        const int bytes = channel / kPanel * Shape::kPanelBytes + key * kPanelRowBytes;
        MultiplyRegisters<T, kColumns>(weights + key / 4, values + bytes / 16, sums + channel / 2);
      }
    }
    CommitProducts();
  }

  OA_DEVICE void FinishValues(unsigned n, uint32_t (&weights)[kScores / 2], float (&sums)[kSums]) const {
    AwaitProducts<0>();
    Pin(weights);
    Pin(sums);
    shared_.values.Release(n);
    shared_.plans.Release(n);
  }

  const Job& job_;
  Shared<Shape>& shared_;
  const int group_;
  const Scoring scoring_;
  unsigned tiles_ = 0;  // the number of the current key tile
};

}  // namespace oa::gpu::sm90
