// Every operator but Conv.
#include <numeric>

#include "converter/export/onnx/translator.h"
#include "converter/export/onnx/weights.h"
#include "converter/import/builder.h"

namespace bitfold {
namespace onnx_export {
namespace {

using Attributes = OnnxWriter::Attributes;
using Ints = OnnxWriter::Ints;
using Names = OnnxWriter::Names;

template <class Enum, size_t kCount>
std::string_view spelled(const std::array<std::string_view, kCount>& names, Enum value) {
  if (static_cast<size_t>(value) >= kCount) unsupported("mode number {}", static_cast<int>(value));
  return names[static_cast<size_t>(value)];
}

OnnxWriter::Attribute flag(std::string_view name, bool value) { return {name, int64_t{value}}; }

// The node's inputs as they are, up to `first_index`; from there on as vectors of int64.
Names with_index_inputs(OnnxTranslator& to, const Node& node, size_t first_index) {
  Names inputs;
  for (const ValueId id : node.inputs)
    inputs.push_back(inputs.size() < first_index ? to.read(id) : to.read_int64(id, 1));
  return inputs;
}

std::string read_cast(OnnxTranslator& to, ValueId id, DType dtype) {
  if (id == kNoValue || to.graph[id].dtype == dtype) return to.read(id);
  return to.writer.cast(to.read(id), dtype);
}

// An empty list of axes means all of them to us, but not to every runtime.
std::string read_axes(OnnxTranslator& to, ValueId id) {
  return id != kNoValue && to.graph[id].shape == Shape{0} ? "" : to.read_int64(id, 1);
}

std::string binary(OnnxTranslator& to, const Node& node) {
  const op::BinaryKind kind = node.as<op::BinaryT>()->kind;
  if (kind == op::BinaryKind::Fmod) return to.writer.add("Mod", to.read_all(node), {flag("fmod", true)});
  return to.writer.add(op::EnumNameBinaryKind(kind), to.read_all(node));
}

// ONNX Runtime has no Where for truth values.
std::string where(OnnxTranslator& to, const Node& node) {
  const Names inputs = to.read_all(node);
  if (to.graph[node.input(1)].dtype != DType::Bool) return to.writer.add("Where", inputs);
  const std::string first = to.writer.add("And", {inputs[0], inputs[1]});
  return to.writer.add("Or", {first, to.writer.add("And", {to.writer.add("Not", {inputs[0]}), inputs[2]})});
}

std::string matmul_operand(OnnxTranslator& to, ValueId id, bool transposed) {
  if (!transposed || to.rank(id) == 1) return to.read(id);
  if (to.rank(id) < 0) return to.writer.add("Einsum", {to.read(id)}, {{"equation", "...ij->...ji"}});
  Ints perm(static_cast<size_t>(to.rank(id)));
  std::iota(perm.begin(), perm.end(), 0);
  if (perm.size() >= 2) std::swap(perm.end()[-1], perm.end()[-2]);
  return to.writer.add("Transpose", {to.read(id)}, {{"perm", perm}});
}

std::string matmul(OnnxTranslator& to, const Node& node) {
  const op::MatMulT& product = *node.as<op::MatMulT>();
  return to.writer.add("MatMul", {matmul_operand(to, node.input(0), product.transpose_a),
                                  matmul_operand(to, node.input(1), product.transpose_b)});
}

// For operators whose integer kernel in ONNX Runtime fails or is wrong at some scales.
std::string read_unfused(OnnxTranslator& to, const Node& node) {
  return to.graph[node.outputs[0]].quantization ? to.read_for_float(node.input(0)) : to.read(node.input(0));
}

std::string softmax(OnnxTranslator& to, const Node& node) {
  const op::SoftmaxT& softmax = *node.as<op::SoftmaxT>();
  return to.writer.add(softmax.log ? "LogSoftmax" : "Softmax", {read_unfused(to, node)}, {{"axis", softmax.axis}});
}

std::string pool(OnnxTranslator& to, const Node& node) {
  const op::PoolT& pool = *node.as<op::PoolT>();
  const bool average = pool.kind == op::PoolKind::Average;
  if (pool.extent == op::PoolExtent::Adaptive) unsupported("adaptive windows of unequal sizes");
  if (pool.extent == op::PoolExtent::Global) {
    return to.writer.add(average ? "GlobalAveragePool" : "GlobalMaxPool", to.read_all(node));
  }
  Attributes attributes = onnx_window_attributes(pool);
  attributes.insert(attributes.end(), {{"kernel_shape", pool.kernel}, flag("ceil_mode", pool.ceil_mode)});
  if (!average) return to.writer.add("MaxPool", to.read_all(node), attributes);
  attributes.push_back(flag("count_include_pad", pool.count_padding));
  const bool dilated = std::ranges::any_of(pool.dilations, [](int64_t dilation) { return dilation != 1; });
  if (dilated) to.writer.need_opset_21();
  const bool unfused = dilated || pool.ceil_mode;
  return to.writer.add("AveragePool", {unfused ? read_unfused(to, node) : to.read(node.input(0))}, attributes);
}

std::string reduce(OnnxTranslator& to, const Node& node) {
  const op::ReduceT& reduce = *node.as<op::ReduceT>();
  if (to.graph[node.input(0)].dtype == DType::Bool) to.writer.need_opset_21();
  return to.writer.add(fmt::format("Reduce{}", op::EnumNameReduceKind(reduce.kind)),
                       {to.read(node.input(0)), read_axes(to, node.input(1))}, {flag("keepdims", reduce.keep_dims)});
}

std::string arg_extreme(OnnxTranslator& to, const Node& node) {
  const op::ArgExtremeT& arg = *node.as<op::ArgExtremeT>();
  return to.writer.add(
      arg.smallest ? "ArgMin" : "ArgMax", to.read_all(node),
      {{"axis", arg.axis}, flag("keepdims", arg.keep_dims), flag("select_last_index", arg.last_index)});
}

std::string cum_sum(OnnxTranslator& to, const Node& node) {
  const op::CumSumT& sum = *node.as<op::CumSumT>();
  return to.writer.add("CumSum", {to.read(node.input(0)), to.read_int64(node.input(1), 0)},
                       {flag("exclusive", sum.exclusive), flag("reverse", sum.reverse)});
}

Names split(OnnxTranslator& to, const Node& node) {
  Attributes attributes = {{"axis", node.as<op::SplitT>()->axis}};
  if (node.input(1) == kNoValue) attributes.push_back({"num_outputs", std::ssize(node.outputs)});
  return to.writer.add("Split", with_index_inputs(to, node, 1), attributes, node.outputs.size());
}

std::string pad(OnnxTranslator& to, const Node& node) {
  const op::PadFill fill = node.as<op::PadT>()->fill;
  if (fill == op::PadFill::Wrap) to.writer.need_opset_21();
  return to.writer.add("Pad",
                       {to.read(node.input(0)), to.read_int64(node.input(1), 1), to.read_scalar(node.input(2)),
                        to.read_int64(node.input(3), 1)},
                       {{"mode", spelled(onnx::kPadFills, fill)}});
}

std::string gather(OnnxTranslator& to, const Node& node) {
  const int64_t axis = node.as<op::GatherT>()->axis;
  if (to.graph[node.input(0)].packed && axis == 0 && to.rank(node.input(0)) == 2) {
    return onnx_table_rows(to, node.input(0), to.read(node.input(1)));
  }
  return to.writer.add("Gather", to.read_all(node), {{"axis", axis}});
}

std::string resize(OnnxTranslator& to, const Node& node) {
  const op::ResizeT& resize = *node.as<op::ResizeT>();
  const bool cubic = resize.interpolation == op::Interpolation::Cubic;
  const bool by_size = node.input(2) != kNoValue && to.graph[node.input(2)].shape != Shape{0};
  return to.writer.add("Resize",
                       {cubic ? read_unfused(to, node) : to.read(node.input(0)), "",
                        by_size ? "" : to.read(node.input(1)), by_size ? to.read_int64(node.input(2), 1) : ""},
                       {{"mode", spelled(onnx::kInterpolations, resize.interpolation)},
                        {"coordinate_transformation_mode", spelled(onnx::kCoordinates, resize.coordinates)},
                        {"nearest_mode", spelled(onnx::kRoundings, resize.rounding)},
                        {"cubic_coeff_a", resize.cubic_a},
                        flag("exclude_outside", cubic && resize.exclude_outside)});
}

std::string grid_sample(OnnxTranslator& to, const Node& node) {
  const op::GridSampleT& sample = *node.as<op::GridSampleT>();
  to.writer.need_opset_21();  // where its modes have other names than in 18
  return to.writer.add("GridSample", to.read_all(node),
                       {{"mode", spelled(onnx::kInterpolations, sample.interpolation)},
                        {"padding_mode", spelled(onnx::kGridFills, sample.fill)},
                        flag("align_corners", sample.align_corners)});
}

std::string roi_align(OnnxTranslator& to, const Node& node) {
  const op::RoiAlignT& roi = *node.as<op::RoiAlignT>();
  return to.writer.add("RoiAlign", to.read_all(node),
                       {{"output_height", roi.height},
                        {"output_width", roi.width},
                        {"sampling_ratio", roi.samples},
                        {"spatial_scale", roi.scale},
                        {"coordinate_transformation_mode", spelled(onnx::kRoiCoordinates, roi.half_pixel)}});
}

// ONNX's layer multiplies its input by weights of its own, which are the identity here.
Names recurrent(OnnxTranslator& to, const Node& node) {
  OnnxWriter& writer = to.writer;
  const op::RecurrentT& cell = *node.as<op::RecurrentT>();
  const std::optional<Shape>& shape = to.graph[node.input(1)].shape;
  if (!shape || shape->size() != 2 || !is_fixed(*shape)) unsupported("recurrent weights of unknown shape");
  const int64_t gates = (*shape)[0];
  const std::string first_axis = writer.ints({0});
  const auto stacked = [&](const std::string& x) { return x.empty() ? x : writer.add("Unsqueeze", {x, first_axis}); };
  const std::string identity = writer.add("EyeLike", {writer.add("ConstantOfShape", {writer.ints({gates, gates})})});
  std::string bias;
  if (const ValueId given = node.input(5); given != kNoValue) {
    if (to.rank(given) != 1 || !is_fixed(*to.graph[given].shape)) unsupported("a recurrent bias of unknown shape");
    bias = writer.add("Pad", {to.read(given), writer.ints({2 * gates - to.graph[given].shape->front(), 0})});
  }
  Attributes attributes = {{"hidden_size", (*shape)[1]}, {"direction", cell.reverse ? "reverse" : "forward"}};
  if (cell.cell == op::Cell::Gru) attributes.push_back(flag("linear_before_reset", cell.linear_before_reset));
  Names results = writer.add(
      spelled(std::array<std::string_view, 3>{"LSTM", "GRU", "RNN"}, cell.cell),
      {to.read(node.input(0)), stacked(identity), stacked(to.read(node.input(1))), stacked(bias),
       read_cast(to, node.input(4), DType::I32), stacked(to.read(node.input(2))), stacked(to.read(node.input(3)))},
      attributes, cell.cell == op::Cell::Lstm ? 3 : 2);
  for (std::string& result : results) {
    result = writer.add("Squeeze", {result, &result == results.data() ? writer.ints({1}) : first_axis});
  }
  return results;
}

std::string single_result(OnnxTranslator& to, const Node& node) {
  using enum op::Op;
  OnnxWriter& writer = to.writer;
  const auto direct = [&](std::string_view type, const Attributes& attributes = {}) {
    return writer.add(type, to.read_all(node), attributes);
  };
  const auto indexed = [&](const Attributes& attributes = {}) {
    return writer.add(node.type(), with_index_inputs(to, node, 1), attributes);
  };
  switch (node.op.type) {
    case Conv: return translate_onnx_conv(to, node);
    case Identity: return to.read(node.input(0));
    case Activate:
      return translate_onnx_activation(to, *node.as<op::ActivateT>(), to.read(node.input(0)), node.input(1));
    case Unary: {
      const op::UnaryKind kind = node.as<op::UnaryT>()->kind;
      return direct(kind == op::UnaryKind::IsNan ? "IsNaN" : op::EnumNameUnaryKind(kind));
    }
    case Binary: return binary(to, node);
    case Where: return where(to, node);
    case Cast: return read_cast(to, node.input(0), node.as<op::CastT>()->to);
    case MatMul: return matmul(to, node);
    case BatchNorm: return direct("BatchNormalization", {{"epsilon", node.as<op::BatchNormT>()->epsilon}});
    case LayerNorm:
      return direct("LayerNormalization",
                    {{"axis", node.as<op::LayerNormT>()->axis}, {"epsilon", node.as<op::LayerNormT>()->epsilon}});
    case Softmax: return softmax(to, node);
    case Pool: return pool(to, node);
    case Reduce: return reduce(to, node);
    case ArgExtreme: return arg_extreme(to, node);
    case CumSum: return cum_sum(to, node);
    case Reshape: return indexed({flag("allowzero", node.as<op::ReshapeT>()->allow_zero)});
    case Flatten: return direct("Flatten", {{"axis", node.as<op::FlattenT>()->axis}});
    case Squeeze: return writer.add("Squeeze", {to.read(node.input(0)), read_axes(to, node.input(1))});
    case Unsqueeze:
    case Slice:
    case Expand:
    case Tile: return indexed();
    case Transpose: return direct("Transpose", {{"perm", node.as<op::TransposeT>()->perm}});
    case Concat: return direct("Concat", {{"axis", node.as<op::ConcatT>()->axis}});
    case Pad: return pad(to, node);
    case ShapeOf: return direct("Shape");
    case Range:
      return writer.add("Range",
                        {to.read_scalar(node.input(0)), to.read_scalar(node.input(1)), to.read_scalar(node.input(2))});
    case Gather: return gather(to, node);
    case GatherElements: return direct("GatherElements", {{"axis", node.as<op::GatherElementsT>()->axis}});
    case GatherNd:
      return writer.add("GatherND", {to.read(node.input(0)), read_cast(to, node.input(1), DType::I64)},
                        {{"batch_dims", node.as<op::GatherNdT>()->batch_dims}});
    case ScatterElements: return direct("ScatterElements", {{"axis", node.as<op::ScatterElementsT>()->axis}});
    case ScatterNd:
      return writer.add("ScatterND",
                        {to.read(node.input(0)), read_cast(to, node.input(1), DType::I64), to.read(node.input(2))});
    case NonZero: return direct("NonZero");
    case Resize: return resize(to, node);
    case GridSample: return grid_sample(to, node);
    case RoiAlign: return roi_align(to, node);
    case Nms:
      return writer.add("NonMaxSuppression",
                        {to.read(node.input(0)), to.read(node.input(1)), read_cast(to, node.input(2), DType::I64),
                         to.read(node.input(3)), to.read(node.input(4))},
                        {flag("center_point_box", node.as<op::NmsT>()->center_boxes)});
    default: unsupported("");
  }
}

}  // namespace
}  // namespace onnx_export

std::string translate_onnx_activation(OnnxTranslator& to, const op::ActivateT& activate, const std::string& x,
                                      ValueId slope) {
  using enum op::ActivationKind;
  OnnxWriter& writer = to.writer;
  switch (activate.kind) {
    case None: return x;
    case Clip:
      return writer.add("Clip", {x, writer.constant(Tensor::scalar(activate.alpha), "min"),
                                 writer.constant(Tensor::scalar(activate.beta), "max")});
    case LeakyRelu: return writer.add("LeakyRelu", {x}, {{"alpha", activate.alpha}});
    case HardSigmoid: return writer.add("HardSigmoid", {x}, {{"alpha", activate.alpha}, {"beta", activate.beta}});
    case PRelu: return writer.add("PRelu", {x, to.read(slope)});
    default: return writer.add(op::EnumNameActivationKind(activate.kind), {x});
  }
}

OnnxWriter::Names translate_onnx_operator(OnnxTranslator& to, const Node& node) {
  if (const auto* top = node.as<op::TopKT>()) {
    return to.writer.add("TopK", onnx_export::with_index_inputs(to, node, 1),
                         {{"axis", top->axis}, onnx_export::flag("largest", !top->smallest)}, 2);
  }
  if (node.as<op::SplitT>() != nullptr) return onnx_export::split(to, node);
  if (node.as<op::RecurrentT>() != nullptr) return onnx_export::recurrent(to, node);
  if (node.as<op::IfT>() != nullptr) return to.conditional(node);
  return {onnx_export::single_result(to, node)};
}

}  // namespace bitfold
