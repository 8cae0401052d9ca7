// Products with a single row, where packing a matrix for `matmul` would cost more than the arithmetic.
// Every operand must be followed by kTensorSlack readable bytes.
#pragma once

#include <cstdint>

#include "runtime_min/kernels/elements.h"

namespace bitfold {

// y = start + the sum of weights[r] * row r. `start` may be `y`, or null for zeros.
void sum_weighted_rows(const float* matrix, int64_t rows, int64_t row_stride, int64_t columns, const float* weights,
                       const float* start, float* y);

// y[r] = scale * (row r . x), for contiguous rows
void dot_rows(const float* matrix, int64_t rows, int64_t columns, const float* x, float scale, float* y);

// Interpolation along the outer axis of [any, inner]: each output position mixes `taps` positions of the input.
struct Blend {
  int64_t taps = 2;                  // or 4
  const int64_t* sources = nullptr;  // [positions, taps]
  const float* weights = nullptr;
  int64_t inner = 0;
};
// Each position of `y` is one or more whole rows, of y.row_stride elements.
void blend_rows(const Blend& blend, const float* x, int64_t positions, const Elements& y);

// The rotary embedding of one row, of 2 * half elements.
void rotate_halves(const float* x, const float* cos, const float* sin, int64_t half, float* y);

}  // namespace bitfold
