#pragma once

#include <cstdint>

#include "runtime_min/kernels/elements.h"

namespace bitfold {

// Of each row.
void softmax_rows(const float* x, int64_t rows, int64_t columns, bool log, float* y);
// Of each column.
void softmax_columns(const float* x, int64_t rows, int64_t columns, bool log, float* y);

// A softmax of scores + mask in place, short of its last step: each row has yet to be multiplied by its share.
// The mask is floats, or has no data. A row that it hides entirely gives zeros.
void weigh_scores(float* scores, const Elements& mask, int64_t rows, int64_t columns, float* shares);

struct RowNorm {
  float epsilon = 0;
  bool rms = false;
  const float* scale = nullptr;  // one per column, or none
  const float* bias = nullptr;
};
void normalize_rows(const RowNorm& norm, const float* x, int64_t rows, int64_t columns, const Elements& y);

}  // namespace bitfold
