// Narrow tiles: a few query rows against many keys, as in decode. Channels lie along the lanes.
//
// Memory is the limit here. So the cache is read where it lies, once for all the heads that share it, and converted
// in registers. Rows are multiplied in bundles of as many as the registers hold sums for. Scores are [row, key].
#include "cpu/bulk.h"
#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kBundleRows = kRegisters >= 32 ? 4 : 2;
constexpr int kKeysPerStep = 4;
constexpr int kValueVectors = 4;
constexpr float kMaxSlack = 2;  // how far a score may lie above its row's `max`
// Of a tile's keys, and so how far ahead memory is fetched. Zen 5 reads about 90% as fast as a bare loop with 8 KiB,
// 85% with 16 KiB, and 75% when keys and values are both fetched a whole tile ahead.
constexpr int kNarrowTileBytes = 8 << 10;

// Fetches what is multiplied next, at the pace of the arithmetic: a tile's values during its keys, and the next tile's
// keys during its values. Left alone, memory would idle meanwhile. It goes in the order of addresses, which memory
// serves fastest: a narrow tile's rows are adjacent, but for holes in a key mask.
class Lookahead {
 public:
  // It fetches `fetched` bytes for each `multiplied` bytes.
  OA_INLINE Lookahead(int64_t fetched, int64_t multiplied) : pace_(CeilDiv(kCacheLine * fetched, multiplied)) {}

  OA_INLINE void Aim(const char* start) { at_ = reinterpret_cast<uintptr_t>(start); }

  // Goes with multiplying this many bytes.
  template <int Bytes>
  OA_INLINE void Advance() {
    constexpr uintptr_t kCallsPerLine = Max(kCacheLine / Bytes, 1);
    OA_UNROLL
    for (int done = 0; done < Bytes; done += kCacheLine, at_ += CeilDiv(pace_, kCallsPerLine)) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_));
    }
  }

 private:
  uintptr_t pace_;
  uintptr_t at_ = 0;
};

// A bundle's view of one KV head of a key tile.
struct Bundle {
  const KeyTile& tile;
  Lookahead& ahead;
  int first_row;
  int kv_head;  // counted from the task's first
};

// scores[row, key] = queries[row] . keys[key]
template <class F, int Rows>
void DotKeys(const Job& job, const Bundle& bundle) {
  const int channels = job.p.head_size, stride = job.query_stride(), keys = bundle.tile.count;
  const int64_t head_offset = bundle.kv_head * job.p.cache.key.head_stride;
  const char* const* rows = bundle.tile.key;
  const float* queries = job.memory.queries + bundle.first_row * stride;
  float* scores = job.memory.scores + bundle.first_row * kScoreStride;
  Lookahead ahead = bundle.ahead;  // a copy can stay in registers
  for (int first = 0; first < keys; first += kKeysPerStep) {
    const char* key[kKeysPerStep];
    OA_UNROLL
    for (int k = 0; k < kKeysPerStep; ++k) key[k] = rows[first + k] + head_offset;
    Vec dots[Rows][kKeysPerStep] = {};
    const auto multiply = [&](int k, int channel, Vec x) OA_INLINE_LAMBDA {
      x = InRegister(x);
      OA_UNROLL
      for (int r = 0; r < Rows; ++r) dots[r][k] = MulAdd(Load(queries + r * stride + channel), x, dots[r][k]);
    };
    int channel = 0;
    for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes) {
      ahead.Advance<kKeysPerStep * 2 * kLanes * F::kBits / 8>();
      OA_UNROLL
      for (int k = 0; k < kKeysPerStep; ++k) {
        const TwoVectors x = ReadTwo<F>(key[k], channel);
        multiply(k, channel, x.low);
        multiply(k, channel + kLanes, x.high);
      }
    }
    for (; channel < channels; channel += kLanes) {
      ahead.Advance<kKeysPerStep * kLanes * F::kBits / 8>();
      OA_UNROLL
      for (int k = 0; k < kKeysPerStep; ++k) multiply(k, channel, Read<F>(key[k], channel, channels - channel));
    }
    Vec folded[4] = {};
    OA_UNROLL
    for (int r = 0; r < Rows; ++r) folded[r] = FoldFour(dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
    StoreFolded<Rows>(folded, scores + first, kScoreStride);
  }
  bundle.ahead = ahead;
}

