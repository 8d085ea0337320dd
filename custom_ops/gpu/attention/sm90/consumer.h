// A computing warpgroup of the Hopper kernel, which owns 64 rows. It issues Q K^T for one tile together with the
// product of the tile before's weights and V, then does the softmax. The two warpgroups issue in turns, so that one's
// softmax runs during the other's products.
#pragma once

#include "gpu/attention/nvidia/fragment_output.h"
#include "gpu/attention/sm90/pipeline.h"
#include "gpu/attention/sm90/polynomial_cap.h"

namespace oa::gpu::sm90 {

template <class Shape>
class Consumer {
  using T = typename Shape::Data;
  using Tile = KeyTile<Shape::kSpans>;
  static constexpr int kScores = Shape::kKeys / 2, kSums = Shape::kGroupChannels / 2;
  static constexpr int kValueSteps = Shape::kKeys / 16;
  // As many scores as the special-function unit caps while the tensor cores do one step of the product with V.
  static constexpr int kCappedInStep = Shape::kCapped ? 6 * Shape::kValueChannels / 128 : 0;
  static constexpr int kCappedMeanwhile = (kValueSteps - 2) * kCappedInStep;
  // With wider values, the products take long enough to hide tanh.
  static constexpr bool kHasPolynomial = Shape::kCapped && Shape::kValueChannels <= 128;
  // Hardware barriers; each warpgroup adds its number.
  static constexpr int kTurnBarrier = 1, kGroupBarrier = 3;

 public:
  OA_DEVICE Consumer(const Job& job, Shared<Shape>& shared, int group)
      : job_(job),
        shared_(shared),
        group_(group),
        scoring_(Shape::kGeneral ? FragmentScoring(job.problem)
                                 : FragmentScoring::Unadjusted(job.problem, Shape::kCapped)) {}

  // The tiles of all work items form one stream, so an item's first products overlap the end of the one before.
  OA_DEVICE void Run() {
    unsigned item = 0;
    if (!AwaitItem(item)) return;
    if (group_ == 1) PassTurn();
    RunningSoftmax softmax;
    float scores[kScores], sums[kSums] = {};
    bool has_sums = false;  // if not, `sums` holds leftovers
    uint32_t weights[kScores / 2];

    shared_.keys.AwaitFull(tiles_);
    MultiplyKeys(item, scores);
    uint32_t flags = Flags();
    AwaitProducts<0>();
    TakeScores(item, flags, scores);
    Weigh(item, flags, softmax, scores, weights);
    const auto put = [&](int i, float even, float odd) { weights[i] = Pack<T>(even, odd); };
    for (;;) {
      const unsigned previous = tiles_++;
      const uint32_t previous_flags = flags;
      if (flags & (Tile::kDirty | Tile::kLast)) {
        if (flags & Tile::kDirty) ClearValues(previous);
        if (flags & Tile::kLast && !AwaitItem(++item)) break;
      }
      shared_.keys.AwaitFull(tiles_);
      AwaitTurn();
      MultiplyKeys(item, scores);
      MultiplyValues(previous, weights, sums, has_sums, [&](int step) { CapMeanwhile(step, scores); });
      PassTurn();
      has_sums = !(previous_flags & Tile::kLast);
      flags = Flags();
      if (!Shape::kCapped) AwaitProducts<1>();
      TakeScores(item, flags, scores, kCappedMeanwhile);
      FinishValues(previous, weights, sums);

      if (HasOnlyBand(flags)) {
        HideOutsideBand(Item(item), shared_.key_tiles[tiles_ % kPlannedTiles], scores);
        flags &= ~Tile::kMasked;
      }
      const bool plain = !(flags & Tile::kMasked) && !(previous_flags & Tile::kLast) && !scoring_.adjusts;
      if (by_polynomial_) {
        if (plain && softmax.TryUpdate(scoring_, scores, put, polynomial_)) continue;
        scoring_.Cap<T>(true, scores);
      } else if (plain && softmax.TryUpdate(scoring_, scores, put)) {
        continue;
      }
      if (previous_flags & Tile::kLast) {
        Write(item - 1, previous_flags, softmax, sums);
        __syncwarp();  // or the assembler takes the loop for divergent, and feeds each product through vector registers
        softmax = {};
      }
      Weigh(item, flags, softmax, scores, weights);
      if (softmax.Moved()) softmax.Rescale(sums);
    }
    MultiplyValues(tiles_ - 1, weights, sums, has_sums, [](int) {});
    FinishValues(tiles_ - 1, weights, sums);
    Write(item - 1, flags, softmax, sums);
    if (group_ == 0) AwaitTurn();
  }

