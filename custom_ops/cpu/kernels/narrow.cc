// Narrow tiles: a few query rows against many keys, as in decode. Channels lie along the lanes.
//
// Memory is the limit here. So the cache is read where it lies, once for all the heads that share it, and converted
// in registers. Scores are [row, key], for a bundle of as many rows as the registers hold sums for.
#include "cpu/bulk.h"
#include "cpu/kernels/job.h"
#include "cpu/machine.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr int kBundleRows = kRegisters >= 32 ? 4 : 2;
constexpr int kKeysPerStep = 4;
constexpr int kValueVectors = 4;
// Two tiles must fit in L1. On Zen 5, decode at 4,096 tokens took 0.95 ms with 16 KiB and 1.00 ms with 64 KiB.
constexpr int kNarrowTileBytes = 16 << 10;

// Fetches the next tile at the pace at which this one is multiplied. Left alone, memory would idle during the
// arithmetic, and the hardware cannot foresee a page table. Keys and values come side by side, each in the order of
// its addresses, which memory serves fastest. A narrow tile's rows are adjacent, but for holes in a key mask.
class Lookahead {
 public:
  // Of a key's `key_bytes` and `value_bytes`, each is multiplied `readers` times.
  Lookahead(int64_t key_bytes, int64_t value_bytes, int readers)
      : key_pace_(CeilDiv(kStride * key_bytes, readers * (key_bytes + value_bytes))),
        value_pace_(CeilDiv(kStride * value_bytes, readers * (key_bytes + value_bytes))) {}

  OA_INLINE void Aim(const KeyTile& tile) {
    key_ = reinterpret_cast<uintptr_t>(tile.key[0]);
    value_ = reinterpret_cast<uintptr_t>(tile.value[0]);
  }

  // Goes with multiplying this many bytes.
  template <int Bytes>
  OA_INLINE void Advance() {
    constexpr uintptr_t kCallsPerStride = Max(kStride / Bytes, 1);
    OA_UNROLL
    for (int done = 0; done < Bytes; done += kStride) {
      __builtin_prefetch(reinterpret_cast<const void*>(key_));
      __builtin_prefetch(reinterpret_cast<const void*>(value_));
      key_ += CeilDiv(key_pace_, kCallsPerStride);
      value_ += CeilDiv(value_pace_, kCallsPerStride);
    }
  }

 private:
  static constexpr int kStride = 2 * kCacheLine;  // bytes multiplied for each pair of prefetches
  uintptr_t key_pace_, value_pace_;
  uintptr_t key_ = 0, value_ = 0;
};

// A bundle's view of one KV head of a key tile.
struct Bundle {
  const KeyTile& tile;
  Lookahead& ahead;
  int first_row;
  int rows;
  int kv_head;  // counted from the task's first
};

// scores[row, key] = queries[row] . keys[key]
template <class F, int Rows>
void DotKeys(const Job& job, const Bundle& bundle) {
  const int channels = job.p.head_size, stride = job.query_stride(), keys = bundle.tile.count;
  const int64_t head_offset = bundle.kv_head * job.p.cache.key.head_stride;
  const char* const* rows = bundle.tile.key;
  const float* queries = job.memory.queries + bundle.first_row * stride;
  float* scores = job.memory.scores;
  Lookahead ahead = bundle.ahead;  // a copy can stay in registers
  for (int first = 0; first < keys; first += kKeysPerStep) {
    const char* key[kKeysPerStep];
    OA_UNROLL
    for (int k = 0; k < kKeysPerStep; ++k) key[k] = rows[first + k] + head_offset;
    Vec dots[Rows][kKeysPerStep] = {};
    ForEachVector(channels, [&](int channel, int count) OA_INLINE_LAMBDA {
      ahead.Advance<kKeysPerStep * kLanes * F::kBits / 8>();
      OA_UNROLL
      for (int k = 0; k < kKeysPerStep; ++k) {
        const Vec x = InRegister(Read<F>(key[k], channel, count));
        OA_UNROLL
        for (int r = 0; r < Rows; ++r) dots[r][k] = MulAdd(Load(queries + r * stride + channel), x, dots[r][k]);
      }
    });
    Vec folded[4] = {};
    OA_UNROLL
    for (int r = 0; r < Rows; ++r) folded[r] = FoldFour(dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
    StoreFolded<Rows>(folded, scores + first, kMaxTileKeys);
  }
  bundle.ahead = ahead;
}

// values[row] = values[row] * decay[row] + sum of weights[row, key] * V[key], for some vectors of channels.
template <class F, int Rows, int Vectors>
OA_INLINE void AddValueColumns(const Job& job, const Bundle& bundle, const float* decay, int channel, int count) {
  const int keys = bundle.tile.count, stride = job.value_stride();
  const int64_t offset = bundle.kv_head * job.p.cache.value.head_stride + BytesOf<F>(channel);
  const char* const* rows = bundle.tile.value;
  const float* weights = job.memory.scores;
  Lookahead ahead = bundle.ahead;
  Vec sums[Rows][Vectors] = {};
  for (int64_t key = 0; key < keys; ++key) {
    ahead.Advance<Vectors * kLanes * F::kBits / 8>();
    const char* value = Opaque(rows[key] + offset);
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec x = InRegister(Read<F>(value, v * kLanes, count));
      OA_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = MulAdd(Splat(weights[r * kMaxTileKeys + key]), x, sums[r][v]);
    }
  }
  bundle.ahead = ahead;
  float* values = job.memory.sums.values + bundle.first_row * stride + channel;
  OA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec factor = Splat(decay[r]);
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* at = values + r * stride + v * kLanes;
      Store(at, MulAdd(Load(at), factor, sums[r][v]));
    }
  }
}

