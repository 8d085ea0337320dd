// Attention on CDNA's matrix cores, for a cache of the data type whose rows move in whole chunks.
// A block is four waves of 16 rows each. It passes K and V through LDS a stage of keys at a time, and fetches the next
// stage into registers while it multiplies. Both products are transposed, K Q' and V' P', so a lane works on one row
// throughout: the softmax's state is two scalars, and the weights never leave their registers.
#pragma once

#include "gpu/attention/amd/mfma.h"
#include "gpu/attention/amd/shape.h"
#include "gpu/common/token_rows.h"

namespace oa::gpu::amd {

template <class T, int kChannels>
class MfmaBlock {
  using S = Shape<T, kChannels>;
  static constexpr int kKeyTiles = S::kStageKeys / kSide;
  static constexpr int kChannelTiles = kChannels / kSide;
  static constexpr int kStagesPerSpan = kSpan / S::kStageKeys;
  static constexpr int kRowChunks = kChannels / kChunk;
  static constexpr int kChunksPerThread = S::kStageKeys * kRowChunks / kThreads;
  // The weights use the top of float16's range, so that small ones are not subnormal.
  static constexpr float kWeightScale = std::is_same_v<T, Half> ? 0x1p15f : 1;
  static_assert(kWaveSize == kSide * kQuarters);

  using RawChunk = VectorOf<T, kChunk>;
  using Scores = float[kKeyTiles][kHeld];

  struct Fetched {
    RawChunk keys[kChunksPerThread];
    RawChunk values[kChunksPerThread];
  };

 public:
  OA_DEVICE MfmaBlock(const Job& job, const QueryTile& tile, typename S::Shared& shared)
      : job_(job), shared_(shared), tile_(tile) {}

  OA_DEVICE void Run() {
    LoadQueries();
    SpanRun run = SpansOf(Reread(job_), tile_);
    do {
      __syncthreads();
      Scanner<BlockSync>{Reread(job_), tile_, shared_.table, static_cast<int>(threadIdx.x), kThreads, {}}.Scan(run);
      VisitRound(run);
      run = run.NextRound();
    } while (run.count > 0);
    Finish();
  }

 private:
  OA_DEVICE void LoadQueries() {
    const Job& job = Reread(job_);
    const RowLanes lanes = {kRowChunks, static_cast<int>(threadIdx.x % kRowChunks)};
#pragma unroll 1
    for (int row = threadIdx.x / kRowChunks; row < kRows; row += kThreads / kRowChunks) {
      TransformQuery<T>(job, tile_, row, lanes, kChannels, [&](int channel, const Chunk& chunk) {
        StoreChunk(&shared_.queries[row][channel], kChunk, true, chunk);
      });
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChannelTiles; ++i) {
      query_[i] = Operand<T>::Load(&shared_.queries[index_][i * kSide + quarter_ * kHeld]);
    }
  }

  OA_DEVICE void VisitRound(const SpanRun& run) {
    const int stages = run.InRound() * kStagesPerSpan;
    Fetched fetched = {};
    // The first turn only fetches.
    for (int stage = -1, next; stage < stages; stage = next) {
      if (stage >= 0) Stage(fetched);
      for (next = stage + 1; next < stages && !LiveKeys(next);) ++next;
      if (next < stages) fetched = Fetch(next, run.FirstKey(next / kStagesPerSpan));
      if (stage >= 0 && index_ - column_ < tile_.rows) Attend(stage, run.FirstKey(stage / kStagesPerSpan));
    }
  }

  static OA_DEVICE int KeyInSpan(int stage) { return stage % kStagesPerSpan * S::kStageKeys; }

  OA_DEVICE uint64_t LiveKeys(int stage) const {
    return shared_.table.live[stage / kStagesPerSpan] >> KeyInSpan(stage) & kWholeSpan >> (kSpan - S::kStageKeys);
  }

  static OA_DEVICE int ChunkKey(int i) { return (threadIdx.x + i * kThreads) / kRowChunks; }
  static OA_DEVICE int ChunkChannel() { return threadIdx.x % kRowChunks * kChunk; }

