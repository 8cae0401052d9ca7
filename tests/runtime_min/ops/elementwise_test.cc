#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <limits>
#include <numbers>

#include "tests/runtime_min/ops/harness.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

double activation_reference(op::ActivationKind kind, double x, double alpha, double beta) {
  using Kind = op::ActivationKind;
  switch (kind) {
    case Kind::None: return x;
    case Kind::Relu: return std::max(x, 0.0);
    case Kind::Clip: return std::clamp(x, alpha, beta);
    case Kind::LeakyRelu:
    case Kind::PRelu: return x < 0 ? alpha * x : x;
    case Kind::Swish: return x / (1 + std::exp(-alpha * x));
    case Kind::HardSigmoid: return std::clamp(alpha * x + beta, 0.0, 1.0);
    case Kind::HardSwish: return x * std::clamp(alpha * x + beta, 0.0, 1.0);
    case Kind::Sigmoid: return 1 / (1 + std::exp(-x));
    case Kind::Tanh: return std::tanh(x);
    case Kind::Gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Kind::GeluTanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }
  return 0;
}

Tensor binary_result(op::BinaryKind kind, const Tensor& a, const Tensor& b) {
  return OpCase(op::BinaryT{.kind = kind}, {a, b}).result();
}

}  // namespace

TEST_CASE("activations match their definitions") {
  for (const op::ActivationKind kind : op::EnumValuesActivationKind()) {
    INFO(op::EnumNameActivationKind(kind));
    for (const int64_t size : {3, 16, 67}) {
      const Tensor x = random_tensor({2, size}, 1, -6, 6);
      const Tensor slope = kind == op::ActivationKind::PRelu ? Tensor::scalar(0.25F) : Tensor{};
      OpCase(op::ActivateT{.kind = kind, .alpha = 0.25F, .beta = 0.5F}, {x, slope})
          .check_against(
              tabulate(x.shape(), [&](const Index& i) { return activation_reference(kind, at(x, i), 0.25, 0.5); }));
    }
  }
}

TEST_CASE("float arithmetic broadcasts") {
  using Kind = op::BinaryKind;
  const std::vector<std::pair<Kind, double (*)(double, double)>> kinds{
      {Kind::Add, [](double a, double b) { return a + b; }},
      {Kind::Sub, [](double a, double b) { return a - b; }},
      {Kind::Mul, [](double a, double b) { return a * b; }},
      {Kind::Div, [](double a, double b) { return a / b; }},
      {Kind::Min, [](double a, double b) { return std::min(a, b); }},
      {Kind::Max, [](double a, double b) { return std::max(a, b); }},
      {Kind::Pow, [](double a, double b) { return std::pow(a, b); }},
  };
  const std::vector<std::pair<Shape, Shape>> shapes{{{}, {}},     {{69}, {69}},        {{2, 37}, {}},
                                                    {{}, {7}},    {{3, 1, 9}, {4, 1}}, {{2, 3, 2, 5}, {2, 1, 2, 1}},
                                                    {{0, 3}, {3}}};
  for (const auto& kind : kinds) {
    for (const auto& [left, right] : shapes) {
      const Tensor a = random_tensor(left, 1, 0.5F, 2);
      const Tensor b = random_tensor(right, 2, 0.5F, 2);
      OpCase(op::BinaryT{.kind = kind.first}, {a, b})
          .check_against(
              tabulate(broadcast(left, right), [&](const Index& i) { return kind.second(at(a, i), at(b, i)); }));
    }
  }
}

TEST_CASE("a large tensor is shared among threads") {
  const Tensor x = random_tensor({40001}, 1);
  CHECK(sqnr(x, binary_result(op::BinaryKind::Mul, x, Tensor::scalar(1.0F))) > 200);
}

