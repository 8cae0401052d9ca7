#pragma once

#include <cstdint>

#include "runtime_min/kernels/elements.h"

namespace bitfold {

// With kMasked, a row of nothing but minus infinity gives zeros.
enum class SoftmaxForm : uint8_t { kPlain, kLog, kMasked };

// Of each row. `y` may be `x`.
void softmax_rows(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y);
// Of each column.
void softmax_columns(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y);

struct RowNorm {
  float epsilon = 0;
  bool rms = false;
  const float* scale = nullptr;  // one per column, or none
  const float* bias = nullptr;
};
void normalize_rows(const RowNorm& norm, const float* x, int64_t rows, int64_t columns, const Elements& y);

}  // namespace bitfold