  // Zeros for the keys that are not live, and for the channels that the heads lack.
  OA_DEVICE Fetched Fetch(int stage, int first_key) const {
    const AttentionProblem& p = Reread(job_).problem;
    Fetched fetched = {};
    const int channel = ChunkChannel();
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      if (!(LiveKeys(stage) >> ChunkKey(i) & 1)) continue;
      const int key = KeyInSpan(stage) + ChunkKey(i);
      const CacheSlot slot = shared_.table.Slot(p.cache, tile_, stage / kStagesPerSpan, first_key, key / kPageRun);
      const auto load = [&](const CacheView& cache) {
        const char* row = cache.Row(slot.block, tile_.kv_head, slot.row + key % kPageRun);
        return RawChunk::Load(reinterpret_cast<const T*>(row) + channel);
      };
      if (channel < p.head_size) fetched.keys[i] = load(p.cache.key);
      if (channel < p.value_head_size) fetched.values[i] = load(p.cache.value);
    }
    return fetched;
  }

  OA_DEVICE void Stage(const Fetched& fetched) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      fetched.keys[i].Store(&shared_.stage.keys[ChunkKey(i)][ChunkChannel()]);
      fetched.values[i].Store(&shared_.stage.values[ChunkKey(i)][ChunkChannel()]);
    }
    if constexpr (kFlushesSubnormals<T>) {
      bool found = false;
#pragma unroll
      for (const RawChunk& chunk : fetched.values) found |= HasSubnormal(chunk);
      shared_.subnormals[threadIdx.x / kWaveSize] = Ballot(found) != 0;
    }
    __syncthreads();
  }

  // A row that sees one key must give that key's value, however small. The slower float32 product keeps it.
  OA_DEVICE bool ValuesNeedFloat32() const {
    return kFlushesSubnormals<T> && __builtin_bit_cast(uint32_t, shared_.subnormals);
  }

  // scores[t][i] belongs to this key of the stage.
  OA_DEVICE int HeldKey(int t, int i) const { return t * kSide + quarter_ * kHeld + i; }

  OA_DEVICE void Attend(int stage, int first_key) {
    const AttentionProblem& p = Reread(job_).problem;
    Scores scores;
#pragma unroll
    for (int t = 0; t < kKeyTiles; ++t) {
      const T* key = &shared_.stage.keys[t * kSide + column_][quarter_ * kHeld];
      Sums sums = {};
#pragma unroll
      for (int i = 0; i < kChannelTiles; ++i) MultiplyAdd(Operand<T>::Load(key + i * kSide), query_[i], sums);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) scores[t][i] = sums[i] * p.scoring.gain;
    }
    Adjust(stage, first_key, scores);
    Exponentiate(scores);
    ValuesNeedFloat32() ? AddValues<float>(scores) : AddValues<T>(scores);
  }

  template <class Use>
  static OA_DEVICE void ForEach(Scores& scores, Use use) {
#pragma unroll
    for (int i = 0; i < kKeyTiles * kHeld; ++i) use(scores[i / kHeld][i % kHeld], i / kHeld, i % kHeld);
  }

  OA_DEVICE void Adjust(int stage, int first_key, Scores& scores) const {
    const Job& job = Reread(job_);
    const AttentionProblem& p = job.problem;
    const SpanTable& table = shared_.table;
    const int span = stage / kStagesPerSpan;
    const Scoring& scoring = p.scoring;
    if (scoring.Caps())
      ForEach(scores, [&](float& score, int, int) { score = Capped(scoring.cap, score, PreciseTanh{}); });
    if (!table.masked[span] && !scoring.bias.data) return;

    const TileRow row = tile_.Row(job, index_);
    const uint64_t in_span = VisibleBits(job, tile_, index_, first_key, table.live[span],
                                         [&](int block_row) { return table.listed[block_row][span]; });
    // Counted from this lane's first key, so that the shifts below are constants.
    const int own_key = KeyInSpan(stage) + HeldKey(0, 0);
    const uint64_t visible = row.real ? in_span >> own_key : 0;
    const AttentionProblem& again = Reread(job_).problem;
    const void* const biases = again.scoring.bias.data;
    const BiasRow bias = biases && visible ? tile_.Bias(again, row) : BiasRow{};
    ForEach(scores, [&](float& score, int t, int i) {
      if (!(visible >> (t * kSide + i) & 1)) {
        score = -INFINITY;
      } else if (biases) {
        score +=
            DeviceMath<T>::Read(biases, bias.At(again.columns, tile_.sequence, first_key + own_key + t * kSide + i));
      }
    });
  }

  // Turns scores into weights, relative to the row's largest score so far.
  OA_DEVICE void Exponentiate(Scores& scores) {
    float max = max_;
    ForEach(scores, [&](float score, int, int) { max = fmaxf(max, score); });
    max = MaxOverQuarters(max);
    const float decay = __expf(max_ - FiniteMax(max));
    max_ = max;
    sum_ *= decay;
#pragma unroll
    for (Sums& sums : output_) sums *= decay;
    ForEach(scores, [&](float& score, int, int) {
      score = __expf(score - FiniteMax(max));
      sum_ += score;
      score *= kWeightScale;
    });
  }

  // V' is read without a transposed copy. A lane loads 4 keys x 4 neighbouring channels, and gives one channel to each
  // of four products. So output_[4 * group + j][i] is channel 64 * group + 16 * quarter + 4 * i + j.
  template <class Product>
  OA_DEVICE void AddValues(const Scores& weights) {
#pragma unroll
    for (int t = 0; t < kKeyTiles; ++t) {
      const Operand<Product> packed = ToVector<Product>(weights[t]);
#pragma unroll
      for (int first = 0; first < kChannelTiles; first += kHeld) {
        Operand<T> rows[kHeld];
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          rows[i] = Operand<T>::Load(&shared_.stage.values[HeldKey(t, i)][first * kSide + column_ * kHeld]);
        }
#pragma unroll
        for (int j = 0; j < kHeld; ++j) MultiplyAdd(Gather<Product>(rows, j), packed, output_[first + j]);
      }
    }
  }

  OA_DEVICE void Finish() const {
    const Job& job = Reread(job_);
    const AttentionProblem& p = job.problem;
    const float sum = SumOverQuarters(sum_);
    const TileRow row = tile_.Row(job, index_);
    if (!row.exists) return;
    const Partials::Softmax softmax = FinalSoftmax(row, max_, sum, shared_.table.faulty);
    const bool whole = job.tiling.splits == 1;
    const int64_t partial = tile_.PartialIndex(job, row);
    const float factor = (whole ? Normaliser<T>(p, row.head, softmax) : 1) / kWeightScale;
    if (!whole && quarter_ == 0) job.partials.softmax[partial] = softmax;
#pragma unroll
    for (int held = 0; held < kChannelTiles * kHeld; held += kChunk) {
      const int group = held / kSide, channel = (group * kQuarters + quarter_) * kSide + held % kSide;
      if (channel >= p.value_head_size) continue;
      Chunk chunk;
#pragma unroll
      for (int c = 0; c < kChunk; ++c) {
        chunk.values[c] = (row.real ? output_[group * kHeld + c % kHeld][(held % kSide + c) / kHeld] : 0) * factor;
      }
      if (whole) {
        StoreChunk(tile_.template Output<T>(p, row) + channel, kChunk, job.whole_output, chunk);
      } else {
        StoreChunk(job.partials.values + partial * job.partials.width + channel, kChunk, true, chunk);
      }
    }
  }

  const int column_ = threadIdx.x % kSide;
  const int quarter_ = threadIdx.x / kSide % kQuarters;
  const int index_ = threadIdx.x / kWaveSize * kSide + column_;  // of this lane's row, in the tile
  const Job& job_;
  typename S::Shared& shared_;
  const QueryTile& tile_;
  Operand<T> query_[kChannelTiles];
  Sums output_[kChannelTiles] = {};
  float max_ = -INFINITY;
  float sum_ = 0;  // of this lane's keys
};

}  // namespace oa::gpu::amd
