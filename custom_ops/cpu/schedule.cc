#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <vector>

#include "cpu/key_tiles.h"
#include "cpu/machine.h"
#include "cpu/parallel.h"

namespace oa::cpu {
namespace {

// Enough tasks to balance sixteen threads, and few enough that their set-up does not show on two.
constexpr int kWantedTiles = 64;
constexpr int kFewestSplits = 8, kMostSplits = 64;
constexpr int kCyclesPerExtraSplit = 100'000;
constexpr int kPanelBytes = 256 << 10;  // of a prefill tile's queries and sums: half of the smallest L2 in use
constexpr int kMinSplitKeys = 256;
constexpr int kMinSplitCycles = 25'000;
constexpr int kSplitAlignment = 16;  // the smallest page
constexpr int kMaxPrefillRows = 512;
constexpr int kMaxDecodeRows = 128;
constexpr int kCyclesPerBundle = 30'000;  // of the heads in one prefill task
static_assert(kCyclesPerBundle < 2 * kMinSplitCycles, "the splits of a prefill tile have one KV head");
constexpr int kFewestRowsApart = 32;  // that get a tile of their own for sharing no key with their neighbours
constexpr int kHalvedTasks = 16;      // the last one of each of sixteen threads
// Short tasks go to a worker in runs: neighbouring heads share pages, and each task fetches for the next.
constexpr int kCyclesPerRun = 1'000'000, kLongestRun = 16;

int WantedTiles(const TileLimits& limits) { return kWantedTiles / limits.coarseness; }

class Tiler {
 public:
  Tiler(const AttentionProblem& p, const TileLimits& limits)
      : p_(p), limits_(limits), prefill_rows_(ChoosePrefillRows()) {
    cuts_.reserve(p.batch);
    for (int entry = 0; entry < p.batch; ++entry) CutEntry(entry);
  }

  // Calls visit(task) for each query tile, unsplit. Tiles that share keys stay together, while those are in the cache.
  template <class Visit>
  void ForEachTile(Visit visit) const {
    for (auto first = cuts_.begin(), end = first; first != cuts_.end(); first = end) {
      for (++end; end != cuts_.end() && SharesKeys(end[-1], *end);) ++end;
      for (int kv_head = 0; kv_head < p_.kv_heads; kv_head += first->tile.kv_heads) {
        for (auto cut = first; cut != end; ++cut) {
          Task task = *cut;
          task.tile.kv_head = kv_head;
          task.tile.kv_heads = std::min(task.tile.kv_heads, p_.kv_heads - kv_head);
          task.cycles *= task.tile.kv_heads;
          visit(task);
        }
      }
    }
  }

 private:
  // Every KV head is cut alike.
  void CutEntry(int entry) {
    const Sequence s = ResolveSequence(p_, entry);
    if (s.queries == 0) return;
    const int step = p_.mask.blocks.rows ? p_.mask.blocks.layouts : 1;
    const size_t first = cuts_.size();
    for (int member = 0; member < std::min(step, p_.group()); ++member) {
      QueryTile heads{};
      heads.entry = entry;
      heads.kv_heads = HeadsTogether(s);
      heads.member = member;
      heads.members = CeilDiv(p_.group() - member, step);
      heads.member_step = step;
      CutRows(s, heads);
    }
    Task& last = cuts_.back();
    if (cuts_.size() == first + 1 && !last.tile.decode) last.tile.kv_heads = HeadsInTurn(last);
  }

  // Whether `b` finds most of its keys among those of `a`. If not, it is better to go on to the next head of the same
  // tokens, which lies beside this one.
  static bool SharesKeys(const Task& a, const Task& b) {
    const KeyRange both = Overlap(a.keys, b.keys);
    return a.tile.entry == b.tile.entry && !both.Empty() && both.end - both.begin > (b.keys.end - b.keys.begin) / 2;
  }

  // More rows share the packing of each key tile.
  int ChoosePrefillRows() const {
    const int64_t fitting = kPanelBytes / (sizeof(float) * (p_.head_size + p_.value_head_size));
    const int64_t tokens = p_.Tokens(p_.query_length);
    const int64_t rows = std::min<int64_t>({fitting, tokens * p_.heads / WantedTiles(limits_), kMaxPrefillRows});
    return RoundUp(static_cast<int>(std::max<int64_t>(std::min(rows, RowsUnderWindow()), 64)), limits_.panel_rows);
  }

  // Under a narrow window, a task is best cut to one tile of keys: no panel then takes its keys in two parts.
  int64_t RowsUnderWindow() const {
    const int64_t rows = int64_t{kMaxTileKeys + 1 - WidestBand(p_, 0)} * p_.group();
    const bool pays = p_.lengths.total > kMaxTileKeys && rows >= kMaxTileKeys / 2;
    return pays ? rows / limits_.panel_rows * limits_.panel_rows : kMaxPrefillRows;
  }

