#include "passes/passes.h"

#include <fmt/format.h>

#include <algorithm>

#include "graph/topology.h"
#include "passes/element_types.h"
#include "passes/rules.h"
#include "passes/symbolic_shapes.h"

namespace bitfold {
namespace {

std::string quoted_input_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const ValueId id : graph.inputs) names.push_back("'" + graph[id].name + "'");
  return fmt::format("{}", fmt::join(names, ", "));
}

std::vector<ValueId> find_values(const Graph& graph, const std::vector<std::string>& names) {
  const Topology topology(graph);
  std::vector<ValueId> ids;
  for (const std::string& name : names) {
    const ValueId id = graph.find(name);
    require(id != kNoValue, "the model has no tensor named '{}'; `bitfold inspect --json` lists its tensors", name);
    const bool visible = topology.producer(id) != Topology::kNoNode || graph[id].is_constant() ||
                         std::ranges::count(graph.inputs, id) > 0;
    require(visible, "tensor '{}' lies inside a conditional, where the model cannot be cut", name);
    require(std::ranges::count(ids, id) == 0, "tensor '{}' is named twice", name);
    ids.push_back(id);
  }
  return ids;
}

void recognize_transformer_layers(Rewriter& rewriter, const Target& target) {
  const SymbolicShapes shapes(rewriter.graph);
  rewriter.sweep({recognize_gelu,
                  [&](Rewriter& self, Node& node) { return recognize_norm(self, node, shapes, target); },
                  [&](Rewriter& self, Node& node) {
                    return target.native_operators &&
                           (recognize_attention(self, node, shapes) || recognize_rotary(self, node, shapes));
                  }});
}

}  // namespace

bool lacks_weights(const Graph& graph) {
  return std::ranges::any_of(graph.values,
                             [](const Value& value) { return value.constant && value.constant->is_missing(); });
}

void optimize(Graph& graph, const Target& target) {
  prune(graph);
  propagate_dtypes(graph);
  Rewriter rewriter(graph);
  const std::vector<Rewriter::Rule> simplify{remove_no_op, make_dense_rule(), fold_constants, inline_decided_if};
  rewriter.sweep(simplify);
  simplify_shape_arithmetic(rewriter);
  rewriter.shapes = KnownShapes(graph);
  if (!rewriter.shapes.failure().empty() && !lacks_weights(graph)) fail("{}", rewriter.shapes.failure());
  rewriter.sweep(simplify);
  tie_equal_weights(graph);
  recognize_transformer_layers(rewriter, target);

  if (target.native_operators) rewriter.sweep({gather_moved_channels});
  rewriter.sweep({merge_transposes, sink_transposes, use_global_pool});
  // Activations first, or their scalar steps would be folded into the layers around them.
  rewriter.sweep({recognize_activation, merge_gate_with_shortcut});
  rewriter.sweep({fold_affine_into_producer, fold_pad_into_window, fold_affine_into_reader});
  unwrap_dense_layers(rewriter);
  rewriter.sweep({[&](Rewriter& self, Node& node) { return fuse_into_conv(self, node, target); }});

  rewriter.shapes.annotate(graph);
  optimize_blocks(graph, target);
  prune(graph);
}

void annotate_types(Graph& graph) {
  propagate_dtypes(graph);
  KnownShapes(graph).annotate(graph);
}

void set_input_shape(Graph& graph, std::string_view name, const Shape& shape) {
  const auto found = std::ranges::find_if(
      graph.inputs, [&](ValueId id) { return name.empty() ? graph.inputs.size() == 1 : graph[id].name == name; });
  if (found == graph.inputs.end()) {
    fail("a shape was given for {}, but the model's inputs are {}",
         name.empty() ? "no input by name" : fmt::format("'{}'", name), quoted_input_names(graph));
  }
  Value& input = graph[*found];
  Shape fixed = shape;
  if (input.shape) {
    const auto agree = [](int64_t declared, int64_t given) { return declared < 0 || given < 0 || declared == given; };
    require(std::ranges::equal(*input.shape, shape, agree),
            "input '{}' has shape {}, which {} does not fit; only free dimensions (?) can be set", input.name,
            to_string(*input.shape), to_string(shape));
    std::ranges::transform(*input.shape, shape, fixed.begin(), [](int64_t a, int64_t b) { return std::max(a, b); });
  }
  if (is_fixed(fixed)) in_context("input '" + input.name + "'", [&] { element_count(fixed); });
  input.shape = std::move(fixed);
}

void cut(Graph& graph, const std::vector<std::string>& input_names, const std::vector<std::string>& output_names) {
  if (input_names.empty() && output_names.empty()) return;
  const std::vector<ValueId> inputs = find_values(graph, input_names);
  const std::vector<ValueId> outputs = find_values(graph, output_names);
  annotate_types(graph);
  if (!outputs.empty()) graph.outputs = outputs;
  for (const ValueId id : inputs) {
    graph[id].constant.reset();
    graph[id].packed = nullptr;
    std::erase(graph.inputs, id);
  }
  graph.inputs.insert(graph.inputs.begin(), inputs.begin(), inputs.end());
  prune(graph);

  const Topology topology(graph);
  const auto is_unread = [&](ValueId id) { return topology.readers(id).empty() && !topology.is_output(id); };
  if (inputs.empty()) return;
  graph.inputs.erase(std::remove_if(graph.inputs.begin() + std::ssize(inputs), graph.inputs.end(), is_unread),
                     graph.inputs.end());
  prune(graph);
}

}  // namespace bitfold
