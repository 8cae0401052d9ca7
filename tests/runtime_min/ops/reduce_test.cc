#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/runtime_min/ops/harness.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

// The elements that differ from `index` only on the given axes.
std::vector<double> elements_along(const Tensor& x, Index index, const Index& axes) {
  Shape extent;
  for (const int64_t axis : axes) extent.push_back(x.shape()[axis]);
  const std::vector<float> values = tabulate(extent, [&](const Index& position) {
                                      for (size_t i = 0; i < axes.size(); ++i) index[axes[i]] = position[i];
                                      return at(x, index);
                                    }).to_floats();
  return {values.begin(), values.end()};
}

double reduction_reference(op::ReduceKind kind, const std::vector<double>& values) {
  switch (kind) {
    case op::ReduceKind::Max: return std::ranges::max(values);
    case op::ReduceKind::Min: return std::ranges::min(values);
    case op::ReduceKind::Prod: return std::accumulate(values.begin(), values.end(), 1.0, std::multiplies{});
    default: return std::reduce(values.begin(), values.end()) / (kind == op::ReduceKind::Mean ? std::ssize(values) : 1);
  }
}

}  // namespace

TEST_CASE("reductions match their definitions") {
  const Tensor x = random_tensor({2, 3, 71}, 1, 0.9F, 1.1F);
  for (const op::ReduceKind kind : op::EnumValuesReduceKind()) {
    for (const Index& axes : std::vector<Index>{{2}, {1}, {0, 2}, {0, 1, 2}}) {
      Shape shape = x.shape();
      for (const int64_t axis : axes) shape[axis] = 1;
      OpCase(op::ReduceT{.kind = kind, .keep_dims = true}, {x, ints(axes)})
          .check_against(
              tabulate(shape, [&](const Index& i) { return reduction_reference(kind, elements_along(x, i, axes)); }),
              100);
    }
  }
  OpCase(op::ReduceT{.keep_dims = true}, {random_tensor({2, 5, 3, 4}, 2), ints({2})}).check_stored_forms();
  CHECK(holds(OpCase(op::ReduceT{.kind = op::ReduceKind::Prod}, {ints({2, -3, 4})}).result(), {}, {-24}));
  CHECK(holds(OpCase(op::ReduceT{}, {counting({2, 0}), ints({1})}).result(), {2}, {0, 0}));
}

TEST_CASE("the extremes of nothing are those of the element type") {
  const auto extreme = [](op::ReduceKind kind, DType dtype) {
    return OpCase(op::ReduceT{.kind = kind}, {Tensor::zeros(dtype, {2, 0}), ints({1})}).result();
  };
  CHECK(holds(extreme(op::ReduceKind::Max, DType::Bool), {2}, {0, 0}));
  CHECK(holds(extreme(op::ReduceKind::Min, DType::Bool), {2}, {1, 1}));
  CHECK(holds(extreme(op::ReduceKind::Max, DType::I8), {2}, {-128, -128}));
  CHECK(holds(extreme(op::ReduceKind::Min, DType::U8), {2}, {255, 255}));
  CHECK(extreme(op::ReduceKind::Max, DType::I32).to_ints()[0] == INT32_MIN);
}

TEST_CASE("extremes are found, with ties in order") {
  const Tensor x = Tensor::of<float>({2, 3}, {5, 1, 5, 0, 7, 0});
  CHECK(holds(OpCase(op::ArgExtremeT{.axis = 1}, {x}).result(), {2}, {0, 1}));
  CHECK(holds(OpCase(op::ArgExtremeT{.axis = 1, .smallest = true, .last_index = true}, {x}).result(), {2}, {1, 2}));
  const std::vector<Tensor> top = OpCase(op::TopKT{}, {x, ints({2})}, 2).run();
  CHECK(holds(top[0], {2, 2}, {5, 5, 7, 0}));
  CHECK(holds(top[1], {2, 2}, {0, 2, 1, 0}));
  CHECK(holds(OpCase(op::CumSumT{.exclusive = true, .reverse = true}, {x, ints({1})}).result(), {2, 3},
              {6, 5, 0, 7, 0, 0}));
  CHECK_THROWS_WITH(OpCase(op::TopKT{}, {x, ints({4})}, 2).run(), Catch::Contains("k is 4"));
}

TEST_CASE("Softmax matches its definition") {
  for (const Shape& shape : std::vector<Shape>{{2, 1, 1}, {1, 3, 7}, {1, 2, 16}, {1, 2, 75}}) {
    const Tensor x = random_tensor(shape, 1, 90, 110);
    for (const int64_t axis : {1, 2}) {
      for (const bool log : {false, true}) {
        OpCase(op::SoftmaxT{.axis = axis, .log = log}, {x}).check_against(tabulate(shape, [&](const Index& i) {
          double sum = 0;
          for (const double value : elements_along(x, i, {axis})) sum += std::exp(value - at(x, i));
          return log ? -std::log(sum) : 1 / sum;
        }));
      }
    }
  }
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  CHECK(holds(OpCase(op::SoftmaxT{}, {Tensor::of<float>({-kInfinity, 3, -3e38F})}).result(), {3}, {0, 1, 0}));
  OpCase(op::SoftmaxT{.axis = 1}, {random_tensor({2, 11, 2, 3}, 2)}).check_stored_forms();
}

TEST_CASE("LayerNorm matches its definition") {
  for (const int64_t columns : {3, 16, 67}) {
    const Tensor x = random_tensor({2, 2, columns}, 1, 9, 11);
    for (const Shape& parameter_shape : std::vector<Shape>{{columns}, {}, {2, 1}}) {
      const Tensor scale = random_tensor(parameter_shape, 2);
      const Tensor bias = random_tensor(parameter_shape, 3);
      for (const bool rms : {false, true}) {
        OpCase(op::LayerNormT{.epsilon = 0.01F, .rms = rms}, {x, scale, bias})
            .check_against(tabulate(x.shape(),
                                    [&](const Index& i) {
                                      std::vector<double> row = elements_along(x, i, {2});
                                      const double mean = rms ? 0 : reduction_reference(op::ReduceKind::Mean, row);
                                      for (double& value : row) value = (value - mean) * (value - mean);
                                      return (at(x, i) - mean) /
                                                 std::sqrt(reduction_reference(op::ReduceKind::Mean, row) + 0.01) *
                                                 at(scale, i) +
                                             at(bias, i);
                                    }),
                           100);
      }
    }
  }
  OpCase(op::LayerNormT{}, {random_tensor({3, 21}, 4)}).check_stored_forms();
}

}  // namespace bitfold::test
