// Models made for channels-last wrap each convolution in Transposes. Moving those past the operators that do not care
// about order brings them together in pairs, which cancel.
#include <algorithm>
#include <numeric>

#include "graph/limits.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

using Permutation = std::vector<int64_t>;

Permutation identity_permutation(size_t rank) {
  Permutation perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  return perm;
}

// Empty unless the node is a Transpose with a valid permutation.
Permutation permutation_of(const Node* node) {
  const auto* transpose = node != nullptr ? node->as<op::TransposeT>() : nullptr;
  if (transpose == nullptr || transpose->perm.size() > limits::kRank || node->input(0) == kNoValue) return {};
  return std::ranges::is_permutation(transpose->perm, identity_permutation(transpose->perm.size())) ? transpose->perm
                                                                                                    : Permutation{};
}

Shape permuted(const Shape& items, const Permutation& perm) {
  Shape result;
  for (const int64_t axis : perm) result.push_back(items[axis]);
  return result;
}

Permutation inverse_of(const Permutation& perm) {
  Permutation inverse(perm.size());
  for (size_t i = 0; i < perm.size(); ++i) inverse[perm[i]] = static_cast<int64_t>(i);
  return inverse;
}

bool moves_channels_last(const Permutation& perm) {
  return perm.size() >= 3 && perm[0] == 0 && perm.back() == 1 && std::is_sorted(perm.begin(), perm.end() - 1);
}

// A value like `id`, as it would be before a Transpose by `perm`.
ValueId add_untransposed(Rewriter& rewriter, ValueId id, const Permutation& perm) {
  std::vector<Shape> tries = rewriter.shapes.tries(id);
  if (rewriter.shapes.rank(id) != perm.size()) tries.clear();
  for (Shape& shape : tries) shape = permuted(shape, inverse_of(perm));
  const ValueId added = rewriter.add_value(rewriter.graph[id].dtype, std::move(tries));
  rewriter.graph[added].trained_ranges = rewriter.graph[id].trained_ranges;
  return added;
}

// Rebuilds a node so that it reads what its Transposes read, and is followed by one instead.
class Sinker {
 public:
  Sinker(Rewriter& rewriter, const Node& node, Permutation perm)
      : rewriter_(rewriter),
        original_(node),
        perm_(perm),
        output_perm_(std::move(perm)),
        moved_{node.op, node.inputs, node.outputs} {}

  bool sink() {
    const size_t operands = operand_count();
    for (size_t i = 0; i < operands; ++i) {
      if (!is_transposed(moved_.inputs[i]) && !is_cheap_to_move(moved_.inputs[i])) return false;
    }
    if (operands == 0 || !move_attributes()) return false;
    for (size_t i = 0; i < operands; ++i) moved_.inputs[i] = untransposed(moved_.inputs[i]);
    const bool keeps_order = std::ranges::is_sorted(output_perm_);
    for (ValueId& id : moved_.outputs) {
      if (id != kNoValue && !keeps_order) id = add_untransposed(rewriter_, id, output_perm_);
    }
    moved_.origins = original_.origins;
    rewriter_.replace(moved_);
    for (size_t i = 0; i < moved_.outputs.size() && !keeps_order; ++i) {
      if (moved_.outputs[i] != kNoValue)
        rewriter_.replace(op::TransposeT{.perm = output_perm_}, {moved_.outputs[i]}, {original_.outputs[i]});
    }
    return true;
  }

 private:
  // How many of the first inputs are tensors in the transposed order; 0 for an operator that we cannot move.
  size_t operand_count() const {
    switch (moved_.op.type) {
      case op::Op::Activate:
      case op::Op::Binary:
      case op::Op::Concat: return moved_.inputs.size();
      case op::Op::Unary:
      case op::Op::Cast:
      case op::Op::Softmax:
      case op::Op::Split:
      case op::Op::Reduce:
      case op::Op::Pad: return is_transposed(moved_.input(0)) ? 1 : 0;
      default: return 0;
    }
  }

  bool is_transposed(ValueId id) const { return permutation_of(rewriter_.producer(id)) == perm_; }

  // A constant with one long axis, or a gate such as that of squeeze-and-excitation.
  bool is_cheap_to_move(ValueId id) const {
    if (id == kNoValue) return true;
    const Constant* constant = rewriter_.constant(id);
    if (constant != nullptr) {
      const Shape& shape = constant->shape();
      return shape.size() <= perm_.size() && std::ssize(shape) - std::ranges::count(shape, 1) <= 1;
    }
    const auto shape = rewriter_.shapes.common(id);
    return shape && shape->size() == perm_.size() &&
           std::all_of(shape->begin() + 1, shape->end() - 1, [](int64_t dim) { return dim == 1; });
  }

