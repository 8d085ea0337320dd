// A warp of the kernel for small heads, which owns 16 rows of each of its block's work items.
#pragma once

#include "gpu/attention/nvidia/fragment_output.h"
#include "gpu/attention/sm90/small_heads_ring.h"

namespace oa::gpu::sm90 {

template <class T, int kChannels, Variant kVariant>
class SmallHeadWarp {
  static constexpr int kScores = kSpan / 2, kSums = kChannels / 2;
  static constexpr int kTailKeys = 16;  // a span with no more than these takes a quarter of the exponentials
  static constexpr bool kGeneral = kVariant == kAnyOptions, kRelative = kVariant == kRelativeBiasOnly;
  using Pair = VectorOf<T, 2>;
  using Scores = float[kScores];
  using Weights = uint32_t[kScores / 2];

 public:
  OA_DEVICE SmallHeadWarp(const SmallArguments& arguments, Plan& plan, Items items, int warp)
      : arguments_(arguments),
        job_(arguments.job),
        p_(job_.problem),
        plan_(plan),
        items_(items),
        ring_(arguments, plan, items_),
        warp_(warp),
        scoring_(kGeneral ? FragmentScoring(p_) : FragmentScoring::Unadjusted(p_, /*capped=*/false, kRelative)) {}

  // The spans of all items form one stream. The product of a span's weights and V is issued together with Q K^T for the
  // next span, and the bookkeeping is done while they run.
  OA_DEVICE void Run() {
    if (items_.Done()) return;
    FetchQueries();
    if (warp_ == 0) ring_.Fill(1);  // the first product can start sooner if it has the memory to itself
    Scores scores;
    Weights weights;
    if constexpr (kRelative) Bias().Keep(FetchBias(), arguments_.per_gain);
    TakeItem();
    Score(scores, weights, [&] { FetchQueries(), BeginItem(); });
    for (;;) {
      Clear();
      for (;;) {
        Weigh(scores, weights);
        MultiplyValues(weights);
        stage_ = ring_.After(stage_);
        key_ += kSpan;
        if (key_ == end_) break;
        Score(scores, weights, [] {});
      }
      const Item& ended = *item_;
      const bool last = items_.Done();
      if (last) {
        FinishValues(weights);
      } else {
        TakeItem();
        Score(scores, weights, [&] { BeginItem(); });
      }
      Write(ended);
      if (last) return;
      FetchQueries();
    }
  }

 private:
  OA_DEVICE const QueryTile& Tile() const { return item_->tile; }
  OA_DEVICE WarpMemory<kChannels>& Own() const { return reinterpret_cast<WarpMemory<kChannels>*>(&plan_ + 1)[warp_]; }
  OA_DEVICE RelativeBias& Bias() const { return Own().bias; }
  OA_DEVICE int Row() const { return warp_ * 16 + FragmentRow(); }

  // Of the next item, if there is one. A row that is not real repeats one that is.
  OA_DEVICE void FetchQueries() {
    if (items_.Done()) return;
    const Item& item = plan_.items[items_.Front()];
    const int real_rows = item.real_rows, first = item.tile.first_row;
    Own().rows.Fetch(real_rows > 0 ? p_.head_size : 0, [&, queries = item.queries](int row) {
      return queries + arguments_.query_steps.Offset(first + Min(warp_ * 16 + row, real_rows - 1), job_.tiling.by_pack);
    });
  }

  // What the first products of the next item need.
  OA_DEVICE void TakeItem() {
    item_ = plan_.items + items_.Front();
    items_.Pop();
    const Item::Keys keys = item_->keys;
    Own().rows.Take(queries_);
    if (p_.query_bias) AddQueryBias();
    key_ = Uniform(keys.first), end_ = Uniform(keys.end);
  }

