// A panel: a few vectors of a prefill tile's rows, from its queries, through one key tile after another, to its sums.
#pragma once

#include "cpu/kernels/prefill_products.h"

namespace oa::cpu::OA_ISA {

// Without a cap or a bias, a positive gain keeps the order of the products. They then serve as scores, and the gain
// joins the exponential's change of base.
OA_INLINE bool ProductsAreScores(const Scoring& scoring) {
  return scoring.gain > 1e-30f && scoring.gain < 1e30f && !scoring.Caps() && !scoring.bias.data;
}

// What a panel's scores, and its rows' `max`, must be multiplied by.
OA_INLINE float ScoreUnit(const Scoring& scoring) { return ProductsAreScores(scoring) ? scoring.gain : 1; }

// Where a panel keeps its state, as [channel, row].
struct PanelPlace {
  int first_row;
  int rows;  // whole vectors
  float* queries;
  float* values;
  Reach reach;
};

// A key tile's rows, packed or where they lie.
struct TileOperands {
  StridedRows keys, values;
  int count;  // that may be read
};

// One vector of a panel's rows: their scores, once these are multiplied by `gain`.
struct ScoreColumns {
  float* first;
  int64_t stride;
  float gain;

  OA_INLINE void Add(int key, Vec bias) const {
    Store(first + key * stride, MulAdd(Load(first + key * stride), Splat(gain), bias));
  }
};

// For keys [first, first + count) of a tile, and the vector of rows from `row` on.
inline void AddBias(const Job& job, int row, const KeyTile& tile, int first, int count, ScoreColumns scores) {
  // Neighbouring rows of a bias for each key are the same, and those of a relative bias start one element earlier.
  const BiasRow* rows = job.memory.bias_rows + row;
  const int64_t step = rows[1].offset - rows[0].offset;
  bool even = (step == 0 || step == -1) && !rows[0].scattered;
  for (int i = 2; even && i < kLanes; ++i) even = rows[i].offset == rows[0].offset + i * step;
  if (even) {
    const char* last_row = job.BiasAt(row + kLanes - 1, 0);
    const int* position = tile.position + first;
    return WithDataFormat(job.p.type, [&](auto format) OA_INLINE_LAMBDA {
      using F = decltype(format);
      for (int key = 0; step == 0 && key < count; ++key) scores.Add(key, Splat(ReadOne<F>(last_row, position[key])));
      for (int key = 0; step != 0 && key < count; ++key) scores.Add(key, Reverse(Read<F>(last_row, position[key])));
    });
  }
  job.LoadBias(row, kLanes, tile, first, count);
  for (int key = 0; key < count; key += kLanes) {
    ForEachColumn(job.memory.bias + key, kScoreStride,
                  [=](int i, Vec column) OA_INLINE_LAMBDA { scores.Add(key + i, column); });
  }
}

// One panel against the keys of a tile that any of its rows can see.
template <class Arithmetic, int Vectors>
class Panel {
 public:
  static constexpr int kRows = Vectors * kLanes;

  Panel(const Job& job, const KeyTile& tile, const TileOperands& operands, const PanelPlace& place)
      : job_(job), tile_(tile), operands_(operands), place_(place), first_row_(place.first_row), reach_(place.reach) {
    // Keys are taken in twos. One too many is masked like any other.
    const int begin = tile.CountBefore(reach_.some.begin), end = tile.CountBefore(reach_.some.end);
    first_key_ = Min(begin, operands.count - 2) & -Arithmetic::kKeyStep;
    keys_ = begin < end ? RoundUp(end, 2) - first_key_ : 0;
    if (kSkipsCorners<Vectors, kBlockColumns<Vectors>> && keys_ && reach_.HasGaps()) FindSharedKeys();
  }

  // Says whether there are any. Where it `begins`, it overwrites the panel's values.
  bool Attend(bool begins, Prefetcher& prefetcher) const {
    if (keys_ == 0) return false;
    prefetcher.SpreadOver(keys_ + (Arithmetic::kProductsFetch ? keys_ + job_.p.value_head_size : 0));
    MultiplyKeys(prefetcher);
    if (!ProductsAreScores(job_.p.scoring)) Rescore();
    Hide();
    Vec decay[Vectors];
    Weigh(decay, prefetcher);
    AddValues(begins ? nullptr : decay, prefetcher);
    return true;
  }

 private:
  // Even numbers, counted from `first_key_`.
  void FindSharedKeys() {
    const int *begin = job_.memory.begin + first_row_ + kLanes, *end = job_.memory.end + first_row_;
    KeyRange hull = NoKeys();
    for (int i = 0; i < kLanes; ++i) hull = Hull(hull, {begin[i], end[i]});
    shared_.begin = Min(Max(tile_.CountBefore(hull.begin) - first_key_, 0), keys_ - 2) & -2;
    shared_.end = Max(RoundUp(tile_.CountBefore(hull.end), 2) - first_key_, shared_.begin);
  }