template <class F, int Rows>
void AddValues(const Job& job, const Bundle& bundle, const float* decay) {
  const int channels = job.p.value_head_size;
  int channel = 0;
  for (; channel + kValueVectors * kLanes <= channels; channel += kValueVectors * kLanes) {
    AddValueColumns<F, Rows, kValueVectors>(job, bundle, decay, channel, kLanes);
  }
  for (; channel < channels; channel += kLanes) {
    AddValueColumns<F, Rows, 1>(job, bundle, decay, channel, channels - channel);
  }
}

struct BundleKernels {
  void (*dot_keys)(const Job&, const Bundle&);
  void (*add_values)(const Job&, const Bundle&, const float*);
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

// Turns a bundle's dot products into weights, and says by how much each row's earlier sums must shrink.
void WeighBundle(const Job& job, const Bundle& bundle, float* decay) {
  const Workspace& memory = job.memory;
  Vec max[kBundleRows];
  for (int r = 0; r < bundle.rows; ++r) {
    max[r] = LargestLane(FinishScores(job, bundle.first_row + r, bundle.tile, memory.scores + r * kMaxTileKeys));
  }
  for (int r = 0; r < bundle.rows; ++r) {
    const int row = bundle.first_row + r;
    float* scores = memory.scores + r * kMaxTileKeys;
    const Vec old_max = Splat(memory.sums.max[row]), new_max = Larger(old_max, max[r]);
    const Vec pivot = Pivot(new_max), shrink = Exp(old_max - pivot);
    Vec sum = Load(memory.lane_sums + row * kLanes) * shrink;
    for (int key = 0, keys = bundle.tile.count; key < keys; key += kLanes) {
      const Vec weight = Exp(Load(scores + key) - pivot);
      Store(scores + key, weight);
      sum += weight;
    }
    Store(memory.lane_sums + row * kLanes, sum);
    memory.sums.max[row] = new_max[0];
    decay[r] = shrink[0];
  }
}

// Calls visit(bundle, kernels) for each bundle of rows against each key tile.
template <class Visit>
OA_INLINE void ForEachBundle(const Job& job, Visit visit) {
  const QueryTile& queries = job.task.tile;
  const int last_rows = (queries.rows - 1) % kBundleRows + 1;
  const BundleKernels full = ChooseBundleKernels(job.p.cache.type, kBundleRows);
  const BundleKernels last = ChooseBundleKernels(job.p.cache.type, last_rows);
  const int bundles = CeilDiv(queries.rows, kBundleRows);
  const int64_t key_bytes = queries.kv_heads * RowBytes(job.p.cache.type, job.p.head_size);
  const int64_t value_bytes = queries.kv_heads * RowBytes(job.p.cache.type, job.p.value_head_size);
  const bool adjacent = key_bytes == job.p.cache.key.row_stride && value_bytes == job.p.cache.value.row_stride;
  Lookahead ahead(key_bytes, value_bytes, bundles);
  const int fitting = kNarrowTileBytes / (key_bytes + value_bytes) / kKeyGroup * kKeyGroup;
  job.ForEachKeyTile(Min(Max(fitting, kKeyGroup), kMaxTileKeys), [&](const KeyTile& tile, const KeyTile& next) {
    ahead.Aim(next.count && adjacent ? next : tile);
    for (int kv_head = 0; kv_head < queries.kv_heads; ++kv_head) {
      for (int row = 0; row < queries.rows; row += kBundleRows) {
        const Bundle bundle{tile, ahead, kv_head * queries.rows + row, Min(kBundleRows, queries.rows - row), kv_head};
        visit(bundle, bundle.rows == kBundleRows ? full : last);
      }
    }
  });
}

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
  ForEachBundle(job, [&](const Bundle& bundle, const BundleKernels& kernels) {
    float decay[kBundleRows];
    kernels.dot_keys(job, bundle);
    WeighBundle(job, bundle, decay);
    kernels.add_values(job, bundle, decay);
  });
  for (int row = 0; row < job.rows; ++row) memory.sums.sum[row] = SumOfLanes(Load(memory.lane_sums + row * kLanes))[0];
}

void WriteQk(const Job& job) {
  for (int row = 0; row < job.rows; ++row) std::memset(QkRow(job, row), 0, RowBytes(job.p.type, job.p.lengths.total));
  ForEachBundle(job, [&](const Bundle& bundle, const BundleKernels& kernels) {
    kernels.dot_keys(job, bundle);
    for (int r = 0; r < bundle.rows; ++r) {
      WriteQkTile(job, bundle.first_row + r, bundle.tile, job.memory.scores + r * kMaxTileKeys);
    }
  });
}

}  // namespace oa::cpu::OA_ISA
