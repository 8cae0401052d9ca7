// Removes the arithmetic on shapes that exporters write for free dimensions. Most nodes of a transformer are that, and
// each would be planned again for every sequence length.
#include <algorithm>
#include <map>
#include <tuple>

#include "passes/rules.h"
#include "passes/symbolic_shapes.h"

namespace bitfold {
namespace {

// What Reshape can say without computing: sizes, 0 for an axis that stays, and one -1.
std::optional<Shape> constant_target(const Dims& from, const Dims& to, bool had_rest) {
  Shape target;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis].is(0)) return std::nullopt;
    const bool stays = axis < from.size() && from[axis] == to[axis];
    target.push_back(to[axis].is_number() ? to[axis].factor : (stays ? 0 : -1));
  }
  // Beside an axis that turns out to be empty, a -1 could not be resolved.
  const bool may_have_rest = had_rest || std::ranges::count(target, 0) == 0;
  if (std::ranges::count(target, -1) > (may_have_rest ? 1 : 0)) return std::nullopt;
  return target;
}

class ShapeArithmetic {
 public:
  explicit ShapeArithmetic(const SymbolicShapes& shapes) : shapes_(shapes) {}

  bool operator()(Rewriter& rewriter, Node& node) {
    if (node.outputs.size() != 1 || node.input(0) == kNoValue) return false;
    const ValueId output = node.outputs[0];
    const ShapeFacts& facts = shapes_[output];
    if (facts.elements) return !rewriter.is_output(output) && share_elements(rewriter, output, facts);
    const std::optional<Dims>& before = shapes_[node.inputs[0]].shape;
    if (!before || !facts.shape) return false;
    if ((only_reshapes(node) || node.as<op::ExpandT>() != nullptr) && before == facts.shape) {
      return rewriter.bypass(output, node.inputs[0]);
    }
    if (auto* reshape = node.as<op::ReshapeT>(); reshape != nullptr && rewriter.constant(node.input(1)) == nullptr) {
      const std::optional<Dims>& given = shapes_[node.input(1)].elements;
      const auto target =
          given ? constant_target(*before, *facts.shape, std::ranges::count(*given, Dim{-1}) > 0) : std::nullopt;
      if (!target) return false;
      reshape->allow_zero = false;
      rewriter.set_input(node, 1, rewriter.add_constant(Tensor::of(*target)));
    }
    return false;
  }

 private:
  // A result that is the same at every size becomes a constant, and any other is computed once.
  bool share_elements(Rewriter& rewriter, ValueId output, const ShapeFacts& facts) {
    if (const auto numbers = facts.numbers()) {
      const Shape shape(facts.shape->size(), std::ssize(*numbers));
      rewriter.set_constant(output, Constant(Tensor::of(shape, *numbers).cast(facts.dtype)), {});
      return true;
    }
    ValueId& first = computed_.try_emplace({facts.dtype, facts.shape->size(), *facts.elements}, kNoValue).first->second;
    if (first != output && rewriter.producer(first) != nullptr) return rewriter.bypass(output, first);
    first = output;
    return false;
  }

  const SymbolicShapes& shapes_;
  std::map<std::tuple<DType, size_t, Dims>, ValueId> computed_;
};

// Gemm takes only matrices, so exporters flatten its input and restore the axes afterwards. A Dense layer needs
// neither, and without them it can take in the activation or the sum that follows.
bool unwrap_dense(Rewriter& rewriter, Node& node, const SymbolicShapes& shapes) {
  Node* layer = only_reshapes(node) ? rewriter.sole_producer(node.input(0)) : nullptr;
  const auto* conv = layer != nullptr ? layer->as<op::ConvT>() : nullptr;
  if (conv == nullptr || conv->form != op::ConvForm::Dense || layer->input(kConvResidual) != kNoValue ||
      layer->input(kConvSlope) != kNoValue)
    return false;
  const ValueId matrix = layer->input(kConvData);
  const Node* flatten = rewriter.producer(matrix);
  if (flatten == nullptr || !only_reshapes(*flatten) || !rewriter.graph[matrix].trained_ranges.empty() ||
      !rewriter.graph[node.inputs[0]].trained_ranges.empty()) {
    return false;
  }
  std::optional<Dims> direct = shapes[flatten->input(0)].shape;
  const std::optional<Dims>& weights = shapes[layer->input(kConvWeights)].shape;
  if (!direct || direct->empty() || !weights || weights->size() != 2 || direct->back() != weights->back()) return false;
  if (!shapes[matrix].shape || shapes[matrix].shape->empty() || shapes[matrix].shape->back() != weights->back())
    return false;
  direct->back() = weights->front();
  if (direct != shapes[node.outputs[0]].shape) return false;
  rewriter.set_input(*layer, kConvData, flatten->inputs[0]);
  return rewriter.absorb(*layer, node);
}

}  // namespace

void simplify_shape_arithmetic(Rewriter& rewriter) {
  const SymbolicShapes shapes(rewriter.graph);
  rewriter.sweep({ShapeArithmetic(shapes)});
}

void unwrap_dense_layers(Rewriter& rewriter) {
  const SymbolicShapes shapes(rewriter.graph);
  rewriter.sweep({[&](Rewriter& self, Node& node) { return unwrap_dense(self, node, shapes); }});
}

}  // namespace bitfold
