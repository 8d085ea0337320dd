// A thread block of attention with mma.sync, for Turing and later, and for decoding on Hopper too.
// Four warps share a ring of K and V stages that cp.async fills, with zeros for keys that are not live.
// A prefill block gives each warp its own rows. A decode block has as few as 16 rows: a group's query heads
// and a few tokens, so that the cache, whose bandwidth is the limit, is read once. Its warps divide the keys instead.
#pragma once

#include "gpu/attention/nvidia/fragment_output.h"
#include "gpu/attention/sm80/append.h"
#include "gpu/attention/sm80/products.h"
#include "gpu/attention/sm80/stage_loader.h"
#include "gpu/attention/sm80/warp_results.h"
#include "gpu/common/token_rows.h"

namespace oa::gpu::sm80 {

struct Arguments {
  Job job;
  int row_warps;
  int stages;
};

template <class Shape>
class Block {
  using T = typename Shape::Data;
  using Math = Products<T, Shape::kStorage>;
  static constexpr bool kQuantised = Shape::kQuantised;
  static constexpr int kRowTiles = Shape::kRowTiles, kStepKeys = Shape::kStepKeys, kStageKeys = Shape::kStageKeys;
  static constexpr int kSums = Shape::kValueChannels / 2;
  // Only a quantised cache leaves a warp short of time. With int4, Stream saves 15% (H200).
  static constexpr bool kStreams = kQuantised && kStageKeys == kSpan;

 public:
  // Reads no memory, not even `tile`, so it can run before the previous kernel ends.
  OA_DEVICE Block(const Arguments& arguments, const QueryTile& tile, int kv_head, int first_channel)
      : job_(arguments.job),
        p_(job_.problem),
        tile_(tile),
        first_channel_(first_channel),
        row_warps_(Shape::kPrefill ? kWarps : arguments.row_warps),
        stages_(Shape::kPrefill ? 2 : arguments.stages),
        queries_(SharedMemory() + kTileBytes + SpanTable::Bytes(p_)),
        ring_(AlignShared(queries_ + Shape::Rows(row_warps_) * Shape::kQueryPitch, kRingAlignment)),
        loader_(job_, kv_head, warp_, first_channel, ring_) {}

  OA_DEVICE void Run() {
    const bool copies_queries = !kQuantised && !job_.TransformsQueries();
    if (copies_queries) CopyQueries();
    if (!Shape::kPrefill && job_.appends) Append<Shape>(job_, tile_, warp_);
    const float key_scale = kQuantised ? LargestKeyScale() : 1;
    // Before any keys are asked for: a load that queues behind those takes several microseconds.
    if (!copies_queries) TransformQueries(key_scale);
    if (kQuantised && AnyLacksPosition(p_, tile_.sequence, tile_.entry, kThreads)) table_.faulty = 1;
    if constexpr (!Shape::kPrefill) softmax_[0].IgnoreRowsFrom(tile_.rows - FirstRow());
    const FragmentScoring scoring(p_, kQuantised ? key_scale * CodeUnit(p_.cache.type) : 1);
    const Scanner<BlockSync> scanner = {job_, tile_, table_, static_cast<int>(threadIdx.x), kThreads, {}};

    SpanRun run = SpansOf(job_, tile_);
    bool has_queries = !copies_queries;
    for (bool first = true; first || run.count > 0; first = false, run = run.NextRound()) {
      scanner.Scan(run);
      Parts consuming = {table_.LiveSpans(run.InRound())}, loading = consuming;
      // Loading runs `stages_` - 1 parts ahead, so the first turns only load.
      int load_slot = 0, slot = 0;
      const bool streams = kStreams && row_warps_ == 1 && job_.cache_alignment == 16 && !scoring.adjusts;
      const uint64_t unmasked = kStreams ? table_.UnmaskedSpans(streams ? run.InRound() : 0) : 0;
#pragma unroll 1
      for (int lead = stages_ - 1; consuming.spans;) {
        if (kStreams && lead == 0) Stream(run, unmasked, consuming, loading, slot, load_slot, scoring);
        if (lead == 0) AwaitOldestStage();
        if (loading.spans) {
          loader_.Load(tile_, table_, loading.Span(), run.FirstKey(loading.Span()), loading.first_key,
                       load_slot * Shape::kStageBytes);
          loading.Next();
        }
        CommitCopies();
        load_slot = load_slot + 1 < stages_ ? load_slot + 1 : 0;
        if (lead == 0) {
          Consume(run, consuming, slot * Shape::kStageBytes, scoring);
          consuming.Next();
          slot = slot + 1 < stages_ ? slot + 1 : 0;
        } else if (--lead == 0 && !has_queries) {
          AwaitOwnCopies();
          __syncthreads();
          has_queries = true;
        }
      }
      CommitCopies();
      AwaitCopies<0>();
      __syncthreads();
    }
    Finish(scoring);
  }

