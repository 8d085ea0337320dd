#include "cpu/reaches.h"

#include "core/visibility.h"
#include "cpu/parallel.h"

namespace oa::cpu {
namespace {

constexpr int kCyclesPerQuery = 30;

Occurrences FindInEntry(const Mask& mask, const Sequence& s, int entry, const SegmentSummary* summaries, int64_t id) {
  Occurrences found;
  for (int first = 0; first < s.keys; first += kSummaryKeys, ++summaries) {
    if (summaries->MayHold(id)) found.Add(FindSegment(mask, s, entry, first, *summaries, id));
  }
  return found;
}

void ResolveEntry(const AttentionProblem& p, int entry, SegmentSummary* summaries, Reach* reaches) {
  const Mask& mask = p.mask;
  const Sequence s = ResolveSequence(p, entry);
  for (int first = 0; mask.key_segments && first < s.keys; first += kSummaryKeys) {
    summaries[first / kSummaryKeys] = SummariseSegments(mask, s, entry, first);
  }
  Reach segment = {};
  const auto id = [&](int query) { return mask.query_segments.At(entry, s.first_token + query); };
  for (int query = 0; query < s.queries; ++query) {
    if (mask.query_segments && (query == 0 || id(query) != id(query - 1))) {
      segment = FindInEntry(mask, s, entry, summaries, id(query)).AsReach();
    }
    reaches[ReachIndex(p, s, entry, query)] = ResolveReach(p, s, entry, query, segment);
  }
}

}  // namespace

const Reach* ResolveReaches(const AttentionProblem& p, ThreadPool& pool, Scratch& scratch) {
  if (!NeedsReaches(p)) return nullptr;
  const int64_t queries = p.Tokens(p.query_length);
  const int workers = CountWorkers(p.batch, 1.0 * kCyclesPerQuery * queries);
  const int64_t per_worker = p.mask.key_segments ? CeilDiv(p.lengths.total, kSummaryKeys) : 0;
  auto* reaches = static_cast<Reach*>(scratch.Allocate(queries * sizeof(Reach)));
  auto* summaries = static_cast<SegmentSummary*>(scratch.Allocate(workers * per_worker * sizeof(SegmentSummary)));
  ForEachTask(pool, workers, p.batch, [&](int worker, int64_t entry) {
    ResolveEntry(p, static_cast<int>(entry), summaries + worker * per_worker, reaches);
  });
  return reaches;
}

}  // namespace oa::cpu
