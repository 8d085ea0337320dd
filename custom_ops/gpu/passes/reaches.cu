// The pass that reduces a mask to a Reach for each query (core/visibility.h).
#include "gpu/common/ragged.h"

namespace oa::gpu {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  Job job;
  Reach* reaches;
  SegmentSummary* summaries;  // [batch, per_entry]
  int per_entry;
};

// A thread for each key.
__global__ void __launch_bounds__(kThreads) SummaryKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const AttentionProblem& p = arguments.job.problem;
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kSummaryKeys;
  const int entry = index / arguments.per_entry, first = index % arguments.per_entry * kSummaryKeys;
  const int part = threadIdx.x % kSummaryKeys;
  AwaitPreviousKernel();
  SegmentSummary summary;
  if (entry < p.batch) summary = SummariseSegments(p.mask, ResolveSequence(p, entry), entry, first, part, kSummaryKeys);
  for (int distance = kSummaryKeys / 2; distance; distance /= 2) {
    summary.Add({ShuffleXor(summary.low, distance), ShuffleXor(summary.high, distance)});
  }
  if (entry < p.batch && part == 0) arguments.summaries[index] = summary;
}

OA_DEVICE TokenOwner FindQuery(const AttentionProblem& p, int index) {
  if (p.Ragged()) return FindOwner(p, index);
  return {index / p.query_length, ResolveSequence(p, index / p.query_length), index % p.query_length};
}

OA_DEVICE int FirstLane(WaveMask lanes) { return __popcll((lanes & -lanes) - 1); }

OA_DEVICE int64_t SegmentOf(const Mask& mask, const TokenOwner& query) {
  return mask.query_segments.At(query.entry, query.sequence.first_token + query.token);
}

// For a whole wave. Each lane takes some summaries, and all of them the keys of one whose ids differ.
OA_DEVICE Occurrences FindInEntry(const Arguments& arguments, const TokenOwner& owner, int64_t id) {
  constexpr int kInFlight = 4;
  const Mask& mask = Reread(arguments).job.problem.mask;
  const SegmentSummary* summaries = arguments.summaries + int64_t{owner.entry} * arguments.per_entry;
  const int lane = threadIdx.x % kWaveSize, count = CeilDiv(owner.sequence.keys, kSummaryKeys);
  Occurrences found;
  const auto look = [&](int index, const SegmentSummary& summary) {
    found.Add(FindSegment(mask, owner.sequence, owner.entry, index * kSummaryKeys, summary, id, lane, kWaveSize));
  };
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight * kWaveSize) {
    SegmentSummary own[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int index = first + i * kWaveSize + lane; index < count) own[i] = summaries[index];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool holds = own[i].MayHold(id), uniform = own[i].low == own[i].high;
      if (holds && uniform) look(first + i * kWaveSize + lane, own[i]);
      for (WaveMask mixed = Ballot(holds && !uniform); mixed; mixed &= mixed - 1) {
        const int index = first + i * kWaveSize + FirstLane(mixed);
        look(index, summaries[index]);
      }
    }
  }
  for (int distance = kWaveSize / 2; distance; distance /= 2) {
    found.Add({ShuffleXor(found.hull, distance), ShuffleXor(found.count, distance)});
  }
  return found;
}

// Neighbouring queries mostly share a segment, so the whole wave looks for each segment of its `real` lanes in turn.
OA_DEVICE Occurrences FindSegments(const Arguments& arguments, int first_index, const TokenOwner& own, bool real) {
  const int64_t own_id = real ? SegmentOf(arguments.job.problem.mask, own) : 0;
  Occurrences result;
  for (WaveMask open = Ballot(real); open;) {
    const AttentionProblem& p = Reread(arguments).job.problem;
    const TokenOwner leader = FindQuery(p, first_index + FirstLane(open));
    const int64_t id = SegmentOf(p.mask, leader);
    const Occurrences found = FindInEntry(arguments, leader, id);
    const bool same = own.entry == leader.entry && own_id == id;
    if (same) result = found;
    open &= ~Ballot(same);
  }
  return result;
}

__global__ void __launch_bounds__(kThreads, 4) ReachKernel(const OA_GRID_CONSTANT Arguments arguments) {
  const AttentionProblem& p = arguments.job.problem;
  const int index = blockIdx.x * kThreads + threadIdx.x, queries = p.Tokens(p.query_length);
  AwaitPreviousKernel();
  const TokenOwner query = FindQuery(p, Min(index, queries - 1));
  const bool real = index < queries && query.token >= 0 && query.token < query.sequence.queries;
  const Occurrences segment =
      p.mask.query_segments ? FindSegments(arguments, index - index % kWaveSize, query, real) : Occurrences{};
  if (index >= queries) return;
  const AttentionProblem& again = Reread(arguments).job.problem;
  arguments.reaches[index] = real ? ResolveReach(again, query.sequence, query.entry, query.token, segment.AsReach())
                                  : Reach{NoKeys(), NoKeys()};
}

}  // namespace

const Reach* ResolveReaches(const Job& job, const Queue& queue, Scratch& scratch) {
  const AttentionProblem& p = job.problem;
  const int64_t queries = p.Tokens(p.query_length);
  Arguments arguments = {job, Allocate<Reach>(scratch, queries), nullptr, CeilDiv(p.lengths.total, kSummaryKeys)};
  if (p.mask.key_segments) {
    const int64_t summaries = int64_t{p.batch} * arguments.per_entry;
    arguments.summaries = Allocate<SegmentSummary>(scratch, summaries);
    Launch(SummaryKernel, queue, {CeilDiv<int64_t>(summaries * kSummaryKeys, kThreads), kThreads}, arguments);
  }
  Launch(ReachKernel, queue, {CeilDiv<int64_t>(queries, kThreads), kThreads}, arguments);
  return arguments.reaches;
}

}  // namespace oa::gpu