 private:
  OA_DEVICE int RowWarp() const { return warp_ & (row_warps_ - 1); }
  OA_DEVICE int KeyWarp() const { return Shape::kPrefill ? 0 : warp_ >> (row_warps_ / 2); }
  OA_DEVICE int KeyWarps() const { return Min(kWarps >> (row_warps_ / 2), kStageKeys / kStepKeys); }
  // In a decode step one warp is enough to scan, to append or to fetch Q, so each job starts with another warp.
  static OA_DEVICE int QueryThread() { return (threadIdx.x + 3 * 32) % kThreads; }
  // The other rows hold leftovers. Rows never mix, so what becomes of those is dropped.
  OA_DEVICE int RowsToLoad() const { return RoundUp(tile_.rows, 4); }
  OA_DEVICE int FirstRow() const { return RowWarp() * kRowTiles * 16; }

  // Walks the live spans of a round, a stage's worth of keys at a time.
  struct Parts {
    uint64_t spans;
    int first_key = 0;  // within the span

    OA_DEVICE int Span() const { return __ffsll(spans) - 1; }
    OA_DEVICE void Next() {
      first_key = (first_key + kStageKeys) % kSpan;
      if (kStageKeys == kSpan || first_key == 0) spans &= spans - 1, first_key = 0;
    }
  };

  OA_DEVICE void AwaitOwnCopies() const {
    static_assert(kMaxStages == 4);
    if (stages_ == 4) {
      AwaitCopies<2>();
    } else if (stages_ == 3) {
      AwaitCopies<1>();
    } else {
      AwaitCopies<0>();
    }
  }

  OA_DEVICE void AwaitOldestStage() const {
    AwaitOwnCopies();
    // With all four dividing the keys, each warp reads just the rows that it loaded.
    if (KeyWarps() == kWarps) return __syncwarp();
    __syncthreads();
  }

  OA_DEVICE void CopyQueries() const {
    constexpr unsigned kPieces = Shape::kKeyChannels * sizeof(T) / 16;
#pragma unroll 1
    for (unsigned i = QueryThread(); i < RowsToLoad() * kPieces; i += kThreads) {
      const int byte = i % kPieces * 16;
      const TileRow row = tile_.Row(job_, i / kPieces);
      CopyPadded(queries_ + i / kPieces * Shape::kQueryPitch + byte,
                 reinterpret_cast<const char*>(tile_.template Query<T>(p_, row)) + byte,
                 row.real ? p_.head_size * static_cast<int>(sizeof(T)) - byte : 0, job_.query_alignment);
    }
  }

