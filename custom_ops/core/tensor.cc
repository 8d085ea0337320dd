#include "core/tensor.h"

#include <algorithm>

#include "core/attention.h"

namespace oa {

Shape::Shape(std::initializer_list<int64_t> sizes) {
  for (int64_t size : sizes) dims[rank++] = size;
}

bool Shape::operator==(const Shape& other) const {
  return rank == other.rank && std::equal(dims, dims + rank, other.dims);
}

int64_t Shape::Elements() const {
  if (std::count(dims, dims + rank, 0)) return 0;
  int64_t elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    if (__builtin_mul_overflow(elements, dims[axis], &elements) || elements > int64_t{1} << 48) {
      Reject("a tensor of shape ", *this, " has more than the limit of 2^48 elements");
    }
  }
  return elements;
}

std::string ToText(const Shape& shape) {
  std::string text = "(";
  for (int axis = 0; axis < shape.rank; ++axis) text += Join(axis ? ", " : "", shape[axis]);
  return text + ")";
}

std::string ToText(DataType type) {
  static constexpr const char* kNames[] = {"undefined",  "float32",  "uint8",        "int8",          "uint16",
                                           "int16",      "int32",    "int64",        "string",        "bool",
                                           "float16",    "float64",  "uint32",       "uint64",        "complex64",
                                           "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz"};
  const auto number = static_cast<size_t>(type);
  return number < std::size(kNames) ? kNames[number] : Join("ONNX type ", number);
}

void Require(const Tensor& tensor, const char* when) {
  if (!tensor) Reject(tensor.name, " is required ", when, ", but is absent");
}

void ExpectBothOrNeither(const Tensor& first, const Tensor& second) {
  if (first.given == second.given) return;
  Reject(first.name, " and ", second.name, " must be given both or neither, but ", (first ? second : first).name,
         " is absent");
}

void ExpectType(const Tensor& tensor, std::initializer_list<DataType> types) {
  if (std::count(types.begin(), types.end(), tensor.type)) return;
  std::string allowed;
  for (DataType type : types) allowed += Join(allowed.empty() ? "" : " or ", type);
  Reject(tensor.name, " must have type ", allowed, ", but has ", tensor.type);
}

void ExpectRank(const Tensor& tensor, int rank, const char* layout) {
  if (tensor.shape.rank == rank) return;
  Reject(tensor.name, " must have rank ", rank, ", ", layout, ", but has shape ", tensor.shape);
}

void ExpectShape(const Tensor& tensor, const Shape& shape, const char* layout) {
  if (tensor.shape == shape) return;
  Reject(tensor.name, " must have shape ", layout, " = ", shape, ", but has ", tensor.shape);
}

int LengthOf(const Tensor& tensor, int axis) {
  if (tensor.shape[axis] > kMaxLength) {
    Reject("dimension ", axis, " of ", tensor.name, " must be at most ", kMaxLength, ", but is ", tensor.shape[axis]);
  }
  return static_cast<int>(tensor.shape[axis]);
}

int ChannelsOf(const Tensor& tensor) {
  if (tensor.shape.rank == 0) Reject(tensor.name, " must have shape (..., channels), but has ", tensor.shape);
  return LengthOf(tensor, tensor.shape.rank - 1);
}

int64_t RowsOf(const Tensor& tensor) { return tensor.shape.Elements() / Max(ChannelsOf(tensor), 1); }

const void* ReadPerChannel(const Tensor& tensor, DataType type, int channels) {
  if (!tensor) return nullptr;
  ExpectType(tensor, {type});
  ExpectShape(tensor, {channels}, "(channels)");
  return tensor.data;
}

}  // namespace oa
