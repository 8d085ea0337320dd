// Prefill on Hopper for heads of up to 80 channels, on a contiguous cache or none.
//
// With heads this small the exponentials cost as much as the products, and sequences are often so short that starting
// and ending a work item costs more than either. So there are no roles here, and no table of spans. A warpgroup owns 64
// rows, with Q in its registers, and needs so few that four share a multiprocessor: while one waits, the others
// compute. The warpgroups of a block share a ring of spans that TMA fills. A block plans a few work items at once, and
// the loads of each run behind the end of the one before.
#pragma once

#include "gpu/attention/nvidia/fragment_output.h"
#include "gpu/attention/sm90/small_heads_plan.h"
#include "gpu/common/ragged.h"

namespace oa::gpu::sm90 {

// On a multiprocessor, as the registers allow.
template <int kChannels>
inline constexpr int kResidentGroups = kChannels <= 64 ? 4 : 3;

// `kPlain` only leaves out code: it promises a positive gain, and no cap or bias.
template <class T, int kChannels, bool kPlain>
class SmallHeadWarp {
  static constexpr int kScores = kSpan / 2, kSums = kChannels / 2;
  static constexpr int kTailKeys = 16;  // a span with no more than these takes a quarter of the exponentials
  using Pair = VectorOf<T, 2>;
  using Scores = float[kScores];
  using Weights = uint32_t[kScores / 2];

 public:
  OA_DEVICE SmallHeadWarp(const SmallArguments& arguments, Plan& plan, int warp)
      : arguments_(arguments),
        job_(arguments.job),
        p_(job_.problem),
        plan_(plan),
        ring_(arguments, plan),
        warp_(warp),
        scoring_(kPlain ? FragmentScoring::Unadjusted(p_, /*capped=*/false) : FragmentScoring(p_)) {}

  OA_DEVICE void Run() {
    FetchQueries(plan_.items[0]);
    if (warp_ == 0) ring_.Fill(1);  // the first product can start sooner if it has the memory to itself
#pragma unroll 1
    for (int i = 0; i < arguments_.items_per_block; ++i) {
      item_ = plan_.items + i;
      const Item::Keys keys = item_->keys;
      const int first_key = Uniform(keys.first), end = Uniform(keys.end);
      softmax_ = {};
      has_sums_ = trusts_references_ = false;
#pragma unroll
      for (float& sum : sums_) sum = 0;
      if (first_key < end) {
        TakeQueries();
        VisitSpans(first_key, end, {Uniform(keys.clean.begin), Uniform(keys.clean.end)});
      } else {
        FetchQueries(item_[1]);
      }
      const RowTotals totals(softmax_, scoring_.unit);
      if (p_.value_bias) AddValueBias(totals);
      WriteRows<T, /*kWholeOutput=*/true>(job_, Tile(), Row(), totals, item_->faulty, sums_,
                                          [&](auto& words) { Own().memory.transposer.ToRows(words); });
      __syncwarp();
    }
  }

 private:
  // Of its two rows, a lane moves every fourth chunk.
  static constexpr int kPieces = CeilDiv(kChannels, 4 * kChunk);
  using Pieces = VectorOf<T, kChunk>[2][kPieces];

  OA_DEVICE const QueryTile& Tile() const { return item_->tile; }
  OA_DEVICE Plan::Warp& Own() const { return plan_.warps[warp_]; }
  OA_DEVICE int Row() const { return warp_ * 16 + FragmentRow(); }

