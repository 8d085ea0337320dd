// Which keys a query sees. Every engine asks here, so a new kind of mask changes no kernel's loop.
//
// A band, made of causality and windows, follows from positions alone. Any other mask is first reduced to one Reach
// for each query, by ResolveReach, in a pass that a backend runs before it attends.
#pragma once

#include "core/sequence.h"

namespace oa {

// Both ends grow with the query. Positions count cache rows.
OA_SHARED KeyRange Band(const Mask& mask, int position, int keys) {
  return {mask.window < 0 ? 0 : Max(position - mask.window + 1, 0), Max(Min(position + mask.lookahead + 1, keys), 0)};
}

OA_SHARED bool KeyIsUnmasked(const Mask& mask, const Sequence& s, int entry, int key) {
  return !mask.keys || mask.keys.At(entry, s.first_token + key) != 0;
}

OA_SHARED bool IsBadMaskValue(const Mask& mask, int64_t value) { return mask.binary_keys && (value & ~1); }

OA_SHARED bool NeedsReaches(const AttentionProblem& p) {
  const Mask& mask = p.mask;
  const bool windowed = mask.window >= 0 || (mask.lookahead > 0 && mask.lookahead < kMaxLength);
  return mask.starts || mask.ends || mask.query_segments || (p.columns.data && windowed);
}

OA_SHARED int64_t ReachIndex(const AttentionProblem& p, const Sequence& s, int entry, int query) {
  return (p.Ragged() ? s.first_token : int64_t{entry} * p.query_length) + query;
}

// Of a real query.
OA_SHARED Reach ReachOf(const AttentionProblem& p, const Sequence& s, int entry, int query) {
  if (p.mask.reaches) return p.mask.reaches[ReachIndex(p, s, entry, query)];
  const KeyRange band = Band(p.mask, s.query_position + query, s.keys);
  return {band, band};
}

// For a key in Reach::some but not in Reach::all.
OA_SHARED bool SeesDoubtfulKey(const Mask& mask, const Sequence& s, int entry, int query, int key) {
  return mask.query_segments.At(entry, s.first_token + query) == mask.key_segments.At(entry, s.first_token + key);
}

// Leaves out key_mask and the block layout, which hide a key from a whole tile.
OA_SHARED bool SeesKey(const Mask& mask, const Sequence& s, int entry, int query, const Reach& reach, int key) {
  return reach.all.Holds(key) || (reach.some.Holds(key) && SeesDoubtfulKey(mask, s, entry, query, key));
}

// Of two queries, or groups of them: the keys that either may see, and those that both do.
OA_SHARED Reach Combine(const Reach& a, const Reach& b) { return {Hull(a.some, b.some), Overlap(a.all, b.all)}; }

// Of the queries [first, last], where there are no Mask::reaches.
OA_SHARED Reach BandOfQueries(const AttentionProblem& p, const Sequence& s, int first, int last) {
  const KeyRange low = Band(p.mask, s.query_position + first, s.keys);
  const KeyRange high = Band(p.mask, s.query_position + last, s.keys);
  return {{low.begin, high.end}, {high.begin, low.end}};
}

// Of every `step`-th of the real queries [first, last], from Mask::reaches.
OA_SHARED Reach CombineReaches(const AttentionProblem& p, const Sequence& s, int entry, int first, int last, int step) {
  Reach reach = {NoKeys(), {0, kMaxLength}};
  OA_ROLLED
  for (int query = first; query <= last; query += step)
    reach = Combine(reach, p.mask.reaches[ReachIndex(p, s, entry, query)]);
  return reach;
}

OA_SHARED Reach ReachOfQueries(const AttentionProblem& p, const Sequence& s, int entry, int first, int last) {
  return p.mask.reaches ? CombineReaches(p, s, entry, first, last, 1) : BandOfQueries(p, s, first, last);
}

// No query of the entry sees a key before this one, so those may be unmapped, or hold NaN.
OA_SHARED int FirstNeededKey(const AttentionProblem& p, const Sequence& s) {
  if (p.mask.segments == Segments::kAdd) return 0;
  const bool hides_all = p.mask.window == 0 && p.mask.lookahead == 0 && p.mask.segments == Segments::kLimit;
  return hides_all ? s.keys : Band(p.mask, s.query_position, s.keys).begin;
}

// The most keys that a band leaves to `queries` neighbouring queries.
OA_SHARED int WidestBand(const AttentionProblem& p, int queries) {
  if (p.mask.window < 0 || p.mask.segments != Segments::kLimit) return p.lengths.total;
  return Min(p.mask.window + p.mask.lookahead + queries, p.lengths.total);
}

// The lowest and highest segment id among kSummaryKeys keys, which spares the search for an id a look at most of them.
inline constexpr int kSummaryKeys = 32;
struct alignas(16) SegmentSummary {
  int64_t low = INT64_MAX, high = INT64_MIN;

