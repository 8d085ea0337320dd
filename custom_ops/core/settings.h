// What one session asks of the backends, through its config entries or the environment.
#pragma once

#include <optional>
#include <string>
#include <tuple>

namespace oa {

// A setting's text, with the name to blame if it is wrong.
struct Setting {
  std::string source;
  std::string value;  // empty: not set

  // Throws Error unless it is unset, 0 or 1.
  std::optional<bool> Flag() const;
};

// The values of the config entries ort_attention.NAME; empty where there is none.
struct SessionEntries {
  std::string isa, tf32, fast_math;

  bool operator<(const SessionEntries& other) const {
    return std::tie(isa, tf32, fast_math) < std::tie(other.isa, other.tf32, other.fast_math);
  }

  // An entry comes before the environment variable of the same meaning.
  Setting Isa() const;
  Setting Tf32() const;
  Setting FastMath() const;
};

Setting FromEnvironment(const char* variable);

}  // namespace oa
