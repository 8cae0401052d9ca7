// Recognizes activations that exporters spell out in arithmetic.
#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/affine.h"
#include "passes/patterns.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

using Activation = op::ActivationKind;

constexpr float kUnbounded = std::numeric_limits<float>::infinity();

// Allows for 1/6 rounded to a float.
bool is_nearly_one(double value) { return std::abs(value - 1) < 2e-7; }

struct Clamp {
  ValueId input = kNoValue;
  float low = -kUnbounded;
  float high = kUnbounded;
};

std::optional<Clamp> clamp_of(const Rewriter& rewriter, const Node* node) {
  if (node == nullptr || node->input(0) == kNoValue || rewriter.graph[node->inputs[0]].dtype != DType::F32)
    return std::nullopt;
  if (const auto* activate = node->as<op::ActivateT>()) {
    if (activate->kind == Activation::Relu) return Clamp{.input = node->inputs[0], .low = 0};
    if (activate->kind == Activation::Clip) return Clamp{node->inputs[0], activate->alpha, activate->beta};
  }
  const auto* binary = node->as<op::BinaryT>();
  if (binary == nullptr || (binary->kind != op::BinaryKind::Min && binary->kind != op::BinaryKind::Max))
    return std::nullopt;
  for (size_t side = 0; side < 2; ++side) {
    const ValueId x = node->input(side);
    const auto bound = rewriter.scalar(node->input(1 - side), x);
    if (!bound || !std::isfinite(*bound)) continue;
    return binary->kind == op::BinaryKind::Max ? Clamp{.input = x, .low = *bound} : Clamp{.input = x, .high = *bound};
  }
  return std::nullopt;
}

// value = height * sigmoid(slope.scale * x), or height * clip(slope.scale * x + slope.shift, 0, 1)
struct Gate {
  bool hard = true;
  ScalarAffine slope;
  double height = 1;
};

std::optional<Gate> gate_of(Rewriter& rewriter, const Node* node) {
  if (const auto clamp = clamp_of(rewriter, node); clamp && clamp->low == 0 && clamp->high > 0 && clamp->high < 1e6F) {
    return Gate{true, peel(rewriter, {clamp->input, 1.0 / clamp->high, 0}), clamp->high};
  }
  const auto* activate = node != nullptr ? node->as<op::ActivateT>() : nullptr;
  if (activate != nullptr && activate->kind == Activation::HardSigmoid) {
    return Gate{true, peel(rewriter, {node->input(0), activate->alpha, activate->beta})};
  }
  if (activate != nullptr && activate->kind == Activation::Sigmoid)
    return Gate{false, peel(rewriter, {node->input(0)})};
  return std::nullopt;
}

op::ActivateT activation_with(Activation kind, const ScalarAffine& slope) {
  return {.kind = kind, .alpha = static_cast<float>(slope.scale), .beta = static_cast<float>(slope.shift)};
}

// x * gate(x), with constant factors anywhere.
bool recognize_swish(Rewriter& rewriter, const Node& node, size_t side) {
  const ScalarAffine linear = peel(rewriter, {node.input(side)});
  const ScalarAffine gated = peel(rewriter, {node.input(1 - side)});
  const auto gate = gate_of(rewriter, rewriter.sole_producer(gated.input));
  if (!gate || gate->slope.input != linear.input || linear.shift != 0 || gated.shift != 0) return false;
  if (!gate->hard && gate->slope.shift != 0) return false;

  const op::ActivateT swish = activation_with(gate->hard ? Activation::HardSwish : Activation::Swish, gate->slope);
  return replace_with_scaled(rewriter, node, swish, linear.input, linear.scale * gated.scale * gate->height);
}

// max(x, slope * x)
bool recognize_leaky_relu(Rewriter& rewriter, const Node& node, size_t side) {
  const ScalarAffine leak = peel(rewriter, {node.input(1 - side)});
  if (leak.input != node.input(side) || leak.shift != 0 || leak.scale < 0 || leak.scale >= 1) return false;
  return rewriter.replace(activation_with(Activation::LeakyRelu, leak), {leak.input}, node.outputs);
}

// Scalar steps that undo each other, or that bring a clipped value to the range 0 to 1.
bool recognize_rescaling(Rewriter& rewriter, const Node& node, const ScalarAffine& last_step) {
  const ScalarAffine steps = peel(rewriter, last_step);
  if (steps.shift != 0) return false;
  Node* inner = rewriter.sole_producer(steps.input);
  if (is_nearly_one(steps.scale)) {
    if (inner != nullptr && inner->as<op::ActivateT>() != nullptr) return rewriter.absorb(*inner, node);
    return rewriter.bypass(node.outputs[0], steps.input);
  }
  const auto gate = gate_of(rewriter, inner);
  if (!gate || !gate->hard || !is_nearly_one(steps.scale * gate->height)) return false;
  return rewriter.replace(activation_with(Activation::HardSigmoid, gate->slope), {gate->slope.input}, node.outputs);
}

