#include "ort/kernel.h"

#include "ort/node.h"

namespace oa::ort {
namespace {

// On the CPU, ONNX Runtime runs a float16 node that feeds no graph output in float32, on cast copies of its inputs.
// What the node wrote to a cache in place would be lost.
void RejectCastCaches(const OperatorSchema& schema, const KernelInfoNode& node) {
  if (!schema.updates_input_cache && !node.HasOutput(1) && !node.HasOutput(2)) return;
  for (size_t slot = 0; slot < schema.inputs.size(); ++slot) {
    if (schema.inputs[slot].kind != Slot::Kind::kCache) continue;
    const std::string name = node.InputName(static_cast<int>(slot));
    if (name.rfind("InsertedPrecisionFreeCast_", 0) != 0) continue;
    Reject(schema.inputs[slot].name, " must be the cache itself, but ONNX Runtime replaced it with a float32 copy, ",
           Quoted(name), "; make the node's cache outputs graph outputs");
  }
}

}  // namespace

Kernel::Kernel(const OrtApi* api, const OrtKernelInfo* info, const OperatorSchema& schema)
    : api_(api), schema_(schema) {
  const KernelInfoNode node(api_, info);
  operator_ = CreateOperator(schema, node);
  RejectCastCaches(schema, node);
  api_.Check(api_.KernelInfo_GetLogger(info, &logger_));
}

void Kernel::Log(OrtLoggingLevel level, const std::string& message) const {
  api_.Check(api_.Logger_LogMessage(logger_, level, message.c_str(), "ort-attention", 0, schema_.name));
}

Tensor Kernel::ContextCall::Input(int slot) {
  const Slot& declared = kernel_.schema_.inputs[slot];
  Tensor tensor;
  tensor.name = declared.name;
  const OrtValue* value = nullptr;
  api_.Check(api_.KernelContext_GetInput(context_, slot, &value));
  if (!value) {
    if (declared.required) Require(tensor, "by this operator");
    return tensor;
  }

  OrtTensorTypeAndShapeInfo* info = nullptr;
  api_.Check(api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api_.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type;
  size_t rank;
  api_.Check(api_.GetTensorElementType(info, &type));
  api_.Check(api_.GetDimensionsCount(info, &rank));
  if (rank > Shape::kMaxRank) Reject(tensor.name, " must have a rank of at most ", Shape::kMaxRank, ", but has ", rank);
  api_.Check(api_.GetDimensions(info, tensor.shape.dims, rank));
  api_.Check(api_.GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.data));
  tensor.given = true;
  tensor.type = static_cast<DataType>(type);
  tensor.shape.rank = static_cast<int>(rank);
  return tensor;
}

void* Kernel::ContextCall::Output(int slot, const Shape& shape) {
  shape.Elements();  // refuses a size past the limit before it is allocated
  OrtValue* value = nullptr;
  api_.Check(api_.KernelContext_GetOutput(context_, slot, shape.dims, shape.rank, &value));
  if (!value) Fail("ONNX Runtime gave no tensor for ", kernel_.schema_.outputs[slot].name);
  void* data = nullptr;
  api_.Check(api_.GetTensorMutableData(value, &data));
  // A plugin provider's allocator can only fail by giving null, which ONNX Runtime passes on.
  if (!data && shape.Elements()) Fail("out of memory for ", kernel_.schema_.outputs[slot].name, " of shape ", shape);
  return data;
}

}  // namespace oa::ort
