// Looking backwards from a node for the operators that make its inputs.
#pragma once

#include "passes/rewriter.h"

namespace bitfold {

// Each takes a node or null, and gives the node if it is of that kind and has its inputs, and null otherwise.
template <class Attributes>
const Node* if_op(const Node* node, size_t inputs = 1) {
  if (node == nullptr || node->as<Attributes>() == nullptr) return nullptr;
  for (size_t i = 0; i < inputs; ++i) {
    if (node->input(i) == kNoValue) return nullptr;
  }
  return node;
}

inline const Node* if_kind(const Node* node, op::BinaryKind kind) {
  return if_op<op::BinaryT>(node, 2) != nullptr && node->as<op::BinaryT>()->kind == kind ? node : nullptr;
}

inline const Node* if_kind(const Node* node, op::UnaryKind kind) {
  return if_op<op::UnaryT>(node) != nullptr && node->as<op::UnaryT>()->kind == kind ? node : nullptr;
}

inline const Node* if_kind(const Node* node, op::ActivationKind kind) {
  return if_op<op::ActivateT>(node) != nullptr && node->as<op::ActivateT>()->kind == kind ? node : nullptr;
}

// The exponent of a Pow, which exporters write as a float or an integer.
inline std::optional<float> exponent_of(const Rewriter& rewriter, const Node* node) {
  const Constant* exponent =
      if_kind(node, op::BinaryKind::Pow) != nullptr ? rewriter.constant(node->inputs[1]) : nullptr;
  if (exponent == nullptr || exponent->size() != 1 ||
      exponent->shape().size() > rewriter.shapes.rank(node->inputs[0]).value_or(0)) {
    return std::nullopt;
  }
  return exponent->load().to_floats()[0];
}

}  // namespace bitfold
