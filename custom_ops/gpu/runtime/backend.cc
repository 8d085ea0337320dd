// Chooses the kernel for an attention problem, cuts the problem into work items and queues the passes.
#include "gpu/runtime/backend.h"

#include <algorithm>

#include "core/error.h"
#include "core/settings.h"
#include "gpu/attention/amd/choose.h"
#include "gpu/common/job.h"

namespace oa::gpu {
namespace {

constexpr int kMaxSplits = 256;
// With more rows to a key, a quantised cache is decoded once, into scratch, and not by every tile that reads it.
constexpr int kMaxRowsOnCodes = 128;

int ViewAlignment(const InputView& view, DataType type, int channels) {
  return Alignment(view.data, RowBytes(type, view.token_stride), RowBytes(type, channels));
}

int CacheAlignment(const CacheView& view, DataType type, int channels) {
  return Alignment(view.data, view.row_stride, RowBytes(type, channels));
}

Job Describe(const AttentionProblem& p) {
  Job job = {};
  job.problem = p;
  job.by_group = Divisor(p.group());
  job.by_block_size = Divisor(p.mask.blocks.block_size);

  const bool whole_heads = p.head_size % 8 == 0 && p.value_head_size % 8 == 0;
  job.query_alignment = ViewAlignment(p.query, p.type, p.head_size);
  job.cache_alignment = Min(CacheAlignment(p.cache.key, p.cache.type, p.head_size),
                            CacheAlignment(p.cache.value, p.cache.type, p.value_head_size));
  job.whole_inputs =
      whole_heads && Alignment(p.query.data, p.key.data, p.value.data, p.query_norm.weight, p.key_norm.weight) == 16;
  job.whole_cache = whole_heads && job.cache_alignment >= Min<int64_t>(RowBytes(p.cache.type, 8), 16);
  job.whole_output = whole_heads && Alignment(p.output.data) == 16;
  job.whole_rotation = p.rotation.width % 16 == 0 && Alignment(p.rotation.cos, p.rotation.sin) == 16;
  const ScoreBias& bias = p.scoring.bias;
  job.paired_bias = !p.columns.data && bias.origin % 2 == 0 &&
                    (bias.batch_stride | bias.head_stride | bias.query_stride) % 2 == 0 &&
                    Alignment(bias.data) >= RowBytes(p.type, 2);
  return job;
}

// Heads with different layouts visit different keys, so they cannot share a tile.
int Pack(const AttentionProblem& p) { return p.mask.blocks.layouts > 1 ? 1 : p.group(); }

// Of an entry, on average.
int64_t RowsSharingKeys(const Job& job) {
  const AttentionProblem& p = job.problem;
  return CeilDiv<int64_t>(job.Tokens(p.query_length), p.batch) * Pack(p);
}

// May find none.
AttentionKernel ChooseMatrixKernel(const Job& job, const Options& options, const Device& device) {
#ifdef OA_HIP
  return options.newest == KernelFamily::kMfma ? ChooseMfmaKernel(job, device) : AttentionKernel{};
#else
  const AttentionProblem& p = job.problem;
  if (p.qk || (p.type == DataType::kFloat32 && !options.tf32) || options.newest < KernelFamily::kSm80) return {};
  const int64_t rows = RowsSharingKeys(job);
#ifdef OA_WITH_SM90
  if (options.newest >= KernelFamily::kSm90 && device.capability == 90) {
    if (const AttentionKernel kernel = ChooseSm90Kernel(job, device, rows); kernel.launch) return kernel;
  }
#endif
  return ChooseSm80Kernel(job, device, rows);
#endif
}

// The same problem on a contiguous cache of the data type, which holds the new keys already. It has no memory yet.
AttentionProblem Dequantised(AttentionProblem p) {
  KvCache& cache = p.cache;
  cache.type = p.type;
  cache.append = false;
  cache.rows = cache.paging.table ? p.lengths.total : Min(cache.rows, p.lengths.total);
  cache.paging.table = nullptr;
  const auto view = [&](int channels) {
    const int64_t row = RowBytes(p.type, channels);
    return CacheView{nullptr, row * cache.rows * p.kv_heads, row * cache.rows, row};
  };
  cache.key = view(p.head_size);
  cache.value = view(p.value_head_size);
  return p;
}

bool DequantisingPays(const Job& job, const Options& options, const Device& device) {
  const AttentionProblem& p = job.problem;
  if (p.cache.type == p.type || RowsSharingKeys(job) <= kMaxRowsOnCodes) return false;
  // The copy must not have more rows than the cache, as loose bounds on a paged batch could make it.
  if (p.cache.paging.table && int64_t{p.batch} * p.lengths.total > int64_t{p.cache.paging.pages} * p.cache.rows) {
    return false;
  }
  return ChooseMatrixKernel(Describe(Dequantised(p)), options, device).launch;
}

int CountVisibleSpans(const Job& job) {
  return Min(job.Spans(), WidestBand(job.problem, job.problem.query_length) / kSpan + 2);
}

// The count that finishes soonest, if a span takes one unit of time and starting and ending a work item a few more.
int CountSplits(const Job& job, const AttentionKernel& kernel, const Device& device, int64_t tiles) {
  const AttentionProblem& p = job.problem;
  const int64_t slots = int64_t{device.multiprocessors} * kernel.resident;
  if (p.qk || tiles >= 4 * slots) return 1;
  const int spans = CountVisibleSpans(job);
  if (const int64_t splits = Min<int64_t>(device.multiprocessors / tiles, Max(spans, 1));
      kernel.streams_alone && !p.mask.blocks.rows && 8 * tiles * splits >= 7 * device.multiprocessors) {
    return static_cast<int>(splits);
  }
  const int overhead = 2 + kernel.rows / 16;
  int best = 1;
  int64_t best_time = INT64_MAX;
  // Layouts repeat with periods that are powers of two; an odd count spreads their blocks over the splits.
  for (int splits = 1; splits <= Min(spans, kMaxSplits) && tiles * splits <= 4 * slots;
       splits += p.mask.blocks.rows ? 2 : 1) {
    const int64_t time =
        CeilDiv(tiles * splits, slots) * (CeilDiv(spans, splits) + overhead) + (splits > 1) * overhead / 2;
    if (time < best_time) best = splits, best_time = time;
  }
  return best;
}

// Lets the attention kernel merge the splits, with fewer of them if that costs less than the pass would.
void Cluster(const Job& job, const AttentionKernel& kernel, const Device& device, int64_t tiles, Tiling& tiling) {
  constexpr int kSpansForPass = 1;
  int splits = kernel.can_cluster && !job.problem.mask.blocks.rows ? Min(tiling.splits, kLargestCluster) : 1;
  while (splits > 1 && device.clusters[splits] < tiles) --splits;
  const int spans = CountVisibleSpans(job);
  if (splits == 1 || CeilDiv(spans, splits) > CeilDiv(spans, tiling.splits) + kSpansForPass) return;
  tiling.splits = splits;
  tiling.clustered = true;
}

Tiling Cut(const Job& job, const AttentionKernel& kernel, const Device& device) {
  const AttentionProblem& p = job.problem;
  Tiling tiling = {};
  tiling.pack = Pack(p);
  tiling.rows = kernel.rows;
  if (p.mask.blocks.rows) {
    tiling.rows = Min<int64_t>(tiling.rows, int64_t{kMaxBlockRows - 1} * p.mask.blocks.block_size * tiling.pack);
  }
  tiling.tiles = CeilDiv(p.query_length * tiling.pack, tiling.rows);
  tiling.columns = p.heads / tiling.pack;
  const int64_t compact_tiles = int64_t{p.lengths.tokens} * tiling.pack / tiling.rows + p.batch;
  tiling.compact = job.Ragged() && compact_tiles < int64_t{tiling.tiles} * p.batch;
  if (tiling.compact) {
    tiling.tiles = static_cast<int>(compact_tiles);
  } else {
    tiling.columns *= p.batch;
  }

  const int64_t head_bytes = RowBytes(p.cache.type, p.head_size + p.value_head_size) * Max(p.lengths.total, 1);
  const int64_t fitting = Max<int64_t>(device.l2_bytes / 2 / head_bytes, 1) * (p.group() / tiling.pack);
  // Where no tile is longer than another, none needs to start first, and a column's tiles can read their keys together.
  const bool level = !p.mask.causal && !tiling.compact;
  tiling.section = level ? 1 : CeilDiv<int64_t>(tiling.columns, CeilDiv<int64_t>(tiling.columns, fitting));
  const int64_t tiles = int64_t{tiling.tiles} * tiling.columns;
  // The compact count is a bound that can be twice the truth.
  const int64_t busy_tiles = tiling.compact ? Max<int64_t>(tiling.tiles - p.batch, p.batch) * tiling.columns : tiles;
  tiling.splits = CountSplits(job, kernel, device, busy_tiles);
  Cluster(job, kernel, device, busy_tiles, tiling);

  tiling.by_pack = Divisor(tiling.pack);
  tiling.by_packs = Divisor(p.heads / tiling.pack);
  tiling.by_splits = Divisor(tiling.splits);
  tiling.by_section = Divisor(tiling.section);
  tiling.by_last_section = Divisor((tiling.columns - 1) % tiling.section + 1);
  tiling.by_section_tiles = Divisor(int64_t{tiling.section} * tiling.tiles);
  return tiling;
}

void AllocateScratch(Job& job, const AttentionKernel& kernel, Scratch& scratch) {
  const AttentionProblem& p = job.problem;
  if (job.tiling.UsesPartials()) {
    const int64_t parts = job.Tokens(p.query_length) * p.heads * job.tiling.splits;
    job.partials.width = RoundUp(p.value_head_size, 8);
    job.partials.softmax = Allocate<Partials::Softmax>(scratch, parts);
    job.partials.values = Allocate<float>(scratch, parts * job.partials.width);
  }
  if (p.mask.keys && (kernel.needs_key_bits || (job.tiling.tiles > 1 && job.Spans() > kMaxUnpackedSpans))) {
    job.key_bits = Allocate<KeyBits>(scratch, int64_t{p.batch} * job.Spans());
  }
  if (kernel.persistent) job.next_item = Allocate<int>(scratch, 1);
  if (job.TransformsQueries() && !kernel.transforms_queries) {
    job.prepared_queries = scratch.Allocate(job.Tokens(p.query_length) * p.heads * RowBytes(p.type, p.head_size));
  }
}

// Appends to the quantised cache of `p`, and fills that of `job`, its Dequantised twin.
void AppendAndDequantise(const AttentionProblem& p, const Job& job, const Queue& queue) {
  Job quantised = Describe(p);
  quantised.tiling = job.tiling;
  quantised.partials = job.partials;
  Prepare(quantised, queue, /*poisons_stray_tokens=*/false);
  DequantiseCache(quantised, job.problem.cache, queue);
}

// Once Prepare is queued.
void UsePreparedQueries(Job& job) {
  AttentionProblem& p = job.problem;
  const int64_t token_stride = int64_t{p.heads} * p.head_size;
  p.query = {job.prepared_queries, job.Ragged() ? 0 : p.query_length * token_stride, token_stride, p.head_size};
  p.query_norm = {};
  p.rotation = {};
  job.query_alignment = ViewAlignment(p.query, p.type, p.head_size);
}

const Card* FindCard(const Setting& name) {
  if (name.value.empty()) return nullptr;
  std::string names;
  for (const Card& card : kCards) {
    if (name.value == Join("sm_", card.capability)) return &card;
    names += Join(names.empty() ? "sm_" : ", sm_", card.capability);
  }
  Reject(name.source, " must be one of ", names, ", but is ", Quoted(name.value));
}

// The current device, with no more to offer than the card that the options name.
Device LimitedDevice(const Options& options) {
  Device device = CurrentDevice();
  if (const Card* card = options.card) {
    device.capability = card->capability == device.capability ? device.capability : 0;
    if (!device.capability) std::fill(std::begin(device.clusters), std::end(device.clusters), 0);
    device.code_version = Min(device.code_version, card->capability);
    device.shared = {Min(device.shared.per_block, card->shared.per_block),
                     Min(device.shared.per_multiprocessor, card->shared.per_multiprocessor)};
  }
  return device;
}

// Of the portable kernel, unless the session asked for what only that one does.
const char* WhyPortable(const AttentionProblem& p, const Options& options) {
  if (options.newest == KernelFamily::kPortable || p.qk || (p.type == DataType::kFloat32 && !options.tf32))
    return nullptr;
  return "no kernel for this GPU's matrix cores takes this data type, cache type and head size";
}

}  // namespace

Options ReadOptions() {
  Options options;
  const std::string family = FromEnvironment("ORT_ATTENTION_GPU_KERNELS").value;
  if (family == "portable") {
    options.newest = KernelFamily::kPortable;
#ifdef OA_HIP
  } else if (!family.empty() && family != "mfma") {
    Reject("ORT_ATTENTION_GPU_KERNELS must be mfma or portable, but is ", Quoted(family));
#else
  } else if (family == "sm80") {
    options.newest = KernelFamily::kSm80;
  } else if (!family.empty() && family != "sm90") {
    Reject("ORT_ATTENTION_GPU_KERNELS must be sm90, sm80 or portable, but is ", Quoted(family));
#endif
  }
  options.card = FindCard(FromEnvironment("ORT_ATTENTION_GPU_LIMITS"));
  return options;
}

void CheckLimits(const AttentionProblem& p) {
  const int64_t tokens = p.Tokens(Max(p.query_length, p.key_length));
  if (tokens > (1 << 30) / p.heads) {
    Reject("on a GPU, the tokens of query and key times num_heads must be at most 2^30, but are ", tokens, " times ",
           p.heads);
  }
}

bool AddsProjectionBias(const AttentionProblem& p, const Options& options) {
  return Alignment(p.query_bias, p.value_bias) == 16 && !p.query_norm.weight &&
         ChooseMatrixKernel(Describe(p), options, LimitedDevice(options)).adds_projection_bias;
}

Choice Attend(const AttentionPlan& plan, const Options& options, void* stream, Scratch& scratch) {
  const AttentionProblem& p = plan.problem;
  const Device device = LimitedDevice(options);
  const Queue queue = {device, stream};
  Job job = Describe(p);
  const bool dequantises = DequantisingPays(job, options, queue.device);
  if (dequantises) {
    job = Describe(Dequantised(p));
    for (CacheView* view : {&job.problem.cache.key, &job.problem.cache.value}) {
      view->data = Allocate<char>(scratch, p.batch * view->block_stride);
    }
  }
  AttentionKernel kernel;
  if (p.query_length) {
    kernel = ChooseMatrixKernel(job, options, queue.device);
    if (!kernel.launch) {
      kernel = ChoosePortableKernel(job);
      kernel.slow_because = WhyPortable(p, options);
    }
    job.tiling = Cut(job, kernel, queue.device);
    const bool few =
        job.Ragged() ? p.cache.paging.table && p.lengths.tokens <= kMaxAppendedRagged : p.key_length <= kMaxAppended;
    job.appends = kernel.can_append && job.problem.cache.append && few;
    AllocateScratch(job, kernel, scratch);
    if (NeedsReaches(p)) job.problem.mask.reaches = ResolveReaches(job, queue, scratch);
  }

  CopyCache(plan.before, p, queue);
  if (dequantises) AppendAndDequantise(p, job, queue);
  Prepare(job, queue, job.LeavesStrayTokens() && !kernel.poisons_stray_tokens);
  if (job.prepared_queries) UsePreparedQueries(job);
  if (kernel.launch) kernel.launch(job, queue);
  if (job.tiling.UsesPartials()) MergeSplits(job, queue);

  CopyCache(plan.after, p, queue);
  return {kernel.name, kernel.slow_because};
}

}  // namespace oa::gpu
