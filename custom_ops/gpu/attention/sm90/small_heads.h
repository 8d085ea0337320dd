// Prefill on Hopper for heads of up to 80 channels, on a contiguous cache or none.
//
// With heads this small the exponentials cost as much as the products, and sequences are often so short that starting
// and ending a work item costs more than either. So there are no roles here, and no table of spans. A warpgroup owns 64
// rows, with Q in its registers, and needs so few that four share a multiprocessor: while one waits, the others
// compute. The warpgroups of a block share a ring of spans that TMA fills. A block plans a few work items at once, and
// the loads and first products of each run behind the end of the one before.
#pragma once

#include "gpu/attention/sm90/small_heads_warp.h"
#include "gpu/common/ragged.h"

namespace oa::gpu::sm90 {

// On a multiprocessor, as the registers allow.
template <int kChannels>
inline constexpr int kResidentGroups = kChannels <= 64 ? 4 : 3;

template <class T, int kChannels, Variant kVariant>
__global__ void __launch_bounds__(kResidentGroups<kChannels>* kWarpgroup, 1)
    SmallHeadAttention(const OA_GRID_CONSTANT SmallArguments arguments) {
  const Job& job = arguments.job;
  Plan& plan = *reinterpret_cast<Plan*>(SharedMemory());
  const int warp = Uniform(threadIdx.x / 32);
  if (threadIdx.x < kMaxRingStages) {
    plan.full[threadIdx.x].Init(1);
    plan.empty[threadIdx.x].Init(blockDim.x / 32);
    FenceForAsyncReads();
    if (threadIdx.x == 0) PrefetchMaps(arguments);
  }
  const Share share = arguments.schedule.Of(blockIdx.x);
  if (share.count) PrefetchFirstItem(arguments, share.first, warp);
  AwaitPreviousKernel();
  if (OA_RARELY(share.count == 0)) {
    if (warp == 0) PoisonTokensOfBadEntries<T>(job);
    return;
  }
#pragma unroll 1
  for (int i = warp; i < share.count; i += blockDim.x / 32) {
    PlanItem<T, kVariant>(job, share.first + int64_t{i} * arguments.schedule.stride, plan.items[i]);
    __syncwarp();
  }
  __syncthreads();
  SmallHeadWarp<T, kChannels, kVariant>(arguments, plan, Items(plan, share.count), warp).Run();
}

// Items of equal length fill the GPU's `slots` a whole number of times. Of others, the last get a block each, so that
// the GPU evens them out.
inline Schedule ScheduleItems(const Job& job, int64_t slots) {
  const AttentionProblem& p = job.problem;
  const int64_t items = job.tiling.Items(), rounds = CeilDiv(items, slots);
  const bool even = !p.Ragged() && !p.mask.reaches && (!p.mask.causal || WidestBand(p, 0) < p.lengths.total / 4);
  const bool longest_first = p.mask.causal && p.lengths.total > 512;
  const int64_t singles = even ? 0 : CeilDiv<int64_t>(rounds, longest_first ? 1 : p.lengths.total > 1024 ? 3 : 8);
  const int64_t waves = Max<int64_t>(CeilDiv<int64_t>(rounds - singles, kMaxBlockItems), 1);
  const int count = static_cast<int>(Max<int64_t>(even ? CeilDiv(rounds, waves) : (rounds - singles) / waves, 1));
  const int64_t stride = Min(waves * slots, CeilDiv<int64_t>(items, count));
  return {count, static_cast<unsigned>(stride),
          static_cast<unsigned>(stride + Max<int64_t>(items - count * stride, 0))};
}

template <int kChannels>
constexpr int SharedBytes(int rows, int stages) {
  return WarpMemory<kChannels>::End(rows) + kSwizzleAlignment + (2 * stages + 1) * Ring<kChannels>::kSlotBytes;
}

static_assert(kResidentGroups<64> * (SharedBytes<64>(kGroupRows, 2) + kReservedPerBlock) <= 228 << 10,
              "blocks of one warpgroup must fill a multiprocessor");

template <class T, int kChannels>
void LaunchSmallHeads(const Job& job, const Queue& queue) {
  constexpr int kStageBytes = 2 * Ring<kChannels>::kSlotBytes;
  const int groups = job.tiling.rows / kGroupRows;
  const int fixed = SharedBytes<kChannels>(job.tiling.rows, 0);
  const int share = queue.device.shared.per_multiprocessor / (kResidentGroups<kChannels> / groups) - kReservedPerBlock;
  const int stages = Min(Max((share - fixed) / kStageBytes, 2), kMaxRingStages);
  const Scoring& scoring = job.problem.scoring;
  const bool plain = scoring.gain > 0 && !scoring.Caps() && !scoring.bias.data;
  const Schedule schedule =
      ScheduleItems(job, int64_t{queue.device.multiprocessors} * (kResidentGroups<kChannels> / groups));
  const Grid grid = {schedule.blocks + job.LeavesStrayTokens(), groups * kWarpgroup,
                     static_cast<size_t>(SharedBytes<kChannels>(job.tiling.rows, stages))};
  const auto kernel = plain                         ? SmallHeadAttention<T, kChannels, kNoOptions>
                      : RelativeBias::MayServe(job) ? SmallHeadAttention<T, kChannels, kRelativeBiasOnly>
                                                    : SmallHeadAttention<T, kChannels, kAnyOptions>;
  Launch(kernel, queue, grid,
         SmallArguments{MakeArguments(job), schedule, 1 / scoring.gain, stages, stages > 3,
                        RowSteps(job.problem.query, job.tiling.pack), RowSteps(job.problem.output, job.tiling.pack)});
}

template <class T, int kChannels>
AttentionKernel SmallHeadKernel(int groups) {
  if (kResidentGroups<kChannels> % groups) groups = kResidentGroups<kChannels>;
  AttentionKernel kernel = {"sm90, small heads", LaunchSmallHeads<T, kChannels>, groups * kGroupRows,
                            kResidentGroups<kChannels> / groups};
  kernel.transforms_queries = false;
  kernel.adds_projection_bias = kernel.poisons_stray_tokens = true;
  return kernel;
}

// Heads are padded with zeros to the next size listed here, in registers and shared memory only.
template <class T>
AttentionKernel ChooseSmallHeads(int channels, int groups) {
  if (channels <= 32) return SmallHeadKernel<T, 32>(groups);
  if (channels <= 48) return SmallHeadKernel<T, 48>(groups);
  if (channels <= 64) return SmallHeadKernel<T, 64>(groups);
  return SmallHeadKernel<T, 80>(groups);
}

}  // namespace oa::gpu::sm90
