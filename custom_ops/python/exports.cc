// What ort_attention._native reads through ctypes: the operator tables, what was built, and the machine's limits.
// These functions serve the Python package of the same version, and no other program.
#include <cstdio>
#include <limits>

#include "core/error.h"
#include "core/operator.h"
#include "cpu/backend.h"
#include "cpu/limits.h"
#include "ort/library.h"

namespace oa {
namespace {

constexpr size_t kErrorBytes = 256;

// Every name is one of ours, so none needs an escape.
std::string Json(const std::string& name) { return Join("\"", name, "\""); }
std::string Json(const Slot& slot) { return Json(slot.name); }
std::string Json(const OperatorSchema* schema);

template <class Item>
std::string Json(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += Join(text.empty() ? "" : ",", Json(item));
  return Join("[", text, "]");
}

std::string Json(const OperatorSchema* schema) {
  return Join(R"({"name":)", Json(schema->name), R"(,"inputs":)", Json(schema->inputs), R"(,"outputs":)",
              Json(schema->outputs), R"(,"attributes":)", Json(schema->attributes), "}");
}

// A rate, or NaN and a message in `error`, which holds kErrorBytes.
template <class Measure>
double Guard(char* error, Measure measure) noexcept {
  try {
    return measure();
  } catch (const std::exception& failure) {
    std::snprintf(error, kErrorBytes, "%s", failure.what());
    return std::numeric_limits<double>::quiet_NaN();
  }
}

}  // namespace

OA_EXPORT const char* OrtAttentionDescribe() noexcept {
  static const std::string text =
      Join(R"({"version":)", Json(OA_VERSION), R"(,"cuda_architectures":)", Json(OA_CUDA_ARCHITECTURES),
           R"(,"cpu_isas":)", Json(cpu::AvailableIsas()), R"(,"operators":)", Json(AllSchemas()), "}");
  return text.c_str();
}

OA_EXPORT const char* OrtAttentionTakeGpuKernel() noexcept { return ort::newest_gpu_kernel.exchange(nullptr); }

OA_EXPORT double OrtAttentionMeasureFma(const char* isa, int threads, char* error) {
  return Guard(error, [&] { return cpu::MeasureFma(isa, threads); });
}

OA_EXPORT double OrtAttentionMeasureRead(size_t bytes, int threads, char* error) {
  return Guard(error, [&] { return cpu::MeasureRead(bytes, threads); });
}

OA_EXPORT double OrtAttentionMeasureCopy(size_t bytes, int threads, char* error) {
  return Guard(error, [&] { return cpu::MeasureCopy(bytes, threads); });
}

}  // namespace oa