  // About `prefill_rows_`, but leaving no small tile, which would pack all the keys for a few rows.
  int64_t EvenRows(int64_t rows) const {
    const int64_t tiles = std::max<int64_t>((rows + prefill_rows_ / 2) / prefill_rows_, 1);
    return RoundUp<int64_t>(CeilDiv(rows, tiles), limits_.panel_rows);
  }

  // Where a token's KV heads lie side by side, as in a paged cache, decode reads them together: memory is slow to
  // deliver one head's scattered rows.
  int HeadsTogether(const Sequence& s) const {
    const int64_t rows = int64_t{s.queries} * p_.group();
    const bool interleaved = p_.cache.key.head_stride < p_.cache.key.row_stride;
    if (!interleaved || p_.mask.blocks.rows || rows > limits_.decode_rows) return 1;
    return std::min<int>(p_.kv_heads, kMaxDecodeRows / rows);
  }

  // Very short tasks are bundled: one thread lists them while the others wait, and all take them from one counter.
  int HeadsInTurn(const Task& cut) const {
    const int64_t most =
        std::min<int64_t>(kCyclesPerBundle / cut.cycles, int64_t{p_.batch} * p_.kv_heads / kWantedTiles);
    return CeilDiv(p_.kv_heads, CeilDiv<int>(p_.kv_heads, std::clamp<int64_t>(most, 1, p_.kv_heads)));
  }

  // No tile spans two groups of queries: rows of the block layout, or texts packed end to end. This is where the group
  // that ends at `end` begins.
  int GroupBegin(const Sequence& s, const QueryTile& tile, int end) const {
    const int first =
        p_.mask.blocks.rows ? std::max(end - 1 - (s.query_position + end - 1) % p_.mask.blocks.block_size, 0) : 0;
    if (!p_.mask.reaches) return first;
    const int fewest = CeilDiv(kFewestRowsApart, tile.members);
    int lowest_key = kMaxLength;
    for (int query = end - 1; query >= first + fewest; --query) {
      lowest_key = std::min(lowest_key, ReachOf(p_, s, tile.entry, query).some.begin);
      const KeyRange before = ReachOf(p_, s, tile.entry, query - 1).some;
      if (end - query >= fewest && !before.Empty() && before.end <= lowest_key) return query;
    }
    return first;
  }

  // The last queries come first, because under a causal mask they take the longest.
  void CutRows(const Sequence& s, QueryTile tile) {
    for (int end = s.queries, begin; end > 0; end = begin) {
      begin = GroupBegin(s, tile, end);
      const int64_t rows = int64_t{end - begin} * tile.members;
      tile.decode = rows <= limits_.decode_rows || p_.qk;
      const int64_t step = tile.decode ? prefill_rows_ : EvenRows(rows);
      for (int64_t row = (rows - 1) / step * step; row >= 0; row -= step) {
        tile.first_query = begin + static_cast<int>(row / tile.members);
        tile.skipped = static_cast<int>(row % tile.members);
        tile.rows = static_cast<int>(std::min(step, rows - row));
        const KeyRange keys = ReachOfQueries(p_, s, tile.entry, tile.first_query, tile.Query(tile.rows - 1)).some;
        cuts_.push_back({tile, keys, 0, 1, 0, Cycles(tile, keys)});
      }
    }
  }

  // Of one KV head.
  float Cycles(const QueryTile& tile, KeyRange keys) const {
    constexpr int kSetUpKeys = 16;  // preparing a row and writing its output cost about as much as this many keys
    const float channels =
        1.f * (std::max(keys.end - keys.begin, 0) + kSetUpKeys) * (p_.head_size + p_.value_head_size);
    return channels * tile.rows / (2 * limits_.lanes) + CyclesToMove(channels * RowBytes(p_.cache.type, 2) / 2);
  }

  const AttentionProblem& p_;
  const TileLimits& limits_;
  const int prefill_rows_;
  std::vector<Task> cuts_;  // the tiles of each entry's first KV heads, with the cycles of one
};

// The whole problem is cut into about this many splits. Each begins with memory idle, so few and long ones are best:
// on two Zen 5 cores, int8 decode at 8,192 tokens took 0.54 ms in 8 and 0.89 ms in 256.
int WantedSplits(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerExtraSplit, kFewestSplits, kMostSplits));
}

int CountSplits(const Task& task, const TileLimits& limits, int64_t tiles, double all_cycles) {
  if (task.cycles < 2 * kMinSplitCycles) return 1;
  const int64_t keys = task.keys.end - task.keys.begin;
  // Merging the many rows of a prefill tile is slow, so where such tiles are plenty only a very long one is split.
  const bool plenty = !task.tile.decode && 4 * tiles >= 3 * WantedTiles(limits);
  const double share = task.cycles / all_cycles / (plenty ? 2 * limits.coarseness : 1);
  const int64_t fair = std::llround(WantedSplits(all_cycles) * share);
  // Starting and merging a split cost more with each of its heads, so short ones only serve to even out the threads.
  const int64_t short_ones = std::min<int64_t>(keys * task.tile.kv_heads / kMinSplitKeys, WantedSplits(all_cycles) / 2);
  const int64_t long_ones = keys / kMinSplitKeys;
  const int64_t worthwhile = std::min<int64_t>(std::max(long_ones, short_ones), task.cycles / kMinSplitCycles);
  return static_cast<int>(std::min({fair, worthwhile, keys / (2 * kSplitAlignment)}));
}

