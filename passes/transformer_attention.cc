// Recognizes attention in what exporters write for it.
#include <algorithm>
#include <numeric>
#include <utility>

#include "passes/affine.h"
#include "passes/patterns.h"
#include "passes/rules.h"
#include "passes/symbolic_shapes.h"

namespace bitfold {
namespace {

class AttentionMatcher {
 public:
  AttentionMatcher(Rewriter& rewriter, const SymbolicShapes& shapes) : rewriter_(rewriter), shapes_(shapes) {}

  bool replace_attention(const Node& node) {
    if (if_op<op::MatMulT>(&node, 2) == nullptr || node.as<op::MatMulT>()->transpose_a ||
        node.as<op::MatMulT>()->transpose_b)
      return false;
    const Node* softmax = softmax_behind(node.inputs[0]);
    const std::optional<Scores> scores = softmax != nullptr ? scores_of(softmax->inputs[0], kMostMasks) : std::nullopt;
    if (!scores) return false;
    const Node& product = *scores->product;
    const ScalarAffine q = without_factor(product.inputs[0]);
    const ScalarAffine k = without_factor(product.inputs[1]);
    ValueId v = node.inputs[1];
    if (std::min({rank(q.input), rank(k.input), rank(v)}) < 2) return false;

    ValueId keys = product.as<op::MatMulT>()->transpose_b ? k.input : with_last_axes_swapped(k.input);
    const ValueId shared_keys = unrepeated_heads(keys, q.input);
    const ValueId shared_values = unrepeated_heads(v, q.input);
    if (shared_keys != kNoValue && shared_values != kNoValue &&
        shapes_[shared_keys].shape->end()[-3] == shapes_[shared_values].shape->end()[-3]) {
      keys = shared_keys;
      v = shared_values;
    }
    std::vector<ValueId> inputs{q.input, keys, v};
    if (!scores->masks.empty()) inputs.push_back(total_mask(scores->masks));
    Node attention =
        Node::of(op::AttentionT{.scale = static_cast<float>(scores->scale * q.scale * k.scale)}, inputs, node.outputs);
    // The rewriter gives the origins to the first new node only.
    if (added_nodes_) attention.origins = node.origins;
    return rewriter_.replace(std::move(attention));
  }

 private:
  static constexpr int kMostMasks = 3;

  // An added tensor, or a Where that puts `fill` in the place of the scores, which are its input `scores_slot`.
  struct Mask {
    ValueId value = kNoValue;
    size_t scores_slot = 0;
    ValueId fill = kNoValue;
  };
  struct Scores {
    const Node* product = nullptr;
    double scale = 1;
    std::vector<Mask> masks;
  };

  size_t rank(ValueId id) const {
    return shapes_[id].shape ? shapes_[id].shape->size() : rewriter_.shapes.rank(id).value_or(0);
  }
  bool is_last_axis(int64_t axis, ValueId id) const { return axis == -1 || axis + 1 == static_cast<int64_t>(rank(id)); }

  ScalarAffine without_factor(ValueId id) {
    const ScalarAffine steps = peel(rewriter_, {id});
    return steps.shift == 0 ? steps : ScalarAffine{id};
  }

  // PyTorch follows the softmax with Where(IsNaN(p), 0, p), for queries that may see no key. Attention does the same.
  const Node* softmax_behind(ValueId weights) {
    const Node* node = rewriter_.sole_producer(weights);
    if (if_op<op::WhereT>(node, 3) != nullptr) {
      const ValueId p = node->inputs[2];
      const Node* test = if_kind(rewriter_.sole_producer(node->inputs[0]), op::UnaryKind::IsNan);
      if (test == nullptr || test->inputs[0] != p || rewriter_.readers(p) != 2 ||
          rewriter_.scalar(node->inputs[1], p) != 0)
        return nullptr;
      node = rewriter_.producer(p);
    }
    if (if_op<op::SoftmaxT>(node) == nullptr) return nullptr;
    return !node->as<op::SoftmaxT>()->log && is_last_axis(node->as<op::SoftmaxT>()->axis, node->inputs[0]) ? node
                                                                                                           : nullptr;
  }

  std::optional<Scores> scores_of(ValueId id, int masks_left) {
    const ScalarAffine scaled = without_factor(id);
    const Node* product = if_op<op::MatMulT>(rewriter_.sole_producer(scaled.input), 2);
    if (product != nullptr && !product->as<op::MatMulT>()->transpose_a) return Scores{product, scaled.scale};
    const Node* node = rewriter_.sole_producer(id);
    for (size_t side = 0; side < 2 && masks_left > 0; ++side) {
      Mask mask;
      if (if_kind(node, op::BinaryKind::Add) != nullptr) {
        mask = {node->inputs[1 - side], side};
      } else if (if_op<op::WhereT>(node, 3) != nullptr &&
                 swamps_scores(node->inputs[2 - side], node->inputs[1 + side])) {
        mask = {node->inputs[0], 1 + side, node->inputs[2 - side]};
      } else {
        continue;
      }
      if (enlarges(node->inputs[mask.scores_slot], id)) continue;
      std::optional<Scores> scores = scores_of(node->inputs[mask.scores_slot], masks_left - 1);
      if (!scores) continue;
      scores->masks.push_back(mask);
      return scores;
    }
    return std::nullopt;
  }

