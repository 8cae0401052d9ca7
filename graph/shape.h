#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace bitfold {

using Shape = std::vector<int64_t>;

// A dimension that is known only when the model runs. Only a Value's declared shape may hold it.
constexpr int64_t kFreeDim = -1;

// Fails on a negative dimension, or past the limits on rank and size.
int64_t element_count(std::span<const int64_t> shape);

// The product of dimensions [first, last).
int64_t dim_product(const Shape& shape, size_t first, size_t last);

bool is_fixed(const Shape& shape);

// As "1x3x?x?", or "scalar".
std::string to_string(const Shape& shape);

// Resolves a negative axis, and fails on one outside the rank.
size_t resolve_axis(int64_t axis, size_t rank);

// The shape that two operands broadcast to, by NumPy's rules.
Shape broadcast(const Shape& a, const Shape& b);

// Row-major strides, in elements.
Shape strides_of(const Shape& shape);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace bitfold
