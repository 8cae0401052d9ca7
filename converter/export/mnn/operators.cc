#include "converter/export/mnn/operators.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "converter/export/mnn/kinds.h"
#include "converter/export/mnn/layers.h"
#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "encoder/idst.h"

namespace bitfold::mnn {
namespace {

using Activation = op::ActivationKind;

class NodeWriter {
 public:
  NodeWriter(NetWriter& net, ValueTensors& tensors, const Graph& graph, const Node& node)
      : net_(net), tensors_(tensors), graph_(graph), node_(node), on_codes_(works_on_codes()) {}

  void write() {
    for (const ValueId id : node_.inputs) {
      const bool is_byte = id != kNoValue && (graph_[id].dtype == DType::U8 || graph_[id].dtype == DType::I8);
      if (is_byte && node_.as<op::CastT>() == nullptr) unsupported("{} inputs", to_string(graph_[id].dtype));
    }
    if (const auto* split = node_.as<op::SplitT>()) return write_split(*split);
    const TensorId result = write_single();
    tensors_.set(node_.outputs[0], result, on_codes_ && node_.as<op::ActivateT>() == nullptr);
  }

 private:
  bool has(size_t index) const { return node_.input(index) != kNoValue; }
  ValueId id(size_t index) const {
    require(has(index), "input {} is missing", index);
    return node_.inputs[index];
  }
  const Value& value(size_t index) const { return graph_[id(index)]; }
  TensorId input(size_t index) {
    return on_codes_ && value(index).quantization ? tensors_.codes(id(index)) : tensors_.real(id(index));
  }
  TensorId plain(size_t index) { return net_.plain(input(index)); }
  Rounding rounding(size_t index = 0) const {
    return on_codes_ && node_.outputs[index] != kNoValue ? rounding_of(graph_[node_.outputs[index]]) : Rounding();
  }

  const Shape& shape(size_t index) const {
    if (!value(index).shape) unsupported("an input of unknown rank");
    return *value(index).shape;
  }
  Tensor known(size_t index, std::string_view what) const {
    if (!value(index).constant) unsupported("computed {}", what);
    return value(index).constant->load();
  }
  Ints known_ints(size_t index, std::string_view what) const {
    return has(index) ? narrowed(known(index, what).to_ints()) : Ints();
  }
  int32_t axis_of(int64_t axis) const {
    return static_cast<int32_t>(axis >= 0 ? axis : resolve_axis(axis, shape(0).size()));
  }

  // Whether the node may touch rounded tensors directly, with no float copy between.
  bool works_on_codes() const {
    const auto is_rounded = [&](ValueId id) {
      return id == kNoValue || graph_[id].dtype != DType::F32 || graph_[id].quantization;
    };
    if (node_.as<op::ConvT>() != nullptr) return runs_in_int8(graph_, node_);
    if (!has(0) || !value(0).quantization || !std::ranges::all_of(node_.inputs, is_rounded) ||
        !std::ranges::all_of(node_.outputs, is_rounded))
      return false;
    switch (node_.op.type) {
      case op::Op::Activate: return node_.as<op::ActivateT>()->kind != Activation::PRelu;
      case op::Op::Binary:
        return node_.as<op::BinaryT>()->kind == op::BinaryKind::Add && value(0).shape &&
               value(0).shape == value(1).shape;
      case op::Op::Pool:
        return node_.as<op::PoolT>()->kind == op::PoolKind::Max &&
               value(0).quantization == graph_[node_.outputs[0]].quantization;
      case op::Op::Concat:
      case op::Op::Split:
      case op::Op::Transpose: return true;
      case op::Op::Reshape:
      case op::Op::Flatten: return value(0).quantization == graph_[node_.outputs[0]].quantization;
      default: return false;
    }
  }

