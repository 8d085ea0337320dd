// Prefill tiles: many query rows. Rows lie along the lanes.
//
// Arithmetic is the limit here. With queries, scores and sums all transposed, both products broadcast single elements
// of K and V, which therefore are never transposed, and the softmax needs no sum across lanes. Each key tile serves
// every panel of the task, and is packed only if it must be.
#include "cpu/kernels/neon_products.h"
#include "cpu/kernels/panel.h"
#include "cpu/kernels/tile_products.h"

namespace oa::cpu::OA_ISA {
namespace {

constexpr float kNoBias[kMaxHeadSize] = {};

// One vector of rows, of which row(i, channel, count) reads a vector of channels, into a panel.
template <class Row>
OA_INLINE void TransposeQueries(Row row, int channels, float* to, int64_t panel_rows) {
  ForEachVector(channels, [&](int channel, int count) OA_INLINE_LAMBDA {
    float* columns = to + channel * panel_rows;
    ForEachColumn([&](int i) OA_INLINE_LAMBDA { return row(i, channel, count); },
                  [&](int i, Vec column) OA_INLINE_LAMBDA { Store(columns + i * panel_rows, column); });
  });
}

template <class Arithmetic>
void BeginPanel(const Job& job, const PanelPlace& place) {
  const AttentionProblem& p = job.p;
  const Workspace& memory = job.memory;
  const int channels = p.head_size, stride = job.query_stride();
  const bool in_place =
      Arithmetic::kPerWord == 1 && !ChangesQueries(p) && (!p.query_bias || job.task.tile.members == 1);
  for (int i = 0, row = place.first_row; i < place.rows; i += kLanes, row += kLanes) {
    Store(memory.sums.max + row, Splat(-kInfinity));
    Store(memory.sums.sum + row, Vec{});
    if (in_place) {
      const void* bias = p.query_bias ? Advance(p.query_bias, p.type, memory.rows.head[0] * channels) : kNoBias;
      const char* const* rows = memory.rows.input + row;
      const auto read = [=](int r, int channel, int count) OA_INLINE_LAMBDA {
        return Read<Float32>(rows[r], channel, count) + Read<Float32>(bias, channel, count);
      };
      TransposeQueries(read, channels, place.queries + i, place.rows);
    } else {
      float* rows = memory.queries;
      PrepareQueries(job, row, kLanes);
      for (int r = 0; r < kLanes; ++r) Arithmetic::PackQuery(rows + r * stride, channels);
      const auto read = [=](int r, int word, int) OA_INLINE_LAMBDA { return Load(rows + r * stride + word); };
      TransposeQueries(read, PadToLanes(CeilDiv(channels, Arithmetic::kPerWord)), place.queries + i, place.rows);
    }
  }
  std::memset(place.values, 0, sizeof(float) * place.rows * job.value_stride());
}

// WriteOutput for a vector of rows that need no more than a division and the bias, straight from the panel.
// Rows of padding repeat the last one.
OA_INLINE void WritePlainOutput(const Job& job, int row, const float* values, int64_t panel_rows) {
  const int channels = job.p.value_head_size;
  const void* bias =
      job.p.value_bias ? Advance(job.p.value_bias, job.p.type, job.task.tile.kv_head * channels) : kNoBias;
  const Vec factor = 1.f / Load(job.memory.sums.sum + row);
  char* const* rows = job.memory.rows.output + row;
  ForEachVector(channels, [&](int channel, int count) OA_INLINE_LAMBDA {
    const float* columns = values + channel * panel_rows;
    const Vec added = Read<Float32>(bias, channel, count);
    ForEachColumn([&](int i) OA_INLINE_LAMBDA { return Load(columns + i * panel_rows) * factor; },
                  [&](int r, Vec x) OA_INLINE_LAMBDA { Write<Float32>(rows[r], channel, x + added, count); });
  });
}

void EndPanel(const Job& job, const PanelPlace& place) {
  const AttentionProblem& p = job.p;
  const Sums& sums = job.memory.sums;
  const int64_t stride = job.value_stride(), panel_rows = place.rows;
  const bool split = job.task.splits > 1;
  const bool plain = !split && p.type == DataType::kFloat32 && !p.cache.value_scale.data && !p.scoring.HasSink();
  for (int i = 0, row = place.first_row; i < place.rows; i += kLanes, row += kLanes) {
    if (plain && !AnyLane(Load(sums.sum + row) == 0)) {
      WritePlainOutput(job, row, place.values + i, panel_rows);
      continue;
    }
    Store(sums.max + row, Load(sums.max + row) * ScoreUnit(p.scoring));
    for (int channel = 0; channel < stride; channel += kLanes) {
      float* to = sums.values + (split ? row : 0) * stride + channel;
      ForEachColumn(place.values + channel * panel_rows + i, panel_rows,
                    [=](int r, Vec column) OA_INLINE_LAMBDA { Store(to + r * stride, column); });
    }
    if (!split) WriteOutput(job, row, Min(job.rows - row, kLanes));
  }
}

template <class Arithmetic, int Vectors = kPanelVectors>
OA_INLINE void AttendPanel(const Job& job, const KeyTile& tile, const TileOperands& operands, const PanelPlace& place,
                           Prefetcher& prefetcher) {
  if constexpr (Vectors > 1) {
    if (place.rows < Vectors * kLanes)
      return AttendPanel<Arithmetic, Vectors - 1>(job, tile, operands, place, prefetcher);
  }
  Panel<Arithmetic, Vectors>(job, tile, operands, place).Attend(prefetcher);
}

// Evenly spaced float32 rows are multiplied where they lie, which on a Xeon is 3 to 10% faster than packing them.
template <class Arithmetic>
OA_INLINE TileOperands FindOperands(const Job& job, const KeyTile& tile) {
  const AttentionProblem& p = job.p;
  const KvCache& cache = p.cache;
  const int count = tile.count, even = RoundUp(count, 2);
  const bool in_place = Arithmetic::kPerWord == 1 && cache.type == DataType::kFloat32 && count > 1 &&
                        !cache.paging.table && tile.position[count - 1] - tile.position[0] == count - 1;
  // A block of P V reads a little of every row. Rows that lie whole pages apart all compete for one set of L1.
  const bool values_in_place =
      in_place && p.value_head_size % 2 == 0 && (cache.value.row_stride % 4096 || job.rows <= kPanelRows);
  TileOperands operands{{job.memory.packed_keys, PackedStride(CeilDiv(p.head_size, Arithmetic::kPerWord))},
                        {job.memory.packed_values, PackedStride(p.value_head_size)},
                        in_place ? count : even};
  if (in_place) {
    operands.keys = {reinterpret_cast<const float*>(tile.key[0]), cache.key.row_stride / 4};
  } else {
    Arithmetic::PackKeys(cache.type, tile.key, even, p.head_size, job.memory.packed_keys);
  }
  if (values_in_place) {
    operands.values = {reinterpret_cast<const float*>(tile.value[0]), cache.value.row_stride / 4};
  } else {
    Arithmetic::PackValues(cache.type, tile.value, even, p.value_head_size, job.memory.packed_values);
  }
  return operands;
}

OA_INLINE Reach ReachOfRows(const Job& job, int first, int count) {
  const Reach* reaches = job.memory.panel_reaches;
  return Combine(reaches[first / kNarrowPanelRows], reaches[(first + count - 1) / kNarrowPanelRows]);
}

// A narrow panel loads more for each product, so it must spare an eighth of the scores. On a Xeon it then gains 6%.
int ChoosePanelRows(const Job& job) {
  const auto scores = [&](int panel_rows) {
    int64_t sum = 0;
    for (int row = 0; row < job.rows; row += panel_rows) {
      const int count = Min(panel_rows, job.rows - row);
      const KeyRange keys = ReachOfRows(job, row, count).some;
      sum += int64_t{count} * Max(keys.end - keys.begin, 0);
    }
    return sum;
  };
  return job.reach.HasGaps() && 8 * scores(kNarrowPanelRows) < 7 * scores(kPanelRows) ? kNarrowPanelRows : kPanelRows;
}

// Tiles of about `usual` keys, but leaving no small one.
int EvenTileKeys(KeyRange keys, int usual, int step) {
  const int count = Max(keys.end - keys.begin, 1), tiles = CeilDiv(count, kMaxTileKeys);
  return tiles > 4 ? usual : Min(RoundUp(CeilDiv(count, tiles), step), kMaxTileKeys);
}

// The queries of the panel that begins at `row`. After a task's last panel comes the next task's first.
OA_INLINE void AimAtQueries(const Job& job, int row, int panel_rows, Prefetcher& prefetcher) {
  const AttentionProblem& p = job.p;
  const int bytes = RowBytes(p.type, p.head_size);
  if (row < job.rows) return prefetcher.Add(job.memory.rows.input + row, Min(panel_rows, job.rows - row), bytes);
  if (!job.next_task || job.next_task->tile.decode) return;
  QueryTile tile = job.next_task->tile;
  tile.rows = Min(tile.rows, panel_rows);
  ListRows(p, tile, ResolveSequence(p, tile.entry), job.memory.next_rows);
  prefetcher.Add(job.memory.next_rows.input, tile.rows, bytes);
}

// Where a key tile lies among those of its task.
struct TileStep {
  const KeyTile &tile, &next;
  int walked;  // the earlier tiles' keys lie before this position; 0 if there are none

