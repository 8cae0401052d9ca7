#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "graph/shape.h"
#include "schemas/operators_generated.h"

namespace bitfold {

// Bool is one byte, 0 or 1. F16, BF16 and F64 only store constants: importers convert them to F32.
using DType = op::DType;

size_t size_of(DType dtype);
// NumPy's name, such as "float32".
std::string_view to_string(DType dtype);

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::F32
                           : std::is_same_v<T, int64_t> ? DType::I64
                           : std::is_same_v<T, int32_t> ? DType::I32
                           : std::is_same_v<T, int8_t>  ? DType::I8
                           : std::is_same_v<T, bool>    ? DType::Bool
                           : std::is_same_v<T, double>  ? DType::F64
                                                        : DType::U8;

// The order of elements in memory. A shape is logical in both: ChannelsLast only stores axis 1 innermost.
// Tensors are Plain everywhere but inside the runtime, and where a caller asks it for stored forms.
enum class Layout : uint8_t { Plain, ChannelsLast };

// Kernels load whole vectors, so this many bytes past the end of every tensor must be readable.
constexpr size_t kTensorSlack = 256;

// A typed view that shares ownership of its memory: copies are cheap, and see the same elements.
class Tensor {
 public:
  Tensor() = default;
  // Allocates, leaving the elements uninitialized.
  Tensor(DType dtype, Shape shape, Layout layout = Layout::Plain);
  // Views memory that is aligned for `dtype` and followed by kTensorSlack readable bytes.
  Tensor(DType dtype, Shape shape, std::shared_ptr<std::byte> memory, Layout layout = Layout::Plain);

  static Tensor zeros(DType dtype, Shape shape);
  // Fails unless the bytes fill the shape exactly.
  static Tensor copy_of(DType dtype, Shape shape, std::span<const std::byte> bytes);
  template <class T>
  static Tensor of(Shape shape, const std::vector<T>& values) {
    return copy_of(kDTypeOf<T>, std::move(shape), std::as_bytes(std::span(values)));
  }
  template <class T>
  static Tensor of(const std::vector<T>& values) {
    return of(Shape{std::ssize(values)}, values);
  }
  template <class T>
  static Tensor scalar(T value) {
    return copy_of(kDTypeOf<T>, {}, std::as_bytes(std::span(&value, 1)));
  }

  explicit operator bool() const { return memory_ != nullptr; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  Layout layout() const { return layout_; }
  size_t rank() const { return shape_.size(); }
  int64_t size() const { return size_; }

  // The memory may be a read-only mapping: write only to tensors that you allocated.
  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(memory_.get());
  }
  template <class T>
  std::span<T> values() const {
    return {data<T>(), static_cast<size_t>(size_)};
  }
  std::span<std::byte> bytes() const { return {memory_.get(), static_cast<size_t>(size_) * size_of(dtype_)}; }

  // Views of the same memory.
  Tensor reshaped(Shape shape, Layout layout = Layout::Plain) const;
  Tensor rows(int64_t first, int64_t count) const;

  Tensor clone() const;
  // This tensor if it has that type already. Floats become integers by truncation, saturating.
  Tensor cast(DType dtype) const;
  std::vector<int64_t> to_ints() const;
  std::vector<float> to_floats() const;

 private:
  DType dtype_ = DType::F32;
  Layout layout_ = Layout::Plain;
  Shape shape_;
  int64_t size_ = 0;
  std::shared_ptr<std::byte> memory_;
};

// Converts `count` elements, as Tensor::cast does.
void cast_elements(DType from, const void* source, DType to, void* destination, int64_t count);

// IEEE half precision, rounding to nearest even.
uint16_t to_half(float value);
float from_half(uint16_t bits);

}  // namespace bitfold
