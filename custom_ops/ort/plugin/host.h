// ONNX Runtime as the plugin provider sees it, through the official headers.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>

#include "gpu/runtime/memory.h"
#include "ort/api.h"
#include "ort/plugin/name.h"

namespace oa::plugin {

// The first release in which a plugin provider can have kernels. We use nothing newer, whatever the headers offer.
inline constexpr uint32_t kApiVersion = 24;
static_assert(ORT_API_VERSION >= kApiVersion, "the plugin provider needs the headers of ONNX Runtime 1.24 or later");

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class Host {
 public:
  explicit Host(const OrtApi* table)
      : api(*table), ep(*table->GetEpApi()), errors_(reinterpret_cast<const ort::OrtApi*>(table)) {}

  void Check(OrtStatus* status) const { errors_.Check(reinterpret_cast<ort::OrtStatus*>(status)); }

  // Runs `body`, and turns what it throws into a status.
  template <class Body>
  OrtStatus* Guard(Body&& body) const noexcept {
    return reinterpret_cast<OrtStatus*>(errors_.Guard(kProviderName, body));
  }

  const OrtApi& api;
  const OrtEpApi& ep;

 private:
  const ort::Api errors_;
};

}  // namespace oa::plugin
