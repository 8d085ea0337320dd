// Attention in plain float32 arithmetic, for every type, size and option, qk_output included.
// A block owns 16 rows, with 16 lanes to a row. It takes a span of keys at a time, and passes K and V through shared
// memory 64 channels at a time. A lane computes the scores of every 16th key, then sums every 16th channel.
#include "gpu/common/spans.h"
#include "gpu/common/token_rows.h"

namespace oa::gpu {
namespace {

constexpr int kRows = 16;
constexpr int kLanes = 16;
constexpr int kThreads = kRows * kLanes;
constexpr int kSlab = 64;                 // channels
constexpr int kPerLane = kSpan / kLanes;  // keys of a span, and channels of a slab
constexpr int kPitch = kSlab + 4;         // spreads the rows over the banks
static_assert(kSlab == kSpan);

struct Shared {
  alignas(16) float slab[kSpan][kPitch];
  float weights[kRows][kPitch];
  SpanTable table;
  QueryTile tile;                // here, because AMD's scalar registers are needed for the job
  alignas(16) float queries[1];  // [kRows][QueryPitch]
};

static_assert(sizeof(Shared) + sizeof(float) * kRows * (kMaxHeadSize + 4) <= 64 << 10, "AMD's LDS must hold a block");

OA_SHARED int QueryPitch(const AttentionProblem& p) { return RoundUp(p.head_size, kSlab) + 4; }

template <class T>
class PortableBlock {
 public:
  OA_DEVICE PortableBlock(const Job& job, const QueryTile& tile)
      : job_(job), tile_(tile), row_(tile.Row(job, index_)) {}

  OA_DEVICE void Run() {
    const Job& job = Reread(job_);
    const AttentionProblem& p = job.problem;
    if (threadIdx.x == 0) shared_.table.faulty = tile_.sequence.fault != SequenceFault::kNone;
    float* query = shared_.queries + index_ * QueryPitch(p);
    TransformQuery<T>(job, tile_, index_, {kLanes, lane_}, RoundUp(p.head_size, kSlab),
                      [&](int channel, const Chunk& chunk) { StoreChunk(query + channel, kChunk, true, chunk); });
    __syncthreads();
    if (p.cache.type != p.type && AnyLacksPosition(Reread(job_).problem, tile_.sequence, tile_.entry, kThreads)) {
      shared_.table.faulty = 1;
    }
    ForEachSpan(
        [&](int span, int first_key, float (&scores)[kPerLane], uint64_t) { Accumulate(span, first_key, scores); });
    const Partials::Softmax softmax = {row_.real ? max_ : -INFINITY, Sum()};
    Finish(softmax);
    if (p.qk) WriteQk(softmax);
  }

 private:
  OA_DEVICE float Sum() const {
    const float sum = SumOverLanes(sum_, kLanes);
    return shared_.table.faulty ? NAN : row_.real ? sum : 0;
  }

  // Calls use(span, first key, this lane's scores, the keys that this row sees).
  template <class Use>
  OA_DEVICE void ForEachSpan(Use use) {
    SpanTable& table = shared_.table;
    SpanRun run = SpansOf(Reread(job_), tile_);
    do {
      __syncthreads();
      Scanner<BlockSync>{Reread(job_), tile_, table, static_cast<int>(threadIdx.x), kThreads, {}}.Scan(run);
      for (int span = 0; span < run.InRound(); ++span) {
        if (!table.live[span]) continue;
        const int first_key = run.FirstKey(span);
        const uint64_t visible = VisibleBits(Reread(job_), tile_, index_, first_key, table.live[span],
                                             [&](int block_row) { return table.listed[block_row][span]; });
        float scores[kPerLane] = {};
        Multiply(span, first_key, scores);
        Adjust(first_key, row_.real ? visible : 0, scores);
        use(span, first_key, scores, visible);
      }
      run = run.NextRound();
    } while (run.count > 0);
  }

  template <bool kValues>
  OA_DEVICE void LoadSlab(int first_channel, int span, int first_key) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kSpan * kSlab / kChunk; i += kThreads) {
      const Job& job = Reread(job_);
      const AttentionProblem& p = job.problem;
      const CacheView& cache = kValues ? p.cache.value : p.cache.key;
      const int channels = kValues ? p.value_head_size : p.head_size;
      const int key = i / (kSlab / kChunk), offset = i % (kSlab / kChunk) * kChunk, channel = first_channel + offset;
      Chunk chunk = {};
      if (shared_.table.live[span] >> key & 1) {
        const CacheSlot slot = shared_.table.Slot(p.cache, tile_, span, first_key, key / kPageRun);
        const char* row = cache.Row(slot.block, tile_.kv_head, slot.row + key % kPageRun);
        if (p.cache.type == p.type) {
          chunk = LoadChunk(reinterpret_cast<const T*>(row) + channel, channels - channel, job.whole_cache);
        } else {
          const KvCache& scales = Reread(job_).problem.cache;
          const QuantScale& scale = kValues ? scales.value_scale : scales.key_scale;
          chunk = LoadQuantised(job, row, channel, channels, LoadScales(scale, tile_.kv_head, channel, channels));
        }
      }
      StoreChunk(&shared_.slab[key][offset], kChunk, true, chunk);
    }
    __syncthreads();
  }

