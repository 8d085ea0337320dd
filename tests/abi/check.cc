// Compiles only if our declarations of ONNX Runtime's C interface agree with the official header. See .ci/abi.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "core/types.h"
#include "ort/api.h"

// Here the names in the two lists mean the official types. The official functions may add noexcept.
#define OA_SAME_SIGNATURE(member, Result, parameters) \
  static_assert(std::is_convertible_v<decltype(member), std::add_pointer_t<Result parameters>>, #member);

#define OA_API(index, Result, name, parameters)                          \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name); \
  OA_SAME_SIGNATURE(OrtApi::name, Result, parameters)
#include "ort/api_slots.inc"

#define OA_SAME_OFFSET(Struct, name) static_assert(offsetof(Struct, name) == offsetof(oa::ort::Struct, name), #name);
#define OA_FIELD(Result, name, parameters) \
  OA_SAME_OFFSET(OrtCustomOp, name)        \
  OA_SAME_SIGNATURE(OrtCustomOp::name, Result, parameters)
#include "ort/custom_op_fields.inc"

OA_SAME_OFFSET(OrtCustomOp, version)
OA_SAME_OFFSET(OrtApiBase, GetApi)
OA_SAME_OFFSET(OrtApiBase, GetVersionString)

#define OA_SAME_VALUE(ours, official) \
  static_assert(int(ours) == int(official) && sizeof(ours) == sizeof(official), #official);
#define OA_SAME_CONSTANT(name) OA_SAME_VALUE(oa::ort::name, name)
OA_SAME_CONSTANT(ORT_FAIL)
OA_SAME_CONSTANT(ORT_INVALID_ARGUMENT)
OA_SAME_CONSTANT(ORT_LOGGING_LEVEL_INFO)
OA_SAME_CONSTANT(ORT_LOGGING_LEVEL_WARNING)
OA_SAME_CONSTANT(OrtMemTypeCPUInput)
OA_SAME_CONSTANT(OrtMemTypeDefault)
OA_SAME_CONSTANT(INPUT_OUTPUT_REQUIRED)
OA_SAME_CONSTANT(INPUT_OUTPUT_OPTIONAL)
OA_SAME_CONSTANT(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)

#define OA_SAME_TYPE(ours, official) OA_SAME_VALUE(oa::DataType::ours, ONNX_TENSOR_ELEMENT_DATA_TYPE_##official)
OA_SAME_TYPE(kFloat32, FLOAT)
OA_SAME_TYPE(kFloat16, FLOAT16)
OA_SAME_TYPE(kBFloat16, BFLOAT16)
OA_SAME_TYPE(kUInt8, UINT8)
OA_SAME_TYPE(kInt8, INT8)
OA_SAME_TYPE(kInt32, INT32)
OA_SAME_TYPE(kInt64, INT64)
OA_SAME_TYPE(kBool, BOOL)
OA_SAME_TYPE(kFloat8, FLOAT8E4M3FN)
OA_SAME_TYPE(kFloat8Fnuz, FLOAT8E4M3FNUZ)