  bool IsFirst() const { return walked == 0; }
  bool IsLast() const { return next.count == 0; }
  int End() const { return tile.count ? tile.position[tile.count - 1] + 1 : 0; }

  bool Meets(KeyRange keys) const { return tile.count && keys.begin < End() && tile.position[0] < keys.end; }
  bool StartedBefore(KeyRange keys) const { return !IsFirst() && keys.begin < walked; }
  bool FinishedBefore(KeyRange keys) const { return !IsFirst() && keys.end <= tile.position[0]; }
  bool Finishes(KeyRange keys) const { return IsLast() || keys.end <= next.position[0]; }
};

// A panel begins at the first key tile that it sees and ends at the last, so under a narrow mask few are open at once.
// Each fetches its own output, the next panel's queries, and a share of the next keys. One head's rows fall into few of
// a cache's sets, so fetching a whole task ahead is slower: on Zen 5, by up to a tenth.
template <class Arithmetic>
void AttendTile(const Job& job, const TileStep& step, const KeyTile* ahead, int panel_rows) {
  const AttentionProblem& p = job.p;
  const Workspace& memory = job.memory;
  const int rows = PadToLanes(job.rows);
  const TileOperands operands = FindOperands<Arithmetic>(job, step.tile);
  int attending = 0;
  for (int row = 0; row < rows; row += panel_rows) {
    attending += step.Meets(ReachOfRows(job, row, Min(panel_rows, rows - row)).some);
  }
  const int share = ahead ? RoundUp(CeilDiv(ahead->count, Max(attending, 1)), Prefetcher::kRowsAtOnce) : 0;
  for (int row = 0, fetched = 0; row < rows; row += panel_rows) {
    // With one key tile, the panels take turns in one place, which stays in L1.
    const int slot = step.IsFirst() && step.IsLast() ? 0 : row, count = Min(panel_rows, rows - row);
    const PanelPlace place{row, count, memory.panel_queries + slot * job.query_stride(),
                           memory.panel_values + slot * job.value_stride(), ReachOfRows(job, row, count)};
    const KeyRange keys = place.reach.some;
    if (step.FinishedBefore(keys)) continue;
    const bool attends = step.Meets(keys), ends = step.Finishes(keys);
    const bool begins = !step.StartedBefore(keys) && (attends || ends);
    if (begins) BeginPanel<Arithmetic>(job, place);
    if (attends) {
      Prefetcher prefetcher(job.options.streams_through_l2);
      if (ends) prefetcher.Add(memory.rows.output + row, count, RowBytes(p.type, p.value_head_size));
      if (row + count < rows ? begins : ends) AimAtQueries(job, row + count, panel_rows, prefetcher);
      if (ahead) prefetcher.AddKeys(p, *ahead, fetched, share);
      fetched += share;
      AttendPanel<Arithmetic>(job, step.tile, operands, place, prefetcher);
    }
    if (ends) EndPanel(job, place);
  }
}

template <class Arithmetic>
void AttendPanels(const Job& job) {
  const int panel_rows = ChoosePanelRows(job);
  const TileShape shape{EvenTileKeys(job.task.keys, Arithmetic::kTileKeys, Arithmetic::kBlockKeys), 1};
  [[maybe_unused]] const typename Arithmetic::Scope scope{};
  int walked = 0;
  const auto attend = [&](const KeyTile& tile, const KeyTile& next) {
    const TileStep step{tile, next, walked};
    AttendTile<Arithmetic>(job, step, step.IsLast() ? job.NextTaskKeys(shape) : &next, panel_rows);
    walked = step.End();
  };
  job.ForEachKeyTile(shape, attend);
  if (walked == 0) attend(job.memory.key_tiles[0], job.memory.key_tiles[0]);
}

}  // namespace

void AttendPrefill(const Job& job) {
  const DataType type = job.p.cache.type;
  if (type == DataType::kBFloat16 || (type == DataType::kFloat32 && job.options.fast_math)) {
#if defined(OA_SIMD_AVX512)
    if (job.options.pairs == PairProducts::kTiles) return AttendPanels<TileArithmetic>(job);
    if (job.options.pairs == PairProducts::kVectors) return AttendPanels<PairArithmetic>(job);
#elif defined(OA_SIMD_NEON)
    if (job.options.pairs == PairProducts::kVectors) return AttendPanels<MatrixArithmetic>(job);
#elif defined(OA_HAS_TILES)
    if (job.options.pairs == PairProducts::kEmulatedTiles) return AttendPanels<TileArithmetic>(job);
#endif
  }
  AttendPanels<FloatArithmetic>(job);
}

}  // namespace oa::cpu::OA_ISA
