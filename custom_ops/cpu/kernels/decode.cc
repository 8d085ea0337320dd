// Decode tiles: a few query rows against many keys. Channels lie along the lanes.
//
// Memory is the limit here. So the cache is read once for all the heads that share it, and is fetched ahead all the
// while: a tile's values during its keys, and the next tile's keys during its values.
#include "cpu/bulk.h"
#include "cpu/kernels/decode_products.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr float kMaxSlack = 2;  // how far a score may lie above its row's `max`

OA_INLINE Ints IsVisible(const Job& job, int row, const KeyTile& tile, int key) {
  const Ints position = Load<Ints>(tile.position + key);
  return position >= job.memory.begin[row] && position < job.memory.end[row];
}

// Turns a row's dot products into scores, with -inf at hidden keys. Returns the largest in each lane.
OA_INLINE Vec FinishScores(const Job& job, int row, const KeyTile& tile) {
  float* scores = job.memory.scores + row * kScoreStride;
  const float gain = job.p.scoring.gain, cap = job.p.scoring.cap;
  const float* bias = job.p.scoring.bias.data ? job.memory.bias : nullptr;
  if (bias) job.LoadBias(row, 1, tile, 0, tile.count);
  Vec max = Splat(-kInfinity);
  for (int key = 0, keys = tile.count; key < keys; key += kLanes) {
    Vec score = Score(gain, cap, Load(scores + key), VectorTanh{});
    if (bias) score += Load(bias + key);
    score = IsVisible(job, row, tile, key) ? score : Splat(-kInfinity);
    Store(scores + key, score);
    max = Larger(max, score);
  }
  if (!job.has_gaps) return max;
  job.ForEachGap(row, tile.position, tile.count, [&](int key) { scores[key] = -kInfinity; });
  max = Splat(-kInfinity);
  for (int key = 0; key < tile.count; key += kLanes) max = Larger(max, Load(scores + key));
  return max;
}

// Raises the value that is subtracted from a row's scores, and shrinks the row's sums to match.
__attribute__((noinline)) void RaiseMax(const Job& job, int row, Vec largest) {
  const Workspace& memory = job.memory;
  const Vec max = LargestLane(largest), shrink = Exp(memory.sums.max[row] - max);
  memory.sums.max[row] = max[0];
  Store(memory.lane_sums + row * kLanes, Load(memory.lane_sums + row * kLanes) * shrink);
  float* values = memory.sums.values + row * job.value_stride();
  for (int i = 0; i < job.p.value_head_size; i += kLanes) Store(values + i, Load(values + i) * shrink);
}

// Turns a row's scores, times `scale`, into weights. Its `max` need only be near the largest, so it seldom moves.
OA_INLINE void WeighRow(const Job& job, const Workspace& memory, int row, int64_t keys, float scale, Vec largest) {
  float *scores = memory.scores + row * kScoreStride, *lane_sums = memory.lane_sums + row * kLanes;
  if (AnyLane(largest > Splat(memory.sums.max[row]) + kMaxSlack)) RaiseMax(job, row, largest);
  const Vec pivot = Pivot(Splat(memory.sums.max[row]));
  Vec sum = Load(lane_sums);
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Vec weight = Exp2((Load(scores + key) * scale - pivot) * kLog2E);
    Store(scores + key, weight);
    sum += weight;
  }
  Store(lane_sums, sum);
}

// Turns a tile's dot products into weights. Most tiles need only the scale, as every row sees all of their keys.
void Weigh(const Job& job, const KeyTile& tile) {
  const Workspace memory = job.memory;  // a copy is not read again after each store
  const int rows = job.rows, keys = tile.count;
  const bool whole =
      keys % kLanes == 0 && job.reach.all.Holds(tile.position[0]) && job.reach.all.Holds(tile.position[keys - 1]);
  if (!whole || job.p.scoring.Caps() || job.p.scoring.bias.data) {
    for (int row = 0; row < rows; ++row) WeighRow(job, memory, row, keys, 1, FinishScores(job, row, tile));
    return;
  }
  const float scale = job.p.scoring.gain;
  for (int row = 0; row < rows; ++row) {
    const float* dots = memory.scores + row * kScoreStride;
    Vec largest = Splat(-kInfinity);
    for (int64_t key = 0; key < keys; key += kLanes) largest = Larger(largest, Load(dots + key) * scale);
    WeighRow(job, memory, row, keys, scale, largest);
  }
}

