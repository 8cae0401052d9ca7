#include "converter/export/paddle/exporter.h"

#include <algorithm>

#include "converter/export/lowering.h"
#include "converter/export/paddle/node_writer.h"
#include "converter/export/refusals.h"
#include "converter/import/builder.h"
#include "converter/import/type_hints.h"
#include "converter/output_files.h"
#include "graph/topology.h"
#include "passes/passes.h"

namespace bitfold {
namespace paddle {
namespace {

// Between layers Paddle computes in float, so nothing is rounded before an activation or a sum, fused or not.
const Target& paddle_target() {
  using Kind = op::ActivationKind;
  static const Target target{
      .name = "paddle",
      .fused_activations = {Kind::Relu, Kind::Clip, Kind::LeakyRelu, Kind::PRelu, Kind::Swish, Kind::HardSigmoid,
                            Kind::HardSwish, Kind::Sigmoid, Kind::Tanh, Kind::Gelu, Kind::GeluTanh},
      .fuses_residual = true,
      .fuses_post_affine = true,
      .symmetric_activations = true,
      .float_layer_outputs = true,
      .float_dense_outputs = true,
      .blocked_weights = false,
  };
  return target;
}

Graph with_paddle_nodes(const Graph& original) {
  Graph graph = lower(original, has_paddle_form);
  prune(graph);
  annotate_types(graph);
  for (const Node& node : graph.nodes) {
    const auto lacks_shape = [&](ValueId id) { return id != kNoValue && !graph[id].shape; };
    if (std::ranges::any_of(node.outputs, lacks_shape)) hint_output_types(graph, node);
  }
  return graph;
}

class GraphWriter {
 public:
  GraphWriter(const Graph& original, ProgramWriter& program)
      : graph_(with_paddle_nodes(original)),
        program_(program),
        names_(name_values(graph_, program.names)),
        variables_(graph_.values.size()) {}

  void write() {
    for (const ValueId id : graph_.inputs) {
      in_context(names_[static_cast<size_t>(id)], [&] { program_.feed(declare(id)); });
    }
    for (const ValueId id : graph_.inputs) round_input(id);
    Refusals refusals;
    for (const Node& node : graph_.nodes) {
      // What follows a node that cannot be written may have no shape, and that is not its own fault.
      const auto lacks_shape = [&](ValueId id) { return id != kNoValue && !graph_[id].shape; };
      if (std::ranges::none_of(node.inputs, lacks_shape) && refusals.attempt(node, [&] { add_node(node); })) continue;
      for (const ValueId id : node.outputs) {
        if (id != kNoValue) variable(id) = Var{"", graph_[id].dtype, graph_[id].shape.value_or(Shape())};
      }
    }
    refusals.fail_if_any("Paddle");
    for (const ValueId id : graph_.outputs) {
      require(variable(id).has_value(), "the output '{}' is a constant", graph_[id].name);
      program_.fetch(*variable(id));
    }
  }

 private:
  std::optional<Var>& variable(ValueId id) { return variables_[static_cast<size_t>(id)]; }

  Var declare(ValueId id) {
    if (!graph_[id].shape) unsupported("a tensor of unknown rank");
    return *(variable(id) = program_.declare({names_[static_cast<size_t>(id)], graph_[id].dtype, *graph_[id].shape}));
  }

  void round_input(ValueId id) {
    if (!graph_[id].quantization) return;
    program_.stem = graph_[id].name;
    const Var real = std::exchange(*variable(id), program_.temporary(DType::F32, *graph_[id].shape));
    write_rounding(program_, real, *variable(id), *graph_[id].quantization);
  }

  void add_node(const Node& node) {
    program_.stem = node.name();
    NodeWriter writer{program_, graph_, node, variables_, {}, is_static_};
    const bool only_rounds = node.as<op::IdentityT>() != nullptr && graph_[node.outputs[0]].quantization;
    for (const ValueId id : node.outputs) {
      const Var result = id == kNoValue ? Var() : declare(id);
      const bool is_rounded = id != kNoValue && graph_[id].quantization;
      writer.outputs.push_back(only_rounds  ? writer.in(0)
                               : is_rounded ? program_.temporary(result.dtype, result.shape)
                                            : result);
    }
    if (!only_rounds) write_operations(writer);
    for (size_t i = 0; const ValueId id : node.outputs) {
      if (id != kNoValue && graph_[id].quantization)
        write_rounding(program_, writer.outputs[i], *variable(id), *graph_[id].quantization);
      ++i;
    }
  }

  const Graph graph_;
  ProgramWriter& program_;
  const std::vector<std::string> names_;
  std::vector<std::optional<Var>> variables_;
  const bool is_static_ =
      std::ranges::any_of(graph_.values, [](const Value& value) { return value.quantization.has_value(); });
};

void check_paddle_model(const Graph& graph, const Target& /*target*/, const ExportPlan& plan) {
  require(!plan.quantized || plan.arithmetic != op::Arithmetic::Hybrid,
          "Paddle has no hybrid layers; give --calibration for int8, or use --mode weight-only --symmetric");
  require(!plan.quantized || (plan.block == 0 && !plan.asymmetric),
          "Paddle's integer weights are symmetric, with one scale per channel; use --symmetric, and no --block");
  ProgramWriter program;
  GraphWriter(graph, program).write();
}

void write_paddle_model(const Graph& graph, const std::filesystem::path& out, const Target& /*target*/,
                        OutputFiles& files) {
  ProgramWriter program;
  GraphWriter(graph, program).write();
  program.write_program(files.open(out));
  program.write_parameters(files.open(std::filesystem::path(out).replace_extension(".pdiparams")));
}

}  // namespace
}  // namespace paddle

Exporter paddle_exporter() {
  return {.extension = ".pdmodel",
          .targets = {&paddle::paddle_target()},
          .check = paddle::check_paddle_model,
          .write = paddle::write_paddle_model};
}

}  // namespace bitfold