 private:
  OA_DEVICE void AwaitTurn() const { asm volatile("bar.sync %0, 256;" ::"r"(kTurnBarrier + group_) : "memory"); }
  OA_DEVICE void PassTurn() const { asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarrier + 1 - group_) : "memory"); }
  OA_DEVICE int Row() const { return FirstRow() + threadIdx.x / 32 % 4 * 16 + FragmentRow(); }
  OA_DEVICE int FirstRow() const { return Shape::kSharesRows ? 0 : group_ * 64; }
  OA_DEVICE int FirstChannel() const { return Shape::kSharesRows ? group_ * Shape::kGroupChannels : 0; }

  OA_DEVICE void Cap(float (&scores)[kScores], int first, int end) const {
    if constexpr (Shape::kCapped) scoring_.Cap<T>(!by_polynomial_, scores, first, end);
  }

  OA_DEVICE const QueryTile& Item(unsigned item) const { return shared_.items[item % kItemRing]; }

  // False if there is no such item.
  OA_DEVICE bool AwaitItem(unsigned item) const {
    shared_.queries.AwaitFull(item);
    return __shfl_sync(~0u, Item(item).rows, 0) > 0;
  }

  OA_DEVICE void Write(unsigned item, uint32_t flags, const RunningSoftmax& softmax, const float (&sums)[kSums]) const {
    Transposer& transposer = shared_.transposers[threadIdx.x / 32 % kConsumerWarps];
    WriteRows<T, /*kWholeOutput=*/!Shape::kGeneral>(
        job_, Item(item), Row(), {softmax, scoring_.unit}, flags & Tile::kFaulty, sums,
        [&](auto& words) { transposer.ToRows(words); }, FirstChannel());
  }

  // The shuffle tells the compiler that the warp agrees, which keeps the loop's counters in uniform registers.
  OA_DEVICE uint32_t Flags() const { return __shfl_sync(~0u, shared_.key_tiles[tiles_ % kPlannedTiles].flags, 0); }

  // With one stage no address changes. Without the shuffle, the compiler would keep every product's in a register.
  static OA_DEVICE uint32_t Describe(const void* tile, int panel_bytes) {
    const uint32_t descriptor = Descriptor(tile, panel_bytes);
    return Shape::kStages > 1 ? descriptor : __shfl_sync(~0u, descriptor, 0);
  }

  OA_DEVICE void MultiplyKeys(unsigned item, float (&scores)[kScores]) const {
    const uint32_t queries = Describe(shared_.query_data[shared_.queries.Slot(item)] + FirstRow() * kPanelRowBytes, 16);
    const uint32_t keys = Describe(shared_.key_data[shared_.keys.Slot(tiles_)], 16);
    BeginProducts();
    MultiplyShared<T, Shape::kKeys, false>(queries, keys, scores);
#pragma unroll
    for (int channel = 16; channel < Shape::kKeyChannels; channel += 16) {
      const int panel = channel / kPanel, byte = channel % kPanel * 2;
      MultiplyShared<T, Shape::kKeys, true>(queries + (panel * Shape::kRows * kPanelRowBytes + byte) / 16,
                                            keys + (panel * Shape::kPanelBytes + byte) / 16, scores);
    }
    CommitProducts();
  }

  // A warp stalls while it issues a product whose operand is in registers, so work that is to overlap the product
  // with V must come between its steps. Q K^T is done by the second of them.
  OA_DEVICE void CapMeanwhile(int step, float (&scores)[kScores]) const {
    if (!Shape::kCapped || step == 0 || step == kValueSteps - 1) return;
    if (step == 1) CommitProducts(), AwaitProducts<1>(), Pin(scores);
    Cap(scores, (step - 1) * kCappedInStep, step * kCappedInStep);
    Pin(scores);
    BeginProducts();
  }

  // Once Q K^T is done.
  OA_DEVICE void TakeScores(unsigned item, uint32_t flags, float (&scores)[kScores], int capped = 0) const {
    Pin(scores);
    shared_.keys.Release(tiles_);
    if (flags & Tile::kLast) shared_.queries.Release(item);
    Cap(scores, capped, kScores);
    if constexpr (Shape::kGeneral) scoring_.Cap<T>(job_.problem.scoring.Caps(), scores);
  }

  // Hiding must follow a cap or a bias, so only scores that need neither can take it early.
  OA_DEVICE bool HasOnlyBand(uint32_t flags) const {
    return !Shape::kGeneral && !Shape::kCapped && (flags & (Tile::kMasked | Tile::kDirty)) == Tile::kMasked &&
           !job_.problem.mask.blocks.rows;
  }

  // The diagonal of a causal mask, in a third of the instructions that any mask takes.
  OA_DEVICE void HideOutsideBand(const QueryTile& tile, const Tile& keys, float (&scores)[kScores]) const {
    const KeyRange bands[2] = {tile.BandOf(job_, Row()), tile.BandOf(job_, Row() + 8)};
    uint32_t seen[Shape::kSpans][2];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kSpans; ++i) seen[i / 2][i % 2] = LaneBits(bands[i % 2], keys.first_key[i / 2]);
