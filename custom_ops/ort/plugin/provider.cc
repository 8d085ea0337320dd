#include "ort/plugin/provider.h"

#include <cstring>
#include <vector>

#include "core/operator.h"
#include "ort/plugin/allocator.h"

namespace oa::plugin {

Provider::Provider(const Host& host, int device)
    : OrtEp{}, host_(host), device_(device), copy_kernels_(ListCopyKernels(host)) {
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept -> const char* { return kProviderName; };
  GetCapability = [](OrtEp* base, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    const auto& self = *static_cast<Provider*>(base);
    return self.host_.Guard([&] { self.ClaimNodes(graph, claims); });
  };
  GetKernelRegistry = [](OrtEp* base, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(base)->copy_kernels_.get();
    return nullptr;
  };
  CreateAllocator = [](OrtEp* base, const OrtMemoryInfo* info, OrtAllocator** allocator) noexcept {
    const auto& self = *static_cast<Provider*>(base);
    return self.host_.Guard([&] { *allocator = new Allocator(self.host_, info, self.runs_); });
  };
  OnRunStart = [](OrtEp* base, const OrtRunOptions*) noexcept {
    auto& self = *static_cast<Provider*>(base);
    return self.host_.Guard([&] {
      gpu::UseDevice(self.device_);
      if (!self.runs_->Start()) gpu::AwaitDevice();
    });
  };
  OnRunEnd = [](OrtEp* base, const OrtRunOptions*, bool) noexcept {
    auto& self = *static_cast<Provider*>(base);
    return self.host_.Guard([&] {
      gpu::AwaitDevice();
      self.runs_->End();
    });
  };
}

// Also those of a type that has no kernel: an error is better than a neighbour that misreads them.
void Provider::ClaimNodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) const {
  size_t count = 0;
  host_.Check(host_.api.Graph_GetNumNodes(graph, &count));
  if (count == 0) return;
  std::vector<const OrtNode*> nodes(count);
  host_.Check(host_.api.Graph_GetNodes(graph, nodes.data(), count));
  for (const OrtNode* node : nodes) {
    const char* domain = nullptr;
    host_.Check(host_.api.Node_GetDomain(node, &domain));
    if (std::strcmp(domain, kDomain) == 0) host_.Check(host_.ep.EpGraphSupportInfo_AddSingleNode(claims, node));
  }
}

}  // namespace oa::plugin
