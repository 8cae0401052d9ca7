// Recognizes GELU, in its exact form and as a tanh, however its products are grouped.
#include <array>
#include <cmath>
#include <numbers>

#include "passes/affine.h"
#include "passes/patterns.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

using Cubic = std::array<double, 4>;  // by power

std::optional<Cubic> cubic_product(const std::optional<Cubic>& a, const std::optional<Cubic>& b) {
  if (!a || !b) return std::nullopt;
  Cubic product{};
  for (size_t i = 0; i < a->size(); ++i) {
    for (size_t j = 0; j < b->size(); ++j) {
      const double term = (*a)[i] * (*b)[j];
      if (term == 0) continue;
      if (i + j >= product.size()) return std::nullopt;
      product[i + j] += term;
    }
  }
  return product;
}

// The value as a polynomial in x, if a few steps of arithmetic make it from x alone.
std::optional<Cubic> cubic_in(Rewriter& rewriter, ValueId x, ValueId value, int steps) {
  if (value == x) return Cubic{0, 1};
  const Node* node = if_op<op::BinaryT>(rewriter.producer(value), 2);
  if (node == nullptr || steps == 0) return std::nullopt;
  const auto of = [&](ValueId input) { return cubic_in(rewriter, x, input, steps - 1); };
  if (const auto step = scalar_affine_of(rewriter, *node)) {
    std::optional<Cubic> scaled = cubic_product(of(step->input), Cubic{step->scale});
    if (scaled) scaled->front() += step->shift;
    return scaled;
  }
  const std::optional<Cubic> left = of(node->inputs[0]);
  if (!left) return std::nullopt;
  if (const auto exponent = exponent_of(rewriter, node); exponent == 2 || exponent == 3) {
    return cubic_product(cubic_product(left, left), exponent == 3 ? *left : Cubic{1});
  }
  std::optional<Cubic> right = of(node->inputs[1]);
  if (if_kind(node, op::BinaryKind::Mul) != nullptr) return cubic_product(left, right);
  if (!right || if_kind(node, op::BinaryKind::Add) == nullptr) return std::nullopt;
  for (size_t power = 0; power < right->size(); ++power) (*right)[power] += (*left)[power];
  return right;
}

// Which GELU is x * (1 + gate) / 2, if any.
std::optional<op::ActivationKind> gelu_with_gate(Rewriter& rewriter, ValueId x, const Node* gate) {
  constexpr int kMostSteps = 6;
  constexpr double kTanhSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const bool exact = if_kind(gate, op::UnaryKind::Erf) != nullptr;
  if (!exact && if_kind(gate, op::ActivationKind::Tanh) == nullptr) return std::nullopt;
  const Cubic wanted = exact ? Cubic{0, 1 / std::numbers::sqrt2} : Cubic{0, kTanhSlope, 0, kTanhSlope * 0.044715};
  const std::optional<Cubic> found = cubic_in(rewriter, x, gate->inputs[0], kMostSteps);
  const auto close = [](double a, double b) { return std::abs(a - b) <= 1e-6 * b; };
  if (!found || !std::ranges::equal(*found, wanted, close)) return std::nullopt;
  return exact ? op::ActivationKind::Gelu : op::ActivationKind::GeluTanh;
}

}  // namespace

bool recognize_gelu(Rewriter& rewriter, Node& node) {
  if (if_kind(&node, op::BinaryKind::Mul) == nullptr) return false;
  for (size_t side = 0; side < 2; ++side) {
    const ScalarAffine linear = peel(rewriter, {node.inputs[side]});
    const ScalarAffine gated = peel(rewriter, {node.inputs[1 - side]});
    if (linear.shift != 0 || gated.shift != gated.scale) continue;
    if (const auto kind = gelu_with_gate(rewriter, linear.input, rewriter.sole_producer(gated.input))) {
      return replace_with_scaled(rewriter, node, {.kind = *kind}, linear.input, 2 * linear.scale * gated.scale);
    }
  }
  return false;
}

}  // namespace bitfold