  TensorId write_single() {
    switch (node_.op.type) {
      case op::Op::Conv: return write_conv(net_, graph_, node_, input(0));
      case op::Op::Pool: return write_pool(net_, graph_, node_, input(0));
      case op::Op::Identity: return input(0);
      case op::Op::Activate: return write_activation(*node_.as<op::ActivateT>());
      case op::Op::Unary: return write_unary(node_.as<op::UnaryT>()->kind);
      case op::Op::Binary: return write_binary(node_.as<op::BinaryT>()->kind);
      case op::Op::Where: return write_where();
      case op::Op::Cast: return write_cast(node_.as<op::CastT>()->to);
      case op::Op::MatMul: return write_product(*node_.as<op::MatMulT>());
      case op::Op::BatchNorm: return write_batch_norm(node_.as<op::BatchNormT>()->epsilon);
      case op::Op::LayerNorm: return write_layer_norm(node_.as<op::LayerNormT>()->epsilon);
      case op::Op::Softmax: return write_softmax(*node_.as<op::SoftmaxT>());
      case op::Op::Reduce: return write_reduction(*node_.as<op::ReduceT>());
      case op::Op::ArgExtreme: return write_arg_extreme(*node_.as<op::ArgExtremeT>());
      case op::Op::Reshape: return write_reshape(node_.as<op::ReshapeT>()->allow_zero);
      case op::Op::Flatten: return write_flatten(axis_of(node_.as<op::FlattenT>()->axis));
      case op::Op::Squeeze: return net_.squeeze(input(0), known_ints(1, "axes"));
      case op::Op::Unsqueeze: return net_.unsqueeze(input(0), known_ints(1, "axes"));
      case op::Op::Transpose: return write_transpose(narrowed(node_.as<op::TransposeT>()->perm));
      case op::Op::Concat: return write_concat(node_.as<op::ConcatT>()->axis);
      case op::Op::Slice: return write_slice();
      case op::Op::Expand: return net_.add(Operator::Expand, {plain(0), plain(1)});
      case op::Op::Tile: return net_.add(Operator::Tile, {plain(0), plain(1)});
      case op::Op::Pad: return write_pad(node_.as<op::PadT>()->fill);
      case op::Op::ShapeOf: return net_.shape_of(input(0));
      case op::Op::Range: return net_.add(Operator::Range, {plain(0), plain(1), plain(2)});
      case op::Op::Gather: return write_gather(axis_of(node_.as<op::GatherT>()->axis));
      case op::Op::Resize: return write_resize(*node_.as<op::ResizeT>());
      default: unsupported("");
    }
  }

  TensorId write_activation(const op::ActivateT& activate) {
    switch (activate.kind) {
      case Activation::Relu: return net_.add(Operator::Relu, ReluT{}, {input(0)}, rounding());
      case Activation::LeakyRelu:
        return net_.add(Operator::Relu, ReluT{.slope = activate.alpha}, {input(0)}, rounding());
      case Activation::Clip: return net_.clip(input(0), activate.alpha, activate.beta, rounding());
      case Activation::PRelu: return write_prelu();
      default: break;
    }
    const auto kind = activation_kind(activate);
    return kind ? net_.unary(*kind, input(0), rounding()) : input(0);
  }

  TensorId write_prelu() {
    const std::optional<Constant>& slope = value(1).constant;
    const bool per_channel = slope && slope->shape().size() >= 3 && slope->shape().end()[-3] == slope->size();
    if (per_channel && value(0).shape && shape(0).size() == 4) {
      const PReluT prelu{.count = static_cast<int32_t>(slope->size()), .slopes = slope->load().to_floats()};
      return net_.add(Operator::PRelu, prelu, {net_.in_format(input(0), Format::Packed)});
    }
    const TensorId negative =
        net_.binary(BinaryKind::Mul, net_.binary(BinaryKind::Min, plain(0), net_.scalar(0)), plain(1));
    return net_.binary(BinaryKind::Add, net_.add(Operator::Relu, ReluT{}, {plain(0)}), negative);
  }

