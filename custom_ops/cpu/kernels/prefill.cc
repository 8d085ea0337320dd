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

// One vector of rows, each with `bias` added, into a panel.
template <class Arithmetic, class F>
OA_INLINE void TransposeQueries(const char* const* rows, const void* bias, int channels, float* to,
                                int64_t panel_rows) {
  ForEachVector<Arithmetic::kPerWord>(channels, [&](int channel, int count) OA_INLINE_LAMBDA {
    float* columns = to + channel / Arithmetic::kPerWord * panel_rows;
    const auto words = [&](int row) OA_INLINE_LAMBDA {
      return Arithmetic::ToWords(count, [&](int i, int n) OA_INLINE_LAMBDA {
        return Read<F>(rows[row], channel + i, n) + Read<F>(bias, channel + i, n);
      });
    };
    ForEachColumn(words, [&](int i, Vec column) OA_INLINE_LAMBDA { Store(columns + i * panel_rows, column); });
  });
}

template <class Arithmetic>
void BeginPanel(const Job& job, const PanelPlace& place) {
  const AttentionProblem& p = job.p;
  const Workspace& memory = job.memory;
  const bool in_place = !ChangesQueries(p) && (!p.query_bias || job.task.tile.members == 1);
  const void* bias =
      in_place && p.query_bias ? Advance(p.query_bias, p.type, memory.rows.head[0] * p.head_size) : kZeros;
  const char* prepared[kLanes];
  for (int i = 0; !in_place && i < kLanes; ++i) {
    prepared[i] = reinterpret_cast<const char*>(memory.queries + i * job.query_stride());
  }
  for (int i = 0, row = place.first_row; i < place.rows; i += kLanes, row += kLanes) {
    Store(memory.sums.max + row, Splat(-kInfinity));
    Store(memory.sums.sum + row, Vec{});
    if (!in_place) PrepareQueries(job, row, kLanes);
    Arithmetic::WithRowFormat(in_place ? p.type : DataType::kFloat32, [&](auto format) OA_INLINE_LAMBDA {
      TransposeQueries<Arithmetic, decltype(format)>(in_place ? memory.rows.input + row : prepared, bias, p.head_size,
                                                     place.queries + i, place.rows);
    });
  }
}

// WriteOutput for a vector of rows that need no more than a division and the bias, straight from the panel.
// Rows of padding repeat the last one.
template <class F>
OA_INLINE void WritePlainOutput(const Job& job, int row, const float* values, int64_t panel_rows) {
  const int channels = job.p.value_head_size;
  const void* bias =
      job.p.value_bias ? Advance(job.p.value_bias, job.p.type, job.task.tile.kv_head * channels) : kZeros;
  const Vec factor = 1.f / Load(job.memory.sums.sum + row);
  char* const* rows = job.memory.rows.output + row;
  ForEachVector(channels, [&](int channel, int count) OA_INLINE_LAMBDA {
    const float* columns = values + channel * panel_rows;
    const Vec added = Read<F>(bias, channel, count);
    ForEachColumn([&](int i) OA_INLINE_LAMBDA { return Load(columns + i * panel_rows) * factor; },
                  [&](int r, Vec x) OA_INLINE_LAMBDA { Write<F>(rows[r], channel, x + added, count); });
  });
}

