// Sums and extremes, over an axis or over a pooling window.
#pragma once

#include <span>

#include "runtime_min/kernels/elements.h"

namespace bitfold {

enum class Fold : uint8_t { kSum, kMax, kMin };

// y[r] = scale * the fold of row r
void fold_each_row(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y);
// y[c] = scale * the fold of column c
void fold_each_column(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y);

// The cells of a window that lie inside the input, along one axis.
struct PoolSpan {
  int64_t first = 0;
  int64_t count = 1;
  int64_t divisor = 1;  // the cells that count in an average
};

// One row of output pixels, with channels innermost.
struct PoolRow {
  bool average = false;
  // The input is codes that the output shares, so a maximum needs no decoding.
  bool same_codes = false;
  int64_t channels = 0;
  int64_t width = 0;  // of the input
  int64_t dilation = 1;
  std::span<const PoolSpan> spans;       // one per output pixel
  std::span<const int64_t> row_offsets;  // of the input rows under the window, in elements
  float rows_divisor = 1;
};

// `buffer` has room for one input row as floats, and kTensorSlack bytes more.
void pool_row(const PoolRow& row, const Elements& x, const Elements& y, void* buffer);

}  // namespace bitfold
