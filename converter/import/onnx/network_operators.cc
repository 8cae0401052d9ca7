// Convolution, pooling, normalization and resampling.
#include <algorithm>
#include <numeric>

#include "converter/import/compose.h"
#include "converter/import/onnx/layer.h"

namespace bitfold {
namespace onnx_network {
namespace {

using Binary = op::BinaryKind;
using Ints = Builder::Ints;
using Reduce = op::ReduceKind;
using Unary = op::UnaryKind;

template <class Window>
void read_window(OnnxLayer& layer, Window& window) {
  window.strides = layer.ints("strides");
  window.dilations = layer.ints("dilations");
  window.pad_mode = layer.choice<op::PadMode>("auto_pad", onnx::kPadModes);
  window.pads = layer.ints("pads");
  if (window.pad_mode != op::PadMode::Explicit) window.pads.clear();
}

size_t spatial_rank(OnnxLayer& layer) {
  const size_t listed = layer.ints("kernel_shape").size();
  const size_t rank = listed > 0 ? listed + 2 : layer.known_rank(layer.input(1));
  require(rank > 2 && rank < 8, "its weights have rank {}; from 3 to 7 are accepted", rank);
  return rank - 2;
}

ValueId conv(OnnxLayer& layer) {
  return onnx_convolve(layer, onnx_conv_attributes(layer), layer.input(0), layer.input(1), layer.optional(2));
}

// The padding follows from the input's size, so the whole result is computed and then trimmed or extended.
ValueId conv_transpose_to_size(OnnxLayer& layer, op::ConvT conv, Ints size) {
  Builder& build = layer.build;
  const size_t spatial = spatial_rank(layer);
  require(size.size() >= spatial, "output_shape has {} entries for {} axes", size.size(), spatial);
  size.erase(size.begin(), size.end() - static_cast<ptrdiff_t>(spatial));
  const bool odd_cell_last = std::exchange(conv.pad_mode, op::PadMode::Explicit) == op::PadMode::SameUpper;
  conv.pads.clear();
  const ValueId whole = onnx_convolve(layer, conv, layer.input(0), layer.input(1), kNoValue);
  const ValueId growth = build.minus(build.ints(size), build.dims(whole, 2, Builder::kEnd));
  const ValueId trimmed = build.binary(Binary::Min, growth, build.integer(0));
  const ValueId half = build.divide(trimmed, build.integer(2));
  const ValueId start = odd_cell_last ? half : build.minus(trimmed, half);
  const ValueId none = build.ints({0, 0});
  const ValueId y = build.add(op::PadT{}, {whole, build.concat({none, start, none, build.minus(growth, start)}, 0)});
  if (layer.optional(2) == kNoValue) return y;
  return build.plus(y, along_channels(build, layer.input(2), std::ssize(size) + 2));
}

ValueId conv_transpose(OnnxLayer& layer) {
  op::ConvT conv = onnx_conv_attributes(layer);
  conv.form = op::ConvForm::Transposed;
  conv.output_padding = layer.ints("output_padding");
  if (Ints size = layer.ints("output_shape"); !size.empty()) return conv_transpose_to_size(layer, conv, size);
  return onnx_convolve(layer, conv, layer.input(0), layer.input(1), layer.optional(2));
}

op::PoolT pool_window(OnnxLayer& layer, op::PoolKind kind) {
  op::PoolT pool{.kind = kind, .kernel = layer.ints("kernel_shape"), .ceil_mode = layer.flag("ceil_mode")};
  read_window(layer, pool);
  return pool;
}

ValueId max_pool(OnnxLayer& layer) {
  layer.ignore({"storage_order"});  // it orders the indices, which are not supported
  return layer.build.add(pool_window(layer, op::PoolKind::Max), {layer.input()});
}

ValueId average_pool(OnnxLayer& layer) {
  op::PoolT pool = pool_window(layer, op::PoolKind::Average);
  pool.count_padding = layer.flag("count_include_pad");
  return layer.build.add(pool, {layer.input()});
}

template <op::PoolKind kKind>
ValueId global_pool(OnnxLayer& layer) {
  return layer.build.add(op::PoolT{.kind = kKind, .extent = op::PoolExtent::Global}, {layer.input()});
}

ValueId raised(Builder& build, ValueId x, float exponent) {
  return build.binary(Binary::Pow, x, build.scalar(exponent));
}

ValueId lp_pool(OnnxLayer& layer) {
  Builder& build = layer.build;
  op::PoolT pool = pool_window(layer, op::PoolKind::Average);
  if (pool.ceil_mode) unsupported("ceil_mode = 1");
  pool.count_padding = true;
  const auto p = static_cast<float>(layer.integer("p", 2));
  const auto cells = static_cast<float>(element_count(pool.kernel));
  const ValueId mean = build.add(pool, {raised(build, build.unary(Unary::Abs, layer.input()), p)});
  return raised(build, build.affine(mean, cells), 1 / p);
}

ValueId local_response_norm(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId x = layer.input();
  const int64_t size = layer.integer("size");
  require(size > 0, "size is {}; it must be positive", size);
  const op::PoolT across_channels{.kind = op::PoolKind::Average,
                                  .kernel = {size, 1},
                                  .pads = {(size - 1) / 2, 0, size / 2, 0},
                                  .count_padding = true};
  const ValueId squares = build.unsqueeze(build.reshape_to(build.times(x, x), {0, 0, -1}), {1});
  const ValueId mean = build.add(across_channels, {squares});
  const ValueId base = build.affine(mean, layer.real("alpha", 1e-4F), layer.real("bias", 1));
  const ValueId factor = raised(build, base, -layer.real("beta", 0.75F));
  return build.times(x, build.reshape(factor, build.shape_of(x)));
}

ValueId batch_norm(OnnxLayer& layer) {
  layer.ignore({"momentum", "is_test"});
  layer.only("spatial", 1);
  layer.only("training_mode", 0);
  return layer.build.add(op::BatchNormT{.epsilon = layer.real("epsilon", 1e-5F)},
                         {layer.input(0), layer.input(1), layer.input(2), layer.input(3), layer.input(4)});
}

// With 0 groups, each channel is one. Scale and bias have an entry per channel, or else per group.
ValueId normalize_groups(OnnxLayer& layer, int64_t groups, bool affine_per_channel) {
  Builder& build = layer.build;
  const ValueId x = layer.input();
  ValueId y =
      build.add(op::LayerNormT{.epsilon = layer.real("epsilon", 1e-5F)}, {build.reshape_to(x, {0, groups, -1})});
  if (groups != 0 && affine_per_channel) y = build.reshape(y, build.concat({build.dims(x, 0, 2), build.ints({-1})}, 0));
  y = build.times(y, build.unsqueeze(layer.input(1), {1}));
  y = build.plus(y, build.unsqueeze(layer.input(2), {1}));
  return build.reshape(y, build.shape_of(x));
}

ValueId instance_norm(OnnxLayer& layer) { return normalize_groups(layer, 0, true); }

ValueId group_norm(OnnxLayer& layer) {
  layer.ignore({"stash_type"});
  const int64_t groups = layer.integer("num_groups");
  require(groups > 0, "num_groups is {}; it must be positive", groups);
  return normalize_groups(layer, groups, layer.opset >= 21);
}

op::LayerNormT layer_norm_attributes(OnnxLayer& layer, bool rms) {
  layer.ignore({"stash_type"});
  return {.axis = layer.integer("axis", -1), .epsilon = layer.real("epsilon", 1e-5F), .rms = rms};
}

ValueId mean_square(Builder& build, ValueId x, const Ints& axes) {
  return build.reduce(Reduce::Mean, build.times(x, x), axes, true);
}

ValueId layer_norm(OnnxLayer& layer) {
  Builder& build = layer.build;
  const op::LayerNormT norm = layer_norm_attributes(layer, false);
  const ValueId x = layer.input();
  if (layer.wants(1) || layer.wants(2)) {
    const size_t rank = layer.known_rank(x);
    Ints axes(rank - resolve_axis(norm.axis, rank));
    std::iota(axes.begin(), axes.end(), -std::ssize(axes));
    const ValueId mean = build.reduce(Reduce::Mean, x, axes, true);
    const ValueId variance = build.affine(mean_square(build, build.minus(x, mean), axes), 1, norm.epsilon);
    layer.set_output(1, mean);
    layer.set_output(2, build.unary(Unary::Reciprocal, build.unary(Unary::Sqrt, variance)));
  }
  return build.add(norm, {x, layer.input(1), layer.optional(2)});
}

ValueId rms_norm(OnnxLayer& layer) {
  return layer.build.add(layer_norm_attributes(layer, true), {layer.input(0), layer.input(1)});
}

template <bool kRms>
ValueId skip_layer_norm(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId bias = layer.optional(kRms ? 3 : 4);
  const ValueId sum = build.plus(bias != kNoValue ? build.plus(layer.input(), bias) : layer.input(), layer.input(1));
  layer.set_output(3, sum);
  return build.add(op::LayerNormT{.epsilon = layer.real("epsilon", 1e-12F), .rms = kRms},
                   {sum, layer.input(2), kRms ? kNoValue : layer.optional(3)});
}

ValueId mean_variance_norm(OnnxLayer& layer) {
  Builder& build = layer.build;
  const Ints axes = layer.has("axes") ? layer.ints("axes") : Ints{0, 2, 3};
  const ValueId centred = build.minus(layer.input(), build.reduce(Reduce::Mean, layer.input(), axes, true));
  return build.divide(centred, build.affine(build.unary(Unary::Sqrt, mean_square(build, centred, axes)), 1, 1e-9F));
}

ValueId lp_norm(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId x = layer.input();
  const int64_t p = layer.integer("p", 2);
  require(p == 1 || p == 2, "p is {}; it must be 1 or 2", p);
  const ValueId terms = p == 1 ? build.unary(Unary::Abs, x) : build.times(x, x);
  const ValueId sum = build.reduce(Reduce::Sum, terms, {layer.integer("axis", -1)}, true);
  const ValueId norm = p == 1 ? sum : build.unary(Unary::Sqrt, sum);
  return build.divide(x, build.binary(Binary::Max, norm, build.scalar(std::numeric_limits<float>::min())));
}

// Upsample, and Resize in opset 10.
ValueId early_resize(OnnxLayer& layer) {
  Builder& build = layer.build;
  op::ResizeT resize{.coordinates = op::Coordinates::Asymmetric, .rounding = op::NearestRounding::Floor};
  resize.interpolation = layer.text("mode") == "bilinear"
                             ? op::Interpolation::Linear
                             : layer.choice<op::Interpolation>("mode", std::span(onnx::kInterpolations).first(2));
  const ValueId scales = layer.has("scales") ? build.floats(layer.reals("scales")) : layer.input(1);
  // ONNX Runtime rounds up along axes that shrink.
  if (const Tensor fixed = build.constant_of(scales); fixed && resize.interpolation == op::Interpolation::Nearest) {
    const std::vector<float> factors = fixed.to_floats();
    if (std::ranges::any_of(factors, [](float factor) { return factor < 1; })) {
      if (std::ranges::max(factors) > 1) unsupported("shrinking one axis while enlarging another, in opset 10");
      resize.rounding = op::NearestRounding::Ceil;
    }
  }
  return build.add(resize, {layer.input(), scales});
}

op::ResizeT resize_attributes(OnnxLayer& layer) {
  layer.ignore({"extrapolation_value"});  // it serves tf_crop_and_resize, which is not supported
  layer.only("antialias", 0);
  layer.only("keep_aspect_ratio_policy", "stretch");
  op::ResizeT resize{.interpolation = layer.choice<op::Interpolation>("mode", onnx::kInterpolations),
                     .rounding = layer.choice<op::NearestRounding>("nearest_mode", onnx::kRoundings),
                     .cubic_a = layer.real("cubic_coeff_a", -0.75F),
                     .exclude_outside = layer.flag("exclude_outside")};
  if (layer.text("coordinate_transformation_mode") == "tf_half_pixel_for_nn" &&
      resize.interpolation == op::Interpolation::Nearest && resize.rounding == op::NearestRounding::Floor) {
    resize.rounding = op::NearestRounding::HalfUp;  // the same cells, from coordinates that are half a cell lower
  } else {
    resize.coordinates = layer.choice<op::Coordinates>("coordinate_transformation_mode", onnx::kCoordinates);
  }
  return resize;
}

ValueId resize(OnnxLayer& layer) {
  if (layer.opset < 11) return early_resize(layer);
  Builder& build = layer.build;
  const bool by_size = layer.optional(3) != kNoValue && build.graph[layer.input(3)].shape != Shape{0};
  ValueId amounts = layer.input(by_size ? 3 : 2);
  if (layer.has("axes")) {
    ValueId unchanged = build.shape_of(layer.input());
    if (!by_size) unchanged = build.expand(build.scalar(1), build.shape_of(unchanged));
    amounts = build.add(op::ScatterElementsT{}, {unchanged, build.ints(layer.ints("axes")), amounts});
  }
  return build.add(resize_attributes(layer),
                   {layer.input(), by_size ? kNoValue : amounts, by_size ? amounts : kNoValue});
}

ValueId grid_sample(OnnxLayer& layer) {
  const auto& modes = layer.opset < 20 ? onnx::kOldGridInterpolations : onnx::kInterpolations;
  return layer.build.add(op::GridSampleT{.interpolation = layer.choice("mode", modes, op::Interpolation::Linear),
                                         .fill = layer.choice<op::PadFill>("padding_mode", onnx::kGridFills),
                                         .align_corners = layer.flag("align_corners")},
                         {layer.input(0), layer.input(1)});
}

ValueId roi_align(OnnxLayer& layer) {
  layer.only("mode", "avg");
  const op::RoiAlignT roi{
      .height = layer.integer("output_height", 1),
      .width = layer.integer("output_width", 1),
      .samples = layer.integer("sampling_ratio", 0),
      .scale = layer.real("spatial_scale", 1),
      .half_pixel = layer.choice("coordinate_transformation_mode", onnx::kRoiCoordinates, layer.opset >= 16)};
  return layer.build.add(roi, {layer.input(0), layer.input(1), layer.input(2)});
}

ValueId non_max_suppression(OnnxLayer& layer) {
  return layer.build.add(op::NmsT{.center_boxes = layer.flag("center_point_box")},
                         {layer.input(0), layer.input(1), layer.optional(2), layer.optional(3), layer.optional(4)});
}

constexpr OnnxOperator kRows[] = {
    {"AveragePool", average_pool},
    {"BatchNormalization", batch_norm},
    {"Conv", conv},
    {"ConvTranspose", conv_transpose},
    {"GlobalAveragePool", global_pool<op::PoolKind::Average>},
    {"GlobalMaxPool", global_pool<op::PoolKind::Max>},
    {"GridSample", grid_sample},
    {"GroupNormalization", group_norm},
    {"InstanceNormalization", instance_norm},
    {"LRN", local_response_norm},
    {"LayerNormalization", layer_norm},
    {"LpNormalization", lp_norm},
    {"LpPool", lp_pool},
    {"MaxPool", max_pool},
    {"MeanVarianceNormalization", mean_variance_norm},
    {"NonMaxSuppression", non_max_suppression},
    {"RMSNormalization", rms_norm},
    {"Resize", resize},
    {"RoiAlign", roi_align},
    {"SimplifiedLayerNormalization", rms_norm},
    {"Upsample", early_resize},
    {"com.microsoft.SkipLayerNormalization", skip_layer_norm<false>},
    {"com.microsoft.SkipSimplifiedLayerNormalization", skip_layer_norm<true>},
};

// Whether the layer can work on its input's codes as they are.
op::Arithmetic arithmetic_for(const Value& input) {
  return input.quantization && !input.quantization->per_channel() ? op::Arithmetic::Static : op::Arithmetic::Float;
}

}  // namespace
}  // namespace onnx_network

std::span<const OnnxOperator> onnx_network_operators() { return onnx_network::kRows; }

op::ConvT onnx_conv_attributes(OnnxLayer& layer) {
  layer.ignore({"kernel_shape"});  // the weights' shape says the same
  op::ConvT conv{.groups = layer.integer("group", 1)};
  require(conv.groups > 0, "group is {}; it must be positive", conv.groups);
  onnx_network::read_window(layer, conv);
  return conv;
}

ValueId onnx_convolve(OnnxLayer& layer, op::ConvT conv, ValueId x, ValueId weights, ValueId bias) {
  const bool transposed = conv.form == op::ConvForm::Transposed;
  const ValueId packed = onnx_packed_weights(layer, weights, transposed ? 1 : 0, transposed ? conv.groups : 0);
  if (packed != kNoValue) {
    conv.arithmetic = onnx_network::arithmetic_for(layer.build.graph[x]);
    weights = packed;
  } else if (transposed) {
    weights = layer.build.transposed_conv_weights(weights, conv.groups, onnx_network::spatial_rank(layer));
  }
  return layer.build.add(std::move(conv), {x, weights, bias});
}

ValueId onnx_multiply(OnnxLayer& layer, ValueId a, ValueId b, bool transpose_a, bool transpose_b) {
  const bool is_dense = !transpose_a && layer.rank(b) == 2;
  const ValueId packed = is_dense ? onnx_packed_weights(layer, b, transpose_b ? 0 : 1) : kNoValue;
  if (packed == kNoValue) return layer.build.matmul(a, b, transpose_a, transpose_b);
  return layer.build.add(
      op::ConvT{.form = op::ConvForm::Dense, .arithmetic = onnx_network::arithmetic_for(layer.build.graph[a])},
      {a, packed});
}

}  // namespace bitfold