  void MultiplyKeys(Prefetcher& prefetcher) const {
    // A bias with a row for each query is needed next, and those lie far apart.
    const ScoreBias& bias = job_.p.scoring.bias;
    for (int row = 0; bias.data && bias.query_stride > 0 && row < kRows; ++row) {
      PrefetchRow(job_.BiasAt(first_row_ + row, tile_.position[first_key_]), RowBytes(job_.p.type, keys_));
    }
    const StridedRows keys = operands_.keys;
    const int depth = CeilDiv(job_.p.head_size, Arithmetic::kPerWord);
    Arithmetic::template Multiply<Vectors>({place_.queries, keys.data + first_key_ * keys.stride, depth, 1, keys.stride,
                                            CountReadable(), job_.memory.scores, shared_},
                                           prefetcher, StoreScores{});
  }

  int CountReadable() const { return Min(keys_, operands_.count - first_key_); }

  void Rescore() const {
    const Scoring& scoring = job_.p.scoring;
    float* scores = job_.memory.scores;
    const float gain = scoring.gain, cap = scoring.cap;
    // Without a cap, the gain is applied along with the bias.
    const bool apart = scoring.Caps() || !scoring.bias.data;
    for (int at = 0; apart && at < keys_ * kRows; at += kLanes) {
      Store(scores + at, Score(gain, cap, Load(scores + at), VectorTanh{}));
    }
    for (int row = 0; scoring.bias.data && row < kRows; row += kLanes) {
      AddBias(job_, first_row_ + row, tile_, first_key_, Min(keys_, tile_.count - first_key_),
              {scores + row, kRows, apart ? 1 : gain});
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

  // What to add to a vector of rows' scores, times `unit`, to take `pivot` off them. Its rounding error is that of the
  // largest score. If that could overflow the exponential, the pivot is taken off beforehand.
  OA_INLINE Vec TakeOffset(float* scores, Vec pivot, Vec unit) const {
    const Vec offset = -pivot * unit;
    if (!AnyLane(Abs(offset) > 1024.f)) return offset;
    for (int key = 0; key < keys_; ++key) Store(scores + key * kRows, Load(scores + key * kRows) - pivot);
    return Vec{};
  }

  // Turns scores into weights, and says by how much each row's earlier sums must shrink.
  void Weigh(Vec* decay, Prefetcher& prefetcher) const {
    float *scores = job_.memory.scores, *row_max = job_.memory.sums.max + first_row_;
    float* row_sum = job_.memory.sums.sum + first_row_;
    const int keys = keys_;
    const Vec unit = Splat(ScoreUnit(job_.p.scoring) * kLog2E);
    Vec max[Vectors], offset[Vectors], sum[Vectors] = {};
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
      const Vec earlier = Load(row_max + v * kLanes);
      if (Arithmetic::kSlack > 0 && !AnyLane((max[v] - earlier) * unit > Arithmetic::kSlack)) max[v] = earlier;
      const Vec pivot = Pivot(max[v]);
      decay[v] = Exp2((earlier - pivot) * unit);
      offset[v] = TakeOffset(scores + v * kLanes, pivot, unit);
      Store(row_max + v * kLanes, max[v]);
    }
    for (int key = 0; key < keys; key += 2) {
      if (key % Prefetcher::kColumnsPerStep == 0) prefetcher.Step();
      OA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const float* at = scores + key * kRows + v * kLanes;
        sum[v] = Arithmetic::StoreWeights(scores + key / Arithmetic::kPerWord * kRows + v * kLanes, kRows,
                                          Arithmetic::Weight(MulAdd(Load(at), unit, offset[v])),
                                          Arithmetic::Weight(MulAdd(Load(at + kRows), unit, offset[v])), sum[v]);
      }
    }
    OA_UNROLL
    for (int v = 0; v < Vectors; ++v) Store(row_sum + v * kLanes, MulAdd(Load(row_sum + v * kLanes), decay[v], sum[v]));
  }

  void AddValues(const Vec* decay, Prefetcher& prefetcher) const {
    Product product = Arithmetic::template ValueProduct<Vectors>(
        job_.memory.scores, operands_.values, first_key_, CountReadable(), job_.p.value_head_size, place_.values);
    product.shared = {shared_.begin / Arithmetic::kPerWord, shared_.end / Arithmetic::kPerWord};
    Arithmetic::template Multiply<Vectors>(product, prefetcher, AddToValues{decay});
  }

  const Job& job_;
  const KeyTile& tile_;
  const TileOperands& operands_;
  const PanelPlace place_;
  const int first_row_;
  const Reach reach_;
  int first_key_;
  int keys_;
  KeyRange shared_{0, kMaxLength};  // see Product
};

}  // namespace oa::cpu::OA_ISA
