#include "converter/export/onnx/onnx.h"

#include <algorithm>

#include "converter/dynamic_scaling.h"
#include "converter/export/lowering.h"
#include "converter/export/onnx/layers.h"
#include "converter/export/onnx/translator.h"
#include "converter/import/builder.h"

namespace bitfold {
namespace {

// Two products of a byte and such a code fit the 16 bits in which x86 without VNNI sums them.
constexpr int kUnsaturatedCodeLimit = 64;

Target onnxruntime_target(std::string name, int dense_code_limit) {
  return {.name = std::move(name),
          .fused_activations = {op::ActivationKind::Relu, op::ActivationKind::Clip},
          .float_dense_outputs = true,
          .integer_operators = {op::Op::Binary, op::Op::Pool, op::Op::Concat, op::Op::Activate},
          .dense_code_limit = dense_code_limit,
          .integer_bias = true,
          .integer_zero_points = true,
          .hybrid_convolutions = false,  // its ConvInteger takes several times as long as a float Conv
          .packed_tables = true};
}

// OpenVINO and TensorRT take rounded inputs, and fuse what follows a layer up to the next rounding.
Target compiler_target(std::string name, int dense_code_limit, bool symmetric_activations) {
  using enum op::ActivationKind;
  return {.name = std::move(name),
          .fused_activations = {Relu, Clip, LeakyRelu, PRelu, Swish, HardSigmoid, HardSwish, Sigmoid, Tanh, Gelu},
          .fuses_residual = true,
          .symmetric_activations = symmetric_activations,
          .float_layer_outputs = true,
          .float_dense_outputs = true,
          .dense_code_limit = dense_code_limit,
          .integer_zero_points = true,
          .packed_tables = true};
}

OnnxDialect dialect_of(const Target& target) { return {.onnxruntime = target.name.starts_with("onnxruntime")}; }

bool clips_before_rounding(const Graph& graph, const Node& node) {
  const op::ConvT& conv = *node.as<op::ConvT>();
  return (conv.activation == op::ActivationKind::Relu || conv.activation == op::ActivationKind::Clip) &&
         node.input(kConvResidual) == kNoValue && conv.post_scale == 1 && conv.post_shift == 0 &&
         graph[node.outputs[0]].quantization;
}

// LayerNormalization needs a scale, and takes it only in the shape of the axes that it normalizes.
bool is_onnx_layer_norm(const Graph& graph, const Node& node) {
  const op::LayerNormT& norm = *node.as<op::LayerNormT>();
  const std::optional<Shape>& x = graph[node.input(0)].shape;
  const bool last_axis = norm.axis == -1 || (x && norm.axis == std::ssize(*x) - 1);
  const auto fits = [&](ValueId id) {
    return id == kNoValue || (graph[id].shape && graph[id].shape->size() == 1 && graph[id].shape->front() > 1);
  };
  return !norm.rms && last_axis && node.input(1) != kNoValue && fits(node.input(1)) && fits(node.input(2));
}

Graph lower_for_onnx(const Graph& graph, OnnxDialect dialect) {
  return lower(graph, [&](const Graph& current, const Node& node) {
    if (node.as<op::ConvT>() != nullptr) return dialect.onnxruntime && clips_before_rounding(current, node);
    if (node.as<op::LayerNormT>() != nullptr) return is_onnx_layer_norm(current, node);
    const auto* activate = node.as<op::ActivateT>();
    return activate != nullptr && activate->kind == op::ActivationKind::HardSigmoid;
  });
}

void check_onnx(const Graph& graph, const Target& target, const ExportPlan& plan) {
  const OnnxDialect dialect = dialect_of(target);
  require(!plan.quantized || plan.arithmetic != op::Arithmetic::Hybrid || dialect.onnxruntime,
          "it has no hybrid layers; give --calibration data, or use --mode weight-only");
  if (plan.quantized && plan.arithmetic == op::Arithmetic::Static) {
    require(plan.block == 0 && !plan.asymmetric,
            "its static layers take one symmetric scale per channel; leave out --block and --asymmetric, or use "
            "--mode weight-only");
  }
  const Graph lowered = lower_for_onnx(graph, dialect);
  OnnxTranslator(lowered, target, dialect).translate();
}

// x as DynamicQuantizeLinear rounds it.
ValueId dynamically_rounded(Builder& build, ValueId x) {
  const auto [scale, zero_point] = dynamic_uint8_scaling(build, x);
  const ValueId codes = build.plus(build.unary(op::UnaryKind::Round, build.divide(x, scale)), zero_point);
  return build.times(build.minus(build.activate(op::ActivationKind::Clip, codes, 0, 255), zero_point), scale);
}

bool has_hybrid_layer(const std::vector<Node>& nodes) {
  return std::ranges::any_of(nodes, [](const Node& node) {
    const auto* conv = node.as<op::ConvT>();
    return (conv != nullptr && conv->arithmetic == op::Arithmetic::Hybrid) ||
           std::ranges::any_of(node.blocks, has_hybrid_layer, &Block::nodes);
  });
}

std::vector<Node> with_onnx_rounding(Builder& build, std::vector<Node> nodes) {
  std::vector<Node> result;
  for (Node& node : nodes) {
    for (Block& block : node.blocks) block.nodes = with_onnx_rounding(build, std::move(block.nodes));
    build.set_origins(node.origins);
    auto* conv = node.as<op::ConvT>();
    if (uses_dynamic_quantize_linear(build.graph, node)) {
      node.inputs[kConvData] = dynamically_rounded(build, node.inputs[kConvData]);
      conv->arithmetic = op::Arithmetic::Float;
    } else if (conv != nullptr && conv->arithmetic == op::Arithmetic::Hybrid && conv->form != op::ConvForm::Dense) {
      conv->arithmetic = op::Arithmetic::Float;
    }
    std::ranges::move(std::exchange(build.graph.nodes, {}), std::back_inserter(result));
    result.push_back(std::move(node));
  }
  return result;
}

std::optional<Graph> onnx_as_written(const Graph& graph, const Target& /*target*/) {
  if (!has_hybrid_layer(graph.nodes)) return std::nullopt;
  Builder build;
  build.graph = graph;
  build.graph.nodes = with_onnx_rounding(build, std::exchange(build.graph.nodes, {}));
  return build.finish();
}

}  // namespace

void write_onnx(const Graph& graph, const std::filesystem::path& out, const Target& target, OutputFiles& files,
                uint64_t inline_limit) {
  const Graph lowered = lower_for_onnx(graph, dialect_of(target));
  OnnxTranslator translator(lowered, target, dialect_of(target));
  translator.translate();
  translator.writer.write(out, files, inline_limit);
}

Exporter onnx_exporter() {
  static const Target onnxruntime = onnxruntime_target("onnxruntime", kUnsaturatedCodeLimit);
  static const Target full_range = onnxruntime_target("onnxruntime-vnni", INT8_MAX);
  static const Target openvino = compiler_target("openvino", kUnsaturatedCodeLimit, false);
  static const Target tensorrt = compiler_target("tensorrt", INT8_MAX, true);
  return {.extension = ".onnx",
          .targets = {&onnxruntime, &full_range, &openvino, &tensorrt},
          .check = check_onnx,
          .write = [](const Graph& graph, const std::filesystem::path& out, const Target& target,
                      OutputFiles& files) { write_onnx(graph, out, target, files); },
          .as_written = onnx_as_written};
}

}  // namespace bitfold
