// Recognizes the rotary embedding in what exporters write for it.
#include <algorithm>

#include "passes/patterns.h"
#include "passes/rules.h"
#include "passes/symbolic_shapes.h"
#include "runtime_min/ops/operands.h"

namespace bitfold {
namespace {

// The tensor of whose last axis the value is the first or the second half.
ValueId halved_input(Rewriter& rewriter, const SymbolicShapes& shapes, ValueId id, int64_t which) {
  const Node* node = rewriter.producer(id);
  if (node == nullptr || !shapes[node->input(0)].shape || !shapes[id].shape) return kNoValue;
  const ValueId x = node->inputs[0];
  Dims half = *shapes[x].shape;
  if (half.empty() || !half.back().is_number() || half.back().factor % 2 != 0) return kNoValue;
  const int64_t size = half.back().factor /= 2;
  if (shapes[id].shape != half) return kNoValue;
  if (node->as<op::SplitT>() != nullptr)
    return node->outputs.size() == 2 && node->outputs[static_cast<size_t>(which)] == id ? x : kNoValue;
  const auto only = [&](size_t index) -> std::optional<int64_t> {
    const auto numbers = rewriter.ints(node->input(index));
    return numbers && numbers->size() == 1 ? std::optional(numbers->front()) : std::nullopt;
  };
  if (node->as<op::SliceT>() == nullptr || !only(1) || !only(2) || (node->input(4) != kNoValue && only(4) != 1))
    return kNoValue;
  return slice_run(*only(1), *only(2), 1, 2 * size).start == which * size ? x : kNoValue;
}

// For concat(-second half of x, first half of x).
ValueId turned_input(Rewriter& rewriter, const SymbolicShapes& shapes, ValueId id) {
  const Node* concat = if_op<op::ConcatT>(rewriter.sole_producer(id), 2);
  if (concat == nullptr || concat->inputs.size() != 2 || !shapes[id].shape) return kNoValue;
  const int64_t axis = concat->as<op::ConcatT>()->axis;
  if (axis != -1 && axis + 1 != std::ssize(*shapes[id].shape)) return kNoValue;
  const Node* negate = if_kind(rewriter.sole_producer(concat->inputs[0]), op::UnaryKind::Neg);
  const ValueId x = halved_input(rewriter, shapes, concat->inputs[1], 0);
  return negate != nullptr && halved_input(rewriter, shapes, negate->inputs[0], 1) == x ? x : kNoValue;
}

}  // namespace

// x * cos + turned(x) * sin
bool recognize_rotary(Rewriter& rewriter, const Node& node, const SymbolicShapes& shapes) {
  if (if_kind(&node, op::BinaryKind::Add) == nullptr) return false;
  for (size_t side = 0; side < 2; ++side) {
    const Node* direct = if_kind(rewriter.sole_producer(node.inputs[side]), op::BinaryKind::Mul);
    const Node* turned = if_kind(rewriter.sole_producer(node.inputs[1 - side]), op::BinaryKind::Mul);
    for (size_t factor = 0; factor < 2 && direct != nullptr && turned != nullptr; ++factor) {
      const ValueId x = turned_input(rewriter, shapes, turned->inputs[factor]);
      if (x == kNoValue || std::ranges::count(direct->inputs, x) == 0 || rewriter.graph[x].dtype != DType::F32)
        continue;
      const ValueId cos = direct->inputs[direct->inputs[0] == x ? 1 : 0];
      return rewriter.replace(op::RotaryT{}, {x, cos, turned->inputs[1 - factor]}, node.outputs);
    }
  }
  return false;
}

}  // namespace bitfold