// values[row] += sum of weights[row, key] * V[key], for some vectors of channels.
template <class F, int Rows, int Vectors>
OA_INLINE void AddValueColumns(const Job& job, const Bundle& bundle, int channel, int count) {
  const int keys = bundle.tile.count, stride = job.value_stride();
  const int64_t offset = bundle.kv_head * job.p.cache.value.head_stride + BytesOf<F>(channel);
  const char* const* rows = bundle.tile.value;
  const float* weights = job.memory.scores + bundle.first_row * kScoreStride;
  Lookahead ahead = bundle.ahead;
  Vec sums[Rows][Vectors] = {};
  for (int64_t key = 0; key < keys; ++key) {
    ahead.Advance<Vectors * kLanes * F::kBits / 8>();
    const char* value = Opaque(rows[key] + offset);
    const auto multiply = [&](int v, Vec x) OA_INLINE_LAMBDA {
      x = InRegister(x);
      OA_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = MulAdd(Splat(weights[r * kScoreStride + key]), x, sums[r][v]);
    };
    if (Vectors == 1) multiply(0, Read<F>(value, 0, count));
    OA_UNROLL
    for (int v = 0; v + 1 < Vectors; v += 2) {
      const TwoVectors x = ReadTwo<F>(value, v * kLanes);
      multiply(v, x.low);
      multiply(v + 1, x.high);
    }
  }
  bundle.ahead = ahead;
  float* values = job.memory.sums.values + bundle.first_row * stride + channel;
  OA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* at = values + r * stride + v * kLanes;
      Store(at, Load(at) + sums[r][v]);
    }
  }
}

template <class F, int Rows>
void AddValues(const Job& job, const Bundle& bundle) {
  const int channels = job.p.value_head_size;
  int channel = 0;
  for (; channel + kValueVectors * kLanes <= channels; channel += kValueVectors * kLanes) {
    AddValueColumns<F, Rows, kValueVectors>(job, bundle, channel, kLanes);
  }
  for (; channel < channels; channel += kLanes) {
    AddValueColumns<F, Rows, 1>(job, bundle, channel, channels - channel);
  }
}

using BundleKernel = void (*)(const Job&, const Bundle&);

struct BundleKernels {
  BundleKernel dot_keys, add_values;
};

template <int Rows = kBundleRows>
BundleKernels ChooseBundleKernels(DataType type, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return ChooseBundleKernels<Rows - 1>(type, rows);
  }
  return WithFormat(type, [](auto format) {
    return BundleKernels{DotKeys<decltype(format), Rows>, AddValues<decltype(format), Rows>};
  });
}

OA_INLINE Ints IsVisible(const Job& job, int row, const KeyTile& tile, int key) {
  const Ints position = Load<Ints>(tile.position + key);
  return position >= job.memory.begin[row] && position < job.memory.end[row];
}