bool recognize_clamp(Rewriter& rewriter, Node& node, Clamp clamp) {
  const auto inner = clamp_of(rewriter, rewriter.sole_producer(clamp.input));
  if (inner && std::max(inner->low, clamp.low) <= std::min(inner->high, clamp.high)) {
    clamp = {inner->input, std::max(inner->low, clamp.low), std::min(inner->high, clamp.high)};
    return rewriter.replace(op::ActivateT{.kind = Activation::Clip, .alpha = clamp.low, .beta = clamp.high},
                            {clamp.input}, node.outputs);
  }
  const auto* activate = node.as<op::ActivateT>();
  const bool is_relu = clamp.low == 0 && clamp.high >= std::numeric_limits<float>::max();
  if (!is_relu || (activate != nullptr && activate->kind == Activation::Relu)) return false;
  return rewriter.replace(op::ActivateT{.kind = Activation::Relu}, {clamp.input}, node.outputs);
}

}  // namespace

bool replace_with_scaled(Rewriter& rewriter, const Node& node, const op::ActivateT& activation, ValueId x,
                         double factor) {
  if (is_nearly_one(factor)) return rewriter.replace(activation, {x}, node.outputs);
  const ValueId unscaled = rewriter.add_value(DType::F32, rewriter.shapes.tries(x));
  rewriter.replace(activation, {x}, {unscaled});
  const ValueId scale = rewriter.add_constant(Tensor::scalar(static_cast<float>(factor)));
  return rewriter.replace(op::BinaryT{.kind = op::BinaryKind::Mul}, {unscaled, scale}, node.outputs);
}

// x + x * gate becomes x * (gate + 1), where the gate is smaller than x: squeeze-and-excite with a shortcut then takes
// one pass over x, and one rounding.
bool merge_gate_with_shortcut(Rewriter& rewriter, Node& node) {
  for (size_t side = 0; side < 2 && if_kind(&node, op::BinaryKind::Add) != nullptr; ++side) {
    const ValueId x = node.inputs[side];
    const Node* product = if_kind(rewriter.sole_producer(node.inputs[1 - side]), op::BinaryKind::Mul);
    if (product == nullptr || std::ranges::count(product->inputs, x) != 1 || rewriter.graph[x].dtype != DType::F32)
      continue;
    const ValueId gate = product->inputs[product->inputs[0] == x ? 1 : 0];
    if (!rewriter.shapes.same(x, node.outputs[0]) || rewriter.shapes.same(x, gate) ||
        rewriter.graph[gate].is_constant())
      continue;
    const ValueId raised = rewriter.add_value(DType::F32, rewriter.shapes.tries(gate));
    Node scaling = Node::of(op::BinaryT{.kind = op::BinaryKind::Mul}, {x, raised}, node.outputs);
    scaling.origins = node.origins;
    rewriter.replace(op::BinaryT{.kind = op::BinaryKind::Add}, {gate, rewriter.add_constant(Tensor::scalar(1.0F))},
                     {raised});
    return rewriter.replace(std::move(scaling));
  }
  return false;
}

bool recognize_activation(Rewriter& rewriter, Node& node) {
  if (const auto clamp = clamp_of(rewriter, &node)) return recognize_clamp(rewriter, node, *clamp);
  if (const auto step = scalar_affine_of(rewriter, node)) return recognize_rescaling(rewriter, node, *step);
  if (const auto* activate = node.as<op::ActivateT>(); activate != nullptr && activate->kind == Activation::PRelu) {
    const auto slope = rewriter.scalar(node.input(1), node.input(0));
    return slope && rewriter.replace(op::ActivateT{.kind = Activation::LeakyRelu, .alpha = *slope}, {node.input(0)},
                                     node.outputs);
  }
  const auto* binary = node.as<op::BinaryT>();
  if (binary == nullptr) return false;
  if (binary->kind == op::BinaryKind::Mul)
    return recognize_swish(rewriter, node, 0) || recognize_swish(rewriter, node, 1);
  return binary->kind == op::BinaryKind::Max &&
         (recognize_leaky_relu(rewriter, node, 0) || recognize_leaky_relu(rewriter, node, 1));
}

}  // namespace bitfold
