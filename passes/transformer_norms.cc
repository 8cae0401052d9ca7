// Recognizes layer and RMS normalization in the arithmetic that spells them out.
#include <algorithm>

#include "passes/affine.h"
#include "passes/patterns.h"
#include "passes/rules.h"
#include "passes/symbolic_shapes.h"

namespace bitfold {
namespace {

// A tensor, and how many of its last axes a mean was taken over.
struct TrailingMean {
  ValueId input = kNoValue;
  int64_t axes = 0;

  bool operator==(const TrailingMean&) const = default;
};

std::optional<TrailingMean> trailing_mean(Rewriter& rewriter, ValueId value) {
  const Node* node = if_op<op::ReduceT>(rewriter.producer(value), 2);
  if (node == nullptr || node->as<op::ReduceT>()->kind != op::ReduceKind::Mean || !node->as<op::ReduceT>()->keep_dims)
    return std::nullopt;
  std::vector<int64_t> axes = rewriter.ints(node->inputs[1]).value_or(std::vector<int64_t>{});
  const auto rank = static_cast<int64_t>(rewriter.shapes.rank(node->inputs[0]).value_or(0));
  for (int64_t& axis : axes) axis -= axis >= 0 ? rank : 0;
  std::ranges::sort(axes);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i] != static_cast<int64_t>(i) - std::ssize(axes)) return std::nullopt;
  }
  return axes.empty() ? std::nullopt : std::optional(TrailingMean{node->inputs[0], std::ssize(axes)});
}

// For x - mean(x).
std::optional<TrailingMean> centred_input(Rewriter& rewriter, ValueId value) {
  const Node* node = if_kind(rewriter.producer(value), op::BinaryKind::Sub);
  const auto mean = node != nullptr ? trailing_mean(rewriter, node->inputs[1]) : std::nullopt;
  return mean && mean->input == node->inputs[0] ? mean : std::nullopt;
}

ValueId squared_input(Rewriter& rewriter, ValueId value) {
  const Node* node = rewriter.producer(value);
  const bool squares = exponent_of(rewriter, node) == 2 ||
                       (if_kind(node, op::BinaryKind::Mul) != nullptr && node->inputs[0] == node->inputs[1]);
  return squares ? node->inputs[0] : kNoValue;
}

ValueId root_input(Rewriter& rewriter, ValueId value) {
  const Node* node = rewriter.producer(value);
  return if_kind(node, op::UnaryKind::Sqrt) != nullptr || exponent_of(rewriter, node) == 0.5F ? node->inputs[0]
                                                                                              : kNoValue;
}

ValueId reciprocal_root_input(Rewriter& rewriter, ValueId value) {
  const Node* node = rewriter.producer(value);
  if (exponent_of(rewriter, node) == -0.5F) return node->inputs[0];
  if (if_kind(node, op::UnaryKind::Reciprocal) != nullptr) return root_input(rewriter, node->inputs[0]);
  const bool inverts =
      if_kind(node, op::BinaryKind::Div) != nullptr && rewriter.scalar(node->inputs[0], node->inputs[1]) == 1;
  return inverts ? root_input(rewriter, node->inputs[1]) : kNoValue;
}

// The node is numerator / sqrt(radicand).
bool replace_with_norm(Rewriter& rewriter, const Node& node, ValueId numerator, ValueId radicand, bool allow_rms) {
  if (radicand == kNoValue || rewriter.graph[numerator].dtype != DType::F32) return false;
  const ScalarAffine offset = peel(rewriter, {radicand});
  const auto mean = offset.scale == 1 ? trailing_mean(rewriter, offset.input) : std::nullopt;
  const ValueId squared = mean ? squared_input(rewriter, mean->input) : kNoValue;
  if (squared == kNoValue) return false;
  op::LayerNormT norm{.axis = -mean->axes, .epsilon = static_cast<float>(offset.shift)};
  const auto centred = centred_input(rewriter, numerator);
  if (centred && centred->axes == mean->axes && centred == centred_input(rewriter, squared)) {
    return rewriter.replace(norm, {centred->input}, node.outputs);
  }
  norm.rms = true;
  return allow_rms && squared == numerator && rewriter.replace(norm, {numerator}, node.outputs);
}

// A constant factor or term with one entry per normalized element becomes the norm's input `slot`.
bool absorb_norm_parameter(Rewriter& rewriter, const Node& node, size_t side, size_t slot,
                           const SymbolicShapes& shapes) {
  Node* norm = rewriter.sole_producer(node.inputs[side]);
  const ValueId parameter = node.inputs[1 - side];
  if (if_op<op::LayerNormT>(norm) == nullptr || norm->input(slot) != kNoValue || norm->input(2) != kNoValue ||
      !rewriter.graph[parameter].constant || rewriter.graph[parameter].dtype != DType::F32) {
    return false;
  }
  const std::optional<Dims>& x = shapes[norm->inputs[0]].shape;
  const std::optional<Dims>& given = shapes[parameter].shape;
  if (!x || !given || given->size() + resolve_axis(norm->as<op::LayerNormT>()->axis, x->size()) != x->size() ||
      !std::equal(given->rbegin(), given->rend(), x->rbegin())) {
    return false;
  }
  rewriter.set_input(*norm, slot, parameter);
  return rewriter.absorb(*norm, node);
}

}  // namespace

bool recognize_norm(Rewriter& rewriter, Node& node, const SymbolicShapes& shapes, const Target& target) {
  if (if_kind(&node, op::BinaryKind::Div) != nullptr) {
    return replace_with_norm(rewriter, node, node.inputs[0], root_input(rewriter, node.inputs[1]),
                             target.native_operators);
  }
  const bool multiplies = if_kind(&node, op::BinaryKind::Mul) != nullptr;
  if (!multiplies && if_kind(&node, op::BinaryKind::Add) == nullptr) return false;
  for (size_t side = 0; side < 2; ++side) {
    if (absorb_norm_parameter(rewriter, node, side, multiplies ? 1 : 2, shapes)) return true;
    if (multiplies &&
        replace_with_norm(rewriter, node, node.inputs[side], reciprocal_root_input(rewriter, node.inputs[1 - side]),
                          target.native_operators)) {
      return true;
    }
  }
  return false;
}

}  // namespace bitfold
