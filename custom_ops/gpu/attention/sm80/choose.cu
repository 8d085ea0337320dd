// Finds the mma.sync kernel for a data and cache type. The build compiles each pair in a file of its own.
#include "gpu/attention/sm80/products.h"

namespace oa::gpu {
namespace sm80 {

template <class T, Storage kStorage>
AttentionKernel Choose(const Job& job, const Device& device, int64_t rows);

}  // namespace sm80

AttentionKernel ChooseSm80Kernel(const Job& job, const Device& device, int64_t rows) {
  if (device.code_version < kFirstWithAllTypes && job.problem.type != DataType::kFloat16) return {};
  return WithDataType(job.problem.type, [&](auto zero) -> AttentionKernel {
    using T = decltype(zero);
    using sm80::Storage;
    const DataType cache = job.problem.cache.type;
    if (cache == job.problem.type) return sm80::Choose<T, Storage::kPlain>(job, device, rows);
    if constexpr (sizeof(T) == 2) {
      if (cache == DataType::kInt8) return sm80::Choose<T, Storage::kInt8>(job, device, rows);
      if (cache == DataType::kUInt8) return sm80::Choose<T, Storage::kInt4>(job, device, rows);
      return sm80::Choose<T, Storage::kFloat8>(job, device, rows);
    }
    return {};
  });
}

}  // namespace oa::gpu