template <class Arithmetic>
void EndPanel(const Job& job, const PanelPlace& place) {
  const AttentionProblem& p = job.p;
  const Sums& sums = job.memory.sums;
  const int64_t stride = job.value_stride(), panel_rows = place.rows;
  const bool split = job.task.splits > 1;
  const bool plain = !split && !p.cache.value_scale.data && !p.scoring.HasSink();
  for (int i = 0, row = place.first_row; i < place.rows; i += kLanes, row += kLanes) {
    if (plain && !AnyLane(Load(sums.sum + row) == 0)) {
      Arithmetic::WithRowFormat(p.type, [&](auto format) OA_INLINE_LAMBDA {
        WritePlainOutput<decltype(format)>(job, row, place.values + i, panel_rows);
      });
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
OA_INLINE bool AttendPanel(const Job& job, const KeyTile& tile, const TileOperands& operands, const PanelPlace& place,
                           bool begins, Prefetcher& prefetcher) {
  if constexpr (Vectors > 1) {
    if (place.rows < Vectors * kLanes)
      return AttendPanel<Arithmetic, Vectors - 1>(job, tile, operands, place, begins, prefetcher);
  }
  return Panel<Arithmetic, Vectors>(job, tile, operands, place).Attend(begins, prefetcher);
}

// Evenly spaced rows that need no conversion are multiplied where they lie, which on a Xeon is 3 to 10% faster than
// packing them.
template <class Arithmetic>
OA_INLINE TileOperands FindOperands(const Job& job, const KeyTile& tile) {
  const AttentionProblem& p = job.p;
  const KvCache& cache = p.cache;
  const int count = tile.count, even = RoundUp(count, 2);
  const bool in_place = count > 1 && !cache.paging.table && tile.position[count - 1] - tile.position[0] == count - 1 &&
                        Arithmetic::ReadsKeysInPlace(p, tile);
  // A block of P V reads a little of every row. Rows that lie whole pages apart all compete for one set of L1.
  const bool values_in_place = Arithmetic::kPerWord == 1 && in_place && p.value_head_size % 2 == 0 &&
                               (cache.value.row_stride % 4096 || job.rows <= kPanelRows);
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
int EvenTileKeys(KeyRange keys, int usual, int most, int step) {
  const int count = Max(keys.end - keys.begin, 1), tiles = CeilDiv(count, most);
  return tiles > 4 ? usual : Min(RoundUp(CeilDiv(count, tiles), step), most);
}

// The queries of the panel that begins at `row`. After a task's last panel comes the next task's first.
OA_INLINE void AimAtQueries(const Job& job, int row, int panel_rows, Prefetcher& prefetcher) {
  const AttentionProblem& p = job.p;
  const int bytes = RowBytes(p.type, p.head_size);
  if (row < job.rows) return prefetcher.Add(job.memory.rows.input + row, Min(panel_rows, job.rows - row), bytes);
  if (!job.next_task || job.next_task->tile.decode) return;
  QueryTile tile = job.next_task->tile;
  tile.rows = Min(tile.rows, panel_rows);
  tile.kv_heads = 1;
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
    bool attended = false;
    if (attends) {
      Prefetcher prefetcher(job.options.streams_through_l2);
      if (ends) prefetcher.Add(memory.rows.output + row, count, RowBytes(p.type, p.value_head_size));
      if (row + count < rows ? begins : ends) AimAtQueries(job, row + count, panel_rows, prefetcher);
      if (ahead) prefetcher.AddKeys(p, *ahead, fetched, share);
      fetched += share;
      attended = AttendPanel<Arithmetic>(job, step.tile, operands, place, begins, prefetcher);
    }
    if (begins && !attended) std::memset(place.values, 0, sizeof(float) * count * job.value_stride());
    if (ends) EndPanel<Arithmetic>(job, place);
  }
}

template <class Arithmetic>
void AttendPanels(const Job& job) {
  const int panel_rows = Arithmetic::kNarrow ? kNarrowPanelRows : ChoosePanelRows(job);
  const int longer = Arithmetic::kNarrow || panel_rows < kPanelRows ? kMaxTileKeys / kWideTileKeys : 1;
  const TileShape shape{EvenTileKeys(job.task.keys, longer * Arithmetic::kTileKeys, longer * kWideTileKeys,
                                     longer > 1 ? kNarrowPanelRows : Arithmetic::kBlockKeys),
                        1};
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
  [[maybe_unused]] const PairProducts products = ProductsOf(job.p, job.options);
#if defined(OA_SIMD_AVX512)
  if (products == PairProducts::kTiles) return AttendPanels<TileArithmetic>(job);
  if (products == PairProducts::kVectors) return AttendPanels<PairArithmetic>(job);
#elif defined(OA_SIMD_NEON)
  if (products == PairProducts::kVectors) return AttendPanels<MatrixArithmetic>(job);
#elif defined(OA_HAS_TILES)
  if (products == PairProducts::kEmulatedTiles) return AttendPanels<TileArithmetic>(job);
#endif
  AttendPanels<FloatArithmetic>(job);
}

}  // namespace oa::cpu::OA_ISA