  TensorId write_unary(op::UnaryKind kind) {
    const TensorId x = input(0);
    if (kind == op::UnaryKind::Not) return net_.binary(BinaryKind::Sub, net_.constant(Tensor::scalar(1)), x);
    if (kind == op::UnaryKind::IsNan) return net_.binary(BinaryKind::NotEqual, plain(0), plain(0));
    if (value(0).dtype != DType::F32 && kind != op::UnaryKind::Abs && kind != op::UnaryKind::Neg)
      unsupported("integer {}", op::EnumNameUnaryKind(kind));
    if (kind != op::UnaryKind::Softplus) return net_.unary(unary_kind(kind), x);
    const TensorId tail = net_.unary(UnaryKind::Exp, net_.unary(UnaryKind::Neg, net_.unary(UnaryKind::Abs, x)));
    return net_.binary(BinaryKind::Add, net_.add(Operator::Relu, ReluT{}, {x}), net_.unary(UnaryKind::Log1p, tail));
  }

  TensorId write_binary(op::BinaryKind kind) {
    if (kind == op::BinaryKind::Pow && (value(0).dtype != DType::F32 || value(1).dtype != DType::F32))
      unsupported("integer Pow");
    Ints operands{input(0), input(1)};
    const bool packed = net_.format(operands[0]) == Format::Packed &&
                        (net_.format(operands[1]) == Format::Packed || (value(1).constant && shape(1).size() <= 4));
    if (!packed || graph_[node_.outputs[0]].dtype != DType::F32) operands = {plain(0), plain(1)};
    if (kind == op::BinaryKind::Less) std::swap(operands[0], operands[1]);
    return net_.add(Operator::Binary, BinaryT{.kind = binary_kind(kind)}, operands, rounding());
  }

  // MNN's Where does not broadcast, except from one element.
  TensorId write_where() {
    const auto is_scalar = [&](size_t index) { return value(index).shape == Shape{}; };
    Ints operands{plain(0), plain(1), plain(2)};
    const auto expand = [&](size_t index, size_t like) {
      operands[index] = net_.add(Operator::Expand, {operands[index], net_.shape_of(operands[like])});
    };
    for (const size_t index : {1, 2}) {
      if (!is_scalar(index)) expand(0, index);
    }
    for (const size_t index : {1, 2}) {
      if (!is_scalar(index)) expand(index, 0);
    }
    return net_.add(Operator::Where, operands);
  }

  TensorId write_cast(DType to) {
    if (to == DType::Bool)
      return net_.binary(BinaryKind::NotEqual, plain(0), net_.constant(Tensor::zeros(value(0).dtype, {})));
    if (type_of(to) == type_of(value(0).dtype)) return input(0);
    return net_.add(Operator::Cast, CastT{.from = type_of(value(0).dtype), .to = type_of(to)}, {plain(0)});
  }

  TensorId write_product(const op::MatMulT& product) {
    return net_.add(Operator::MatMul, MatMulT{.transpose_a = product.transpose_a, .transpose_b = product.transpose_b},
                    {plain(0), plain(1)});
  }

  TensorId write_batch_norm(float epsilon) {
    std::vector<float> scales = known(1, "parameters").to_floats();
    std::vector<float> shifts = known(2, "parameters").to_floats();
    const std::vector<float> means = known(3, "parameters").to_floats();
    const std::vector<float> variances = known(4, "parameters").to_floats();
    for (size_t c = 0; c < scales.size(); ++c) {
      scales[c] /= std::sqrt(variances.at(c) + epsilon);
      shifts.at(c) -= means.at(c) * scales[c];
    }
    Shape per_channel(std::max<size_t>(shape(0).size(), 2) - 1, 1);
    per_channel[0] = std::ssize(scales);
    const TensorId scaled = net_.binary(BinaryKind::Mul, input(0), net_.constant(Tensor::of(per_channel, scales)));
    return net_.binary(BinaryKind::Add, scaled, net_.constant(Tensor::of(per_channel, shifts)));
  }

  TensorId write_layer_norm(float epsilon) {
    const LayerNormT norm{
        .axes = {-1}, .epsilon = epsilon, .scale = known(1, "scale").to_floats(), .bias = known(2, "bias").to_floats()};
    return net_.add(Operator::LayerNorm, norm, {plain(0)});
  }

