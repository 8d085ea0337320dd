// A node's attributes and slots, read through ONNX Runtime while its session is created.
#pragma once

#include "core/operator.h"
#include "ort/api.h"

namespace oa::ort {

class KernelInfoNode final : public Node {
 public:
  KernelInfoNode(const Api& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  bool HasAttribute(const char* name) const override;
  std::optional<int64_t> Int(const char* name) const override;
  std::optional<float> Float(const char* name) const override;
  std::optional<std::string> Text(const char* name) const override;
  bool HasOutput(int slot) const override;
  // Empty for an absent input.
  std::string InputName(int slot) const;

 private:
  bool IsAbsence(OrtStatus* status) const;
  bool WasRead(OrtStatus* status, const char* name, const char* type) const;

  const Api& api_;
  const OrtKernelInfo* info_;
};

}  // namespace oa::ort
