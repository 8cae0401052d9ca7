#include <catch2/catch.hpp>
#include <cmath>
#include <limits>

#include "tests/runtime_min/ops/harness.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// Every h of a batch of one.
Tensor recurrent_reference(const op::RecurrentT& cell, const Tensor& gates, const Tensor& weights, const Tensor& bias) {
  const int64_t steps = gates.shape()[0];
  const int64_t n = weights.shape()[1];
  Tensor result(DType::F32, {steps, 1, n});
  std::vector<double> h(n);
  std::vector<double> c(n);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t t = cell.reverse ? steps - 1 - i : i;
    const auto product = [&](const std::vector<double>& state, int64_t row) {
      double sum = 0;
      for (int64_t k = 0; k < n; ++k) sum += state[k] * weights.data<float>()[row * n + k];
      return sum;
    };
    const std::vector<double> old = h;
    const auto gate = [&](int64_t row) { return at(gates, {t, 0, row}) + product(old, row); };
    std::vector<double> reset = old;
    for (int64_t j = 0; j < n && cell.cell == op::Cell::Gru; ++j) reset[j] *= logistic(gate(n + j));
    for (int64_t j = 0; j < n; ++j) {
      if (cell.cell == op::Cell::Lstm) {
        c[j] = logistic(gate(2 * n + j)) * c[j] + logistic(gate(j)) * std::tanh(gate(3 * n + j));
        h[j] = logistic(gate(n + j)) * std::tanh(c[j]);
      } else if (cell.cell == op::Cell::Gru) {
        const double past = cell.linear_before_reset ? logistic(gate(n + j)) * (product(old, 2 * n + j) + at(bias, {j}))
                                                     : product(reset, 2 * n + j) + at(bias, {j});
        h[j] = std::lerp(std::tanh(at(gates, {t, 0, 2 * n + j}) + past), old[j], logistic(gate(j)));
      } else {
        h[j] = std::tanh(gate(j));
      }
      result.data<float>()[t * n + j] = static_cast<float>(h[j]);
    }
  }
  return result;
}

// Each key head serves two query heads.
Tensor attention_reference(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask, double scale) {
  const int64_t keys = k.shape()[1];
  const Tensor weights = tabulate({q.shape()[0], q.shape()[1], keys}, [&](const Index& i) {
    double score = 0;
    for (int64_t d = 0; d < q.shape()[2]; ++d) score += at(q, {i[0], i[1], d}) * at(k, {i[0] / 2, i[2], d});
    return std::exp(score * scale + (mask ? at(mask, i) : 0));
  });
  return tabulate({q.shape()[0], q.shape()[1], v.shape()[2]}, [&](const Index& i) {
    double sum = 0;
    double total = 0;
    for (int64_t key = 0; key < keys; ++key) {
      sum += at(weights, {i[0], i[1], key}) * at(v, {i[0] / 2, key, i[2]});
      total += at(weights, {i[0], i[1], key});
    }
    return sum / total;
  });
}

}  // namespace

TEST_CASE("MatMul broadcasts and transposes") {
  for (const int64_t rows : {1, 7}) {
    for (const int form : {0, 1, 2, 3}) {
      const op::MatMulT product{.transpose_a = form % 2 == 1, .transpose_b = form > 1};
      const Tensor a = random_tensor(product.transpose_a ? Shape{2, 1, 19, rows} : Shape{2, 1, rows, 19}, 1);
      const Tensor b = random_tensor(product.transpose_b ? Shape{2, 9, 19} : Shape{2, 19, 9}, 2);
      OpCase(product, {a, b}).check_against(tabulate({2, 2, rows, 9}, [&](const Index& i) {
        double sum = 0;
        for (int64_t k = 0; k < 19; ++k) {
          sum += at(a, product.transpose_a ? Index{i[0], 0, k, i[2]} : Index{i[0], 0, i[2], k}) *
                 at(b, product.transpose_b ? Index{i[1], i[3], k} : Index{i[1], k, i[3]});
        }
        return sum;
      }));
    }
  }
  CHECK(holds(OpCase(op::MatMulT{}, {counting({2, 3}), counting({3})}).result(), {2}, {5, 14}));
  CHECK(holds(OpCase(op::MatMulT{}, {counting({2}), counting({2, 3})}).result(), {3}, {3, 4, 5}));
  CHECK_THROWS_WITH(OpCase(op::MatMulT{}, {counting({2, 3}), counting({2, 4})}).run(),
                    Catch::Contains("cannot be multiplied"));
}