  ValueId untransposed(ValueId id) {
    if (id == kNoValue) return id;
    if (is_transposed(id)) return rewriter_.producer(id)->inputs[0];
    if (const Constant* constant = rewriter_.constant(id)) {
      if (constant->shape().empty()) return id;
      Shape shape = constant->shape();
      shape.insert(shape.begin(), perm_.size() - shape.size(), 1);
      return rewriter_.add_constant(constant->load().reshaped(permuted(shape, inverse_of(perm_))));
    }
    const ValueId result = add_untransposed(rewriter_, id, perm_);
    rewriter_.replace(op::TransposeT{.perm = inverse_of(perm_)}, {id}, {result});
    return result;
  }

  void move_axis(int64_t& axis) const { axis = perm_[resolve_axis(axis, perm_.size())]; }

  std::optional<Shape> move_axes(size_t input) {
    auto axes = rewriter_.ints(moved_.input(input));
    if (!axes || axes->empty()) return std::nullopt;
    for (int64_t& axis : *axes) move_axis(axis);
    moved_.inputs[input] = rewriter_.add_constant(Tensor::of(*axes));
    return axes;
  }

  bool move_pads() {
    if (moved_.input(3) != kNoValue) return move_axes(3).has_value();
    const auto pads = rewriter_.ints(moved_.input(1));
    if (!pads || pads->size() != 2 * perm_.size()) return false;
    Shape moved(pads->size());
    for (size_t i = 0; i < moved.size(); ++i)
      moved[i / perm_.size() * perm_.size() + perm_[i % perm_.size()]] = (*pads)[i];
    moved_.inputs[1] = rewriter_.add_constant(Tensor::of(moved));
    return true;
  }

  bool move_reduction(bool keep_dims) {
    const auto axes = move_axes(1);
    if (!axes || keep_dims) return axes.has_value();
    std::erase_if(output_perm_, [&](int64_t axis) { return std::ranges::count(*axes, axis) > 0; });
    const Permutation kept = output_perm_;
    for (int64_t& axis : output_perm_) axis = std::ranges::count_if(kept, [&](int64_t other) { return other < axis; });
    return true;
  }

  bool move_attributes() {
    if (auto* concat = moved_.as<op::ConcatT>()) move_axis(concat->axis);
    if (auto* softmax = moved_.as<op::SoftmaxT>()) move_axis(softmax->axis);
    if (auto* split = moved_.as<op::SplitT>()) move_axis(split->axis);
    if (const auto* reduce = moved_.as<op::ReduceT>()) return move_reduction(reduce->keep_dims);
    return moved_.as<op::PadT>() == nullptr || move_pads();
  }

  Rewriter& rewriter_;
  const Node& original_;
  Permutation perm_;
  Permutation output_perm_;
  Node moved_;
};

}  // namespace

bool merge_transposes(Rewriter& rewriter, Node& node) {
  const Permutation outer = permutation_of(&node);
  if (outer.empty()) return false;
  if (std::ranges::is_sorted(outer)) return rewriter.bypass(node.outputs[0], node.inputs[0]);
  const Node* before = rewriter.producer(node.inputs[0]);
  const Permutation inner = permutation_of(before);
  if (inner.size() != outer.size()) return false;
  return rewriter.replace(op::TransposeT{.perm = permuted(inner, outer)}, {before->inputs[0]}, node.outputs);
}

bool sink_transposes(Rewriter& rewriter, Node& node) {
  // Rounding comes after the Transpose that would follow, where it would no longer belong to this node.
  const auto is_rounded = [&](ValueId id) { return id != kNoValue && rewriter.graph[id].quantization; };
  if (std::ranges::any_of(node.outputs, is_rounded)) return false;
  for (size_t i = 0; i < 2; ++i) {
    const ValueId id = node.input(i);
    const Permutation perm = permutation_of(rewriter.producer(id));
    // Old exporters wrap Softmax in Transposes, since it took only the last axis.
    const bool wraps_softmax = !perm.empty() && node.as<op::SoftmaxT>() != nullptr && rewriter.readers(id) == 1;
    if (moves_channels_last(perm) || wraps_softmax) return Sinker(rewriter, node, perm).sink();
  }
  return false;
}

}  // namespace bitfold
