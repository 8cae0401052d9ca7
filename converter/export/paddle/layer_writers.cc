// Layers with weights or windows, and the quantize_linear form.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "converter/export/paddle/node_writer.h"
#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "converter/import/paddle/program.h"
#include "encoder/idst.h"

namespace bitfold::paddle {
namespace {

using Ints = Builder::Ints;
using namespace std::string_literals;

// Paddle's scales are the magnitude that this code stands for.
constexpr float kThresholdCode = 127;

// Paddle-Lite deletes the scales that it has read, so each use gets its own.
SlotList linear_operands(ProgramWriter& program, std::vector<float> steps) {
  for (float& step : steps) step *= kThresholdCode;
  return {{"Scale", {program.parameter(Constant(Tensor::of(steps)), "scale")}},
          {"ZeroPoint", {program.parameter(Constant(Tensor::zeros(DType::I32, {std::ssize(steps)})), "zero_point")}},
          {"X", {}}};
}

void add_linear(ProgramWriter& program, std::string_view type, SlotList operands, const Var& x, const Var& y,
                int64_t axis) {
  operands.back().second = {x};
  program.add(type, operands, {{"Y", {y}}},
              {{"bit_length", int64_t{8}}, {"quant_axis", axis}, {"round_type", int64_t{0}}, {"is_test", true}});
}

Constant weight_codes(const std::shared_ptr<const PackedWeights>& packed) {
  return {DType::I8, packed->shape, [packed] { return unpacked_codes(*packed); }};
}

// Whether the weights can be written as integers. If not, they are written as the floats that they stand for.
bool keeps_codes(const NodeWriter& w, const op::ConvT& conv) {
  const PackedWeights* packed = w.value(kConvWeights).packed.get();
  if (packed == nullptr || !packed->symmetric() || packed->blocks() > 1) return false;
  if (conv.form == op::ConvForm::Transposed && conv.groups > 1) return false;
  // Paddle-Lite refuses integer weights on a float layer of an int8 model.
  if (w.model_is_static && conv.arithmetic != op::Arithmetic::Static) return false;
  // Paddle's oneDNN passes find the scales' axis by its length, and take the wrong one of two that are equal.
  return conv.form == op::ConvForm::Forward || packed->rows() != packed->channels();
}

// In Paddle's layout: inputs first for dense and transposed layers, and with a size of 1 for each spatial axis lacking.
Var layer_weights(const NodeWriter& w, const op::ConvT& conv) {
  const Value& value = w.value(kConvWeights);
  if (!value.is_constant()) {
    if (conv.form != op::ConvForm::Forward || value.shape->size() == 3) unsupported("computed weights");
    return w.in(kConvWeights);
  }
  const bool as_codes = keeps_codes(w, conv);
  const Constant stored = as_codes ? weight_codes(value.packed) : unpacked_weights(value);
  const bool inputs_first = conv.form != op::ConvForm::Forward;
  const Constant ordered = inputs_first ? swap_conv_channels(stored, conv.groups) : stored;
  Shape shape = ordered.shape();
  if (conv.form != op::ConvForm::Dense && shape.size() < 4) shape.insert(shape.begin() + 2, 4 - shape.size(), 1);
  const Var weights =
      w.program.parameter(ordered.then(ordered.dtype(), shape, [shape](const Tensor& t) { return t.reshaped(shape); }));
  if (!as_codes) return weights;
  Var real = w.program.temporary(DType::F32, shape);
  add_linear(w.program, "dequantize_linear", linear_operands(w.program, value.packed->scales), weights, real,
             inputs_first ? 1 : 0);
  return real;
}

Ints with_unit_height(Ints values, int64_t neutral) {
  if (values.size() == 1) values.insert(values.begin(), neutral);
  return values;
}

// Paddle pairs each axis's start with its end.
template <class Window>
AttributeList window_attributes(const Window& window) {
  const size_t rank = window.strides.size();
  const bool is_same = window.pad_mode != op::PadMode::Explicit;
  if (rank == 0 || rank > 3) unsupported("{} spatial axes", rank);
  if (is_same && (window.pad_mode != op::PadMode::SameUpper || std::ranges::max(window.dilations) > 1)) {
    unsupported("this SAME padding on a free size; fix the size with --input-shape");
  }
  Ints starts(rank), pairs(rank == 1 ? 2 : 0);
  for (size_t axis = 0; axis < rank && !is_same; ++axis) {
    starts[axis] = window.pads[axis];
    pairs.insert(pairs.end(), {window.pads[axis], window.pads[rank + axis]});
  }
  const bool is_symmetric = is_same || std::equal(starts.begin(), starts.end(), window.pads.end() - std::ssize(starts));
  return {{"strides", with_unit_height(window.strides, 1)},
          {"paddings", is_symmetric ? with_unit_height(starts, 0) : pairs},
          {"padding_algorithm", is_same ? "SAME"s : "EXPLICIT"s},
          {"data_format", rank == 3 ? "NCDHW"s : "NCHW"s}};
}

void add_convolution_op(const NodeWriter& w, const op::ConvT& conv, const Var& x, const Var& y) {
  AttributeList attributes = window_attributes(conv);
  attributes.insert(attributes.end(), {{"dilations", with_unit_height(conv.dilations, 1)}, {"groups", conv.groups}});
  const Var weights = layer_weights(w, conv);
  std::string type = "conv2d";
  if (conv.form == op::ConvForm::Transposed) {
    type += "_transpose";
    const bool is_padded = std::ranges::any_of(conv.output_padding, [](int64_t pad) { return pad != 0; });
    attributes.insert(
        attributes.end(),
        {{"output_padding", is_padded ? with_unit_height(conv.output_padding, 0) : Ints()}, {"output_size", Ints()}});
  } else if (conv.groups > 1 && weights.shape[1] == 1 && weights.shape[0] == conv.groups) {
    type = "depthwise_conv2d";
  }
  w.program.add(type, {{"Input", {x}}, {"Filter", {weights}}}, {{"Output", {y}}}, attributes);
}

// Paddle fuses a product and its bias into an `fc`. Its oneDNN passes then measure each output's weights along the
// wrong axis, and clip those that exceed the result. They treat a 1x1 convolution rightly.
void write_dense_as_convolution(const NodeWriter& w) {
  ProgramWriter& program = w.program;
  const size_t rank = w.out().shape.size();
  const auto transposed = [&](const Var& x, const Ints& order, std::optional<Var> y = {}) {
    Shape shape;
    for (const int64_t axis : order) shape.push_back(x.shape[static_cast<size_t>(axis)]);
    return program.apply("transpose2", x, y ? *y : program.temporary(x.dtype, shape), {{"axis", order}});
  };
  // The features move to axis 1, and axes of size 1 are added after the rest.
  Ints features_first(rank);
  std::iota(features_first.begin(), features_first.end(), 0);
  Ints features_last = features_first;
  std::rotate(features_first.begin() + 1, features_first.end() - 1, features_first.end());
  std::rotate(features_last.begin() + 1, features_last.begin() + 2, features_last.end());
  Var x = rank > 2 ? transposed(w.in(kConvData), features_first) : w.in(kConvData);
  Shape shape = x.shape;
  Ints added;
  for (; x.shape.size() < 4; x = w.unsqueezed(x, x.shape.size())) added.push_back(std::ssize(x.shape));
  if (const std::optional<Quantization>& rounding = w.value(kConvData).quantization) {
    const Var moved = std::exchange(x, program.temporary(x.dtype, x.shape));
    write_rounding(program, moved, x, *rounding);
  }

  shape[1] = x.shape[1] = w.value(kConvWeights).shape->front();
  Var y = program.temporary(x.dtype, x.shape);
  op::ConvT pointwise{.strides = {1, 1}, .dilations = {1, 1}, .pads = {0, 0, 0, 0}};
  pointwise.arithmetic = op::Arithmetic::Static;
  add_convolution_op(w, pointwise, x, y);
  if (w.has(kConvBias)) y = w.binary("elementwise_add", y, w.in(kConvBias), program.temporary(y.dtype, y.shape), 1);
  if (rank < 4)
    y = program.apply("squeeze2", y, rank == 2 ? w.out() : program.temporary(y.dtype, shape), {{"axes", added}});
  if (rank > 2) transposed(y, features_last, w.out());
}

// Paddle's ceil mode keeps a last window that starts in the padding; ours drops it.
bool paddle_ceil_mode(const NodeWriter& w, const op::PoolT& pool) {
  if (!pool.ceil_mode || pool.pad_mode != op::PadMode::Explicit) return false;
  const size_t rank = pool.kernel.size();
  for (const bool ceil : {true, false}) {
    bool agrees = true;
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t size = w.in(0).shape[axis + 2];
      const int64_t stride = pool.strides[axis];
      const int64_t span =
          size + pool.pads[axis] + pool.pads[rank + axis] - pool.kernel[axis] + (ceil ? stride - 1 : 0);
      agrees &= size == kFreeDim ? ceil && pool.kernel[axis] >= stride + pool.pads[rank + axis]
                                 : span / stride + 1 == w.out().shape[axis + 2];
    }
    if (agrees) return ceil;
  }
  unsupported("a ceil mode that drops the last window");
}

AttributeList resize_extent(const NodeWriter& w, SlotList& inputs) {
  const Shape& from = inputs[0].second[0].shape;
  const Shape& to = w.out().shape;
  if (from.size() != 4 || from[0] != to[0] || from[1] != to[1]) unsupported("other axes than height and width");
  AttributeList extent{{"out_d", int64_t{-1}}, {"out_h", to[2]}, {"out_w", to[3]}, {"scale", std::vector<float>()}};
  if (w.has(1)) {
    const std::vector<float> factors = w.known(1).to_floats();
    extent[1].second = extent[2].second = int64_t{-1};
    extent[3].second = std::vector<float>{factors[2], factors[3]};
  } else if (to[2] == kFreeDim || to[3] == kFreeDim) {
    const Var sizes = w.program.temporary(DType::I32, {2});
    w.program.add("slice", {{"Input", {w.cast(w.in(2), DType::I32)}}}, {{"Out", {sizes}}},
                  {{"axes", Ints{0}},
                   {"starts", Ints{2}},
                   {"ends", Ints{4}},
                   {"infer_flags", Ints{1}},
                   {"decrease_axis", Ints()}});
    inputs.push_back({"OutSize", {sizes}});
  }
  return extent;
}

// With whole factors, rounding a half-pixel position picks the cell that flooring a plain one does.
bool floors_plain_positions(const NodeWriter& w, const op::ResizeT& resize) {
  if (resize.coordinates == op::Coordinates::Asymmetric) return resize.rounding == op::NearestRounding::Floor;
  if (resize.rounding >= op::NearestRounding::Floor) return false;
  if (w.has(1))
    return std::ranges::all_of(w.known(1).to_floats(), [](float factor) { return factor == std::floor(factor); });
  const Shape from = w.in(0).shape;
  return from[2] > 0 && from[3] > 0 && w.out().shape[2] % from[2] == 0 && w.out().shape[3] % from[3] == 0;
}

}  // namespace