  OA_DEVICE void Multiply(int span, int first_key, float (&scores)[kPerLane]) {
    const AttentionProblem& p = Reread(job_).problem;
    const float* query = shared_.queries + index_ * QueryPitch(p);
    for (int base = 0; base < p.head_size; base += kSlab) {
      LoadSlab</*kValues=*/false>(base, span, first_key);
      for (int channel = 0; channel < Min(kSlab, p.head_size - base); channel += 4) {
        const auto q = Vector<float, 4>::Load(query + base + channel);
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          const auto k = Vector<float, 4>::Load(&shared_.slab[lane_ + j * kLanes][channel]);
          scores[j] += q[0] * k[0] + q[1] * k[1] + q[2] * k[2] + q[3] * k[3];
        }
      }
    }
  }

  OA_DEVICE void Adjust(int first_key, uint64_t visible, float (&scores)[kPerLane]) const {
    const AttentionProblem& p = Reread(job_).problem;
    const Scoring& scoring = p.scoring;
    const BiasRow bias = scoring.bias.data && visible ? tile_.Bias(p, row_) : BiasRow{};
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const int key = lane_ + j * kLanes;
      float score = -INFINITY;
      if (visible >> key & 1) {
        score = Score(scoring.gain, scoring.cap, scores[j], PreciseTanh{});
        if (scoring.bias.data)
          score += DeviceMath<T>::Read(scoring.bias.data, bias.At(p.columns, tile_.sequence, first_key + key));
      }
      scores[j] = score;
    }
  }

  OA_DEVICE void Accumulate(int span, int first_key, const float (&scores)[kPerLane]) {
    const AttentionProblem& p = Reread(job_).problem;
    float max = max_;
#pragma unroll
    for (float score : scores) max = fmaxf(max, score);
    max = MaxOverLanes(max, kLanes);
    const float decay = expf(max_ - FiniteMax(max));
    max_ = max;
    sum_ *= decay;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const float weight = expf(scores[j] - FiniteMax(max));
      shared_.weights[index_][lane_ + j * kLanes] = weight;
      sum_ += weight;
    }
#pragma unroll 1
    for (int slab = 0; slab * kSlab < p.value_head_size; ++slab) {
      LoadSlab</*kValues=*/true>(slab * kSlab, span, first_key);
      float sums[kPerLane] = {};
#pragma unroll 8
      for (int key = 0; key < kSpan; ++key) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          sums[j] += shared_.weights[index_][key] * shared_.slab[key][lane_ + j * kLanes];
        }
      }
      // Only constant indices keep the sums in registers.
#pragma unroll
      for (int i = 0; i < kMaxHeadSize / kLanes; ++i) {
        values_[i] = i / kPerLane == slab ? values_[i] * decay + sums[i % kPerLane] : values_[i];
      }
    }
  }

  OA_DEVICE void Finish(Partials::Softmax softmax) const {
    const Job& job = Reread(job_);
    const AttentionProblem& p = job.problem;
    if (!row_.exists) return;
    const bool whole = job.tiling.splits == 1;
    const int64_t partial = tile_.PartialIndex(job, row_);
    const float factor = whole ? Normaliser<T>(p, row_.head, softmax) : 1;
    if (!whole && lane_ == 0) job.partials.softmax[partial] = softmax;
#pragma unroll
    for (int i = 0; i < kMaxHeadSize / kLanes; ++i) {
      const int channel = lane_ + i * kLanes;
      if (channel >= p.value_head_size) continue;
      const float value = (row_.real ? values_[i] : 0) * factor;
      if (whole) {
        tile_.Output<T>(p, row_)[channel] = FromFloat<T>(value);
      } else {
        job.partials.values[partial * job.partials.width + channel] = value;
      }
    }
  }

  // A second pass, because the weights need the row's final sum. A lane writes the same keys both times.
  OA_DEVICE void WriteQk(Partials::Softmax softmax) {
    const AttentionProblem& p = Reread(job_).problem;
    T* qk = static_cast<T*>(p.qk) +
            ((int64_t{tile_.entry} * p.heads + row_.head) * p.query_length + row_.query) * p.lengths.total;
    for (int key = lane_; row_.exists && key < p.lengths.total; key += kLanes) {
      qk[key] = FromFloat<T>(shared_.table.faulty ? NAN : 0);
    }
    const float factor = Normaliser<T>(p, row_.head, softmax);
    ForEachSpan([&](int, int first_key, float (&scores)[kPerLane], uint64_t visible) {
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const int key = lane_ + j * kLanes;
        if (!row_.real || !(visible >> key & 1)) continue;
        const float weight = expf(scores[j] - FiniteMax(softmax.max)) * factor;
        qk[first_key + key] = FromFloat<T>(p.qk_mode == QkOutput::kScores ? scores[j] : weight);
      }
    });
  }

  const int index_ = threadIdx.x / kLanes;
  const int lane_ = threadIdx.x % kLanes;
  Shared& shared_ = *reinterpret_cast<Shared*>(SharedMemory());
  const Job& job_;
  const QueryTile& tile_;
  const TileRow row_;
  float max_ = -INFINITY;
  float sum_ = 0;
  float values_[kMaxHeadSize / kLanes] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads) PortableAttention(const OA_GRID_CONSTANT Job job) {
  AwaitPreviousKernel();
  QueryTile& tile = reinterpret_cast<Shared*>(SharedMemory())->tile;
  if (threadIdx.x == 0) tile = FindTile(job, blockIdx.x);
  __syncthreads();
  if (tile.rows > 0) PortableBlock<T>(job, tile).Run();
}

void LaunchPortable(const Job& job, const Queue& queue) {
  const Grid grid = {job.tiling.Items(), kThreads, sizeof(Shared) + sizeof(float) * kRows * QueryPitch(job.problem)};
  WithDataType(job.problem.type, [&](auto zero) { Launch(PortableAttention<decltype(zero)>, queue, grid, job); });
}

}  // namespace

AttentionKernel ChoosePortableKernel(const Job&) { return {"portable", LaunchPortable, kRows, /*resident=*/2}; }

}  // namespace oa::gpu