  // From `address(row)`. A row that is not real repeats one that is, and there are zeros from `channels` on.
  template <class Address>
  OA_DEVICE void FetchPieces(const Item& item, int channels, Address address, Pieces& pieces) const {
    const int first = threadIdx.x % 4 * kChunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* from = address(item.tile.Row(job_, Min(Row() + 8 * half, item.real_rows - 1))) + first;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        pieces[half][i] = FetchChunk</*kWhole=*/true>(from + 4 * kChunk * i, channels - first - 4 * kChunk * i);
      }
    }
  }

  OA_DEVICE void FetchQueries(const Item& item) {
    const auto address = [&](const TileRow& row) {
      return static_cast<const T*>(item.queries) + int64_t{row.query} * static_cast<int>(p_.query.token_stride) +
             row.head * p_.head_size;
    };
    FetchPieces(item, item.loads.keys ? p_.head_size : 0, address, fetched_);
  }

  OA_DEVICE void TakeQueries() {
    if (const T* bias = static_cast<const T*>(p_.query_bias)) {
      Pieces biases;
      FetchPieces(*item_, p_.head_size, [&](const TileRow& row) { return bias + row.head * p_.head_size; }, biases);
#pragma unroll
      for (int i = 0; i < 8 * kPieces; ++i) {
        uint32_t& pair = fetched_[i % 2][i / 8].words[i / 2 % 4];
        pair = AddPairs<T>(pair, biases[i % 2][i / 8].words[i / 2 % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) Own().memory.transposer.ToFragments(fetched_[i % 2][i / 2].words);
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) queries_[i] = fetched_[i % 2][i / 8].words[i / 2 % 4];
  }

  // Weighted by the row's sum, which it is about to be divided by.
  OA_DEVICE void AddValueBias(const RowTotals& totals) {
    const T* biases = static_cast<const T*>(p_.value_bias) + Tile().kv_head * p_.value_head_size + FragmentColumn();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 8) {
      const Pair bias = channel < p_.value_head_size ? Pair::Load(biases + channel) : Pair{};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[channel / 2 + i] += totals.of[i / 2].sum * bias[i % 2];
    }
  }

  // Of each of the warp's rows, and of all its real ones together.
  OA_DEVICE void FindReaches() {
    const KeyRange seen = {Uniform(item_->seen.begin), Uniform(item_->seen.end)};
    reach_ = {warp_ * 16 < Uniform(item_->real_rows) ? seen : NoKeys(), seen};
    if (Uniform(item_->level)) {
      if (threadIdx.x % 32 < 16) Own().reaches[threadIdx.x % 32] = {seen, seen};
      return __syncwarp();
    }
    const QueryTile& tile = Tile();
    const TileRow row = tile.Row(job_, warp_ * 16 + threadIdx.x % 16);
    Reach reach = {NoKeys(), {0, kMaxLength}};
    if (row.real) reach = ReachOf(p_, tile.sequence, tile.entry, row.query);
    if (threadIdx.x % 32 < 16)
      Own().reaches[threadIdx.x % 32] = row.real ? reach : Reach{{0, kMaxLength}, {0, kMaxLength}};
    reach_ = {HullOverWarp(reach.some),
              {__reduce_max_sync(~0u, reach.all.begin), __reduce_min_sync(~0u, reach.all.end)}};
    __syncwarp();
  }

  OA_DEVICE void Refill() {
    if (warp_ == 0) ring_.Fill(arguments_.stages - arguments_.slack);
  }

  // Q K^T for a span is issued together with the product of the span before's weights and V. All bookkeeping is done
  // while some product runs.
  OA_DEVICE void VisitSpans(int first_key, int end, KeyRange clean) {
    Scores scores;
    Weights weights;
    keeps_bias_ = !kPlain && RelativeBias::MayServe(job_) && Bias().template Begin<T>(job_, Tile(), warp_ * 16);
    WhileFetchingBias(first_key, [&] {
      MultiplyKeys(stage_, scores);
      CommitProducts();
      Refill();
      FindReaches();
    });
    AwaitProducts<0>();
    for (int key = first_key;;) {
      Pin(scores);
      uint64_t live = kWholeSpan;
      if (OA_RARELY(key < clean.begin || key + kSpan > clean.end)) live = HideDeadKeys(stage_, key);
      Weigh(key, live, scores, weights);
      __syncwarp();  // or the assembler takes the loop for divergent
      const Stage previous = stage_;
      stage_ = ring_.After(stage_);
      key += kSpan;
      if (key == end) {
        MultiplyValues(previous, weights);
        FetchQueries(item_[1]);
        Refill();
        return FinishValues(previous, weights);
      }
      WhileFetchingBias(key, [&] {
        MultiplyKeys(stage_, scores);
        MultiplyValues(previous, weights);
      });
      Refill();
      FinishValues(previous, weights);
    }
  }

  OA_DEVICE RelativeBias& Bias() const { return Own().memory.bias; }

  template <class Work>
  OA_DEVICE void WhileFetchingBias(int first_key, Work work) {
    RelativeBias::Fetched<T> fetched;
    if (keeps_bias_) fetched = Bias().template Fetch<T>(first_key);
    work();
    if (keeps_bias_) Bias().Keep(fetched);
  }

  OA_DEVICE void MultiplyKeys(Stage stage, Scores& scores) {
    const uint32_t keys = Descriptor(ring_.Keys(stage), 16);
    plan_.full[stage.slot].Await(stage.use);
    Pin(queries_);
    BeginProducts();
    MultiplyRegistersByKeys<T, false>(queries_, keys, scores);
#pragma unroll
    for (int channel = 16; channel < kChannels; channel += 16) {
      const int bytes = channel / kPanel * kSpanPanelBytes + channel % kPanel * 2;
      MultiplyRegistersByKeys<T, true>(queries_ + channel / 4, keys + bytes / 16, scores);
    }
  }

  OA_DEVICE void MultiplyValues(Stage stage, Weights& weights) {
    const uint32_t values = Descriptor(ring_.Values(stage), kSpanPanelBytes);
    Pin(weights);
    Pin(sums_);
    BeginProducts();
#pragma unroll
    for (int key = 0; key < kSpan; key += 16) {
      MultiplyRegisters<T, kChannels>(weights + key / 4, values + key * kPanelRowBytes / 16, sums_);
    }
    CommitProducts();
  }

  OA_DEVICE void FinishValues(Stage stage, Weights& weights) {
    AwaitProducts<0>();
    Pin(weights);
    Pin(sums_);
    ring_.Release(stage);
  }

  // Returns the span's live keys. The values of the others, which may be NaN, become zeros.
  OA_DEVICE uint64_t HideDeadKeys(Stage stage, int first_key) const {
    uint64_t live = LiveKeys(job_, Tile(), first_key);
    if (p_.mask.keys && !job_.key_bits) live &= item_->unmasked[first_key / kSpan];
    if (__any_sync(~0u, (~live & RangeBits({0, p_.cache.rows + Tile().sequence.origin}, first_key)) != 0)) {
      ClearDeadValues<kSpan, kChannels>(&live, ring_.Values(stage), 1 + warp_ / 4);
      __syncwarp();
    }
    return live;
  }

  OA_DEVICE void Weigh(int first_key, uint64_t live, Scores& scores, Weights& weights) {
    if (first_key >= reach_.some.end || first_key + kSpan <= reach_.some.begin) return Put<0>(scores, weights);
    const bool whole = first_key >= reach_.all.begin && first_key + kSpan <= reach_.all.end;
    if (!whole && first_key + kTailKeys >= reach_.some.end)
      return WeighKeys<kTailKeys>(first_key, live, true, scores, weights);
    WeighKeys<kSpan>(first_key, live, !whole || __any_sync(~0u, live != kWholeSpan), scores, weights);
  }

  // Of the span's first keys; the others get no weight.
  template <int kKeys>
  OA_DEVICE void WeighKeys(int first_key, uint64_t live, bool masked, Scores& scores, Weights& weights) {
    if constexpr (!kPlain) {
      scoring_.Cap<T>(p_.scoring.Caps(), scores, 0, kKeys / 2);
      if (keeps_bias_) {
        Bias().template Add<kKeys / 8>(scoring_.factor, scores);
      } else if (scoring_.adjusts) {
        scoring_.Adjust<T, kKeys / 8>(job_, Tile(), Opaque(Row()), first_key, scores);
      }
    }
    if (masked) {
      const int row = Opaque(FragmentRow());
      uint64_t seen[2] = {live & RangeBits(Own().reaches[row].some, first_key),
                          live & RangeBits(Own().reaches[row + 8].some, first_key)};
      if (OA_RARELY(p_.mask.query_segments)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          seen[half] =
              ReachBits(job_, Tile(), warp_ * 16 + row + 8 * half, Own().reaches[row + 8 * half], first_key, live);
        }
      }
      HideKeys<kKeys / 8>(0, scores, [&](int half) { return seen[half]; });
    }
    const auto put = [&](int i, float even, float odd) { weights[i] = Pack<T>(even, odd); };
    if (kKeys == kSpan && trusts_references_ && softmax_.TryUpdate(scoring_, scores, put)) return;
    softmax_.Update<kKeys / 8>(scoring_, scores);
    if (has_sums_ && softmax_.Moved()) softmax_.Rescale(sums_);
    has_sums_ = true;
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
  Ring<kChannels> ring_;
  const int warp_;
  const FragmentScoring scoring_;
  const Item* item_;
  Stage stage_ = {};
  Reach reach_;
  Pieces fetched_;  // the next item's Q
  uint32_t queries_[kChannels / 4];
  float sums_[kSums];
  RunningSoftmax softmax_;
  bool has_sums_, trusts_references_, keeps_bias_;
};

