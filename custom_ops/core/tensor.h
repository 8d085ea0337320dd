// A node's input as validation sees it, and the checks that all inputs share.
#pragma once

#include <initializer_list>
#include <string>

#include "core/error.h"
#include "core/types.h"

namespace oa {

struct Shape {
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes);

  int64_t operator[](int axis) const { return dims[axis]; }
  bool operator==(const Shape& other) const;
  int64_t Elements() const;

  int rank = 0;
  int64_t dims[kMaxRank] = {};
};

std::string ToText(const Shape& shape);
std::string ToText(DataType type);

struct Tensor {
  const char* name = "";  // of the slot
  bool given = false;
  DataType type = DataType::kFloat32;
  Shape shape;
  void* data = nullptr;

  explicit operator bool() const { return given; }
  template <class T>
  const T* As() const {
    return static_cast<const T*>(data);
  }
};

// `when` completes "<name> is required ...".
void Require(const Tensor& tensor, const char* when);
void ExpectBothOrNeither(const Tensor& first, const Tensor& second);
void ExpectType(const Tensor& tensor, std::initializer_list<DataType> types);
// `layout` names the dimensions, as in "(batch, tokens)".
void ExpectRank(const Tensor& tensor, int rank, const char* layout);
void ExpectShape(const Tensor& tensor, const Shape& shape, const char* layout);
// A dimension that counts tokens, rows or entries, which must be at most kMaxLength.
int LengthOf(const Tensor& tensor, int axis);

// Of a tensor taken as rows of its last dimension.
int ChannelsOf(const Tensor& tensor);
int64_t RowsOf(const Tensor& tensor);
// One value for each channel; null if the tensor is absent.
const void* ReadPerChannel(const Tensor& tensor, DataType type, int channels);

}  // namespace oa