  // Attention broadcasts the mask to the scores, and never the scores to the mask.
  bool enlarges(ValueId scores, ValueId masked) const {
    const KnownShapes& known = rewriter_.shapes;
    return known.rank(scores) && known.rank(masked) && !known.same(scores, masked);
  }

  // Adding so low a number to a score gives that number exactly.
  bool swamps_scores(ValueId fill, ValueId scores) const { return rewriter_.scalar(fill, scores).value_or(0) < -1e30F; }

  template <class Attributes>
  ValueId add_node(Attributes attributes, std::vector<ValueId> inputs, std::vector<Shape> tries = {}) {
    const ValueId output = rewriter_.add_value(DType::F32, std::move(tries));
    added_nodes_ = rewriter_.replace(std::move(attributes), std::move(inputs), {output});
    return output;
  }

  ValueId total_mask(const std::vector<Mask>& masks) {
    ValueId total = kNoValue;
    for (const Mask& mask : masks) {
      ValueId added = mask.value;
      if (mask.fill != kNoValue) {
        std::vector<ValueId> inputs{mask.value, mask.fill, mask.fill};
        // A Where replaces the masks before it too.
        inputs[mask.scores_slot] =
            total != kNoValue ? std::exchange(total, kNoValue) : rewriter_.add_constant(Tensor::scalar(0.0F));
        added = add_node(op::WhereT{}, inputs);
      }
      total = total == kNoValue ? added : add_node(op::BinaryT{.kind = op::BinaryKind::Add}, {total, added});
    }
    return total;
  }

  // PyTorch's newer exporter merges the leading axes, transposes the stack of matrices, and restores them.
  ValueId stack_before_transposing(ValueId id) {
    const Node* restore = if_op<op::ReshapeT>(rewriter_.producer(id));
    const Node* transpose =
        restore != nullptr ? if_op<op::TransposeT>(rewriter_.producer(restore->inputs[0])) : nullptr;
    const Node* merge = transpose != nullptr ? if_op<op::ReshapeT>(rewriter_.producer(transpose->inputs[0])) : nullptr;
    if (merge == nullptr || transpose->as<op::TransposeT>()->perm != Shape{0, 2, 1}) return kNoValue;
    std::optional<Dims> dims = shapes_[merge->inputs[0]].shape;
    const std::optional<Dims>& stack = shapes_[transpose->inputs[0]].shape;
    if (!dims || !stack || dims->size() < 2 || stack->size() != 3 ||
        !std::equal(dims->end() - 2, dims->end(), stack->begin() + 1))
      return kNoValue;
    std::swap(dims->end()[-1], dims->end()[-2]);
    return dims == shapes_[id].shape ? merge->inputs[0] : kNoValue;
  }

  ValueId with_last_axes_swapped(ValueId id) {
    if (const ValueId source = stack_before_transposing(id); source != kNoValue) return source;
    Shape perm(rank(id));
    std::iota(perm.begin(), perm.end(), 0);
    const Shape unchanged = perm;
    std::vector<Shape> tries = rewriter_.shapes.tries(id);
    for (Shape& shape : tries) std::swap(shape.end()[-1], shape.end()[-2]);
    const Node* transpose = if_op<op::TransposeT>(rewriter_.producer(id));
    if (transpose != nullptr && transpose->as<op::TransposeT>()->perm.size() == perm.size()) {
      perm = transpose->as<op::TransposeT>()->perm;
      id = transpose->inputs[0];
    }
    std::swap(perm.end()[-1], perm.end()[-2]);
    return perm == unchanged ? id : add_node(op::TransposeT{.perm = perm}, {id}, std::move(tries));
  }

  // For grouped queries, [..., heads, n, d] is expanded to [..., heads, copies, n, d] and the two axes are merged.
  ValueId unrepeated_heads(ValueId id, ValueId queries) {
    const Node* merge = if_op<op::ReshapeT>(rewriter_.producer(id));
    const Node* expand = merge != nullptr ? if_op<op::ExpandT>(rewriter_.producer(merge->inputs[0])) : nullptr;
    const Node* split = expand != nullptr ? rewriter_.producer(expand->inputs[0]) : nullptr;
    if (split == nullptr || !only_reshapes(*split)) return kNoValue;
    const std::optional<Dims>& source = shapes_[split->input(0)].shape;
    const std::optional<Dims>& q = shapes_[queries].shape;
    if (!source || !q || source->size() < 3 || q->size() < 3) return kNoValue;
    const Dim& heads = source->end()[-3];
    const Dim& query_heads = q->end()[-3];
    if (!heads.is_number() || !query_heads.is_number() || heads.is(0) || query_heads.factor % heads.factor != 0)
      return kNoValue;
    const auto with_copies = [&](int64_t copies) {
      Dims dims = *source;
      dims.insert(dims.end() - 2, Dim{copies});
      return dims;
    };
    Dims merged = *source;
    merged.end()[-3] = query_heads;
    const bool repeats = shapes_[expand->inputs[0]].shape == with_copies(1) &&
                         shapes_[merge->inputs[0]].shape == with_copies(query_heads.factor / heads.factor) &&
                         shapes_[id].shape == merged;
    return repeats ? split->inputs[0] : kNoValue;
  }

  Rewriter& rewriter_;
  const SymbolicShapes& shapes_;
  bool added_nodes_ = false;
};

}  // namespace

bool recognize_attention(Rewriter& rewriter, const Node& node, const SymbolicShapes& shapes) {
  return AttentionMatcher(rewriter, shapes).replace_attention(node);
}

}  // namespace bitfold
