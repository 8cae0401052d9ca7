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

std::optional<Graph> onnx_as_written(const Graph& graph, const Target& /*target*/) {
  const auto is_hybrid = [](const Node& node) {
    const auto* conv = node.as<op::ConvT>();
    return conv != nullptr && conv->arithmetic == op::Arithmetic::Hybrid;
  };
  if (std::ranges::none_of(graph.nodes, is_hybrid)) return std::nullopt;
  Builder build;
  build.graph = graph;
  for (Node& node : std::exchange(build.graph.nodes, {})) {
    build.set_origins(node.origins);
    if (uses_dynamic_quantize_linear(graph, node)) {
      node.inputs[kConvData] = dynamically_rounded(build, node.inputs[kConvData]);
      node.as<op::ConvT>()->arithmetic = op::Arithmetic::Float;
    } else if (is_hybrid(node) && node.as<op::ConvT>()->form != op::ConvForm::Dense) {
      node.as<op::ConvT>()->arithmetic = op::Arithmetic::Float;
    }
    build.graph.nodes.push_back(std::move(node));
  }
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