// How a task reads its keys.
struct Reading {
  TileShape shape;
  bool awaits;                 // see AwaitRows
  bool fetches_again = false;  // see Lookahead::AimAgain
};

// `key_bytes` are those of one token, in all the task's KV heads.
Reading ChooseReading(const Job& job, int64_t key_bytes) {
  // With more arithmetic to a byte, memory has time to spare, and the cost of starting a tile matters more.
  const bool light = job.task.tile.rows <= kBlockRows && job.p.cache.type == DataType::kFloat32;
  // The size of a tile's keys is how far ahead memory is fetched. With AVX-512, Zen 5 reads about 90% as fast as a bare
  // loop with 8 KiB and 85% with 16 KiB. With AVX2, Zen 3 is 15% faster with 16 KiB than with 8.
  constexpr bool kAvx512 = kLanes == 16;
  const int64_t wanted = kAvx512 && light ? 8 << 10 : 16 << 10;
  // Long rows outgrow that, for the sake of a whole group of keys, as long as the tile stays well within L2.
  constexpr int64_t kMaxTileBytes = 64 << 10;
  const int64_t bytes = Min(Max(wanted, kKeyGroup * key_bytes), kMaxTileBytes);
  int keys = kWideTileKeys;
  while (keys > kMaxStreams && keys * key_bytes > bytes) keys /= 2;

  // On Zen 5, fetching again gains 10 to 25% on float32 and 16-bit caches, and nothing with more arithmetic to a byte.
  // A Xeon loses by it, but walks one stream too, since the streams decide the order of the sums.
  const bool again =
      job.task.tile.rows <= kBlockRows && RowBytes(job.p.cache.type, 2) >= 4 && !job.p.cache.paging.table;
  if (kAvx512 && again) return {{keys, 1}, false, !job.options.streams_through_l2};
  // On a Xeon, heavier work is about 5% faster with two streams than with one.
  if (kAvx512) return {{keys, job.p.cache.paging.table ? kMaxStreams : 2}, false};
  // On Zen 3, light work gains up to 35% from awaiting a tile that fits L1. Other work loses about 5%, and on a
  // contiguous cache is 10% faster with two streams than with four.
  return {{keys, light || job.p.cache.paging.table ? kMaxStreams : 2}, light && bytes == wanted};
}

// Multiplies all the task's rows with one key tile after another, row block by row block.
class Sweep {
 public:
  explicit Sweep(const Job& job)
      : job_(job),
        rows_(job.task.tile.rows),
        key_bytes_(job.task.tile.kv_heads * RowBytes(job.p.cache.type, job.p.head_size)),
        value_bytes_(job.task.tile.kv_heads * RowBytes(job.p.cache.type, job.p.value_head_size)),
        adjacent_(key_bytes_ == job.p.cache.key.row_stride && value_bytes_ == job.p.cache.value.row_stride),
        reading_(ChooseReading(job, key_bytes_)),
        full_(ChooseRowBlockKernels(job.p.cache.type, kBlockRows)),
        last_(ChooseRowBlockKernels(job.p.cache.type, (rows_ - 1) % kBlockRows + 1)),
        values_ahead_(shape().streams, adjacent_ * value_bytes_, CeilDiv(rows_, kBlockRows) * key_bytes_,
                      job.options.streams_through_l2),
        keys_ahead_(shape().streams, adjacent_ * key_bytes_, CeilDiv(rows_, kBlockRows) * value_bytes_,
                    job.options.streams_through_l2) {}

  TileShape shape() const { return reading_.shape; }

  OA_INLINE void DotKeys(const KeyTile& tile) {
    if (adjacent_ && reading_.awaits) AwaitRows(tile.key, tile.count, key_bytes_);
    values_ahead_.Aim(tile.value, tile.count);
    if (adjacent_ && reading_.fetches_again) values_ahead_.AimAgain(tile.key[0]);
    ForEachRowBlock(&RowBlockKernels::dot_keys, tile, values_ahead_);
  }