  OA_SHARED void Add(const SegmentSummary& more) { low = Min(low, more.low), high = Max(high, more.high); }
  OA_SHARED bool MayHold(int64_t id) const { return id >= low && id <= high; }
};

// Of every `step`-th of a summary's keys, from number `part` on.
OA_SHARED SegmentSummary SummariseSegments(const Mask& mask, const Sequence& s, int entry, int first, int part = 0,
                                           int step = 1) {
  SegmentSummary summary;
  for (int key = first + part; key < Min(first + kSummaryKeys, s.keys); key += step) {
    const int64_t id = mask.key_segments.At(entry, s.first_token + key);
    summary.Add({id, id});
  }
  return summary;
}

// Keys that have some segment id.
struct Occurrences {
  KeyRange hull = NoKeys();
  int count = 0;

  OA_SHARED void Add(const Occurrences& more) { hull = Hull(hull, more.hull), count += more.count; }
  OA_SHARED Reach AsReach() const { return {hull, count == hull.end - hull.begin ? hull : NoKeys()}; }
};

// Among the keys of a summary that MayHold it. If their ids differ, among every `step`-th, from number `part` on.
OA_SHARED Occurrences FindSegment(const Mask& mask, const Sequence& s, int entry, int first,
                                  const SegmentSummary& summary, int64_t id, int part = 0, int step = 1) {
  const int end = Min(first + kSummaryKeys, s.keys);
  if (summary.low == summary.high) return {{first, end}, end - first};
  Occurrences found;
  for (int key = first + part; key < end; key += step) {
    if (mask.key_segments.At(entry, s.first_token + key) == id) found.Add({{key, key + 1}, 1});
  }
  return found;
}

// The first key of the entry whose column is at least `column`.
OA_SHARED int FirstKeyFrom(const Columns& columns, const Sequence& s, int column) {
  if (!columns.data) return Min(column, s.keys);
  int low = 0;
  for (int high = s.keys; low < high;) {
    const int middle = (low + high) / 2;
    const bool before = columns.At(s.first_token + middle) < column;
    low = before ? middle + 1 : low;
    high = before ? high : middle;
  }
  return low;
}

// `segment` is the keys that have the query's own id; without segments it is not read.
OA_SHARED Reach ResolveReach(const AttentionProblem& p, const Sequence& s, int entry, int query, Reach segment) {
  const Mask& mask = p.mask;
  const int token = s.first_token + query;
  KeyRange band = Band(mask, p.columns.data ? p.columns.At(token) : s.query_position + query, kMaxLength);
  const auto bound = [&](const TokenIntegers& bounds) {
    return static_cast<int>(Min<int64_t>(Max<int64_t>(bounds.At(entry, token), 0), kMaxLength));
  };
  if (mask.starts) band.begin = Max(band.begin, bound(mask.starts));
  if (mask.ends) band.end = Min(band.end, bound(mask.ends));
  const KeyRange ahead = {FirstKeyFrom(p.columns, s, band.begin), s.keys};
  band = Overlap(ahead, {0, FirstKeyFrom(p.columns, s, band.end)});

  if (!mask.query_segments) return {band, band};
  if (mask.segments == Segments::kLimit) return {Overlap(band, segment.some), Overlap(band, segment.all)};
  if (mask.segments == Segments::kAddAhead) segment = {Overlap(ahead, segment.some), Overlap(ahead, segment.all)};
  const bool joins = band.Empty() || (segment.all.begin <= band.end && band.begin <= segment.all.end);
  return {Hull(band, segment.some), joins ? Hull(band, segment.all) : band};
}

}  // namespace oa
