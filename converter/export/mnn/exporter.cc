#include "converter/export/mnn/exporter.h"

#include "converter/export/lowering.h"
#include "converter/export/mnn/layers.h"
#include "converter/export/mnn/operators.h"
#include "converter/export/refusals.h"
#include "encoder/bfm.h"
#include "graph/topology.h"
#include "passes/passes.h"

namespace bitfold::mnn {
namespace {

const Target& mnn_target() {
  static const Target target{
      .name = "mnn",
      .fused_activations = {op::ActivationKind::Relu, op::ActivationKind::Clip},
      .float_dense_outputs = true,
      .integer_operators = {op::Op::Binary, op::Op::Activate},
      .integer_bias = true,
  };
  return target;
}

void write_net(const Graph& original, NetWriter& net) {
  Graph graph = lower(original, is_native);
  prune(graph);
  annotate_types(graph);
  const std::vector<std::string> names = name_values(graph, net.names);
  ValueTensors tensors(net, graph);
  for (const ValueId id : graph.inputs) {
    net.stem = names[id];
    tensors.set(id, net.input(names[id], graph[id]));
  }
  Refusals refusals;
  for (const Node& node : graph.nodes) {
    net.stem = node.name();
    refusals.attempt(node, [&] { write_node(net, tensors, graph, node); });
  }
  refusals.fail_if_any("MNN");
  for (const ValueId id : graph.outputs) net.add_output(names[id], tensors.real(id), graph[id].dtype);
  net.finish();
}

void check_model(const Graph& graph, const Target& /*target*/, const ExportPlan& plan) {
  const bool is_static = plan.quantized && plan.arithmetic == op::Arithmetic::Static;
  require(!is_static || (plan.block == 0 && !plan.asymmetric),
          "MNN's int8 kernels take symmetric weights with one scale per channel; leave out --block and --asymmetric, "
          "or use --mode hybrid");
  require(!plan.quantized || plan.block % kBlockMultiple == 0, "MNN needs blocks that are a multiple of {}, not {}",
          kBlockMultiple, plan.block);
  NetWriter net({}, nullptr, 0);
  write_net(graph, net);
}

void write_file(const Graph& graph, const std::filesystem::path& out, const Target& /*target*/, OutputFiles& files) {
  NetWriter net(out, &files, bfm_size(graph));
  write_net(graph, net);
}

}  // namespace
}  // namespace bitfold::mnn

namespace bitfold {

Exporter mnn_exporter() {
  return {.extension = ".mnn", .targets = {&mnn::mnn_target()}, .check = mnn::check_model, .write = mnn::write_file};
}

}  // namespace bitfold
