#include "cpu/kernels/exports.h"

#include "cpu/isa.h"

namespace oa::cpu::OA_ISA {

extern const IsaKernels kKernels;
const IsaKernels kKernels{{RunAttention, RunRotary, RunNorm, RunActivation}, MultiplyAddInRegisters, ReadStreams};

}  // namespace oa::cpu::OA_ISA
