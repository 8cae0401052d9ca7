#include "graph/tensor.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>

#include "graph/error.h"

namespace bitfold {
namespace {

constexpr std::align_val_t kAlignment{64};

std::shared_ptr<std::byte> allocate(size_t bytes) {
  auto* memory = static_cast<std::byte*>(::operator new(bytes + kTensorSlack, kAlignment));
  std::memset(memory + bytes, 0, kTensorSlack);
  return {memory, [](std::byte* block) { ::operator delete(block, kAlignment); }};
}

// Bool is read as a byte, since a file may hold any value there.
template <class Visitor>
void visit_storage_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::F32: return visit(float{});
    case DType::I64: return visit(int64_t{});
    case DType::I32: return visit(int32_t{});
    case DType::U8:
    case DType::Bool: return visit(uint8_t{});
    case DType::I8: return visit(int8_t{});
    case DType::F16: return visit(Eigen::half{});
    case DType::BF16: return visit(Eigen::bfloat16{});
    case DType::F64: return visit(double{});
  }
  fail("element type {} is unknown", static_cast<int>(dtype));
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

size_t size_of(DType dtype) {
  size_t size = 0;
  visit_storage_type(dtype, [&](auto element) { size = sizeof(element); });
  return size;
}

std::string_view to_string(DType dtype) {
  static constexpr std::array kNames = {"float32", "int64",   "int32",    "uint8",  "int8",
                                        "bool",    "float16", "bfloat16", "float64"};
  return kNames.at(static_cast<size_t>(dtype));
}

Tensor::Tensor(DType dtype, Shape shape, Layout layout) : Tensor(dtype, std::move(shape), nullptr, layout) {
  memory_ = allocate(static_cast<size_t>(size_) * size_of(dtype));
}

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<std::byte> memory, Layout layout)
    : dtype_(dtype),
      layout_(layout),
      shape_(std::move(shape)),
      size_(element_count(shape_)),
      memory_(std::move(memory)) {}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor(dtype, std::move(shape));
  std::memset(tensor.data<void>(), 0, tensor.bytes().size());
  return tensor;
}

Tensor Tensor::copy_of(DType dtype, Shape shape, std::span<const std::byte> bytes) {
  const size_t needed = static_cast<size_t>(element_count(shape)) * size_of(dtype);
  if (bytes.size() != needed) {
    fail("found {} bytes of data, but {} {} takes {}", bytes.size(), to_string(dtype), to_string(shape), needed);
  }
  Tensor tensor(dtype, std::move(shape));
  std::ranges::copy(bytes, tensor.data<std::byte>());
  return tensor;
}

Tensor Tensor::reshaped(Shape shape, Layout layout) const {
  if (element_count(shape) != size_) fail("shape {} cannot be viewed as {}", to_string(shape_), to_string(shape));
  return {dtype_, std::move(shape), memory_, layout};
}

Tensor Tensor::rows(int64_t first, int64_t count) const {
  if (shape_.empty() || first < 0 || count < 0 || first + count > shape_[0]) {
    fail("{} rows from row {} lie outside shape {}", count, first, to_string(shape_));
  }
  Shape shape = shape_;
  shape[0] = count;
  const size_t offset = static_cast<size_t>(first * dim_product(shape_, 1, rank())) * size_of(dtype_);
  return {dtype_, std::move(shape), std::shared_ptr<std::byte>(memory_, memory_.get() + offset), layout_};
}

Tensor Tensor::clone() const { return copy_of(dtype_, shape_, bytes()).reshaped(shape_, layout_); }

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, shape_, layout_);
  cast_elements(dtype_, data<void>(), dtype, result.data<void>(), size_);
  return result;
}

std::vector<int64_t> Tensor::to_ints() const {
  std::vector<int64_t> result(static_cast<size_t>(size_));
  cast_elements(dtype_, data<void>(), DType::I64, result.data(), size_);
  return result;
}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> result(static_cast<size_t>(size_));
  cast_elements(dtype_, data<void>(), DType::F32, result.data(), size_);
  return result;
}

void cast_elements(DType from, const void* source, DType to, void* destination, int64_t count) {
  visit_storage_type(from, [&]<class From>(From) {
    const auto convert_all = [&]<class To>(To) {
      const auto* first = static_cast<const From*>(source);
      std::transform(first, first + count, static_cast<To*>(destination), [](From x) { return convert<To>(x); });
    };
    if (to == DType::Bool) return convert_all(bool{});
    visit_storage_type(to, convert_all);
  });
}

uint16_t to_half(float value) { return Eigen::numext::bit_cast<uint16_t>(Eigen::half(value)); }
float from_half(uint16_t bits) { return static_cast<float>(Eigen::numext::bit_cast<Eigen::half>(bits)); }

}  // namespace bitfold
