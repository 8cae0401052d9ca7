#include <catch2/catch.hpp>
#include <cmath>
#include <numeric>
#include <random>

#include "quantizer/ranges.h"
#include "quantizer/rounding.h"
#include "tests/support/tensors.h"

namespace bitfold::quantizer {
namespace {

Matrix random_matrix(int64_t rows, int64_t columns, uint32_t seed) {
  Matrix matrix(rows, columns);
  matrix.values = test::random_tensor({rows, columns}, seed).to_floats();
  return matrix;
}

Matrix plain_product(const Matrix& a, const Matrix& b) {
  Matrix product(a.rows, b.columns);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t k = 0; k < a.columns; ++k) {
      for (int64_t j = 0; j < b.columns; ++j) product[i][j] += a[i][k] * b[k][j];
    }
  }
  return product;
}

// Of a process in which neighbours are strongly correlated.
Curvature correlated_curvature(int64_t size) {
  Curvature curvature{.order = std::vector<int64_t>(static_cast<size_t>(size)), .hessian = {size, size}};
  std::iota(curvature.order.begin(), curvature.order.end(), 0);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j < size; ++j) curvature.hessian[i][j] = std::pow(0.9F, static_cast<float>(std::abs(i - j)));
  }
  curvature.factor = curvature.hessian;
  factorize(curvature.factor, 0);
  return curvature;
}

double plain_loss(const Matrix& panel, const Rounding& rounding, const Matrix& hessian) {
  Matrix errors = panel;
  for (int64_t k = 0; k < panel.rows; ++k) {
    for (int64_t i = 0; i < panel.columns; ++i) {
      errors[k][i] -= rounding.codes[k][i] * rounding.grid.scales[0][i] + rounding.grid.offsets[0][i];
    }
  }
  const Matrix pulls = plain_product(hessian, errors);
  return std::inner_product(errors.values.begin(), errors.values.end(), pulls.values.begin(), 0.0);
}

TEST_CASE("solving undoes a product, at sizes around the blocking") {
  const int64_t size = GENERATE(1, 23, 25, 49, 101);
  const Curvature curvature = correlated_curvature(size);
  const Matrix expected = random_matrix(size, GENERATE(1, 33), 5);
  Matrix x = plain_product(curvature.hessian, expected);
  solve(curvature.factor, x);
  CHECK(test::sqnr(Tensor::of(expected.values), Tensor::of(x.values)) > 80);
}

TEST_CASE("quadratic forms through the factor equal those through the matrix") {
  const int64_t size = GENERATE(1, 25, 199);
  const Curvature curvature = correlated_curvature(size);
  const Matrix x = random_matrix(size, 3, 5);
  const Matrix product = plain_product(curvature.hessian, x);
  const std::vector<float> forms = quadratic_forms(curvature.factor, x);
  for (size_t column = 0; column < 3; ++column) {
    double expected = 0;
    for (int64_t row = 0; row < size; ++row) expected += x[row][column] * product[row][column];
    CHECK(forms[column] == Approx(expected).epsilon(1e-3));
  }
}

TEST_CASE("compensation and descent lower the loss, and report it truly") {
  const Curvature curvature = correlated_curvature(101);
  const Matrix panel = random_matrix(101, 37, 1);
  const WeightFormat format{.bits = 3, .symmetric = GENERATE(true, false)};
  const Grid grid = make_grid(full_spans(panel, format), format, 1, {});
  Rounding rounding = round_with_compensation(panel, grid, format, curvature);
  const double compensated = plain_loss(panel, rounding, curvature.hessian);
  CHECK(compensated < plain_loss(panel, round_to_nearest(panel, grid, format), curvature.hessian) / 3);
  CHECK(std::accumulate(rounding.losses.begin(), rounding.losses.end(), 0.0) == Approx(compensated).epsilon(1e-3));
  descend(panel, format, curvature, rounding);
  const double descended = plain_loss(panel, rounding, curvature.hessian);
  CHECK(descended < compensated);
  CHECK(std::accumulate(rounding.losses.begin(), rounding.losses.end(), 0.0) == Approx(descended).epsilon(1e-3));
}

TEST_CASE("each calibration method treats a long tail in its own way") {
  std::mt19937 random(1);
  std::vector<float> values(200000);
  for (float& value : values) value = -std::log((static_cast<float>(random() >> 8) + 1) / 0x1p24F);
  values[0] = 30;
  const Histogram histogram = measure_statistics({Tensor::of({100000, 2}, values)}, true).histogram;
  CHECK(calibrate(histogram, CalibrationMethod::MinMax, 0).max == 30);
  CHECK(calibrate(histogram, CalibrationMethod::Percentile, 99).max == Approx(std::log(100)).epsilon(0.03));
  CHECK(calibrate(histogram, CalibrationMethod::Kl, 0).max == Approx(13).margin(6));

  const auto squared_error = [&](float limit) {
    double total = 0;
    for (const float value : values) total += std::pow(quantize_value(value, limit / 255, 0) * limit / 255 - value, 2);
    return total;
  };
  const float best = calibrate(histogram, CalibrationMethod::LeastSquares, 0).max;
  CHECK(squared_error(best) < squared_error(best * 1.1F));
  CHECK(squared_error(best) < squared_error(best * 0.9F));
}

TEST_CASE("every range gives a usable scale that holds zero exactly") {
  const Range range = GENERATE(Range{0, 0}, Range{3, 3}, Range{-2, -1}, Range{-1e-40F, 1e-40F}, Range{-1e29F, 1e29F});
  const Quantization quantization = quantization_for({&range, 1}, 1, GENERATE(false, true));
  CHECK(std::isnormal(quantization.scale()));
  CHECK(quantize_value(0, quantization.scale(), quantization.zero_point()) == quantization.zero_point());
}

}  // namespace
}  // namespace bitfold::quantizer