// Splits taper from 3/2 to 1/2 of their mean length, so that short ones are left to even out the threads.
int SplitBegin(KeyRange keys, int split, int splits) {
  if (split == 0 || split == splits) return split == 0 ? keys.begin : keys.end;
  const double x = 1.0 * split / splits;
  return (keys.begin + static_cast<int>((keys.end - keys.begin) * x * (1.5 - 0.5 * x))) / kSplitAlignment *
         kSplitAlignment;
}

void AddTasks(Schedule& schedule, const Task& whole, int splits) {
  const int rows = whole.tile.rows * (whole.tile.decode ? whole.tile.kv_heads : 1);
  schedule.max_rows = std::max(schedule.max_rows, rows);
  if (whole.tile.decode) schedule.max_decode_rows = std::max(schedule.max_decode_rows, rows);
  schedule.any_prefill |= !whole.tile.decode;
  if (splits < 2) {
    schedule.tasks[schedule.count++] = whole;
    return;
  }
  for (int split = 0; split < splits; ++split) {
    const KeyRange keys{SplitBegin(whole.keys, split, splits), SplitBegin(whole.keys, split + 1, splits)};
    const float cycles = whole.cycles * (keys.end - keys.begin) / (whole.keys.end - whole.keys.begin);
    schedule.tasks[schedule.count++] = Task{whole.tile, keys, split, splits, schedule.partials, cycles};
  }
  schedule.partials += splits;
  schedule.max_partial_rows = std::max(schedule.max_partial_rows, rows);
}

// Leaves `task` the first half of its panels, and returns the rest. Both walk all of its keys.
Task Halve(Task& task, int panel_rows) {
  Task rest = task;
  const int rows = RoundUp(task.tile.rows / 2, panel_rows);
  rest.tile.first_query = task.tile.Query(rows);
  rest.tile.skipped = (task.tile.skipped + rows) % task.tile.members;
  rest.tile.rows -= rows;
  rest.cycles *= 1.f * rest.tile.rows / task.tile.rows;
  task.tile.rows = rows;
  task.cycles -= rest.cycles;
  return rest;
}

// The threads end together if the last tasks get ever shorter, and the very last are short.
void Taper(Schedule& schedule, int sorted, double cycles, int panel_rows) {
  const auto sort_last = [&](int64_t count) {
    const auto longer = [](const Task& a, const Task& b) { return a.cycles > b.cycles; };
    Task *end = schedule.tasks + schedule.count, *begin = end - std::min(schedule.count, count);
    if (!std::is_sorted(begin, end, longer)) std::stable_sort(begin, end, longer);
  };
  sort_last(sorted);
  const int64_t whole = schedule.count;
  for (int64_t i = std::max<int64_t>(whole - kHalvedTasks, 0); i < whole; ++i) {
    Task& task = schedule.tasks[i];
    const bool large = task.cycles * (2 * kWantedTiles) > cycles && 2 * task.tile.rows >= 3 * panel_rows;
    if (large && !task.tile.decode && task.splits == 1) schedule.tasks[schedule.count++] = Halve(task, panel_rows);
  }
  sort_last(schedule.count - whole + kHalvedTasks);
}

}  // namespace

Schedule MakeSchedule(const AttentionProblem& p, const TileLimits& limits, Scratch& scratch) {
  const Tiler tiler(p, limits);
  int64_t tiles = 0;
  double cycles = 0;
  tiler.ForEachTile([&](const Task& task) { ++tiles, cycles += task.cycles; });
  Schedule schedule;
  if (tiles == 0) return schedule;

  // Rounding gives a split tile at most 4/3 of its share of the splits.
  const int max_partials = 2 * WantedSplits(cycles);
  const size_t counter_bytes = RoundUp<size_t>(max_partials * sizeof(std::atomic<int>), kCacheLine);
  char* memory =
      static_cast<char*>(scratch.Allocate(counter_bytes + (tiles + max_partials + kHalvedTasks) * sizeof(Task)));
  schedule.finished_splits = reinterpret_cast<std::atomic<int>*>(memory);
  schedule.tasks = reinterpret_cast<Task*>(memory + counter_bytes);
  // Writing `qk` needs a row's final sum, so it keeps the row in one task.
  tiler.ForEachTile(
      [&](const Task& task) { AddTasks(schedule, task, p.qk ? 1 : CountSplits(task, limits, tiles, cycles)); });
  for (int i = 0; i < schedule.partials; ++i) new (schedule.finished_splits + i) std::atomic<int>(0);

  Taper(schedule, max_partials, cycles, limits.panel_rows);
  schedule.workers = CountWorkers(schedule.count, cycles);
  schedule.longest_run = static_cast<int>(std::clamp<double>(kCyclesPerRun * schedule.count / cycles, 1, kLongestRun));
  return schedule;
}

}  // namespace oa::cpu