  OA_INLINE void AddValues(const KeyTile& tile, const KeyTile& next) {
    if (adjacent_ && reading_.awaits) AwaitRows(tile.value, tile.count, value_bytes_);
    const KeyTile* after = next.count ? &next : job_.NextTaskKeys(shape());
    const KeyTile& fetched = after && after->count ? *after : tile;
    keys_ahead_.Aim(fetched.key, fetched.count);
    if (adjacent_ && reading_.fetches_again) keys_ahead_.AimAgain(tile.value[0]);
    ForEachRowBlock(&RowBlockKernels::add_values, tile, keys_ahead_);
  }

 private:
  OA_INLINE void ForEachRowBlock(RowBlockKernel RowBlockKernels::* kernel, const KeyTile& tile,
                                 Lookahead& ahead) const {
    for (int row = 0; row < rows_; row += kBlockRows) {
      ((row + kBlockRows < rows_ ? full_ : last_).*kernel)(job_, tile, row, ahead);
    }
  }

  const Job& job_;
  const int rows_;                         // of each KV head
  const int64_t key_bytes_, value_bytes_;  // of one token, in all the task's KV heads
  const bool adjacent_;                    // each token follows the last directly
  const Reading reading_;
  const RowBlockKernels full_, last_;
  Lookahead values_ahead_, keys_ahead_;
};

char* QkRow(const Job& job, int row) {
  const int64_t offset = QkOffset(job.p, job.task.tile.entry, job.memory.rows.head[row], job.memory.rows.query[row]);
  return ElementAt(job.p.qk, job.p.type, offset);
}

void WriteQkTile(const Job& job, int row, const KeyTile& tile) {
  FinishScores(job, row, tile);
  float* scores = job.memory.scores + row * kScoreStride;
  const bool weights = job.p.qk_mode == QkOutput::kWeights;
  const float factor = weights ? RowFactor(job, row) : 1;
  const Vec pivot = Pivot(Splat(job.memory.sums.max[row]));
  for (int key = 0; key < tile.count; key += kLanes) {
    const Vec score = Load(scores + key);
    Store(scores + key, IsVisible(job, row, tile, key) ? (weights ? Exp(score - pivot) * factor : score) : Vec{});
  }
  if (job.has_gaps) job.ForEachGap(row, tile.position, tile.count, [&](int key) { scores[key] = 0; });
  char* qk = QkRow(job, row);
  for (int key = 0, run; key < tile.count; key += run) {
    for (run = 1; key + run < tile.count && tile.position[key + run] == tile.position[key] + run;) ++run;
    StoreRow(job.p.type, scores + key, run, ElementAt(qk, job.p.type, tile.position[key]));
  }
}

}  // namespace

void AttendDecode(const Job& job) {
  const Workspace& memory = job.memory;
  PrepareQueries(job, 0, job.rows);
  std::memset(memory.sums.values, 0, sizeof(float) * job.rows * job.value_stride());
  std::memset(memory.lane_sums, 0, sizeof(Vec) * job.rows);
  for (int row = 0; row < job.rows; ++row) memory.sums.max[row] = -kInfinity;
  Sweep sweep(job);
  job.ForEachKeyTile(sweep.shape(), [&](const KeyTile& tile, const KeyTile& next) OA_INLINE_LAMBDA {
    sweep.DotKeys(tile);
    Weigh(job, tile);
    sweep.AddValues(tile, next);
  });
  for (int row = 0; row < job.rows; ++row) memory.sums.sum[row] = SumOfLanes(Load(memory.lane_sums + row * kLanes))[0];
}

void WriteQk(const Job& job) {
  for (int row = 0; row < job.rows; ++row) std::memset(QkRow(job, row), 0, RowBytes(job.p.type, job.p.lengths.total));
  Sweep sweep(job);
  job.ForEachKeyTile(sweep.shape(), [&](const KeyTile& tile, const KeyTile&) {
    sweep.DotKeys(tile);
    for (int row = 0; row < job.rows; ++row) WriteQkTile(job, row, tile);
  });
}

}  // namespace oa::cpu::OA_ISA
