// An attention problem as the kernels receive it: cut into tiles, with its scratch memory and its alignments.
#pragma once

#include "core/host.h"
#include "core/visibility.h"
#include "gpu/common/divisor.h"
#include "gpu/runtime/device.h"

namespace oa::gpu {

// Keys are visited in spans of 64 positions, so that one word says which of them count.
inline constexpr int kSpan = 64;
// Up to here, each tile reads key_mask sooner than a pass of its own could pack it.
inline constexpr int kMaxUnpackedSpans = 8;
// The queries of a tile lie in at most this many rows of a block layout.
inline constexpr int kMaxBlockRows = 9;

// An attention kernel that can append does so up to these numbers of new tokens: of an entry, or of a ragged batch.
inline constexpr int kMaxAppended = 16;
inline constexpr int kMaxAppendedRagged = 32;

// The rows of an entry are its (query, head) pairs, for `pack` heads that share keys and a layout, heads fastest.
// A tile is `rows` of them, and a column is all the tiles that read the same keys. A work item is one split of a tile.
struct Tiling {
  int rows;
  int pack;
  int tiles;       // in a column
  int columns;     // entries x packs of heads
  int section;     // columns whose keys fit the L2 cache together; they are finished before the next ones start
  int splits;      // split i takes the spans whose index is i modulo `splits`
  bool compact;    // a ragged batch whose entries share one column per pack, each with just the tiles that it needs
  bool clustered;  // the splits of a tile are a cluster of blocks, which merges them itself

  Divisor by_pack, by_packs, by_splits, by_section, by_last_section, by_section_tiles;

  OA_SHARED bool UsesPartials() const { return splits > 1 && !clustered; }
  OA_SHARED int64_t Items() const { return int64_t{tiles} * columns * splits; }
};

// The results of the splits, indexed by ((token * heads + head) * splits + split), tokens counted over the batch.
struct Partials {
  struct alignas(8) Softmax {
    float max;  // of the scores
    float sum;  // of exp(score - max)
  };
  Softmax* softmax;
  float* values;  // rows of `width`, not yet divided by the sum
  int width;
};

// A span of key_mask.
struct alignas(16) KeyBits {
  uint64_t unmasked;
  uint64_t bad;  // see IsBadMaskValue
};

struct Job {
  AttentionProblem problem;
  Tiling tiling;
  Partials partials;
  Divisor by_group, by_block_size;

  KeyBits* key_bits;       // [batch, spans]; null: read key_mask itself
  int* next_item;          // the counter of a persistent kernel, which starts at 0
  void* prepared_queries;  // where Prepare leaves Q, normed and rotated, [token, head, channel]; null: it does not
  bool appends;            // the attention kernel appends the new keys itself

  // In bytes, of every row and of its length.
  int query_alignment;
  int cache_alignment;
  // These move in whole aligned chunks of 8 channels.
  bool whole_inputs;  // Q, K, V and the norm weights
  bool whole_cache;
  bool whole_output;
  bool paired_bias;
  bool whole_rotation;  // the tables, and the channels that they turn

  OA_SHARED bool TransformsQueries() const { return problem.rotation.width || problem.query_norm.weight; }
  OA_SHARED int Spans() const { return CeilDiv(problem.lengths.total, kSpan); }
  OA_SHARED bool Ragged() const { return problem.Ragged(); }
  OA_SHARED int64_t Tokens(int per_entry) const { return problem.Tokens(per_entry); }
  // A token that belongs to no valid entry must come out as NaN. Appending sees to that on the way.
  OA_SHARED bool LeavesStrayTokens() const { return Ragged() && problem.cache.is_input; }
};

// A kernel that can run a job, with what the scheduler must know about it.
struct AttentionKernel {
  const char* name = nullptr;
  void (*launch)(const Job& job, const Queue& queue) = nullptr;  // null: this family cannot run the job
  int rows = 0;
  int resident = 1;  // blocks on a multiprocessor
  bool persistent = false;
  bool needs_key_bits = false;
  bool can_append = false;
  bool can_cluster = false;
  bool transforms_queries = true;  // false: this job's Q must come normed and rotated
  // One block on each multiprocessor is enough to reach the memory's bandwidth, and more would only add splits.
  bool streams_alone = false;
  bool adds_projection_bias = false;
  bool poisons_stray_tokens = false;   // see Job::LeavesStrayTokens
  const char* slow_because = nullptr;  // if it stands in for a much faster one
};

// `rows` is how many rows an entry has, on average.
AttentionKernel ChoosePortableKernel(const Job& job);
AttentionKernel ChooseSm80Kernel(const Job& job, const Device& device, int64_t rows);
AttentionKernel ChooseSm90Kernel(const Job& job, const Device& device, int64_t rows);

template <class T>
T* Allocate(Scratch& scratch, int64_t count) {
  return static_cast<T*>(scratch.Allocate(sizeof(T) * count));
}

// For Mask::reaches.
const Reach* ResolveReaches(const Job& job, const Queue& queue, Scratch& scratch);
void CopyCache(const CacheCopy& copy, const AttentionProblem& problem, const Queue& queue);
// Appends the new keys unless the attention kernel does, and fills `key_bits`, `next_item` and `prepared_queries`.
void Prepare(const Job& job, const Queue& queue, bool poisons_stray_tokens);
// Fills `to`, which is contiguous and of the data type, from the job's quantised cache.
void DequantiseCache(const Job& job, const KvCache& to, const Queue& queue);
void MergeSplits(const Job& job, const Queue& queue);

}  // namespace oa::gpu
