// Prefill tiles: many query rows. Rows lie along the lanes.
//
// Arithmetic is the limit here. With queries, scores and sums all transposed, both products broadcast single elements
// of K and V, which therefore are never transposed, and the softmax needs no sum across lanes. Each key tile is packed
// once and serves every panel of the task.
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/tile_products.h"

namespace oa::cpu::OA_ISA {
namespace {

// One panel of rows against the keys of a tile that any of those rows can see.
template <class Arithmetic, int Vectors>
class Panel {
 public:
  static constexpr int kRows = Vectors * kLanes;

  Panel(const Job& job, const KeyTile& tile, int first_row)
      : job_(job), tile_(tile), first_row_(first_row), reach_(job.memory.panel_reaches[first_row / kPanelRows]) {
    // Keys are taken in twos. One too many is masked like any other.
    first_key_ = tile.CountBefore(reach_.some.begin) & -Arithmetic::kKeyStep;
    keys_ = RoundUp(tile.CountBefore(reach_.some.end), 2) - first_key_;
  }

  void Attend(Prefetcher& prefetcher) const {
    if (keys_ <= 0 || reach_.some.Empty()) return;
    MultiplyKeys(prefetcher);
    if (job_.p.scoring.Caps()) Cap();
    if (job_.p.scoring.bias.data) AddBias();
    Hide();
    Vec decay[Vectors];
    Weigh(decay);
    AddValues(decay, prefetcher);
  }

 private:
  void MultiplyKeys(Prefetcher& prefetcher) const {
    const Workspace& memory = job_.memory;
    const int depth = CeilDiv(job_.p.head_size, Arithmetic::kPerWord), stride = PackedStride(depth);
    const float gain = job_.p.scoring.gain;
    float* scores = memory.scores;
    // The bias is needed next, and its rows lie far apart.
    const int bias_step = job_.p.scoring.bias.data ? CeilDiv(kRows * kBlockColumns<Vectors>, keys_) : 0;
    int bias_row = 0;
    const auto fetch = [&]() OA_INLINE_LAMBDA {
      prefetcher.Step();
      for (const int end = Min(bias_row + bias_step, kRows); bias_row < end; ++bias_row) {
        PrefetchRow(job_.BiasAt(first_row_ + bias_row, tile_.position[first_key_]), RowBytes(job_.p.type, keys_));
      }
    };
    const float* queries = memory.panel_queries + first_row_ * job_.query_stride();
    Arithmetic::template Multiply<Vectors>(
        {queries, memory.packed_keys + first_key_ * stride, depth, 1, stride, keys_}, fetch,
        [=](int at, int, Vec dot) OA_INLINE_LAMBDA { Store(scores + at, dot * gain); });
  }

  void Cap() const {
    float* scores = job_.memory.scores;
    const float cap = job_.p.scoring.cap;
    for (int at = 0; at < keys_ * kRows; at += kLanes) Store(scores + at, Capped(cap, Load(scores + at), VectorTanh{}));
  }

  void AddBias() const {
    const int keys = Min(keys_, tile_.count - first_key_);
    float* bias = job_.memory.bias;
    for (int row = 0; row < kRows; row += kLanes) {
      job_.LoadBias(first_row_ + row, kLanes, tile_, first_key_, keys);
      for (int key = 0; key < keys; key += kLanes) {
        float* scores = job_.memory.scores + key * kRows + row;
        ForEachColumn(bias + key, kScoreStride, [=](int i, Vec column) OA_INLINE_LAMBDA {
          Store(scores + i * kRows, Load(scores + i * kRows) + column);
        });
      }
    }
  }

  // Most tiles lie in the keys that all the rows see.
  void Hide() const {
    const int *begin = job_.memory.begin + first_row_, *end = job_.memory.end + first_row_;
    const int* position = tile_.position + first_key_;
    float* scores = job_.memory.scores;
    const auto hide = [&](int key) OA_INLINE_LAMBDA {
      OA_UNROLL
      for (int row = 0; row < kRows; row += kLanes) {
        const Ints visible = position[key] >= Load<Ints>(begin + row) && position[key] < Load<Ints>(end + row);
        float* at = scores + key * kRows + row;
        Store(at, visible ? Load(at) : Splat(-kInfinity));
      }
    };
    int low = 0;
    for (; low < keys_ && position[low] < reach_.all.begin; ++low) hide(low);
    for (int high = keys_ - 1; high >= low && position[high] >= reach_.all.end; --high) hide(high);
    for (int row = 0; job_.has_gaps && row < kRows; ++row) {
      job_.ForEachGap(first_row_ + row, position, keys_, [&](int key) { scores[key * kRows + row] = -kInfinity; });
    }
  }

