// Removes work that does not depend on the model's inputs, or that changes nothing.
#include <algorithm>

#include "graph/topology.h"
#include "passes/affine.h"
#include "passes/rules.h"
#include "runtime_min/session.h"

namespace bitfold {
namespace {

// A folded result may have this many elements more than its inputs, so that Expand and Tile cannot swell a file.
constexpr int64_t kFoldedGrowth = 4096;
constexpr int64_t kLazyFromElements = 1 << 14;

bool changes_nothing(Rewriter& rewriter, const Node& node) {
  const ValueId x = node.input(0);
  if (const auto* cast = node.as<op::CastT>()) return cast->to == rewriter.graph[x].dtype;
  if (node.as<op::ConcatT>() != nullptr) return node.inputs.size() == 1;
  if (node.as<op::PadT>() != nullptr) {
    const auto pads = rewriter.ints(node.input(1));
    return pads && std::ranges::count(*pads, 0) == std::ssize(*pads);
  }
  if (only_reshapes(node) || node.as<op::ExpandT>() != nullptr || node.as<op::TileT>() != nullptr) {
    return rewriter.shapes.exact(x) && rewriter.shapes.same(x, node.outputs[0]);
  }
  return node.as<op::IdentityT>() != nullptr && rewriter.can_merge(node.outputs[0], x);
}

// A graph output stays the output of a node, which spares every exporter a special case.
void make_constant(Rewriter& rewriter, ValueId id, Constant constant, std::span<const ValueId> sources) {
  if (!rewriter.is_output(id)) return rewriter.set_constant(id, std::move(constant), sources);
  rewriter.replace(op::IdentityT{}, {rewriter.add_constant(std::move(constant), sources)}, {id});
}

// A value's rank, which importers ask for as the shape of its shape, needs no fixed sizes.
bool fold_shape(Rewriter& rewriter, const Node& node) {
  const ValueId x = node.input(0);
  std::optional<Shape> shape = rewriter.graph[x].is_constant() ? rewriter.graph[x].shape : rewriter.shapes.exact(x);
  if (const Node* inner = rewriter.producer(x); !shape && inner != nullptr && inner->as<op::ShapeOfT>() != nullptr) {
    shape = rewriter.shapes.common(x);
  }
  if (!shape || !is_fixed(*shape)) return false;
  make_constant(rewriter, node.outputs[0], Constant(Tensor::of(*shape)), {});
  return true;
}

Constant lazy_result(const Graph& graph, const Node& node, size_t output, const TensorType& type) {
  if (only_reshapes(node) || node.as<op::CastT>() != nullptr) {
    return graph[node.inputs[0]].constant->then(
        type.dtype, type.shape, [type](const Tensor& tensor) { return tensor.cast(type.dtype).reshaped(type.shape); });
  }
  const auto part = std::make_shared<const Graph>(isolate(graph, node));
  return {type.dtype, type.shape, [part, output] { return Session(*part).run({})[output]; }};
}

// The runtime computes whatever depends on constants alone, so the data is hidden from it where its type is enough.
std::vector<std::optional<TensorType>> result_types(Graph part) {
  std::vector<Shape> shapes;
  for (const ValueId id : part.nodes[0].inputs) {
    if (id == kNoValue || !part[id].constant) continue;
    if (id != part.nodes[0].inputs[0] && part[id].constant->size() < kLazyFromElements) continue;
    shapes.push_back(part[id].constant->shape());
    part[id].constant.reset();
    part.inputs.push_back(id);
  }
  return infer_types(part, shapes);
}

// Empty if the results would be much larger than the inputs.
std::vector<Constant> evaluate(const Graph& graph, const Node& node, int64_t input_size) {
  Graph part = isolate(graph, node);
  auto types = result_types(part);
  if (!types[part.outputs[0]]) types = infer_types(part, {});
  int64_t output_size = 0;
  for (const ValueId id : part.outputs) {
    if (!types[id]) return {};
    output_size += element_count(types[id]->shape);
  }
  std::vector<Constant> results;
  if (output_size > input_size + kFoldedGrowth) return results;
  if (output_size < kLazyFromElements) {
    for (const Tensor& tensor : Session(std::move(part)).run({})) results.emplace_back(tensor.clone());
  } else {
    for (size_t i = 0; i < part.outputs.size(); ++i)
      results.push_back(lazy_result(graph, node, i, *types[part.outputs[i]]));
  }
  return results;
}

bool covers_whole_image(const op::PoolT& pool, const std::optional<Shape>& input) {
  const auto all_are = [](const std::vector<int64_t>& numbers, int64_t value) {
    return std::ranges::count(numbers, value) == std::ssize(numbers);
  };
  if (pool.extent == op::PoolExtent::Adaptive) return all_are(pool.kernel, 1);
  const bool unpadded =
      pool.pad_mode == op::PadMode::Valid || (pool.pad_mode == op::PadMode::Explicit && all_are(pool.pads, 0));
  return unpadded && all_are(pool.dilations, 1) && input && input->size() > 2 &&
         pool.kernel == Shape(input->begin() + 2, input->end());
}

bool reduces_whole_image(Rewriter& rewriter, const Node& node) {
  // At rank 3 the last axis is more often that of features, as in a layer norm.
  const size_t rank = rewriter.shapes.rank(node.input(0)).value_or(0);
  const auto axes = rewriter.ints(node.input(1));
  if (rank < 4 || !axes || rewriter.graph[node.input(0)].dtype != DType::F32) return false;
  std::vector<bool> reduced(rank);
  for (const int64_t axis : *axes) reduced[resolve_axis(axis, rank)] = true;
  return !reduced[0] && !reduced[1] && std::ranges::count(reduced, false) == 2;
}

}  // namespace

bool only_reshapes(const Node& node) {
  const op::Op type = node.op.type;
  return type == op::Op::Reshape || type == op::Op::Flatten || type == op::Op::Squeeze || type == op::Op::Unsqueeze;
}

bool remove_no_op(Rewriter& rewriter, Node& node) {
  if (changes_nothing(rewriter, node)) return rewriter.bypass(node.outputs[0], node.inputs[0]);
  const auto step = scalar_affine_of(rewriter, node);
  return step && step->scale == 1 && step->shift == 0 && rewriter.bypass(node.outputs[0], step->input);
}

bool fold_constants(Rewriter& rewriter, Node& node) {
  if (node.as<op::ShapeOfT>() != nullptr) return fold_shape(rewriter, node);
  if (node.as<op::IdentityT>() != nullptr || !node.blocks.empty()) return false;
  int64_t input_size = 0;
  for (const ValueId id : node.inputs) {
    if (id == kNoValue) continue;
    if (rewriter.constant(id) == nullptr) return false;
    input_size += rewriter.constant(id)->size();
  }
  std::vector<ValueId> outputs = node.outputs;
  std::erase(outputs, kNoValue);
  if (std::ranges::any_of(outputs, [&](ValueId id) { return rewriter.graph[id].quantization.has_value(); }))
    return false;

  std::vector<Constant> results = evaluate(rewriter.graph, node, input_size);
  const bool moves_only = only_reshapes(node) || node.as<op::TransposeT>() != nullptr;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& ranges = rewriter.graph[node.inputs[0]].trained_ranges;
    auto& own_ranges = rewriter.graph[outputs[i]].trained_ranges;
    if (moves_only && ranges.size() == 1 && own_ranges.empty()) own_ranges = ranges;
    const bool lazy = results[i].size() * std::ssize(results) >= kLazyFromElements;
    make_constant(rewriter, outputs[i], std::move(results[i]),
                  std::span(node.inputs).first(lazy ? node.inputs.size() : 0));
  }
  return !results.empty();
}