  // Q takes the scales of K's channels, relative to the largest so that it keeps its range.
  OA_DEVICE void TransformQueries(float key_scale) const {
    constexpr int kLanes = LanesPerRow(Shape::kKeyChannels);
#pragma unroll 1
    for (int row = QueryThread() / kLanes; row < RowsToLoad(); row += kThreads / kLanes) {
      T* to = reinterpret_cast<T*>(queries_ + row * Shape::kQueryPitch);
      const RowLanes lanes = {kLanes, static_cast<int>(threadIdx.x % kLanes)};
      TransformQuery<T>(job_, tile_, row, lanes, Shape::kKeyChannels, [&](int first, const Chunk& chunk) {
        if constexpr (kQuantised) {
#pragma unroll
          for (int i = 0; i < kChunk; ++i) {
            const float scale = p_.cache.key_scale.At(tile_.kv_head, Min(first + i, p_.head_size - 1));
            const float relative = scale == key_scale ? 1 : __fdividef(scale, key_scale);
            to[Math::QueryPosition(first + i)] = FromFloat<T>(chunk.values[i] * relative);
          }
        } else {
          StoreChunk(to + first, kChunk, true, chunk);
        }
      });
    }
  }

  // NaN if a scale is not a positive number.
  OA_DEVICE float LargestKeyScale() const {
    float largest = 0;
    const auto bad = [](float scale) { return !(scale > 0 && scale < INFINITY); };
    bool any_bad = false;
#pragma unroll
    for (int first = 0; first < Shape::kKeyChannels; first += 32) {
      const float scale = p_.cache.key_scale.At(tile_.kv_head, Min(first + lane_, p_.head_size - 1));
      largest = fmaxf(largest, scale);
      any_bad |= bad(scale) | bad(p_.cache.value_scale.At(tile_.kv_head, Min(first + lane_, p_.value_head_size - 1)));
    }
    return __any_sync(~0u, any_bad) ? NAN : MaxOverLanes(largest, 32);
  }

  // The turns of Run's loop whose spans follow each other with nothing hidden, without its bookkeeping.
  OA_DEVICE void Stream(const SpanRun& run, uint64_t unmasked, Parts& consuming, Parts& loading, int& slot,
                        int& load_slot, const FragmentScoring& scoring) {
    const int lead = stages_ - 1;
    int span = consuming.Span();
    const int end = span + __clzll(__brevll(~(unmasked >> span))) - lead;
    if (span >= end) return;
#pragma unroll 1
    do {
      const CacheSlot from = table_.Slot(p_.cache, tile_, span + lead, run.FirstKey(span + lead), warp_);
      AwaitOwnCopies();
      __syncwarp();
      loader_.LoadLive(from, load_slot * Shape::kStageBytes);
      CommitCopies();
      Step(slot * Shape::kStageBytes, warp_ * kStepKeys, scoring, [&](auto& scores) {
        if (OA_RARELY(!TryWeigh(scoring, scores))) Update(scoring, scores);
      });
      load_slot = slot;
      slot = slot < lead ? slot + 1 : 0;
    } while (++span < end);
    consuming.spans &= kWholeSpan << end;
    loading.spans &= kWholeSpan << end << lead;
  }

  template <class Weigher>
  OA_DEVICE void Step(int stage, int key, const FragmentScoring& scoring, Weigher weigh) {
    float scores[kRowTiles][kStepKeys / 2] = {};
    Math::template QueryTimesKeys<Shape::kKeyChannels, kStepKeys, Shape::kQueryPitch, Shape::kKeyPitch>(
        own_queries_, own_keys_ + stage + key * Shape::kKeyPitch, scores);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) scoring.Cap<T>(p_.scoring.Caps(), scores[m]);
    weigh(scores);
    Math::template WeightsTimesValues<Shape::kValueChannels, kStepKeys, Shape::kValuePitch>(
        scores, own_values_ + stage + key * Shape::kValuePitch, sums_);
  }

  OA_DEVICE void Consume(const SpanRun& run, const Parts& part, int stage, const FragmentScoring& scoring) {
    const int span = part.Span();
    const bool masked = table_.masked[span];
#pragma unroll 1
    for (int key = KeyWarp() * kStepKeys; key < kStageKeys; key += KeyWarps() * kStepKeys) {
      Step(stage, key, scoring, [&](auto& scores) {
        if (masked || scoring.adjusts || !TryWeigh(scoring, scores)) {
          Weigh(run, Opaque(span), part.first_key + key, masked, scoring, scores);
        }
      });
    }
  }