  // Turns scores into weights, and says by how much each row's earlier sums must shrink.
  void Weigh(Vec* decay) const {
    float *scores = job_.memory.scores, *row_max = job_.memory.sums.max + first_row_;
    float* row_sum = job_.memory.sums.sum + first_row_;
    const int keys = keys_;
    Vec max[Vectors], pivot[Vectors], sum[Vectors] = {};
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) max[v] = Load(row_max + v * kLanes);
    for (const float* at = scores; at < scores + keys * kRows; at += 2 * kRows) {
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        max[v] = Larger(max[v], Larger(Load(at + v * kLanes), Load(at + kRows + v * kLanes)));
      }
    }
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      pivot[v] = Pivot(max[v]);
      decay[v] = Exp(Load(row_max + v * kLanes) - pivot[v]);
      Store(row_max + v * kLanes, max[v]);
    }
    for (int key = 0; key < keys; key += 2) {
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const float* at = scores + key * kRows + v * kLanes;
        sum[v] = Arithmetic::StoreWeights(scores + key / Arithmetic::kPerWord * kRows + v * kLanes, kRows,
                                          Exp(Load(at) - pivot[v]), Exp(Load(at + kRows) - pivot[v]), sum[v]);
      }
    }
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) Store(row_sum + v * kLanes, MulAdd(Load(row_sum + v * kLanes), decay[v], sum[v]));
  }

  void AddValues(const Vec* decay, Prefetcher& prefetcher) const {
    const Workspace& memory = job_.memory;
    float* values = memory.panel_values + first_row_ * job_.value_stride();
    Arithmetic::template Multiply<Vectors>(
        Arithmetic::template ValueProduct<Vectors>(memory.scores, memory.packed_values, first_key_, keys_,
                                                   job_.p.value_head_size),
        [&]() OA_INLINE_LAMBDA { prefetcher.Step(); },
        [=](int at, int v, Vec sum) OA_INLINE_LAMBDA { Store(values + at, MulAdd(Load(values + at), decay[v], sum)); });
  }

  const Job& job_;
  const KeyTile& tile_;
  const int first_row_;
  const Reach reach_;
  int first_key_;
  int keys_;
};

template <class Arithmetic, int Vectors = kPanelVectors>
OA_INLINE void AttendPanel(const Job& job, const KeyTile& tile, int first_row, Prefetcher& prefetcher) {
  if constexpr (Vectors > 1) {
    if (job.rows - first_row <= (Vectors - 1) * kLanes) {
      return AttendPanel<Arithmetic, Vectors - 1>(job, tile, first_row, prefetcher);
    }
  }
  Panel<Arithmetic, Vectors>(job, tile, first_row).Attend(prefetcher);
}

// Between [row, channel] and [panel, channel, row], in which only the last panel may be short of rows.
void TransposePanels(const Job& job, float* by_row, float* by_panel, int stride, int channels, bool to_panels) {
  const int rows = PadToLanes(job.rows);
  for (int row = 0; row < rows; row += kLanes) {
    const int first_row = row / kPanelRows * kPanelRows, panel_rows = Min(kPanelRows, rows - first_row);
    for (int channel = 0; channel < channels; channel += kLanes) {
      float* in_rows = by_row + row * stride + channel;
      float* in_panel = by_panel + first_row * stride + channel * panel_rows + row - first_row;
      float* to = to_panels ? in_panel : in_rows;
      const int to_stride = to_panels ? panel_rows : stride;
      ForEachColumn(to_panels ? in_rows : in_panel, to_panels ? stride : panel_rows,
                    [=](int i, Vec column) OA_INLINE_LAMBDA { Store(to + i * to_stride, column); });
    }
  }
}

template <class Arithmetic>
void AttendPanels(const Job& job) {
  const AttentionProblem& p = job.p;
  const Workspace& memory = job.memory;
  const int rows = PadToLanes(job.rows), stride = job.query_stride();
  for (int row = 0; row < job.rows; ++row) Arithmetic::PackQuery(memory.queries + row * stride, p.head_size);
  std::memset(memory.queries + job.rows * stride, 0, sizeof(float) * (rows - job.rows) * stride);
  TransposePanels(job, memory.queries, memory.panel_queries, stride, CeilDiv(p.head_size, Arithmetic::kPerWord), true);
  std::memset(memory.panel_values, 0, sizeof(float) * rows * job.value_stride());
  for (int row = 0; row < rows; ++row) memory.sums.max[row] = -kInfinity, memory.sums.sum[row] = 0;

  [[maybe_unused]] const typename Arithmetic::Scope scope{};
  const int steps = CeilDiv(rows, kPanelRows) * ((Arithmetic::kTileKeys + p.value_head_size) / 8);
  job.ForEachKeyTile({Arithmetic::kTileKeys, 1}, [&](const KeyTile& tile, const KeyTile& next) {
    const int keys = RoundUp(tile.count, 2);
    Arithmetic::PackKeys(p.cache.type, tile.key, keys, p.head_size, memory.packed_keys);
    Arithmetic::PackValues(p.cache.type, tile.value, keys, p.value_head_size, memory.packed_values);
    Prefetcher prefetcher(p, next, steps);
    for (int row = 0; row < rows; row += kPanelRows) AttendPanel<Arithmetic>(job, tile, row, prefetcher);
  });
  TransposePanels(job, memory.sums.values, memory.panel_values, job.value_stride(), p.value_head_size, false);
}

}  // namespace

void AttendPrefill(const Job& job) {
  const DataType type = job.p.cache.type;
  if (type == DataType::kBFloat16 || (type == DataType::kFloat32 && job.options.fast_math)) {
#if defined(OA_SIMD_AVX512)
    if (job.options.pairs == PairProducts::kTiles) return AttendPanels<TileArithmetic>(job);
    if (job.options.pairs == PairProducts::kVectors) return AttendPanels<PairArithmetic>(job);
#elif defined(OA_HAS_TILES)
    if (job.options.pairs == PairProducts::kEmulatedTiles) return AttendPanels<TileArithmetic>(job);
#endif
  }
  AttendPanels<FloatArithmetic>(job);
}

}  // namespace oa::cpu::OA_ISA