void write_rounding(ProgramWriter& program, const Var& x, const Var& rounded, const Quantization& quantization) {
  if (quantization.per_channel() || quantization.zero_point() != 128) {
    unsupported("an output rounded for another runtime; quantize the float model straight to .pdmodel");
  }
  const SlotList operands = linear_operands(program, quantization.scales);
  const Var codes = program.temporary(DType::F32, x.shape);
  add_linear(program, "quantize_linear", operands, x, codes, -1);
  add_linear(program, "dequantize_linear", operands, codes, rounded, -1);
}

// The bias is an operation of its own: Paddle-Lite leaves a convolution that has one as an input in float.
void write_conv(const NodeWriter& w, const op::ConvT& conv) {
  if (conv.arithmetic == op::Arithmetic::Hybrid) unsupported("hybrid arithmetic");
  const size_t rank = w.out().shape.size();
  if (conv.form == op::ConvForm::Dense && conv.arithmetic == op::Arithmetic::Static && rank >= 2 && rank <= 4) {
    return write_dense_as_convolution(w);
  }
  NodeWriter product = w;
  if (w.has(kConvBias)) product.outputs = {w.like_output()};
  const Var x = w.in(kConvData);
  if (conv.form == op::ConvForm::Dense) {
    w.program.add("matmul_v2", {{"X", {x}}, {"Y", {layer_weights(w, conv)}}}, {{"Out", {product.out()}}},
                  {{"trans_x", false}, {"trans_y", false}});
  } else if (x.shape.size() == 3) {
    product.with_extra_axis(x, 2, [&](const Var& image, const Var& y) {
      const std::optional<Quantization>& rounding = w.value(kConvData).quantization;
      const Var input = rounding ? w.program.temporary(image.dtype, image.shape) : image;
      if (rounding) write_rounding(w.program, image, input, *rounding);
      add_convolution_op(w, conv, input, y);
    });
  } else {
    add_convolution_op(w, conv, x, product.out());
  }
  if (!w.has(kConvBias)) return;
  const int64_t axis = conv.form == op::ConvForm::Dense ? std::ssize(x.shape) - 1 : 1;
  w.binary("elementwise_add", product.out(), w.in(kConvBias), w.out(), axis);
}

