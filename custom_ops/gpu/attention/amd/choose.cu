// The MFMA kernel's instances: heads are padded to 64, 128 or 256 channels.
#include "gpu/attention/amd/choose.h"
#include "gpu/attention/amd/shape.h"
#ifdef OA_TARGET_HAS_MFMA
#include "gpu/attention/amd/attention.h"
#endif

namespace oa::gpu {
namespace amd {
namespace {

template <class T, int kChannels>
__global__ void __launch_bounds__(kThreads) MfmaAttention(const Job job) {
#ifdef OA_TARGET_HAS_MFMA
  static __shared__ typename Shape<T, kChannels>::Shared shared;
  // In LDS, because the scalar registers are needed for the job.
  QueryTile& tile = *reinterpret_cast<QueryTile*>(shared.tile);
  if (threadIdx.x == 0) {
    tile = FindTile(job, blockIdx.x);
    shared.table.faulty = tile.sequence.fault != SequenceFault::kNone;
  }
  __syncthreads();
  if (tile.rows > 0) MfmaBlock<T, kChannels>(job, tile, shared).Run();
#else
  __builtin_trap();
#endif
}

template <class T, int kChannels>
void LaunchMfma(const Job& job, const Queue& queue) {
  Launch(MfmaAttention<T, kChannels>, queue, {job.tiling.Items(), kThreads}, job);
}

template <class T, int kChannels = 64>
AttentionKernel Choose(int channels) {
  if constexpr (kChannels * sizeof(T) > kMaxRowBytes) {
    return {};
  } else {
    if (channels > kChannels) return Choose<T, 2 * kChannels>(channels);
    return {"mfma", LaunchMfma<T, kChannels>, kRows, Shape<T, kChannels>::kResident};
  }
}

}  // namespace
}  // namespace amd

AttentionKernel ChooseMfmaKernel(const Job& job, const Device& device) {
  const AttentionProblem& p = job.problem;
  if (device.capability != kMfmaCapability || p.qk || p.cache.type != p.type || !job.whole_cache) return {};
  return WithDataType(p.type,
                      [&](auto zero) { return amd::Choose<decltype(zero)>(Max(p.head_size, p.value_head_size)); });
}

}  // namespace oa::gpu
