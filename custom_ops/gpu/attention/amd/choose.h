// Which AMD targets have the matrix cores that we use, and the kernel for them.
#pragma once

#include <string>

#include "gpu/common/job.h"

// CDNA 2 and later, for the compiler and for the host. The two lists must agree.
#if defined(__gfx90a__) || defined(__gfx940__) || defined(__gfx941__) || defined(__gfx942__) || defined(__gfx950__)
#define OA_TARGET_HAS_MFMA
#endif

namespace oa::gpu {

inline bool HasMfma(const std::string& target) {
  return target == "gfx90a" || target == "gfx940" || target == "gfx941" || target == "gfx942" || target == "gfx950";
}

// Device::capability of such a target; that of the others is 0.
inline constexpr int kMfmaCapability = 1;

AttentionKernel ChooseMfmaKernel(const Job& job, const Device& device);

}  // namespace oa::gpu
