#include "cpu/backend.h"

#include "core/error.h"
#include "cpu/isa.h"
#include "cpu/machine.h"

namespace oa::cpu {

// clang-format off
namespace avx512 { extern const IsaKernels kKernels; }
namespace avx2 { extern const IsaKernels kKernels; }
namespace neon { extern const IsaKernels kKernels; }
namespace scalar { extern const IsaKernels kKernels; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const IsaKernels* kernels;
};

std::vector<Isa> RunnableIsas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  if (CpuHasAvx512()) isas.push_back({"avx512", &avx512::kKernels});
  if (CpuHasAvx2()) isas.push_back({"avx2", &avx2::kKernels});
#elif defined(__aarch64__)
  isas.push_back({"neon", &neon::kKernels});
#endif
  isas.push_back({"scalar", &scalar::kKernels});
  return isas;
}

}  // namespace

std::vector<std::string> AvailableIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : RunnableIsas()) names.emplace_back(isa.name);
  return names;
}

const IsaKernels& FindIsa(const std::string& name, const char* source) {
  std::string choices;
  for (const Isa& isa : RunnableIsas()) {
    if (name == isa.name) return *isa.kernels;
    choices += Join(choices.empty() ? "" : ", ", isa.name);
  }
  Reject(source, " must name an instruction set that this CPU has (", choices, "), but is ", Quoted(name));
}

Options ChooseOptions(const SessionEntries& entries) {
  Options options;
  options.fast_math = entries.FastMath().Flag().value_or(false);
  // A Xeon's L1 awaits few lines at once: decode is 7 to 12% faster past it. Zen gains nothing.
  options.streams_through_l2 = CpuIsIntel();
  const Setting amx = FromEnvironment("ORT_ATTENTION_AMX");
  if (amx.value == "emulate") {
    options.pairs = PairProducts::kEmulatedTiles;
  } else if (amx.Flag().value_or(true) && MayUseAmx()) {
    options.pairs = PairProducts::kTiles;
  } else if (CpuHasFastBFloat16Dot()) {
    options.pairs = PairProducts::kVectors;
  }
  return options;
}

const Kernels& SelectKernels(const Setting& isa) {
  if (!isa.value.empty()) return FindIsa(isa.value, isa.source.c_str()).operators;
  return RunnableIsas().front().kernels->operators;
}

}  // namespace oa::cpu