TEST_CASE("integer arithmetic keeps its type and rounding") {
  using Kind = op::BinaryKind;
  const Tensor a = Tensor::of<int32_t>({7, -7, 7, -7});
  const Tensor b = Tensor::of<int32_t>({2, 2, -2, -7});
  CHECK(binary_result(Kind::Div, a, b).dtype() == DType::I32);
  CHECK(holds(binary_result(Kind::Div, a, b), {4}, {3, -3, -3, 1}));
  CHECK(holds(binary_result(Kind::Mod, a, b), {4}, {1, 1, -1, 0}));
  CHECK(holds(binary_result(Kind::Fmod, a, b), {4}, {1, -1, 1, 0}));
  CHECK(holds(binary_result(Kind::Pow, a, Tensor::scalar<int64_t>(3)), {4}, {343, -343, 343, -343}));
  CHECK(binary_result(Kind::Less, a, b).dtype() == DType::Bool);
  CHECK(holds(binary_result(Kind::LessOrEqual, a, b), {4}, {0, 1, 0, 1}));
  CHECK(holds(OpCase(op::UnaryT{.kind = op::UnaryKind::Abs}, {b}).result(), {4}, {2, 2, 2, 7}));

  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  CHECK(binary_result(Kind::Div, ints({kLowest}), ints({-1})).to_ints()[0] == kLowest);
  CHECK_THROWS_WITH(binary_result(Kind::Mod, ints({1}), ints({0})), Catch::Contains("divided by zero"));
  CHECK_THROWS_WITH(binary_result(Kind::Add, a, ints({1})), Catch::Contains("int32 and input 1 is int64"));
}

TEST_CASE("elements are chosen, rounded and cast") {
  const Tensor x = Tensor::of<float>({-1.5F, 0, 2.5F});
  const Tensor flags = OpCase(op::CastT{.to = DType::Bool}, {x}).result();
  CHECK(holds(OpCase(op::WhereT{}, {flags, counting({2, 1}), Tensor::scalar(9.0F)}).result(), {2, 3},
              {0, 9, 0, 1, 9, 1}));
  CHECK(holds(OpCase(op::UnaryT{.kind = op::UnaryKind::Not}, {flags}).result(), {3}, {0, 1, 0}));
  CHECK(holds(OpCase(op::UnaryT{.kind = op::UnaryKind::Round}, {x}).result(), {3}, {-2, 0, 2}));
  CHECK(holds(OpCase(op::CastT{.to = DType::I32}, {x}).result(), {3}, {-1, 0, 2}));
  CHECK(holds(OpCase(op::CastT{.to = DType::F16}, {Tensor::scalar(2049.0F)}).result(), {}, {2048}));
}

TEST_CASE("BatchNorm matches its definition") {
  const Tensor x = random_tensor({2, 5, 11}, 1);
  std::vector<Tensor> inputs{x};
  for (uint32_t seed = 2; seed < 6; ++seed) inputs.push_back(random_tensor({5}, seed, 0.5F, 1));
  const OpCase test(op::BatchNormT{.epsilon = 0.1F}, inputs);
  test.check_against(tabulate(x.shape(), [&](const Index& i) {
    const Index c{i[1]};
    return (at(x, i) - at(inputs[3], c)) / std::sqrt(at(inputs[4], c) + 0.1) * at(inputs[1], c) + at(inputs[2], c);
  }));
  test.check_stored_forms();
}

TEST_CASE("elementwise results are the same in every stored form") {
  for (const int64_t channels : {3, 75}) {
    const Tensor x = random_tensor({2, channels, 2, 3}, 1);
    for (const Shape& shape :
         std::vector<Shape>{x.shape(), {}, {channels, 1, 1}, {2, channels, 1, 1}, {2, 3}, {channels, 2, 3}}) {
      OpCase(op::BinaryT{.kind = op::BinaryKind::Sub}, {x, random_tensor(shape, 2)}).check_stored_forms();
    }
    OpCase(op::ActivateT{.kind = op::ActivationKind::Swish, .alpha = 1}, {x}).check_stored_forms();
    OpCase(op::ActivateT{.kind = op::ActivationKind::PRelu}, {x, random_tensor({channels, 1, 1}, 3)})
        .check_stored_forms();
    OpCase(op::UnaryT{.kind = op::UnaryKind::Sin}, {x}).check_stored_forms();
  }
}

}  // namespace bitfold::test