  // A prefill block has no registers to keep the products while it tries.
  OA_DEVICE bool TryWeigh(const FragmentScoring& scoring, float (&scores)[kRowTiles][kStepKeys / 2]) {
    if (Shape::kPrefill) return false;
    float weights[kStepKeys / 2];
    const auto put = [&](int i, float even, float odd) { weights[2 * i] = even, weights[2 * i + 1] = odd; };
    if (!softmax_[0].TryUpdate(scoring, scores[0], put)) return false;
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) scores[0][i] = weights[i];
    return true;
  }

  // The scores are those of the keys from `offset` on in the span.
  OA_DEVICE void Weigh(const SpanRun& run, int span, int offset, bool masked, const FragmentScoring& scoring,
                       float (&scores)[kRowTiles][kStepKeys / 2]) {
    if (scoring.adjusts) {
      const int row = Opaque(FirstRow() + FragmentRow());
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        scoring.Adjust<T, kStepKeys / 8>(job_, tile_, row + 16 * m, run.FirstKey(span) + offset, scores[m]);
      }
    }
    if (masked) {
      const int row = Opaque(FirstRow() + FragmentRow());
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        HideKeys<kStepKeys / 8>(scores[m], [&](int half) {
          return LaneBits(VisibleBits(job_, tile_, row + 16 * m + 8 * half, run.FirstKey(span), table_.live[span],
                                      [&](int block_row) { return table_.listed[block_row][span]; }) >>
                          offset);
        });
      }
    }
    Update(scoring, scores);
  }

  OA_DEVICE void Update(const FragmentScoring& scoring, float (&scores)[kRowTiles][kStepKeys / 2]) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) softmax_[m].template Update<kStepKeys / 8>(scoring, scores[m]);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (softmax_[m].Moved()) softmax_[m].Rescale(sums_[m]);
    }
  }

  OA_DEVICE void Finish(const FragmentScoring& scoring) {
    const bool faulty = table_.faulty || tile_.sequence.fault != SequenceFault::kNone;
    if constexpr (Shape::kPrefill) {
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        WriteRows<T>(job_, tile_, FirstRow() + 16 * m + FragmentRow(), {softmax_[m], scoring.unit}, faulty, sums_[m],
                     [](auto& words) { TransposeInQuad(words); });
      }
    } else {
      const WarpResults<Shape> results = {reinterpret_cast<float*>(ring_), Shape::Rows(row_warps_)};
      if (KeyWarp() < KeyWarps()) results.Post(KeyWarp(), FirstRow(), tile_.rows, softmax_[0], scoring.unit, sums_[0]);
      __syncthreads();
      results.Join(job_, tile_, KeyWarps(), first_channel_, faulty);
      __syncwarp();
      if (job_.tiling.clustered) results.MergeCluster(job_, tile_);
    }
  }

  const Job& job_;
  const AttentionProblem& p_;
  const QueryTile& tile_;
  SpanTable& table_ = *reinterpret_cast<SpanTable*>(SharedMemory() + kTileBytes);
  // The shuffle tells the compiler that a warp takes one branch.
  const int warp_ = __shfl_sync(~0u, threadIdx.x / 32, 0), lane_ = threadIdx.x % 32;
  const int first_channel_, row_warps_, stages_;
  char* const queries_;
  char* const ring_;
  const StageLoader<Shape> loader_;
  // Where this lane starts to read, in the first stage.
  const uint32_t own_queries_ =
      Kept(SharedAddress(queries_) + FirstRow() * Shape::kQueryPitch + Math::QueryOffset(Shape::kQueryPitch));
  const uint32_t own_keys_ = Kept(SharedAddress(ring_) + Math::KeyOffset(Shape::kKeyPitch));
  const uint32_t own_values_ = Kept(SharedAddress(ring_) + Shape::kKeyBytes + Math::ValueOffset(Shape::kValuePitch));
  RunningSoftmax softmax_[kRowTiles];
  float sums_[kRowTiles][kSums] = {};
};

}  // namespace oa::gpu::sm80
