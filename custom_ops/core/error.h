// The error that validation and backends throw. The ort layer turns it into a status; none crosses the C boundary.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace oa {

class Error : public std::runtime_error {
 public:
  enum class Kind { kInvalidArgument, kFailure };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

inline std::string ToText(const std::string& text) { return text; }

template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
std::string ToText(Number number) {
  return std::to_string(number);
}

// Text from a model, made safe to print.
inline std::string Quoted(std::string text) {
  for (char& c : text) c = c >= ' ' && c <= '~' ? c : '?';
  return "'" + text + "'";
}

template <class... Parts>
std::string Join(const Parts&... parts) {
  return (std::string() + ... + ToText(parts));
}

// The message names the input, the rule and the value.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Reject(const Parts&... parts) {
  throw Error(Error::Kind::kInvalidArgument, Join(parts...));
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Fail(const Parts&... parts) {
  throw Error(Error::Kind::kFailure, Join(parts...));
}

}  // namespace oa