void write_pool(const NodeWriter& w, const op::PoolT& pool) {
  op::PoolT window = pool;
  const size_t rank = w.out().shape.size() - 2;
  // Paddle's oneDNN passes give a pool's input the range of its output, which for a global mean is far too narrow.
  if (w.model_is_static && pool.extent == op::PoolExtent::Global && pool.kind == op::PoolKind::Average) {
    Ints axes(rank);
    std::iota(axes.begin(), axes.end(), 2);
    w.program.apply("reduce_mean", w.in(0), w.out(), {{"dim", axes}, {"keep_dim", true}, {"reduce_all", false}});
    return;
  }
  if (pool.extent != op::PoolExtent::Window) {
    window.strides = window.dilations = Ints(rank, 1);
    window.pads = Ints(2 * rank);
    window.pad_mode = op::PadMode::Explicit;
    window.ceil_mode = window.count_padding = false;
    if (pool.extent == op::PoolExtent::Global) window.kernel = Ints(rank, 1);
  }
  AttributeList attributes = window_attributes(window);
  if (std::ranges::max(window.dilations) > 1) unsupported("dilations");
  const bool counts_padding = window.count_padding && window.kind == op::PoolKind::Average;
  if (counts_padding && (window.pads.empty() || !std::equal(window.pads.begin() + std::ssize(window.kernel),
                                                            window.pads.end(), window.pads.begin()))) {
    unsupported("uneven padding that is counted");
  }
  attributes.insert(attributes.end(), {{"pooling_type", pool.kind == op::PoolKind::Max ? "max"s : "avg"s},
                                       {"ksize", with_unit_height(window.kernel, 1)},
                                       {"global_pooling", pool.extent == op::PoolExtent::Global},
                                       {"adaptive", pool.extent == op::PoolExtent::Adaptive},
                                       {"ceil_mode", paddle_ceil_mode(w, window)},
                                       {"exclusive", !counts_padding}});
  const auto add = [&](const Var& x, const Var& y) {
    w.program.apply(rank == 3 ? "pool3d" : "pool2d", x, y, attributes);
  };
  rank == 1 ? w.with_extra_axis(w.in(0), 2, add) : add(w.in(0), w.out());
}

