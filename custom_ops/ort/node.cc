#include "ort/node.h"

namespace oa::ort {
namespace {

template <class Count, class Name>
std::string SlotName(const Api& api, const OrtKernelInfo* info, size_t slot, Count count, Name name) {
  size_t slots = 0;
  api.Check(count(info, &slots));
  if (slot >= slots) return "";
  return api.ReadText([&](char* buffer, size_t* size) { return name(info, slot, buffer, size); });
}

}  // namespace

// An absent attribute and one of another type fail with the same code; only the message differs.
bool KernelInfoNode::IsAbsence(OrtStatus* status) const {
  return api_.Consume(status).find("No attribute") != std::string::npos;
}

bool KernelInfoNode::WasRead(OrtStatus* status, const char* name, const char* type) const {
  if (!status) return true;
  if (IsAbsence(status)) return false;
  Reject("attribute ", name, " must be ", type, ", but has another type");
}

bool KernelInfoNode::HasAttribute(const char* name) const {
  int64_t value;
  OrtStatus* status = api_.KernelInfoGetAttribute_int64(info_, name, &value);
  return !status || !IsAbsence(status);
}

std::optional<int64_t> KernelInfoNode::Int(const char* name) const {
  int64_t value;
  if (!WasRead(api_.KernelInfoGetAttribute_int64(info_, name, &value), name, "an integer")) return std::nullopt;
  return value;
}

std::optional<float> KernelInfoNode::Float(const char* name) const {
  float value;
  if (!WasRead(api_.KernelInfoGetAttribute_float(info_, name, &value), name, "a float")) return std::nullopt;
  return value;
}

std::optional<std::string> KernelInfoNode::Text(const char* name) const {
  const auto read = [&](char* buffer, size_t* size) {
    return api_.KernelInfoGetAttribute_string(info_, name, buffer, size);
  };
  size_t size = 0;
  if (!WasRead(read(nullptr, &size), name, "a string")) return std::nullopt;
  return api_.ReadText(read);
}

bool KernelInfoNode::HasOutput(int slot) const {
  return !SlotName(api_, info_, slot, api_.KernelInfo_GetOutputCount, api_.KernelInfo_GetOutputName).empty();
}

std::string KernelInfoNode::InputName(int slot) const {
  return SlotName(api_, info_, slot, api_.KernelInfo_GetInputCount, api_.KernelInfo_GetInputName);
}

}  // namespace oa::ort
