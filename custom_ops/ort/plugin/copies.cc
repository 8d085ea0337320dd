#include "ort/plugin/copies.h"

#include <climits>
#include <vector>

namespace oa::plugin {
namespace {

bool IsHost(const Host& host, const OrtMemoryDevice* device) {
  return host.ep.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         host.ep.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

bool IsOurs(const Host& host, const OrtMemoryDevice* device) {
  return !IsHost(host, device) && host.ep.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         host.ep.MemoryDevice_GetVendorId(device) == gpu::kVendorId;
}

// The stream, if there is one, is our neighbour's.
void Copy(const Host& host, const OrtValue* from, OrtValue* to, void* stream) {
  const void* source = nullptr;
  void* target = nullptr;
  size_t bytes = 0;
  host.Check(host.api.GetTensorData(from, &source));
  host.Check(host.api.GetTensorMutableData(to, &target));
  host.Check(host.api.GetTensorSizeInBytes(from, &bytes));
  if (bytes && !target) Fail("out of memory for a copy of ", bytes, " bytes");
  if (bytes == 0 || source == target) return;

  const OrtMemoryDevice* from_device = host.ep.Value_GetMemoryDevice(from);
  const OrtMemoryDevice* to_device = host.ep.Value_GetMemoryDevice(to);
  const gpu::DeviceScope scope(host.ep.MemoryDevice_GetDeviceId(IsOurs(host, from_device) ? from_device : to_device));
  if (!stream) gpu::AwaitDevice();
  gpu::Transfer(target, source, bytes, stream);
  // The host's side may be read or freed as soon as we return.
  if (!stream || !host.ep.MemoryDevice_AreEqual(from_device, to_device)) gpu::AwaitStream(stream);
}

class CopyKernel : public OrtKernelImpl {
 public:
  static OrtStatus* Create(void* state, const OrtKernelInfo*, OrtKernelImpl** kernel) {
    const Host& host = *static_cast<const Host*>(state);
    return host.Guard([&] { *kernel = new CopyKernel(host); });
  }

 private:
  explicit CopyKernel(const Host& host) : OrtKernelImpl{}, host_(host) {
    ort_version_supported = kApiVersion;
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<CopyKernel*>(self); };
    Compute = [](OrtKernelImpl* base, OrtKernelContext* context) noexcept {
      const auto& self = *static_cast<CopyKernel*>(base);
      return self.host_.Guard([&] { self.Run(context); });
    };
  }

  void Run(OrtKernelContext* context) const {
    const OrtValue* from = nullptr;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    host_.Check(host_.api.KernelContext_GetInput(context, 0, &from));
    host_.Check(host_.api.GetTensorTypeAndShape(from, &info));
    const Owned<OrtTensorTypeAndShapeInfo> owner(info, host_.api.ReleaseTensorTypeAndShapeInfo);
    size_t rank = 0;
    host_.Check(host_.api.GetDimensionsCount(info, &rank));
    std::vector<int64_t> dims(rank);
    host_.Check(host_.api.GetDimensions(info, dims.data(), rank));

    OrtValue* to = nullptr;
    void* stream = nullptr;
    host_.Check(host_.api.KernelContext_GetOutput(context, 0, dims.data(), rank, &to));
    host_.Check(host_.api.KernelContext_GetGPUComputeStream(context, &stream));
    Copy(host_, from, to, stream);
  }

  const Host& host_;
};

void AddCopyKernel(const Host& host, OrtKernelRegistry* registry, bool from_host) {
  const OrtEpApi& ep = host.ep;
  OrtKernelDefBuilder* builder = nullptr;
  host.Check(ep.CreateKernelDefBuilder(&builder));
  const Owned<OrtKernelDefBuilder> builder_owner(builder, ep.ReleaseKernelDefBuilder);
  host.Check(ep.KernelDefBuilder_SetOperatorType(builder, from_host ? "MemcpyFromHost" : "MemcpyToHost"));
  host.Check(ep.KernelDefBuilder_SetDomain(builder, ""));
  host.Check(ep.KernelDefBuilder_SetSinceVersion(builder, 1, INT_MAX));
  host.Check(ep.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  host.Check(from_host ? ep.KernelDefBuilder_SetInputMemType(builder, 0, OrtMemTypeCPUInput)
                       : ep.KernelDefBuilder_SetOutputMemType(builder, 0, OrtMemTypeCPUOutput));
  OrtKernelDef* definition = nullptr;
  host.Check(ep.KernelDefBuilder_Build(builder, &definition));
  const Owned<OrtKernelDef> definition_owner(definition, ep.ReleaseKernelDef);
  host.Check(ep.KernelRegistry_AddKernel(registry, definition, CopyKernel::Create, const_cast<Host*>(&host)));
}

}  // namespace

DataTransfer::DataTransfer(const Host& host) : OrtDataTransferImpl{}, host_(host) {
  ort_version_supported = kApiVersion;
  Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<DataTransfer*>(self); };
  CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    const Host& host = static_cast<const DataTransfer*>(self)->host_;
    return IsOurs(host, from) ? IsOurs(host, to) || IsHost(host, to) : IsHost(host, from) && IsOurs(host, to);
  };
  CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to, OrtSyncStream** streams,
                   size_t count) noexcept {
    const Host& host = static_cast<const DataTransfer*>(self)->host_;
    return host.Guard([&] {
      for (size_t i = 0; i < count; ++i) {
        Copy(host, from[i], to[i], streams && streams[i] ? host.api.SyncStream_GetHandle(streams[i]) : nullptr);
      }
    });
  };
}

Owned<OrtKernelRegistry> ListCopyKernels(const Host& host) {
  OrtKernelRegistry* registry = nullptr;
  host.Check(host.ep.CreateKernelRegistry(&registry));
  Owned<OrtKernelRegistry> owner(registry, host.ep.ReleaseKernelRegistry);
  for (bool from_host : {true, false}) AddCopyKernel(host, registry, from_host);
  return owner;
}

}  // namespace oa::plugin