void write_resize(const NodeWriter& w, const op::ResizeT& resize) {
  SlotList inputs{{"X", {w.in(0)}}};
  AttributeList attributes = resize_extent(w, inputs);
  const bool corners = resize.coordinates == op::Coordinates::AlignCorners;
  const bool plain = resize.coordinates == op::Coordinates::Asymmetric;
  // For an output of one cell, Paddle samples at the input's start and not in its middle.
  const bool is_centred = resize.coordinates == op::Coordinates::HalfPixel;
  const bool is_cubic = resize.interpolation == op::Interpolation::Cubic;
  for (const size_t axis : {2, 3}) {
    const bool shrinks_to_one = w.out().shape[axis] == 1 && w.in(0).shape[axis] != 1;
    if (shrinks_to_one && !corners && (is_centred || is_cubic)) unsupported("an output of one cell along an axis");
  }
  std::string method = "bilinear";
  if (resize.interpolation == op::Interpolation::Nearest) {
    method = "nearest";
    if (corners ? resize.rounding != op::NearestRounding::HalfUp : !floors_plain_positions(w, resize)) {
      unsupported("this rounding of positions");
    }
  } else if (is_cubic) {
    method = "bicubic";
    if (plain || resize.cubic_a != -0.75F || resize.exclude_outside) unsupported("this cubic kernel");
  }
  attributes.insert(attributes.end(), {{"interp_method", method},
                                       {"data_layout", "NCHW"s},
                                       {"align_corners", corners},
                                       {"align_mode", int64_t{plain ? 1 : 0}}});
  w.program.add(method + "_interp_v2", inputs, {{"Out", {w.out()}}}, attributes);
}

