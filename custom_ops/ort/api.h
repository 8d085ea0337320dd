// The part of ONNX Runtime's C interface that we use. No wheel ships its headers, and a build downloads nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <new>
#include <string>

#include "core/error.h"

namespace oa::ort {

inline constexpr uint32_t kApiVersion = 18;

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

enum OrtErrorCode : int { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum OrtLoggingLevel : int { ORT_LOGGING_LEVEL_INFO = 1, ORT_LOGGING_LEVEL_WARNING = 2 };
enum OrtMemType : int { OrtMemTypeCPUInput = -2, OrtMemTypeDefault = 0 };
enum OrtCustomOpInputOutputCharacteristic : int { INPUT_OUTPUT_REQUIRED = 0, INPUT_OUTPUT_OPTIONAL = 1 };
enum ONNXTensorElementDataType : int { ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0 };

struct OrtApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct OrtCustomOp {
  uint32_t version;
#define OA_FIELD(Result, name, parameters) Result(*name) parameters;
#include "ort/custom_op_fields.inc"
#undef OA_FIELD
};

// The functions of one runtime. A process may hold two, such as Python's and onnxruntime-genai's.
struct Api {
  explicit Api(const OrtApi* table) {
    const auto slots = reinterpret_cast<void* const*>(table);
#define OA_API(index, Result, name, parameters) name = reinterpret_cast<decltype(name)>(slots[index]);
#include "ort/api_slots.inc"
#undef OA_API
  }

#define OA_API(index, Result, name, parameters) Result(*name) parameters;
#include "ort/api_slots.inc"
#undef OA_API

  // Releases a failed call's status and returns its message.
  std::string Consume(OrtStatus* status) const {
    std::string message = GetErrorMessage(status);
    ReleaseStatus(status);
    return message;
  }

  void Check(OrtStatus* status) const {
    if (status) Fail(Consume(status));
  }

  // `read(buffer, &size)` reports the size, terminator included, when the buffer is null.
  template <class Read>
  std::string ReadText(Read read) const {
    size_t size = 0;
    Check(read(nullptr, &size));
    std::string text(size, '\0');
    Check(read(text.data(), &size));
    text.pop_back();
    return text;
  }

  // Runs `body`, and turns what it throws into a status whose message starts with `subject`.
  template <class Body>
  OrtStatus* Guard(const char* subject, Body&& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (const Error& error) {
      const bool invalid = error.kind() == Error::Kind::kInvalidArgument;
      return CreateStatus(invalid ? ORT_INVALID_ARGUMENT : ORT_FAIL, Join(subject, ": ", error.what()).c_str());
    } catch (const std::bad_alloc&) {
      return CreateStatus(ORT_FAIL, "ort-attention: out of memory");
    } catch (const std::exception& error) {
      return CreateStatus(ORT_FAIL, Join(subject, ": ", error.what()).c_str());
    }
  }
};

}  // namespace oa::ort
