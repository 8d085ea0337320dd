#include "core/settings.h"

#include <cstdlib>

#include "core/error.h"

namespace oa {

std::optional<bool> Setting::Flag() const {
  if (value.empty()) return std::nullopt;
  if (value != "0" && value != "1") Reject(source, " must be 0 or 1, but is ", Quoted(value));
  return value == "1";
}

Setting FromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  return {variable, value ? value : ""};
}

Setting SessionEntries::Isa() const {
  return isa.empty() ? FromEnvironment("ORT_ATTENTION_ISA") : Setting{"ort_attention.isa", isa};
}

Setting SessionEntries::Tf32() const {
  return tf32.empty() ? FromEnvironment("ORT_ATTENTION_TF32") : Setting{"ort_attention.tf32", tf32};
}

Setting SessionEntries::FastMath() const { return {"ort_attention.fast_math", fast_math}; }

}  // namespace oa
