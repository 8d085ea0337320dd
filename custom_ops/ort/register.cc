// The library's entry point: registers every operator for each provider and each combination of types.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>

#include "include/ort_attention.h"
#include "ort/kernel.h"
#include "ort/library.h"

namespace oa::ort {
namespace {

constexpr char kRegisteredKey[] = "ort_attention.registered";

using Kind = Slot::Kind;
using SlotTypes = std::map<Kind, DataType>;

constexpr DataType kDataTypes[] = {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16};

// Only the outputs, and the inputs that give them their types, are typed. Shape inference is left out: it crashes 1.20
// when an input is skipped.
struct CustomOp : OrtCustomOp {
  CustomOp(const OperatorSchema& schema, const Provider& provider, const SlotTypes& types,
           const SessionEntries& entries)
      : OrtCustomOp{}, schema(schema), provider(provider), entries(entries), types(types) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* op) { return Of(op).schema.name; };
    GetExecutionProviderType = [](const OrtCustomOp* op) { return Of(op).provider.name; };
    GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return kOpset; };
    GetInputTypeCount = [](const OrtCustomOp* op) { return Of(op).schema.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* op) { return Of(op).schema.outputs.size(); };
    GetInputType = [](const OrtCustomOp* op, size_t i) { return Of(op).TypeOf(Of(op).schema.inputs[i]); };
    GetOutputType = [](const OrtCustomOp* op, size_t i) { return Of(op).TypeOf(Of(op).schema.outputs[i]); };
    GetInputCharacteristic = [](const OrtCustomOp* op, size_t i) { return Need(Of(op).schema.inputs[i]); };
    GetOutputCharacteristic = [](const OrtCustomOp* op, size_t i) { return Need(Of(op).schema.outputs[i]); };
    GetInputMemoryType = [](const OrtCustomOp* op, size_t i) {
      return Of(op).schema.inputs[i].kind == Kind::kHost ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
      const CustomOp& self = Of(op);
      return Api(api).Guard(self.schema.name,
                            [&] { *kernel = self.provider.create(api, info, self.schema, self.entries).release(); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<const Kernel*>(kernel)->Compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    if (schema.may_overwrite_input && &provider == &kCpuProvider) {
      GetMayInplace = [](int** inputs, int** outputs) {
        static int first = 0;
        *inputs = *outputs = &first;
        return size_t{1};
      };
      ReleaseMayInplace = [](int*, int*) {};
    }
  }

  static const CustomOp& Of(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

  static OrtCustomOpInputOutputCharacteristic Need(const Slot& slot) {
    return slot.required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  }

  ONNXTensorElementDataType TypeOf(const Slot& slot) const {
    const auto found = types.find(slot.kind);
    if (found == types.end()) return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    return static_cast<ONNXTensorElementDataType>(found->second);
  }

  const OperatorSchema& schema;
  const Provider& provider;
  const SessionEntries& entries;
  SlotTypes types;
};

// ONNX Runtime infers the outputs' types from the first registration that matches, and an absent input matches any.
// So the data type, which it then stands for, comes first.
std::vector<DataType> TypesOf(Kind kind, const OperatorSchema& schema, DataType data) {
  std::vector<DataType> types = {data};
  const auto is_of_kind = [&](const Slot& slot) { return slot.kind == kind; };
  if (kind == Kind::kCache && schema.quantised_cache) {
    types.insert(types.end(), {DataType::kInt8, DataType::kUInt8, DataType::kFloat8, DataType::kFloat8Fnuz});
  } else if (kind != Kind::kCache && std::any_of(schema.inputs.begin(), schema.inputs.end(), is_of_kind)) {
    for (DataType type : kDataTypes) {
      if (type != data) types.push_back(type);
    }
  }
  return types;
}

std::vector<SlotTypes> ListTypes(const OperatorSchema& schema) {
  std::vector<SlotTypes> list;
  for (DataType data : kDataTypes) {
    for (DataType cache : TypesOf(Kind::kCache, schema, data)) {
      for (DataType sum : TypesOf(Kind::kSum, schema, data)) {
        for (DataType result : TypesOf(Kind::kResult, schema, data)) {
          list.push_back({{Kind::kData, data}, {Kind::kCache, cache}, {Kind::kSum, sum}, {Kind::kResult, result}});
        }
      }
    }
  }
  return list;
}

std::deque<CustomOp> ListOps(const SessionEntries& entries) {
  std::vector<const Provider*> providers = {&kCpuProvider};
#ifdef OA_WITH_GPU
  providers.push_back(&kGpuProvider);
#endif
#ifdef OA_WITH_PLUGIN
  providers.push_back(&kPluginProvider);
#endif
  std::deque<CustomOp> ops;
  for (const Provider* provider : providers) {
    for (const OperatorSchema* schema : AllSchemas()) {
      for (const SlotTypes& types : ListTypes(*schema)) ops.emplace_back(*schema, *provider, types, entries);
    }
  }
  return ops;
}

// Empty if there is none.
std::string ReadEntry(const Api& api, const OrtSessionOptions* options, const char* key) {
  int present = 0;
  api.Check(api.HasSessionConfigEntry(options, key, &present));
  if (!present) return "";
  return api.ReadText(
      [&](char* buffer, size_t* size) { return api.GetSessionConfigEntry(options, key, buffer, size); });
}

// Before release 1.24 a kernel cannot ask for its session's entries, so they are read here and travel with the domain.
SessionEntries ReadEntries(const Api& api, const OrtSessionOptions* options) {
  return {ReadEntry(api, options, ORT_ATTENTION_CONFIG_ISA), ReadEntry(api, options, ORT_ATTENTION_CONFIG_TF32),
          ReadEntry(api, options, ORT_ATTENTION_CONFIG_FAST_MATH)};
}

// Sessions point into a domain and may outlive their options, so each domain lasts as long as the process.
OrtCustomOpDomain* DomainFor(const OrtApi* table, const SessionEntries& entries) {
  struct Domain {
    std::deque<CustomOp> ops;
    OrtCustomOpDomain* handle = nullptr;
  };
  static std::mutex mutex;
  static auto& domains = *new std::map<std::pair<const OrtApi*, SessionEntries>, Domain>;
  const std::lock_guard lock(mutex);
  auto& [key, domain] = *domains.try_emplace({table, entries}).first;
  if (domain.handle) return domain.handle;
  const Api api(table);
  OrtCustomOpDomain* handle = nullptr;
  api.Check(api.CreateCustomOpDomain(kDomain, &handle));
  domain.ops = ListOps(key.second);
  for (const CustomOp& op : domain.ops) api.Check(api.CustomOpDomain_Add(handle, &op));
  return domain.handle = handle;
}

OrtStatus* RefuseOldRuntime(const OrtApiBase* base) {
  char message[160];
  std::snprintf(message, sizeof message, "ort-attention needs ONNX Runtime 1.20 or later, but this is %s; upgrade it",
                base->GetVersionString());
  // Slot 0 of every version.
  const auto create_status = *reinterpret_cast<const decltype(Api::CreateStatus)*>(base->GetApi(1));
  return create_status(ORT_FAIL, message);
}

}  // namespace

OA_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  StayLoaded();
  const OrtApi* table = base->GetApi(kApiVersion);
  if (!table) return RefuseOldRuntime(base);
  const Api api(table);
  return api.Guard("ort-attention", [&] {
    // A second registration on the same options would fail, but only later, when a session is created.
    if (!ReadEntry(api, options, kRegisteredKey).empty()) return;
    api.Check(api.AddCustomOpDomain(options, DomainFor(table, ReadEntries(api, options))));
    api.Check(api.AddSessionConfigEntry(options, kRegisteredKey, "1"));
  });
}

}  // namespace oa::ort
