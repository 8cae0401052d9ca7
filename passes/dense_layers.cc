// Turns products with constant weights into Dense layers, storing each matrix once.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <unordered_map>

#include "passes/rules.h"
#include "runtime_min/session.h"

namespace bitfold {
namespace {

bool is_weight_matrix(const Graph& graph, ValueId id) {
  if (id == kNoValue) return false;
  const Value& value = graph[id];
  return value.is_constant() && !value.quantization && value.dtype == DType::F32 && value.shape->size() == 2 &&
         element_count(*value.shape) > 0;
}

Constant transposed_matrix(const Constant& matrix) {
  const Shape shape{matrix.shape()[1], matrix.shape()[0]};
  return matrix.then(DType::F32, shape, [shape](const Tensor& tensor) {
    return to_layout(tensor.reshaped({1, shape[1], shape[0]}), Layout::ChannelsLast).reshaped(shape);
  });
}

class DenseRule {
 public:
  bool operator()(Rewriter& rewriter, Node& node) {
    if (const auto* transpose = node.as<op::TransposeT>()) {
      const bool swaps = transpose->perm.empty() || transpose->perm == Shape{1, 0};
      if (swaps && is_weight_matrix(rewriter.graph, node.input(0)) && !rewriter.graph[node.outputs[0]].quantization) {
        transposes_[node.outputs[0]] = node.inputs[0];
      }
    }
    const auto* product = node.as<op::MatMulT>();
    if (product == nullptr || node.input(0) == kNoValue || rewriter.graph[node.inputs[0]].is_constant()) return false;
    const size_t rank = rewriter.shapes.rank(node.inputs[0]).value_or(0);
    if (product->transpose_a && rank < 2) return false;
    const ValueId weights = product->transpose_b ? node.input(1) : transposed(rewriter, node.input(1));
    if (!is_weight_matrix(rewriter.graph, weights)) return false;

    const ValueId x = product->transpose_a ? swap_last_axes(rewriter, node.inputs[0]) : node.inputs[0];
    Node dense = Node::of(op::ConvT{.form = op::ConvForm::Dense}, {x, weights}, node.outputs);
    dense.origins = node.origins;
    return rewriter.replace(std::move(dense));
  }

 private:
  static ValueId swap_last_axes(Rewriter& rewriter, ValueId x) {
    std::vector<Shape> tries = rewriter.shapes.tries(x);
    Shape perm(tries[0].size());
    std::iota(perm.begin(), perm.end(), 0);
    std::swap(perm.end()[-1], perm.end()[-2]);
    for (Shape& shape : tries) std::swap(shape.end()[-1], shape.end()[-2]);
    const ValueId swapped = rewriter.add_value(DType::F32, std::move(tries));
    rewriter.replace(op::TransposeT{.perm = perm}, {x}, {swapped});
    return swapped;
  }

  ValueId transposed(Rewriter& rewriter, ValueId id) {
    Graph& graph = rewriter.graph;
    auto known = transposes_.find(id);
    if (known == transposes_.end()) {
      if (!is_weight_matrix(graph, id) || graph[id].packed) return kNoValue;
      const ValueId copy = rewriter.add_constant(transposed_matrix(*graph[id].constant), {&id, 1});
      if (rewriter.readers(id) == 1) graph[copy].name = graph[id].name;
      known = transposes_.emplace(id, copy).first;
    }
    Value& weights = graph[known->second];
    const std::vector<Range>& ranges = graph[id].trained_ranges;
    if (ranges.size() == 1 || std::ssize(ranges) == weights.shape->front()) weights.trained_ranges = ranges;
    return known->second;
  }

  std::unordered_map<ValueId, ValueId> transposes_;
};

bool is_loadable_matrix(const Graph& graph, ValueId id) {
  return is_weight_matrix(graph, id) && graph[id].constant && !graph[id].constant->is_missing();
}

}  // namespace

Rewriter::Rule make_dense_rule() { return DenseRule(); }

// Exporters write a language model's embedding table a second time, transposed, for its last layer.
void tie_equal_weights(Graph& graph) {
  ValueId table = kNoValue;
  for (const Node& node : graph.nodes) {
    if (node.as<op::GatherT>() == nullptr || !is_loadable_matrix(graph, node.input(0))) continue;
    if (table == kNoValue || graph[node.inputs[0]].constant->size() > graph[table].constant->size())
      table = node.inputs[0];
  }
  if (table == kNoValue) return;
  const auto last_alike = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node& node) {
    const ValueId weights = node.input(kConvWeights);
    return node.as<op::ConvT>() != nullptr && is_loadable_matrix(graph, weights) &&
           graph[weights].shape == graph[table].shape;
  });
  if (last_alike == graph.nodes.rend()) return;
  ValueId& weights = last_alike->inputs[kConvWeights];
  if (weights == table || !graph[weights].trained_ranges.empty()) return;
  const Tensor a = graph[weights].constant->load();
  const Tensor b = graph[table].constant->load();
  if (std::memcmp(a.data<void>(), b.data<void>(), a.bytes().size()) == 0) weights = table;
}

}  // namespace bitfold