  OA_DEVICE void AddQueryBias() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = Tile().Row(job_, Row() + 8 * half).head;
      const T* biases = static_cast<const T*>(p_.query_bias) + head * p_.head_size + FragmentColumn();
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 8) {
        const Pair bias = channel < p_.head_size ? Pair::Load(biases + channel) : Pair{};
        queries_[channel / 4 + half] = AddPairs<T>(queries_[channel / 4 + half], bias.words[0]);
      }
    }
  }

  OA_DEVICE void Clear() {
    softmax_ = {};
    trusts_references_ = false;
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  OA_DEVICE void Write(const Item& item) {
    const QueryTile& tile = item.tile;
    const RowTotals totals(softmax_, scoring_.unit);
    if (p_.value_bias) AddValueBias(tile, totals);
    FinishRows<T>(job_, tile, Row(), totals, item.faulty, sums_, 0, [&](const auto&, const auto& factors) {
      Own().rows.Send(
          tile.rows - warp_ * 16, p_.value_head_size,
          [&](int i) { return Pack<T>(sums_[2 * i] * factors[i % 2], sums_[2 * i + 1] * factors[i % 2]); },
          [&, outputs = item.outputs, first = tile.first_row + warp_ * 16](int row) {
            return outputs + arguments_.output_steps.Offset(first + row, job_.tiling.by_pack);
          });
    });
    __syncwarp();
  }

  // Weighted by the row's sum, which it is about to be divided by.
  OA_DEVICE void AddValueBias(const QueryTile& tile, const RowTotals& totals) {
    const T* biases = static_cast<const T*>(p_.value_bias) + tile.kv_head * p_.value_head_size + FragmentColumn();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 8) {
      const Pair bias = channel < p_.value_head_size ? Pair::Load(biases + channel) : Pair{};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[channel / 2 + i] += totals.of[i / 2].sum * bias[i % 2];
    }
  }

  // Notes the Reach of each of the warp's rows, and returns that of all its real ones together.
  OA_DEVICE Reach FindReaches() const {
    const int lane = threadIdx.x % 32;
    const KeyRange seen = item_->seen;
    if (Uniform(item_->level)) {
      if (lane < 16) Own().reaches[lane] = {seen, seen};
      return {warp_ * 16 < item_->real_rows ? seen : NoKeys(), seen};
    }
    const QueryTile& tile = Tile();
    const TileRow row = tile.Row(job_, warp_ * 16 + lane % 16);
    Reach reach = {NoKeys(), {0, kMaxLength}};
    if (row.real) reach = ReachOf(p_, tile.sequence, tile.entry, row.query);
    if (lane < 16) Own().reaches[lane] = {row.real ? reach.some : reach.all, reach.all};
    return {HullOverWarp(reach.some), {__reduce_max_sync(~0u, reach.all.begin), __reduce_min_sync(~0u, reach.all.end)}};
  }

  OA_DEVICE void BeginItem() {
    const Reach reach = FindReaches();
    __syncwarp();
    some_ = Uniform(reach.some);
    const KeyRange plain = Overlap(Overlap(reach.some, reach.all), item_->keys.clean);
    plain_ = Uniform(kRelative && item_->scattered ? NoKeys() : plain);
  }

  OA_DEVICE void Refill() {
    if (warp_ == 0) ring_.Fill(arguments_.stages - arguments_.slack);
  }

  // Of the span after the current one.
  OA_DEVICE RelativeBias::Fetched<T> FetchBias() {
    int key = key_ + kSpan;
    if (OA_RARELY(key >= end_ && !items_.Done())) {
      const Item& next = plan_.items[items_.Front()];
      Bias().template Begin<T>(job_, next.tile, warp_ * 16);
      key = Uniform(next.keys.first);
    }
    return Bias().template Fetch<T>(key);
  }

  // Computes Q K^T for the current span, and finishes the product with V before it.
  template <class Meanwhile>
  OA_DEVICE void Score(Scores& scores, Weights& weights, Meanwhile meanwhile) {
    RelativeBias::Fetched<T> bias;
    if constexpr (kRelative) {
      bias = FetchBias();
      Bias().Start(scores);
    }
    MultiplyKeys(scores);
    Refill();
    meanwhile();
    if constexpr (kRelative) Bias().Keep(bias, arguments_.per_gain);
    FinishValues(weights);
    Pin(scores);
    ring_.Release(stage_);
  }

  OA_DEVICE void MultiplyKeys(Scores& scores) {
    const uint32_t keys = Descriptor(ring_.Keys(stage_), 16);
    plan_.full[stage_.slot].Await(stage_.use);
    Pin(queries_);
    if constexpr (kRelative) Pin(scores);
    BeginProducts();
    MultiplyRegistersByKeys<T, kRelative>(queries_, keys, scores);
#pragma unroll
    for (int channel = 16; channel < kChannels; channel += 16) {
      const int bytes = channel / kPanel * kSpanPanelBytes + channel % kPanel * 2;
      MultiplyRegistersByKeys<T, true>(queries_ + channel / 4, keys + bytes / 16, scores);
    }
    CommitProducts();
  }

  OA_DEVICE void MultiplyValues(Weights& weights) {
    const uint32_t values = Descriptor(ring_.Values(stage_), kSpanPanelBytes);
    Pin(weights);
    Pin(sums_);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < kSpan; key += 16) {
      MultiplyRegisters<T, kChannels>(weights + key / 4, values + key * kPanelRowBytes / 16, sums_);
    }
    CommitProducts();
  }

  OA_DEVICE void FinishValues(Weights& weights) {
    AwaitProducts<0>();
    Pin(weights);
    Pin(sums_);
  }

  // Returns the span's live keys. The values of the others, which may be NaN, become zeros.
  OA_DEVICE uint64_t HideDeadKeys() const {
    uint64_t live = LiveKeys(job_, Tile(), key_);
    if (p_.mask.keys && !job_.key_bits) live &= item_->unmasked[key_ / kSpan];
    if (__any_sync(~0u, (~live & RangeBits({0, p_.cache.rows + Tile().sequence.origin}, key_)) != 0)) {
      ClearDeadValues<kSpan, kChannels>(&live, ring_.Values(stage_), 1 + warp_ / 4);
      __syncwarp();
    }
    return live;
  }

  OA_DEVICE void Weigh(Scores& scores, Weights& weights) {
    const bool masked = !Covers(plain_);
    uint32_t live = ~0u;
    if (masked) {
      if (OA_RARELY(!Covers(Uniform(item_->keys.clean)))) live = (LaneBits(HideDeadKeys()) & 0xffff) * 0x10001;
      if (OA_RARELY(p_.mask.query_segments && __any_sync(~0u, Own().reaches[threadIdx.x % 16].HasGaps()))) {
        live &= SeenThroughGaps();
      }
      if (kRelative && OA_RARELY(Uniform(item_->scattered))) {
        RelativeBias::AddScattered<T>(job_, Tile(), Opaque(Row()), key_, arguments_.per_gain, scores);
      }
    }
    if (masked && (key_ >= some_.end || key_ + kSpan <= some_.begin)) {
      Put<0>(scores, weights);
    } else if (masked && key_ + kTailKeys >= some_.end) {
      WeighKeys<kTailKeys>(live, true, scores, weights);
    } else {
      WeighKeys<kSpan>(live, masked, scores, weights);
    }
    __syncwarp();  // or the assembler takes the loop for divergent
  }

  OA_DEVICE bool Covers(KeyRange keys) const { return key_ >= keys.begin && key_ + kSpan <= keys.end; }

  // LaneBits of the upper row and, in the high half, of the lower one, where a segment's keys are not all neighbours.
  OA_DEVICE uint32_t SeenThroughGaps() const {
    uint32_t seen = 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int row = Opaque(FragmentRow()) + 8 * half;
      const uint64_t keys = ReachBits(job_, Tile(), warp_ * 16 + row, Own().reaches[row], key_, kWholeSpan);
      seen = seen >> 16 | LaneBits(keys) << 16;
      __syncwarp();
    }
    return seen;
  }

  // Of the span's first keys; the others get no weight. `live` is as SeenThroughGaps.
  template <int kKeys>
  OA_DEVICE void WeighKeys(uint32_t live, bool masked, Scores& scores, Weights& weights) {
    if constexpr (kGeneral) {
      scoring_.Cap<T>(p_.scoring.Caps(), scores, 0, kKeys / 2);
      if (scoring_.adjusts) scoring_.Adjust<T, kKeys / 8>(job_, Tile(), Opaque(Row()), key_, scores);
    }
    if (masked) {
      const int row = Opaque(FragmentRow());
      const uint32_t seen[2] = {LaneBits(Own().reaches[row].some, key_), LaneBits(Own().reaches[row + 8].some, key_)};
      HideKeys<kKeys / 8>(scores, [&](int half) { return live >> 16 * half & seen[half]; });
    }
    const auto put = [&](int i, float even, float odd) { weights[i] = Pack<T>(even, odd); };
    if (kKeys == kSpan && trusts_references_ && softmax_.TryUpdate(scoring_, scores, put)) return;
    softmax_.Update<kKeys / 8>(scoring_, scores);
    if (softmax_.Moved()) softmax_.Rescale(sums_);
    trusts_references_ = softmax_.HasModerateReferences(scoring_);
    Put<kKeys>(scores, weights);
  }

  template <int kKeys>
  static OA_DEVICE void Put(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) weights[i] = i < kKeys / 4 ? Pack<T>(scores[2 * i], scores[2 * i + 1]) : 0;
  }

  const SmallArguments& arguments_;
  const Job& job_;
  const AttentionProblem& p_;
  Plan& plan_;
  Items items_;  // after the current one
  Ring<kChannels> ring_;
  const int warp_;
  const FragmentScoring scoring_;
  const Item* item_;
  Stage stage_ = {};
  int key_ = 0, end_ = 0;
  KeyRange some_;   // the keys that some row of the warp may see
  KeyRange plain_;  // live keys that all its rows see
  uint32_t queries_[kChannels / 4];
  float sums_[kSums];
  RunningSoftmax softmax_;
  bool trusts_references_;
};

}  // namespace oa::gpu::sm90