  TensorId write_softmax(const op::SoftmaxT& softmax) {
    const Ints axes = narrowed({softmax.axis});
    if (!softmax.log) return net_.add(Operator::Softmax, AxisT{.axis = axes[0]}, {plain(0)});
    const auto reduce = [&](ReduceKind kind, TensorId x) {
      return net_.add(Operator::Reduce, ReduceT{.kind = kind, .axes = axes, .keep_dims = true}, {x});
    };
    const TensorId shifted = net_.binary(BinaryKind::Sub, plain(0), reduce(ReduceKind::Max, plain(0)));
    return net_.binary(BinaryKind::Sub, shifted,
                       net_.unary(UnaryKind::Log, reduce(ReduceKind::Sum, net_.unary(UnaryKind::Exp, shifted))));
  }

  TensorId write_reduction(const op::ReduceT& reduce) {
    using From = op::ReduceKind;
    static const std::map<From, ReduceKind> kinds = {{From::Sum, ReduceKind::Sum},
                                                     {From::Mean, ReduceKind::Mean},
                                                     {From::Max, ReduceKind::Max},
                                                     {From::Min, ReduceKind::Min},
                                                     {From::Prod, ReduceKind::Prod}};
    Ints axes = known_ints(1, "axes");
    if (axes.empty()) {
      axes.resize(shape(0).size());
      std::iota(axes.begin(), axes.end(), 0);
    }
    return net_.add(
        Operator::Reduce,
        ReduceT{.kind = translated(reduce.kind, kinds, "its kind"), .axes = axes, .keep_dims = reduce.keep_dims},
        {plain(0)});
  }

  TensorId write_arg_extreme(const op::ArgExtremeT& extreme) {
    if (extreme.last_index || value(0).dtype != DType::F32) unsupported("the last index, or integer inputs");
    const int32_t axis = axis_of(extreme.axis);
    const TensorId y =
        net_.add(extreme.smallest ? Operator::ArgMin : Operator::ArgMax, ArgMaxT{.count = 1, .axis = axis}, {plain(0)});
    return extreme.keep_dims ? net_.unsqueeze(y, {axis}) : y;
  }

  TensorId write_reshape(bool allow_zero) {
    if (allow_zero && value(1).constant && std::ranges::count(known_ints(1, "shape"), 0) > 0)
      unsupported("empty tensors");
    return net_.reshape(input(0), plain(1));
  }

  TensorId write_flatten(int32_t axis) {
    if (axis <= 1) return net_.reshape(input(0), net_.ints({axis == 0 ? 1 : 0, -1}));
    const TensorId leading = net_.slice(net_.shape_of(input(0)), 0, 0, axis);
    const TensorId rows =
        net_.add(Operator::Reduce, ReduceT{.kind = ReduceKind::Prod, .axes = {0}, .keep_dims = true}, {leading});
    return net_.reshape(input(0), net_.add(Operator::Concat, AxisT{}, {rows, net_.ints({-1})}));
  }

  TensorId write_transpose(Ints perm) {
    if (perm.empty()) {
      perm.resize(shape(0).size());
      std::iota(perm.rbegin(), perm.rend(), 0);
    }
    for (int32_t& axis : perm) axis = static_cast<int32_t>(resolve_axis(axis, perm.size()));
    return net_.add(Operator::Permute, PermuteT{.perm = perm}, {plain(0)}, rounding());
  }

  TensorId write_concat(int64_t axis) {
    Ints parts;
    for (size_t i = 0; i < node_.inputs.size(); ++i) parts.push_back(input(i));
    const bool packed = std::ranges::any_of(parts, [&](TensorId part) { return net_.format(part) == Format::Packed; });
    for (TensorId& part : parts) part = net_.in_format(part, packed ? Format::Packed : Format::Plain);
    return net_.add(Operator::Concat, AxisT{.axis = narrowed({axis})[0]}, parts, rounding());
  }

