// The instruction sets that the kernels are compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cpu/backend.h"

namespace oa::cpu {

// What one compilation of kernels/ exports.
struct IsaKernels {
  Kernels operators;
  // The loops behind limits.h. The first returns how many floating-point operations it did.
  double (*multiply_add)(int64_t rounds);
  void (*read)(const char* from, size_t bytes, int streams);
};

// Throws Error, naming `source` as the culprit, unless this is one of AvailableIsas().
const IsaKernels& FindIsa(const std::string& name, const char* source);

}  // namespace oa::cpu
