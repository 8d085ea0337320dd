// The host's side of the Hopper kernel: which jobs it takes, and the tensor maps through which it reads the cache.
#include "core/error.h"
#include "gpu/attention/sm90/pipeline.h"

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
template <class T, bool kCapped>
AttentionKernel Choose(const Job& job);

template <class T>
AttentionKernel ChooseFor(const Job& job) {
  return job.problem.softcap > 0 ? Choose<T, true>(job) : Choose<T, false>(job);
}

}  // namespace sm90

AttentionKernel ChooseSm90Kernel(const Job& job) {
  const AttentionProblem& p = job.problem;
  if (p.type == DataType::kFloat32 || p.cache.type != p.type) return {};
  if (job.cache_alignment < 16 || p.cache.rows == 0 || sm90::CountBlocks(p) == 0) return {};
  return p.type == DataType::kFloat16 ? sm90::ChooseFor<Half>(job) : sm90::ChooseFor<BFloat16>(job);
}

}  // namespace oa::gpu