TEST_CASE("Attention matches its definition") {
  for (const Shape& sizes : std::vector<Shape>{{1, 21, 70}, {6, 9, 5}, {195, 2, 1}}) {
    const Tensor q = random_tensor({4, sizes[0], sizes[2]}, 1);
    const Tensor k = random_tensor({2, sizes[1], sizes[2]}, 2);
    const Tensor v = random_tensor({2, sizes[1], sizes[2] + 1}, 3);
    for (const Tensor& mask : {Tensor{}, random_tensor({sizes[1]}, 4), random_tensor({4, sizes[0], sizes[1]}, 5)}) {
      OpCase(op::AttentionT{.scale = 0.5F}, {q, k, v, mask}).check_against(attention_reference(q, k, v, mask, 0.5));
    }
  }
}

TEST_CASE("a query that may see no key gives zeros") {
  const Tensor mask = Tensor::of<float>({2, 1}, {-std::numeric_limits<float>::infinity(), 0});
  const Tensor k = counting({1, 3});
  CHECK(holds(OpCase(op::AttentionT{}, {counting({2, 3}), k, k, mask}).result(), {2, 3}, {0, 0, 0, 0, 1, 2}));
}

TEST_CASE("Rotary matches its definition") {
  for (const int64_t half : {1, 8, 19}) {
    const Tensor x = random_tensor({2, 3, 2 * half}, 1);
    const Tensor cos = random_tensor({3, 2 * half}, 2);
    const Tensor sin = random_tensor({3, 1}, 3);
    OpCase(op::RotaryT{}, {x, cos, sin}).check_against(tabulate(x.shape(), [&](const Index& i) {
      const double other = at(x, {i[0], i[1], (i[2] + half) % (2 * half)});
      return at(x, i) * at(cos, i) + (i[2] < half ? -other : other) * at(sin, i);
    }));
  }
}

TEST_CASE("recurrent cells match their definitions") {
  const std::vector<std::pair<op::RecurrentT, int64_t>> cells{{{.cell = op::Cell::Lstm}, 4},
                                                              {{.cell = op::Cell::Gru, .reverse = true}, 3},
                                                              {{.cell = op::Cell::Gru, .linear_before_reset = true}, 3},
                                                              {{.cell = op::Cell::Tanh}, 1}};
  for (const auto& [cell, count] : cells) {
    for (const int64_t hidden : {3, 37}) {
      const Tensor gates = random_tensor({4, 1, count * hidden}, 1);
      const Tensor weights = random_tensor({count * hidden, hidden}, 2, -0.3F, 0.3F);
      const Tensor bias = cell.cell == op::Cell::Gru ? random_tensor({hidden}, 3) : Tensor{};
      OpCase(cell, {gates, weights, {}, {}, {}, bias}).check_against(recurrent_reference(cell, gates, weights, bias));
    }
  }
}

TEST_CASE("a short sequence stops early") {
  const op::RecurrentT cell{.cell = op::Cell::Tanh, .reverse = true};
  const std::vector<Tensor> results =
      OpCase(cell, {Tensor::of<float>({2, 1, 1}, {-40, 40}), counting({1, 1}), {}, {}, ints({1})}, 2).run();
  CHECK(results[0].to_floats() == std::vector<float>{results[1].to_floats()[0], 0});
  CHECK(results[1].to_floats()[0] == Approx(-1));
}

}  // namespace bitfold::test
