#include "graph/shape.h"

#include <fmt/format.h>

#include <algorithm>

#include "graph/error.h"
#include "graph/limits.h"

namespace bitfold {

int64_t element_count(std::span<const int64_t> shape) {
  require(shape.size() <= limits::kRank, "a tensor has rank {}; the limit is {}", shape.size(), limits::kRank);
  // Zeros are left out of the bound, so that no partial product of a valid shape can overflow either.
  int64_t bound = 1;
  bool empty = false;
  for (const int64_t dim : shape) {
    if (dim < 0) fail("shape {} has a negative dimension", fmt::join(shape, "x"));
    empty |= dim == 0;
    if (__builtin_mul_overflow(bound, std::max<int64_t>(dim, 1), &bound) || bound > limits::kTensorElements) {
      fail("shape {} is past the limit of {} elements", fmt::join(shape, "x"), limits::kTensorElements);
    }
  }
  return empty ? 0 : bound;
}

int64_t dim_product(const Shape& shape, size_t first, size_t last) {
  return element_count(std::span(shape).subspan(first, last - first));
}

bool is_fixed(const Shape& shape) {
  return std::ranges::all_of(shape, [](int64_t dim) { return dim >= 0; });
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t dim : shape) text += (text.empty() ? "" : "x") + (dim == kFreeDim ? "?" : std::to_string(dim));
  return shape.empty() ? "scalar" : text;
}

size_t resolve_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  require(axis >= -count && axis < count, "axis {} is outside a tensor of rank {}", axis, rank);
  return static_cast<size_t>(axis < 0 ? axis + count : axis);
}

Shape broadcast(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& dim = result[result.size() - shorter.size() + i];
    if (dim == 1) {
      dim = shorter[i];
    } else if (shorter[i] != 1 && shorter[i] != dim) {
      fail("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

}  // namespace bitfold