bool inline_decided_if(Rewriter& rewriter, Node& node) {
  const Constant* condition = rewriter.constant(node.input(0));
  if (node.as<op::IfT>() == nullptr || node.blocks.size() != 2 || condition == nullptr || condition->size() != 1)
    return false;
  Block& block = node.blocks[*condition->load().cast(DType::Bool).data<bool>() ? 0 : 1];
  if (block.outputs.size() < node.outputs.size()) return false;
  for (Node& inner : block.nodes) rewriter.replace(std::move(inner));
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] != kNoValue) rewriter.replace(op::IdentityT{}, {block.outputs[i]}, {node.outputs[i]});
  }
  return true;
}

bool use_global_pool(Rewriter& rewriter, Node& node) {
  if (auto* pool = node.as<op::PoolT>()) {
    const bool whole = covers_whole_image(*pool, rewriter.shapes.common(node.input(0)));
    if (whole) *pool = {.kind = pool->kind, .extent = op::PoolExtent::Global};
    return false;
  }
  const auto* reduce = node.as<op::ReduceT>();
  if (reduce == nullptr || reduce->kind != op::ReduceKind::Mean || !reduces_whole_image(rewriter, node)) return false;
  const op::PoolT pool{.kind = op::PoolKind::Average, .extent = op::PoolExtent::Global};
  if (reduce->keep_dims) return rewriter.replace(pool, {node.inputs[0]}, node.outputs);

  std::vector<Shape> tries = rewriter.shapes.tries(node.inputs[0]);
  for (Shape& shape : tries) std::fill(shape.begin() + 2, shape.end(), 1);
  const ValueId pooled = rewriter.add_value(DType::F32, std::move(tries));
  rewriter.graph[pooled].trained_ranges = rewriter.graph[node.outputs[0]].trained_ranges;
  rewriter.replace(pool, {node.inputs[0]}, {pooled});
  return rewriter.replace(op::FlattenT{}, {pooled}, node.outputs);
}

}  // namespace bitfold