#pragma unroll
    for (int i = 0; i < Shape::kSpans; ++i) {
      HideKeys<kSpan / 8>(scores + i * kSpan / 2, [&](int half) { return seen[i][half]; });
    }
  }

  // The long way from scores to weights.
  OA_DEVICE void Weigh(unsigned item, uint32_t flags, RunningSoftmax& softmax, float (&scores)[kScores],
                       uint32_t (&weights)[kScores / 2]) {
    const QueryTile& tile = Item(item);
    const Tile& keys = shared_.key_tiles[tiles_ % kPlannedTiles];
    if (scoring_.adjusts) {
#pragma unroll
      for (int i = 0; i < Shape::kSpans; ++i) {
        scoring_.Adjust<T, kSpan / 8>(job_, tile, Row(), keys.first_key[i], scores + i * kSpan / 2);
      }
    }
    if (flags & Tile::kMasked) {
#pragma unroll
      for (int i = 0; i < Shape::kSpans; ++i) {
        HideKeys<kSpan / 8>(scores + i * kSpan / 2, [&](int half) {
          return LaneBits(
              VisibleBits</*kReaches=*/Shape::kGeneral>(job_, tile, Row() + 8 * half, keys.first_key[i], keys.live[i],
                                                        [&](int block_row) { return keys.listed[i][block_row]; }));
        });
      }
    }
    softmax.Update<kScores / 4>(scoring_, scores);
    by_polynomial_ = kHasPolynomial && polynomial_.Suits<kScores>(softmax);
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) weights[i] = Pack<T>(scores[2 * i], scores[2 * i + 1]);
  }

  OA_DEVICE void ClearValues(unsigned n) const {
    shared_.values.AwaitFull(n);
    ClearDeadValues<Shape::kKeys, Shape::kValueChannels>(
        shared_.key_tiles[n % kPlannedTiles].live, shared_.value_data[shared_.values.Slot(n)], kGroupBarrier + group_);
  }

  template <class Between>
  OA_DEVICE void MultiplyValues(unsigned n, uint32_t (&weights)[kScores / 2], float (&sums)[kSums], bool adds,
                                Between between) const {
    constexpr int kColumns = Min(Shape::kValueChannels, 128);
    const uint32_t values = Describe(
        shared_.value_data[shared_.values.Slot(n)] + FirstChannel() / kPanel * Shape::kPanelBytes, Shape::kPanelBytes);
    shared_.values.AwaitFull(n);
    Pin(weights);
    Pin(sums);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < Shape::kGroupChannels; channel += kColumns) {
        const int bytes = channel / kPanel * Shape::kPanelBytes + key * kPanelRowBytes;
        MultiplyRegisters<T, kColumns>(weights + key / 4, values + bytes / 16, sums + channel / 2, adds || key > 0);
      }
      between(key / 16);
    }
    CommitProducts();
  }

  OA_DEVICE void FinishValues(unsigned n, uint32_t (&weights)[kScores / 2], float (&sums)[kSums]) const {
    AwaitProducts<0>();
    Pin(weights);
    Pin(sums);
    shared_.values.Release(n);
    shared_.plans.Empty(n).Arrive();
  }

  const Job& job_;
  Shared<Shape>& shared_;
  const int group_;
  const FragmentScoring scoring_;
  const PolynomialCap polynomial_{scoring_};
  bool by_polynomial_ = false;  // the next tile is capped along with its exponentials
  unsigned tiles_ = 0;          // the number of the current key tile
};

}  // namespace oa::gpu::sm90