template <class T, int kChannels, bool kPlain>
__global__ void __launch_bounds__(kResidentGroups<kChannels>* kWarpgroup, 1)
    SmallHeadAttention(const OA_GRID_CONSTANT SmallArguments arguments) {
  const Job& job = arguments.job;
  Plan& plan = *reinterpret_cast<Plan*>(SharedMemory());
  const int warp = Uniform(threadIdx.x / 32);
  if (threadIdx.x < kMaxRingStages) {
    plan.full[threadIdx.x].Init(1);
    plan.empty[threadIdx.x].Init(blockDim.x / 32);
    FenceForAsyncReads();
    if (threadIdx.x == 0) PrefetchMaps(arguments);
  }
  if (blockIdx.x < arguments.blocks) PrefetchFirstItem<T>(arguments, warp);
  AwaitPreviousKernel();
  if (OA_RARELY(blockIdx.x == arguments.blocks)) {
    if (warp == 0) PoisonTokensOfBadEntries<T>(job);
    return;
  }
#pragma unroll 1
  for (int i = warp; i <= arguments.items_per_block; i += blockDim.x / 32) {
    PlanItem<T>(job, blockIdx.x + int64_t{i} * arguments.blocks, plan.items[i]);
    __syncwarp();
  }
  __syncthreads();
  SmallHeadWarp<T, kChannels, kPlain>(arguments, plan, warp).Run();
}

