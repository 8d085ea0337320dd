// The host's side of the Hopper kernels: which jobs they take, and the tensor maps through which they read the cache.
#include "core/error.h"
#include "gpu/attention/sm90/tma.h"

namespace oa::gpu {
namespace sm90 {
namespace {

// Looked up at run time, so that the library loads on a machine with no driver.
decltype(&cuTensorMapEncodeTiled) FindEncoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  if (!function) Fail("the CUDA driver lacks cuTensorMapEncodeTiled; it must support CUDA 12.0 or later");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

int CountBlocks(const AttentionProblem& p) { return p.cache.paging.table ? p.cache.paging.pages : p.batch; }

// The strides come from the shapes, so they are multiples of 16 bytes for a dimension of size 1 too.
CUtensorMap MapOf(const AttentionProblem& p, const CacheView& view, int channels, int box_rows) {
  static const auto encode = FindEncoder();
  const cuuint64_t sizes[] = {cuuint64_t(channels), cuuint64_t(p.cache.rows), cuuint64_t(p.kv_heads),
                              cuuint64_t(CountBlocks(p))};
  const cuuint64_t strides[] = {cuuint64_t(view.row_stride), cuuint64_t(view.head_stride),
                                cuuint64_t(view.block_stride)};
  const cuuint32_t box[] = {kPanel, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) Fail("could not describe the cache to TMA: CUDA driver error ", static_cast<int>(result));
  return map;
}

}  // namespace

Arguments MakeArguments(const Job& job) {
  const AttentionProblem& p = job.problem;
  const int box_rows = p.cache.paging.table ? Min(p.cache.rows, kSpan) : kSpan;
  return {MapOf(p, p.cache.key, p.head_size, box_rows), MapOf(p, p.cache.value, p.value_head_size, box_rows), job,
          box_rows};
}

// The build compiles each of these in a file of its own.
template <class T, Variant kVariant>
AttentionKernel Choose(const Job& job);

template <class T>
AttentionKernel ChooseSmallHeads(int channels, int groups);

// How many warpgroups share their keys in the kernel for small heads; 0 if it should not run.
int CountSmallHeadGroups(const Job& job, const Device& device, int64_t rows, int channels) {
  const AttentionProblem& p = job.problem;
  if (channels > 80 || p.cache.paging.table || p.cache.paging.slots || p.mask.blocks.rows || job.query_alignment < 16 ||
      !job.whole_output)
    return 0;
  if (rows <= 64 && !p.cache.is_input) return 0;
  // Wider heads need three warpgroups to keep up with the other kernel, and then only gain on short entries.
  if (channels > 64) return rows <= 1024 ? 3 : 0;
  // More warpgroups read less from L2. Fewer visit fewer hidden keys, leave fewer rows empty and fill the GPU sooner.
  const auto has_band_below = [&](int keys) { return WidestBand(p, 0) < Min(p.lengths.total, keys); };
  if (NeedsReaches(p) || has_band_below(512) || (p.Ragged() && rows <= 1024)) return 1;
  const auto suits = [&](int tile_rows) {
    const bool fills =
        rows * p.batch * p.kv_heads >= int64_t{tile_rows} * device.multiprocessors * (256 / tile_rows) * 3 / 4;
    return fills && 8 * RoundUp<int64_t>(rows, tile_rows) <= 9 * RoundUp<int64_t>(rows, 64);
  };
  if (!p.mask.causal && !p.Ragged() && !has_band_below(1024) && suits(256)) return 4;
  return suits(128) ? 2 : 1;
}

template <class T>
AttentionKernel ChooseFor(const Job& job, const Device& device, int64_t rows) {
  const int channels = Max(job.problem.head_size, job.problem.value_head_size);
  if (const int groups = CountSmallHeadGroups(job, device, rows, channels)) {
    AttentionKernel kernel = ChooseSmallHeads<T>(channels, groups);
    kernel.needs_key_bits = job.Spans() > kMaxUnpackedSpans;
    return kernel;
  }
  if (rows <= 64) return {};
  const AttentionProblem& p = job.problem;
  if (p.scoring.bias.data || NeedsReaches(p) || !job.whole_output || channels > 256 ||
      (!p.scoring.Caps() && !(p.scoring.gain > 0)))
    return Choose<T, kAnyOptions>(job);
  return p.scoring.Caps() ? Choose<T, kCappedOnly>(job) : Choose<T, kNoOptions>(job);
}

}  // namespace sm90

AttentionKernel ChooseSm90Kernel(const Job& job, const Device& device, int64_t rows) {
  const AttentionProblem& p = job.problem;
  if (p.type == DataType::kFloat32 || p.cache.type != p.type) return {};
  if (job.cache_alignment < 16 || p.cache.rows == 0 || sm90::CountBlocks(p) == 0) return {};
  return p.type == DataType::kFloat16 ? sm90::ChooseFor<Half>(job, device, rows)
                                      : sm90::ChooseFor<BFloat16>(job, device, rows);
}

}  // namespace oa::gpu