void write_batch_norm(const NodeWriter& w, const op::BatchNormT& norm) {
  const auto statistic = [&] { return w.program.temporary(DType::F32, w.in(3).shape); };
  w.program.add(
      "batch_norm",
      {{"X", {w.in(0)}}, {"Scale", {w.in(1)}}, {"Bias", {w.in(2)}}, {"Mean", {w.in(3)}}, {"Variance", {w.in(4)}}},
      {{"Y", {w.out()}},
       {"MeanOut", {w.in(3)}},
       {"VarianceOut", {w.in(4)}},
       {"SavedMean", {statistic()}},
       {"SavedVariance", {statistic()}}},
      {{"epsilon", norm.epsilon},
       {"momentum", 0.9F},
       {"is_test", true},
       {"use_global_stats", true},
       {"trainable_statistics", false},
       {"data_layout", "NCHW"s}});
}

void write_layer_norm(const NodeWriter& w, const op::LayerNormT& norm) {
  const Shape leading(w.out().shape.begin(), w.out().shape.end() - 1);
  SlotList inputs{{"X", {w.in(0)}}};
  if (w.has(1)) inputs.push_back({"Scale", {w.in(1)}});
  if (w.has(2)) inputs.push_back({"Bias", {w.in(2)}});
  w.program.add("layer_norm", inputs,
                {{"Y", {w.out()}},
                 {"Mean", {w.program.temporary(DType::F32, leading)}},
                 {"Variance", {w.program.temporary(DType::F32, leading)}}},
                {{"epsilon", norm.epsilon}, {"begin_norm_axis", std::ssize(leading)}});
}

