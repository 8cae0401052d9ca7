// Convolutions and Dense layers: checks a node, and hands it to runtime_min/conv.
#include <algorithm>

#include "encoder/mapped_stream.h"
#include "runtime_min/conv/layer.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/registry.h"

namespace bitfold {
namespace {

// How a node's tensors map to the images that a Layer works on.
struct LayerShapes {
  LayerGeometry geometry;
  Shape output;
  size_t channel_axis = 1;
  Layout layout = Layout::ChannelsLast;

  int64_t channels() const { return output[channel_axis]; }
  bool follows_channels(const Quantization* quantization) const {
    return quantization == nullptr || !quantization->per_channel() ||
           resolve_axis(quantization->axis, output.size()) == channel_axis;
  }
};

LayerShapes dense_shapes(const op::ConvT& conv, const Shape& input, const Shape& weights) {
  if (weights.size() != 2 || input.empty() || input.back() != weights[1] || conv.groups != 1) {
    fail("an input of shape {} does not fit weights of shape {}", to_string(input), to_string(weights));
  }
  const int64_t rows = dim_product(input, 0, input.size() - 1);
  LayerShapes shapes{{.x = {.input = rows, .output = rows}}, input, input.size() - 1, Layout::Plain};
  shapes.output.back() = weights[0];
  return shapes;
}

LayerShapes convolution_shapes(const op::ConvT& conv, const Shape& input, const Shape& weights) {
  require(weights.size() == 3 || weights.size() == 4, "the weights have rank {}; 1-D and 2-D convolutions are accepted",
          weights.size());
  const WindowAttributes window{Shape(weights.begin() + 2, weights.end()), conv.strides, conv.dilations, conv.pad_mode,
                                conv.pads};
  const std::vector<WindowAxis> axes =
      conv.form == op::ConvForm::Transposed
          ? resolve_transposed_window(window, input, conv.output_padding, conv.output_size)
          : resolve_window(window, input);
  if (conv.groups < 1 || weights[0] % conv.groups != 0 || input[1] != weights[1] * conv.groups) {
    fail("an input of shape {} does not fit weights of shape {} in {} groups", to_string(input), to_string(weights),
         conv.groups);
  }
  LayerShapes shapes{{input[0], axes.size() == 2 ? axes[0] : WindowAxis(), axes.back()}, {input[0], weights[0]}};
  for (const WindowAxis& axis : axes) shapes.output.push_back(axis.output);
  return shapes;
}

// Whether an input of this shape, broadcast against the output, varies along the channels alone.
bool is_by_channel(const Shape& shape, const LayerShapes& shapes) {
  if (shape.size() > shapes.output.size()) return false;
  const size_t missing = shapes.output.size() - shape.size();
  const int64_t size = element_count(shape);
  return size == 1 ||
         (shapes.channel_axis >= missing && size == shapes.channels() && shape[shapes.channel_axis - missing] == size);
}

// An input as real values with the output's shape and layout.
Operand spread_over_output(Call& call, size_t index, const LayerShapes& shapes) {
  if (call.shape(index) == shapes.output) return call.input(index, DType::F32, shapes.layout);
  return expanded(call, call.input(index, DType::F32, call.layout(index)), shapes.output, shapes.layout);
}

const Quantization* quantization_of(const Call& call, size_t index) {
  const std::optional<Quantization>& quantization = call.declared(index).quantization;
  return quantization ? &*quantization : nullptr;
}

// Which of the optional tensors the layer can read or write as they are stored. Input size does not change this.
struct StoredForms {
  bool channel_slopes = false;
  const Quantization* residual = nullptr;
  const Quantization* output = nullptr;
};

std::vector<float> layer_floats(Call& call, size_t index) {
  require(call.dtype(index) == DType::F32, "input {} holds {}; it must hold float32", index,
          to_string(call.dtype(index)));
  return call.value(index).to_floats();
}

Layer make_layer(const op::ConvT& conv, Call& call, const LayerShapes& shapes, const StoredForms& forms) {
  WeightSource weights{.packed = call.declared(kConvWeights).packed.get()};
  if (weights.packed == nullptr) weights.floats = call.value(kConvWeights);
  Epilogue::Settings epilogue{.channels = shapes.channels(),
                              .output = forms.output,
                              .has_residual = call.has_input(kConvResidual),
                              .residual = forms.residual};
  if (call.has_input(kConvBias)) epilogue.bias = layer_floats(call, kConvBias);
  if (forms.channel_slopes) epilogue.channel_slopes = layer_floats(call, kConvSlope);
  const Quantization* input = conv.arithmetic == op::Arithmetic::Static ? quantization_of(call, kConvData) : nullptr;
  require(shapes.follows_channels(input), "the input's scales must run along its channels, which are axis {}",
          shapes.channel_axis);
  Layer layer(conv, shapes.geometry, std::move(weights), input, epilogue);
  release_mapped_stream(call.declared(kConvWeights).packed);
  return layer;
}

void plan_conv(const op::ConvT& conv, Call& call) {
  const Shape weights = call.shape(kConvWeights);
  require(call.dtype(kConvData) == DType::F32 && call.dtype(kConvWeights) == DType::F32,
          "found {} data and {} weights; both must be float32", to_string(call.dtype(kConvData)),
          to_string(call.dtype(kConvWeights)));
  require(element_count(weights) > 0, "the weights are empty");
  LayerShapes shapes =
      (conv.form == op::ConvForm::Dense ? dense_shapes : convolution_shapes)(conv, call.shape(kConvData), weights);
  if (call.has_input(kConvBias) && element_count(call.shape(kConvBias)) != shapes.channels()) {
    fail("the bias has shape {}, but there are {} output channels", to_string(call.shape(kConvBias)),
         shapes.channels());
  }
  if (call.types_only()) {
    call.output(0, DType::F32, shapes.output, shapes.layout);
    return;
  }

  const bool has_slopes = conv.activation == op::ActivationKind::PRelu;
  const bool has_residual = call.has_input(kConvResidual);
  StoredForms forms{.channel_slopes = has_slopes && call.declared(kConvSlope).is_constant() &&
                                      is_by_channel(call.shape(kConvSlope), shapes)};
  if (shapes.follows_channels(call.output_quantization(0))) forms.output = call.output_quantization(0);
  if (has_residual && call.shape(kConvResidual).size() == shapes.output.size() &&
      call.shape(kConvResidual)[shapes.channel_axis] == shapes.channels() &&
      shapes.follows_channels(quantization_of(call, kConvResidual))) {
    forms.residual = quantization_of(call, kConvResidual);
  }
  LayerGeometry& geometry = shapes.geometry;
  geometry.winograd_side = WinogradSweep::best_side(conv, call.declared(kConvWeights), geometry.y, geometry.x);
  const auto layer = call.prepare<Layer>(
      {kConvWeights, kConvBias}, [&] { return make_layer(conv, call, shapes, forms); }, geometry.winograd_side);

  const Operand x = conv.arithmetic == op::Arithmetic::Static ? call.stored_input(kConvData, shapes.layout)
                                                              : call.input(kConvData, shapes.layout);
  const Operand scratch = layer->quantizes_input() ? call.scratch(DType::U8, x.shape) : Operand();
  const Operand slopes = has_slopes && !forms.channel_slopes ? spread_over_output(call, kConvSlope, shapes) : Operand();
  const bool residual_is_codes = forms.residual != nullptr && call.shape(kConvResidual) == shapes.output;
  const Operand residual = residual_is_codes ? call.stored_input(kConvResidual, shapes.layout)
                           : has_residual    ? spread_over_output(call, kConvResidual, shapes)
                                             : Operand();
  const Operand y = forms.output != nullptr ? call.stored_output(0, shapes.output, shapes.layout)
                                            : call.output(0, DType::F32, shapes.output, shapes.layout);
  const int64_t positions =
      conv.form == op::ConvForm::Transposed ? x.size() / x.shape[1] : y.size() / shapes.channels();
  call.count_multiply_adds(positions * element_count(weights));
  call.step([layer, run = layer->plan(shapes.geometry), x, scratch, slopes, residual, y] {
    run(x.address(), scratch ? scratch.data<uint8_t>() : nullptr,
        {.output = y.address(),
         .residual = residual ? residual.address() : nullptr,
         .residual_is_codes = residual.quantization != nullptr,
         .element_slopes = slopes ? slopes.data<float>() : nullptr});
  });
}

}  // namespace

void add_conv_ops(Registry& registry) { registry.add(plan_conv); }

}  // namespace bitfold
