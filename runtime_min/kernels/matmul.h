// Float matrix products on the dispatched kernels, for operators and for the quantizer's large products.
#pragma once

#include <cstdint>

namespace bitfold {

// Element (i, j) is data[i * row_stride + j * column_stride]. One of the strides must be 1.
struct MatrixView {
  const float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  static MatrixView row_major(const float* data, int64_t rows, int64_t columns) {
    return {data, rows, columns, columns, 1};
  }
  MatrixView transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

struct MatmulOptions {
  float scale = 1;
  bool accumulate = false;
  // For symmetric results: elements above the diagonal may be skipped, and are then left as they were.
  bool lower_triangle = false;
};

// c = scale * a * b, plus c when accumulating. The result is row-major and does not depend on the thread count.
// The operands need no slack after them.
void matmul(const MatrixView& a, const MatrixView& b, float* c, int64_t c_row_stride,
            const MatmulOptions& options = {});

}  // namespace bitfold