  void write_split(const op::SplitT& split) {
    SplitT settings{.axis = narrowed({split.axis})[0], .sizes = known_ints(1, "sizes"), .style = SplitStyle::Sizes};
    const int64_t count = std::ssize(node_.outputs);
    const int64_t length = value(0).shape ? shape(0)[resolve_axis(split.axis, shape(0).size())] : kFreeDim;
    if (settings.sizes.empty() && length > 0 && length % count != 0) {
      settings.sizes.assign(node_.outputs.size(), static_cast<int32_t>(ceil_div(length, count)));
      settings.sizes.back() = static_cast<int32_t>(length - (count - 1) * ceil_div(length, count));
    }
    if (count == 1) return tensors_.set(node_.outputs[0], input(0));
    std::vector<Rounding> roundings;
    for (size_t i = 0; i < node_.outputs.size(); ++i)
      roundings.push_back(node_.outputs[i] != kNoValue ? rounding(i) : net_.rounding(input(0)));
    const Ints parts = net_.add_op(Operator::Split, NetWriter::parameters(settings), {input(0)}, roundings);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (node_.outputs[i] != kNoValue) tensors_.set(node_.outputs[i], parts[i], on_codes_);
    }
  }

  TensorId write_slice() {
    Ints operands{plain(0), plain(1), plain(2)};
    if (has(3)) operands.push_back(plain(3));
    if (has(4) && !has(3)) {
      Ints axes(known_ints(4, "steps with no axes").size());
      std::iota(axes.begin(), axes.end(), 0);
      operands.push_back(net_.ints(axes));
    }
    if (has(4)) operands.push_back(plain(4));
    return net_.add(Operator::Slice, SliceT{.style = 1}, operands);
  }

  TensorId write_pad(op::PadFill fill) {
    static const std::map<op::PadFill, PadFill> fills = {{op::PadFill::Constant, PadFill::Constant},
                                                         {op::PadFill::Reflect, PadFill::Reflect},
                                                         {op::PadFill::Edge, PadFill::Edge}};
    Ints pads = known_ints(1, "pads");
    if (const Ints axes = known_ints(3, "axes"); !axes.empty()) {
      const size_t rank = shape(0).size();
      const Ints listed = std::exchange(pads, Ints(2 * rank));
      for (size_t i = 0; i < 2 * axes.size(); ++i)
        pads[i / axes.size() * rank + resolve_axis(axes[i % axes.size()], rank)] = listed.at(i);
    }
    const float filler = has(2) ? known(2, "value").to_floats().at(0) : 0;
    if (pads.empty() || std::ranges::min(pads) < 0 || (filler != 0 && value(0).dtype != DType::F32))
      unsupported("cropping, or an integer value");
    return net_.pad(input(0), pads, translated(fill, fills, "wrapping"), filler);
  }

  // MNN does not count negative indices from the end.
  TensorId write_gather(int32_t axis) {
    TensorId indices = plain(1);
    if (!value(1).constant || std::ranges::any_of(known_ints(1, "indices"), [](int32_t index) { return index < 0; })) {
      const TensorId length = net_.squeeze(net_.slice(net_.shape_of(input(0)), 0, axis, axis + 1), {0});
      const TensorId is_negative = net_.binary(BinaryKind::Greater, net_.constant(Tensor::scalar(0)), indices);
      indices = net_.binary(BinaryKind::Add, indices, net_.binary(BinaryKind::Mul, is_negative, length));
    }
    return net_.add(Operator::Gather, {plain(0), indices, net_.constant(Tensor::scalar(axis))});
  }

  bool resizes_channels(bool by_scales) const {
    if (by_scales) {
      const std::vector<float> scales = known(1, "scales").to_floats();
      return scales.size() != 4 || scales[0] != 1 || scales[1] != 1;
    }
    const std::optional<Shape>& result = graph_[node_.outputs[0]].shape;
    const auto may_agree = [](int64_t a, int64_t b) { return a < 0 || b < 0 || a == b; };
    return !result || result->size() != 4 ||
           !std::equal(result->begin(), result->begin() + 2, shape(0).begin(), may_agree);
  }