// Our node gets its gates' inputs ready made, so Paddle's input weights only put them in its order.
void write_recurrent(const NodeWriter& w, const op::RecurrentT& recurrent) {
  if (recurrent.cell != op::Cell::Lstm || w.has(4)) unsupported("sequence lengths, or a cell that is no LSTM");
  ProgramWriter& program = w.program;
  const Tensor ours = w.known(1);
  const int64_t hidden = ours.shape().at(1);
  const Tensor selection = Tensor::zeros(DType::F32, {4 * hidden, 4 * hidden});
  const Tensor reordered(DType::F32, ours.shape());
  for (int64_t row = 0; row < 4 * hidden; ++row) {
    const int64_t source = std::array{0, 2, 3, 1}[static_cast<size_t>(row / hidden)] * hidden + row % hidden;
    selection.data<float>()[row * 4 * hidden + source] = 1;
    std::copy_n(ours.data<float>() + source * hidden, hidden, reordered.data<float>() + row * hidden);
  }
  const auto no_bias = [&] { return program.parameter(Constant(Tensor::zeros(DType::F32, {4 * hidden}))); };
  const auto state = [&] { return program.temporary(DType::F32, {1, w.in(0).shape.at(1), hidden}); };
  const auto first_state = [&](size_t input) {
    if (w.has(input)) return w.unsqueezed(w.in(input), 0);
    Var zeros = state();
    program.add("fill_constant_batch_size_like", {{"Input", {w.in(0)}}}, {{"Out", {zeros}}},
                {{"shape", Ints{1, -1, hidden}},
                 {"input_dim_idx", int64_t{1}},
                 {"output_dim_idx", int64_t{1}},
                 {"value", 0.0F},
                 {"dtype", int64_t{code_of(DType::F32)}}});
    return zeros;
  };
  const AttributeList steps{{"axis", Ints{0}}};
  const Var gates =
      recurrent.reverse ? program.apply("flip", w.in(0), program.temporary(DType::F32, w.in(0).shape), steps) : w.in(0);
  const Var sequence = program.temporary(DType::F32, {gates.shape[0], gates.shape[1], hidden});
  const std::vector<Var> last{state(), state()};
  program.add(
      "rnn",
      {{"Input", {gates}},
       {"PreState", {first_state(2), first_state(3)}},
       {"WeightList",
        {program.parameter(Constant(selection)), program.parameter(Constant(reordered)), no_bias(), no_bias()}}},
      {{"Out", {sequence}},
       {"State", last},
       {"Reserve", {program.temporary(DType::U8, {})}},
       {"DropoutState", {program.temporary(DType::U8, {})}}},
      {{"mode", "LSTM"s},
       {"input_size", 4 * hidden},
       {"hidden_size", hidden},
       {"num_layers", int64_t{1}},
       {"is_bidirec", false},
       {"is_test", true},
       {"dropout_prob", 0.0F},
       {"seed", int64_t{0}}});
  for (size_t i = 0; i < w.outputs.size(); ++i) {
    if (w.outputs[i].name.empty()) continue;
    if (i > 0) program.apply("squeeze2", last.at(i - 1), w.outputs[i], {{"axes", Ints{0}}});
    if (i == 0)
      program.apply(recurrent.reverse ? "flip" : "assign", sequence, w.out(),
                    recurrent.reverse ? steps : AttributeList());
  }
}

void write_nms(const NodeWriter& w, const op::MulticlassNmsT& nms) {
  const auto output = [&](size_t index, DType dtype, Shape shape) {
    return index < w.outputs.size() && !w.outputs[index].name.empty() ? w.outputs[index]
                                                                      : w.program.temporary(dtype, std::move(shape));
  };
  w.program.add("multiclass_nms3", {{"BBoxes", {w.in(0)}}, {"Scores", {w.in(1)}}},
                {{"Out", {output(0, DType::F32, {kFreeDim, 6})}},
                 {"Index", {output(1, DType::I32, {kFreeDim, 1})}},
                 {"NmsRoisNum", {output(2, DType::I32, {kFreeDim})}}},
                {{"score_threshold", nms.score_threshold},
                 {"nms_threshold", nms.iou_threshold},
                 {"nms_eta", nms.eta},
                 {"nms_top_k", nms.candidates},
                 {"keep_top_k", nms.keep},
                 {"background_label", nms.background},
                 {"normalized", nms.normalized}});
}

}  // namespace bitfold::paddle