// Items of equal length fill the GPU's `slots` a whole number of times. Others need more blocks, to even out.
inline int CountBlockItems(const Job& job, int64_t slots) {
  const AttentionProblem& p = job.problem;
  const bool even = !p.Ragged() && !p.mask.reaches && (!p.mask.causal || WidestBand(p, 0) < p.lengths.total / 4);
  const int64_t per_slot = CeilDiv(job.tiling.Items(), slots);
  if (even) return static_cast<int>(CeilDiv(per_slot, CeilDiv<int64_t>(per_slot, kMaxBlockItems)));
  return p.mask.causal && p.lengths.total > 512
             ? 1
             : static_cast<int>(Min<int64_t>(CeilDiv<int64_t>(per_slot, 3), kMaxBlockItems));
}

template <class T, int kChannels>
void LaunchSmallHeads(const Job& job, const Queue& queue) {
  constexpr int kStageBytes = Ring<kChannels>::kStageBytes;
  const int groups = job.tiling.rows / kGroupRows, fixed = Plan::Bytes(job.tiling.rows) + kSwizzleAlignment;
  const int share = queue.device.shared.per_multiprocessor / (kResidentGroups<kChannels> / groups) - kReservedPerBlock;
  const int stages = Min(Max((share - fixed) / kStageBytes, 3), kMaxRingStages);
  const Scoring& scoring = job.problem.scoring;
  const bool plain = scoring.gain > 0 && !scoring.Caps() && !scoring.bias.data;
  const int64_t slots = int64_t{queue.device.multiprocessors} * (kResidentGroups<kChannels> / groups);
  const int items_per_block = CountBlockItems(job, slots);
  const unsigned blocks = CeilDiv<int64_t>(job.tiling.Items(), items_per_block);
  const Grid grid = {blocks + job.LeavesStrayTokens(), groups * kWarpgroup,
                     static_cast<size_t>(fixed + stages * kStageBytes)};
  Launch(plain ? SmallHeadAttention<T, kChannels, true> : SmallHeadAttention<T, kChannels, false>, queue, grid,
         SmallArguments{MakeArguments(job), blocks, items_per_block, stages, stages > 4});
}

template <class T, int kChannels>
AttentionKernel SmallHeadKernel(int groups) {
  if (kResidentGroups<kChannels> % groups) groups = kResidentGroups<kChannels>;
  AttentionKernel kernel = {"sm90, small heads", LaunchSmallHeads<T, kChannels>, groups * kGroupRows,
                            kResidentGroups<kChannels> / groups};
  kernel.transforms_queries = false;
  kernel.adds_projection_bias = kernel.poisons_stray_tokens = true;
  return kernel;
}

// Heads are padded with zeros to the next size listed here, in registers and shared memory only.
template <class T>
AttentionKernel ChooseSmallHeads(int channels, int groups) {
  if (channels <= 32) return SmallHeadKernel<T, 32>(groups);
  if (channels <= 48) return SmallHeadKernel<T, 48>(groups);
  if (channels <= 64) return SmallHeadKernel<T, 64>(groups);
  return SmallHeadKernel<T, 80>(groups);
}

}  // namespace oa::gpu::sm90