  TensorId write_resize(const op::ResizeT& resize) {
    using From = op::Coordinates;
    static const std::map<From, Coordinates> coordinates = {{From::HalfPixel, Coordinates::HalfPixel},
                                                            {From::PytorchHalfPixel, Coordinates::PytorchHalfPixel},
                                                            {From::AlignCorners, Coordinates::AlignCorners},
                                                            {From::Asymmetric, Coordinates::Asymmetric}};
    static const std::map<op::NearestRounding, Sampling> nearest = {{op::NearestRounding::Floor, Sampling::Floor},
                                                                    {op::NearestRounding::HalfDown, Sampling::Nearest}};
    if (resize.interpolation == op::Interpolation::Cubic) unsupported("cubic interpolation");
    const bool by_scales = !has(2) || (value(2).constant && value(2).constant->size() == 0);
    if (shape(0).size() != 4 || resizes_channels(by_scales)) unsupported("axes other than height and width");
    const auto is_fraction = [](float scale) { return scale != std::floor(scale); };
    if (by_scales && resize.coordinates == From::AlignCorners &&
        std::ranges::any_of(known(1, "scales").to_floats(), is_fraction)) {
      unsupported("aligned corners with fractional scales");
    }
    const bool linear = resize.interpolation == op::Interpolation::Linear;
    const ResizeT settings{.sampling = linear ? Sampling::Linear : translated(resize.rounding, nearest, "rounding up"),
                           .coordinates = translated(resize.coordinates, coordinates, "its coordinates")};
    // Given scales, MNN ignores aligned corners.
    TensorId extent = plain(by_scales ? 1 : 2);
    if (by_scales && resize.coordinates == From::AlignCorners)
      extent = net_.binary(BinaryKind::Mul, net_.shape_of(input(0)), net_.ints(known_ints(1, "scales")));
    return net_.add(Operator::Resize, settings, {net_.in_format(input(0), Format::Packed), extent});
  }

  NetWriter& net_;
  ValueTensors& tensors_;
  const Graph& graph_;
  const Node& node_;
  bool on_codes_;
};

}  // namespace

bool is_native(const Graph& graph, const Node& node) {
  if (const auto* conv = node.as<op::ConvT>()) {
    const bool clips = conv->activation == Activation::None || conv->activation == Activation::Relu ||
                       conv->activation == Activation::Clip;
    return clips && node.input(kConvResidual) == kNoValue && conv->post_scale == 1 && conv->post_shift == 0;
  }
  if (const auto* norm = node.as<op::LayerNormT>()) {
    const auto is_row = [&](ValueId id) {
      return id != kNoValue && graph[id].constant && graph[id].shape->size() == 1 && graph[id].constant->size() > 1;
    };
    return norm->axis == -1 && !norm->rms && is_row(node.input(1)) && is_row(node.input(2));
  }
  const auto* activate = node.as<op::ActivateT>();
  return activate != nullptr && activation_kind(*activate).has_value();
}

TensorId ValueTensors::stored(ValueId id) {
  std::optional<TensorId>& tensor = entries_[id].tensor;
  const Value& value = graph_[id];
  // A value that is neither written nor constant follows a node that was refused.
  if (!tensor && (net_.is_dry_run() || !value.is_constant())) tensor = net_.scalar(0);
  if (!tensor) tensor = net_.constant(unpacked_weights(value).load());
  return *tensor;
}

TensorId ValueTensors::real(ValueId id) {
  const TensorId tensor = net_.rounded(stored(id), std::nullopt);
  const Rounding grid = rounding_of(graph_[id]);
  if (!grid || entries_[id].saturated) return tensor;
  // A model may count on rounding to clip, in place of a Relu.
  set(id, net_.clip(tensor, (grid->low - grid->zero) * grid->scale, (grid->high - grid->zero) * grid->scale), true);
  return stored(id);
}

TensorId ValueTensors::codes(ValueId id) { return net_.rounded(stored(id), rounding_of(graph_[id])); }

void write_node(NetWriter& net, ValueTensors& tensors, const Graph& graph, const Node& node) {
  NodeWriter(net, tensors, graph, node).write();
}

}  // namespace bitfold::mnn
