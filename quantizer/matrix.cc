#include "quantizer/matrix.h"

#include <algorithm>
#include <cmath>

#include "graph/shape.h"
#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

// Triangles are halved down to this size, so that nearly all of the work is in large matrix products.
constexpr int64_t kLeafRows = 24;

int64_t split_point(int64_t first, int64_t last) { return first + round_up((last - first) / 2, kLeafRows / 2); }

BITFOLD_SIMD void subtract_rows(float* out, const float* weights, int64_t weight_stride, const MatrixView& rows) {
  constexpr int64_t kTile = 32;
  int64_t first = 0;
  for (; first + kTile <= rows.columns; first += kTile) {
    float sums[kTile];
    std::copy_n(out + first, kTile, sums);
    for (int64_t j = 0; j < rows.rows; ++j) {
      const float weight = weights[j * weight_stride];
      const float* row = rows.data + j * rows.row_stride + first;
      for (int64_t i = 0; i < kTile; ++i) sums[i] -= weight * row[i];
    }
    std::copy_n(sums, kTile, out + first);
  }
  for (int64_t j = 0; j < rows.rows; ++j) {
    const float weight = weights[j * weight_stride];
    const float* row = rows.data + j * rows.row_stride;
    for (int64_t i = first; i < rows.columns; ++i) out[i] -= weight * row[i];
  }
}

BITFOLD_SIMD void divide_row(float* row, int64_t count, float divisor) {
  const float inverse = 1 / divisor;
  for (int64_t i = 0; i < count; ++i) row[i] *= inverse;
}

void subtract_product(const MatrixView& a, const MatrixView& b, float* c, int64_t stride) {
  matmul(a, b, c, stride, {.scale = -1, .accumulate = true});
}

void factorize_rows(Matrix& u, int64_t first, int64_t last, float least_pivot) {
  const int64_t size = u.rows;
  if (last - first > kLeafRows) {
    const int64_t middle = split_point(first, last);
    factorize_rows(u, first, middle, least_pivot);
    subtract_product(u.part(first, middle, middle - first, last - middle).transposed(),
                     u.part(first, middle, middle - first, size - middle), u[middle] + middle, size);
    factorize_rows(u, middle, last, least_pivot);
    return;
  }
  for (int64_t k = first; k < last; ++k) {
    subtract_rows(u[k] + k, u[first] + k, size, u.part(first, k, k - first, size - k));
    u[k][k] = greater(u[k][k], least_pivot);
    divide_row(u[k] + k, size - k, std::sqrt(u[k][k]));
  }
}

void forward_rows(const Matrix& u, Matrix& x, int64_t first, int64_t last) {
  if (last - first > kLeafRows) {
    const int64_t middle = split_point(first, last);
    forward_rows(u, x, first, middle);
    subtract_product(u.part(first, middle, middle - first, last - middle).transposed(),
                     x.part(first, 0, middle - first, x.columns), x[middle], x.columns);
    forward_rows(u, x, middle, last);
    return;
  }
  for (int64_t k = first; k < last; ++k) {
    subtract_rows(x[k], u[first] + k, u.columns, x.part(first, 0, k - first, x.columns));
    divide_row(x[k], x.columns, u[k][k]);
  }
}

void backward_rows(const Matrix& u, Matrix& x, int64_t first, int64_t last,
                   const std::function<void(int64_t)>& finish) {
  if (last - first > kLeafRows) {
    const int64_t middle = split_point(first, last);
    backward_rows(u, x, middle, last, finish);
    subtract_product(u.part(first, middle, middle - first, last - middle), x.part(middle, 0, last - middle, x.columns),
                     x[first], x.columns);
    backward_rows(u, x, first, middle, finish);
    return;
  }
  for (int64_t k = last - 1; k >= first; --k) {
    subtract_rows(x[k], u[k] + k + 1, 1, x.part(k + 1, 0, last - k - 1, x.columns));
    finish(k);
  }
}

}  // namespace

void mirror_lower_triangle(Matrix& matrix) {
  const int64_t size = matrix.rows;
  for (int64_t first = 0; first < size; first += kLeafRows) {
    const int64_t last = std::min(first + kLeafRows, size);
    transpose(matrix[first], last - first, first, size, matrix[0] + first, size);
    for (int64_t row = first; row < last; ++row)
      transpose(matrix[row] + first, 1, row - first, size, matrix[first] + row, size);
  }
}

void subtract_combination(float* out, const MatrixView& weights, const MatrixView& rows) {
  subtract_rows(out, weights.data, weights.column_stride, rows);
}

void factorize(Matrix& matrix, float least_pivot) {
  factorize_rows(matrix, 0, matrix.rows, least_pivot);
  for (int64_t row = 0; row < matrix.rows; ++row) std::fill_n(matrix[row], row, 0.0F);
}

std::vector<float> quadratic_forms(const Matrix& factor, const Matrix& x) {
  constexpr int64_t kBandRows = 192;
  std::vector<float> forms(static_cast<size_t>(x.columns));
  Matrix band(std::min(kBandRows, x.rows), x.columns);
  for (int64_t first = 0; first < x.rows; first += kBandRows) {
    const int64_t rest = x.rows - first;
    const int64_t rows = std::min(kBandRows, rest);
    matmul(factor.part(first, first, rows, rest), x.part(first, 0, rest, x.columns), band[0], x.columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < forms.size(); ++i) forms[i] += band[row][i] * band[row][i];
    }
  }
  return forms;
}

void solve(const Matrix& factor, Matrix& x) {
  forward_rows(factor, x, 0, x.rows);
  substitute_backward(factor, x, [&](int64_t k) { divide_row(x[k], x.columns, factor[k][k]); });
}

void substitute_backward(const Matrix& factor, Matrix& x, const std::function<void(int64_t)>& finish) {
  backward_rows(factor, x, 0, x.rows, finish);
}

}  // namespace bitfold::quantizer
