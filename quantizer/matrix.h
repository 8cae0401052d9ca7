// Dense matrices, and the triangular algebra that refitting and rounding are made of.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime_min/kernels/matmul.h"

namespace bitfold::quantizer {

// Row-major, and zero when made.
struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<float> values;

  Matrix() = default;
  Matrix(int64_t row_count, int64_t column_count)
      : rows(row_count), columns(column_count), values(static_cast<size_t>(row_count * column_count)) {}

  float* operator[](int64_t row) { return values.data() + row * columns; }
  const float* operator[](int64_t row) const { return values.data() + row * columns; }

  MatrixView view() const { return MatrixView::row_major(values.data(), rows, columns); }
  MatrixView part(int64_t row, int64_t column, int64_t row_count, int64_t column_count) const {
    return {(*this)[row] + column, row_count, column_count, columns, 1};
  }
};

// Writes the transpose of a matrix with contiguous rows.
template <class From, class To>
void transpose(const From* from, int64_t rows, int64_t columns, int64_t from_stride, To* to, int64_t to_stride) {
  constexpr int64_t kTile = 16;
  for (int64_t first = 0; first < columns; first += kTile) {
    const int64_t last = first + kTile < columns ? first + kTile : columns;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < last; ++column) {
        to[column * to_stride + row] = static_cast<To>(from[row * from_stride + column]);
      }
    }
  }
}

void mirror_lower_triangle(Matrix& matrix);

// out -= weights * rows, for a single row of weights.
void subtract_combination(float* out, const MatrixView& weights, const MatrixView& rows);

// Replaces a symmetric matrix H by the upper triangular U, where U'U = H. Pivots are kept at `least_pivot` or above,
// so that rounding errors cannot make it fail.
void factorize(Matrix& matrix, float least_pivot);

// x'U'Ux for each column of x.
std::vector<float> quadratic_forms(const Matrix& factor, const Matrix& x);

// x = inverse(U'U) * x
void solve(const Matrix& factor, Matrix& x);

// From the last row k of x to the first: subtracts factor[k][j] * x[j] for each j > k, then lets `finish` change it.
void substitute_backward(const Matrix& factor, Matrix& x, const std::function<void(int64_t)>& finish);

}  // namespace bitfold::quantizer
