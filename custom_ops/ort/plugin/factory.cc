// The library's entry point as a plugin execution provider: lists the GPUs, and makes a provider for a session.
#include <vector>

#include "core/types.h"
#include "ort/plugin/allocator.h"
#include "ort/plugin/copies.h"
#include "ort/plugin/provider.h"

namespace oa::plugin {
namespace {

constexpr char kDeviceKey[] = "device_id";

class Factory : public OrtEpFactory {
 public:
  explicit Factory(const OrtApi* api) : OrtEpFactory{}, host_(api) {
    ort_version_supported = kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept -> const char* { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "ort-attention"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return gpu::kVendorId; };
    GetVersion = [](const OrtEpFactory*) noexcept { return OA_VERSION; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t count,
                             OrtEpDevice** devices, size_t room, size_t* listed) noexcept {
      return HostOf(self).Guard([&] {
        const size_t gpus = count ? Min<size_t>(gpu::CountDevices(), room) : 0;
        for (*listed = 0; *listed < gpus; ++*listed) {
          devices[*listed] = static_cast<Factory*>(self)->Describe(*listed, {hardware, hardware + count});
        }
      });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata,
                  size_t count, const OrtSessionOptions*, const OrtLogger*, OrtEp** provider) noexcept {
      const Host& host = HostOf(self);
      return host.Guard([&] {
        if (count != 1) Reject("a session must be given one of its devices, but has ", count);
        *provider = new Provider(host, std::stoi(host.api.GetKeyValue(metadata[0], kDeviceKey)));
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    // This one serves tensors that belong to no session.
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return HostOf(self).Guard([&] { *allocator = new Allocator(HostOf(self), info); });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      delete static_cast<Allocator*>(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
      return HostOf(self).Guard([&] { *transfer = new DataTransfer(HostOf(self)); });
    };
  }

 private:
  static const Host& HostOf(OrtEpFactory* self) { return static_cast<Factory*>(self)->host_; }

  // ONNX Runtime finds hardware through sysfs, in an order of its own, and in a container it may find no GPU at all.
  // So its entry is only a label: kDeviceKey says which GPU is meant.
  const OrtHardwareDevice* Label(size_t index, const std::vector<const OrtHardwareDevice*>& hardware) const {
    std::vector<const OrtHardwareDevice*> gpus;
    for (const OrtHardwareDevice* device : hardware) {
      const bool is_gpu = host_.api.HardwareDevice_Type(device) == OrtHardwareDeviceType_GPU;
      if (is_gpu && host_.api.HardwareDevice_VendorId(device) == gpu::kVendorId) gpus.push_back(device);
    }
    return index < gpus.size() ? gpus[index] : hardware[0];
  }

  OrtEpDevice* Describe(size_t index, const std::vector<const OrtHardwareDevice*>& hardware) {
    // Type, vendor, index and alignment are those of the vendor's own provider, or tensors would be copied between us.
    OrtMemoryInfo* memory = nullptr;
    host_.Check(host_.api.CreateMemoryInfo_V2(kProviderName, OrtMemoryInfoDeviceType_GPU, gpu::kVendorId, index,
                                              OrtDeviceMemoryType_DEFAULT, /*alignment=*/0, OrtDeviceAllocator,
                                              &memory));
    OrtKeyValuePairs* metadata = nullptr;
    host_.api.CreateKeyValuePairs(&metadata);
    const Owned<OrtKeyValuePairs> owner(metadata, host_.api.ReleaseKeyValuePairs);
    host_.api.AddKeyValuePair(metadata, kDeviceKey, std::to_string(index).c_str());
    OrtEpDevice* device = nullptr;
    host_.Check(host_.ep.CreateEpDevice(this, Label(index, hardware), metadata, /*ep_options=*/metadata, &device));
    host_.Check(host_.ep.EpDevice_AddAllocatorInfo(device, memory));
    return device;
  }

  const Host host_;
};

}  // namespace
}  // namespace oa::plugin

#pragma GCC visibility push(default)
extern "C" {

OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*, OrtEpFactory** factories,
                             size_t room, size_t* count) {
  using namespace oa::plugin;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "ort-attention's provider needs ONNX Runtime 1.24 or later");
  return Host(api).Guard([&] {
    *count = room > 0;
    if (room > 0) factories[0] = new Factory(api);
  });
}

// A tensor can outlive the registration, and it points to the factory and to its memory descriptions. So they stay.
OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
}
#pragma GCC visibility pop