// Turns a row's dot products into scores, with -inf at hidden keys. Returns the largest in each lane.
OA_INLINE Vec FinishScores(const Job& job, int row, const KeyTile& tile, float* scores) {
  const float scale = job.p.scale, cap = job.p.softcap;
  const float* bias = job.p.bias.data ? job.memory.bias : nullptr;
  if (bias) job.LoadBias(row, 1, tile, 0, tile.count);
  Vec max = Splat(-kInfinity);
  for (int key = 0, keys = tile.count; key < keys; key += kLanes) {
    Vec score = Load(scores + key) * scale;
    if (cap > 0) score = Softcap(score, cap);
    if (bias) score += Load(bias + key);
    score = IsVisible(job, row, tile, key) ? score : Splat(-kInfinity);
    Store(scores + key, score);
    max = Larger(max, score);
  }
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

// Turns a row's dot products into weights. Its `max` need only be near the largest score, so it seldom moves.
OA_INLINE void WeighRow(const Job& job, int row, const KeyTile& tile, float* scores) {
  const Workspace& memory = job.memory;
  const Vec largest = FinishScores(job, row, tile, scores);
  if (AnyLane(largest > memory.sums.max[row] + kMaxSlack)) RaiseMax(job, row, largest);
  const Vec pivot = Pivot(Splat(memory.sums.max[row]));
  Vec sum = Load(memory.lane_sums + row * kLanes);
  for (int key = 0, keys = tile.count; key < keys; key += kLanes) {
    const Vec weight = Exp(Load(scores + key) - pivot);
    Store(scores + key, weight);
    sum += weight;
  }
  Store(memory.lane_sums + row * kLanes, sum);
}

// Multiplies all the task's rows with one key tile after another, bundle by bundle.
class Sweep {
 public:
  explicit Sweep(const Job& job)
      : job_(job),
        rows_(job.task.tile.rows),
        key_bytes_(job.task.tile.kv_heads * RowBytes(job.p.cache.type, job.p.head_size)),
        value_bytes_(job.task.tile.kv_heads * RowBytes(job.p.cache.type, job.p.value_head_size)),
        adjacent_(key_bytes_ == job.p.cache.key.row_stride && value_bytes_ == job.p.cache.value.row_stride),
        full_(ChooseBundleKernels(job.p.cache.type, kBundleRows)),
        last_(ChooseBundleKernels(job.p.cache.type, (rows_ - 1) % kBundleRows + 1)),
        values_ahead_(adjacent_ * value_bytes_, CeilDiv(rows_, kBundleRows) * key_bytes_),
        keys_ahead_(adjacent_ * key_bytes_, CeilDiv(rows_, kBundleRows) * value_bytes_) {}

  int tile_keys() const {
    // With more arithmetic to a byte, memory has time to spare, and the cost of starting a tile matters more.
    const bool light = rows_ <= kBundleRows && job_.p.cache.type == DataType::kFloat32;
    const int64_t fitting = (light ? 1 : 2) * kNarrowTileBytes / key_bytes_;
    return Min<int>(Max<int>(fitting / kKeyGroup, 1) * kKeyGroup, kMaxTileKeys);
  }

  OA_INLINE void DotKeys(const KeyTile& tile) {
    values_ahead_.Aim(tile.value[0]);
    ForEachBundle(&BundleKernels::dot_keys, tile, values_ahead_);
  }

  OA_INLINE void AddValues(const KeyTile& tile, const KeyTile& next) {
    keys_ahead_.Aim((next.count ? next : tile).key[0]);
    ForEachBundle(&BundleKernels::add_values, tile, keys_ahead_);
  }

 private:
  OA_INLINE void ForEachBundle(BundleKernel BundleKernels::* kernel, const KeyTile& tile, Lookahead& ahead) const {
    for (int kv_head = 0; kv_head < job_.task.tile.kv_heads; ++kv_head) {
      for (int row = 0; row < rows_; row += kBundleRows) {
        ((row + kBundleRows < rows_ ? full_ : last_).*kernel)(job_, {tile, ahead, kv_head * rows_ + row, kv_head});
      }
    }
  }

  const Job& job_;
  const int rows_;                         // of each KV head
  const int64_t key_bytes_, value_bytes_;  // of one token, in all the task's KV heads
  const bool adjacent_;
  const BundleKernels full_, last_;
  Lookahead values_ahead_, keys_ahead_;
};

char* QkRow(const Job& job, int row) {
  const int64_t offset = QkOffset(job.p, job.task.tile.entry, job.memory.head[row], job.memory.query[row]);
  return ElementAt(job.p.qk, job.p.type, offset);
}

void WriteQkTile(const Job& job, int row, const KeyTile& tile, float* scores) {
  FinishScores(job, row, tile, scores);
  const bool weights = job.p.qk_mode == QkOutput::kWeights;
  const float factor = weights ? WeightFactor(job, row) : 1;
  const Vec pivot = Pivot(Splat(job.memory.sums.max[row]));
  for (int key = 0; key < tile.count; key += kLanes) {
    const Vec score = Load(scores + key);
    Store(scores + key, IsVisible(job, row, tile, key) ? (weights ? Exp(score - pivot) * factor : score) : Vec{});
  }
  char* qk = QkRow(job, row);
  for (int key = 0, run; key < tile.count; key += run) {
    for (run = 1; key + run < tile.count && tile.position[key + run] == tile.position[key] + run;) ++run;
    StoreRow(job.p.type, scores + key, run, ElementAt(qk, job.p.type, tile.position[key]));
  }
}

}  // namespace

void AttendNarrow(const Job& job) {
  const Workspace& memory = job.memory;
  std::memset(memory.sums.values, 0, sizeof(float) * job.rows * job.value_stride());
  std::memset(memory.lane_sums, 0, sizeof(Vec) * job.rows);
  for (int row = 0; row < job.rows; ++row) memory.sums.max[row] = -kInfinity;
  Sweep sweep(job);
  job.ForEachKeyTile(sweep.tile_keys(), [&](const KeyTile& tile, const KeyTile& next) OA_INLINE_LAMBDA {
    sweep.DotKeys(tile);
    for (int row = 0; row < job.rows; ++row) WeighRow(job, row, tile, memory.scores + row * kScoreStride);
    sweep.AddValues(tile, next);
  });
  for (int row = 0; row < job.rows; ++row) memory.sums.sum[row] = SumOfLanes(Load(memory.lane_sums + row * kLanes))[0];
}

void WriteQk(const Job& job) {
  for (int row = 0; row < job.rows; ++row) std::memset(QkRow(job, row), 0, RowBytes(job.p.type, job.p.lengths.total));
  Sweep sweep(job);
  job.ForEachKeyTile(kMaxTileKeys, [&](const KeyTile& tile, const KeyTile&) {
    sweep.DotKeys(tile);
    for (int row = 0; row < job.rows; ++row) WriteQkTile(job, row, tile, job.memory.scores + row * kScoreStride);
  });
}

}  // namespace oa::cpu::OA_ISA
