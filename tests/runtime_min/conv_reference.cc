#include "tests/runtime_min/conv_reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "encoder/idst.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

using Kind = op::ActivationKind;

class LayerDice {
 public:
  explicit LayerDice(uint32_t seed) : generator_(seed) {}
  int64_t pick(const std::vector<int64_t>& choices) { return choices[generator_() % choices.size()]; }
  bool one_in(uint32_t count) { return generator_() % count == 0; }
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(generator_() % (high - low + 1)); }
  float real(float low, float high) { return std::uniform_real_distribution<float>(low, high)(generator_); }
  Tensor tensor(const Shape& shape) { return random_tensor(shape, generator_()); }

  Quantization quantization(int64_t channels, int64_t axis, float range) {
    Quantization result{.axis = axis};
    for (int64_t i = one_in(2) ? channels : 1; i > 0; --i) {
      result.scales.push_back(real(0.7F, 1.3F) * range / 128);
      result.zero_points.push_back(static_cast<uint8_t>(pick({0, 100, 128, 131})));
    }
    return result;
  }

 private:
  std::mt19937 generator_;
};

std::shared_ptr<const PackedWeights> random_packed(LayerDice& dice, const Shape& shape, float magnitude, bool plain) {
  WeightGrid grid{.shape = shape, .bits = static_cast<int>(dice.pick({2, 3, 4, 4, 5, 6, 7, 8, 8, 8}))};
  grid.block = dice.pick({0, 0, 0, 3, 16, 32});
  if (plain) grid = {.shape = shape, .bits = 8};
  const int64_t half = int64_t{1} << (grid.bits - 1);
  const bool asymmetric = dice.one_in(3) && !plain;
  for (int64_t i = 0; i < grid.rows() * grid.blocks(); ++i) {
    grid.scales.push_back(dice.real(0.5F, 1) * magnitude / static_cast<float>(half));
    if (asymmetric) grid.offsets.push_back(dice.real(-0.2F, 0.2F) * magnitude);
  }
  // Extreme codes fill the 16-bit lanes of x86, and sparse ones take the other form of stream.
  const int64_t style = dice.between(0, 5);
  std::vector<int8_t> codes(static_cast<size_t>(element_count(shape)));
  for (int8_t& code : codes) {
    code = static_cast<int8_t>(style == 0   ? dice.pick({-half, half - 1})
                               : style == 1 ? (dice.one_in(20) ? half - 1 : 0)
                                            : dice.between(-half, half - 1));
  }
  return pack_weights(grid, codes);
}

int64_t output_length(const op::ConvT& conv, size_t axis, int64_t input, int64_t kernel) {
  const int64_t extent = (kernel - 1) * conv.dilations[axis] + 1;
  const int64_t pads = conv.pads[axis] + conv.pads[axis + conv.strides.size()];
  if (conv.form == op::ConvForm::Forward)
    return input + pads < extent ? 0 : (input + pads - extent) / conv.strides[axis] + 1;
  return (input - 1) * conv.strides[axis] + extent + conv.output_padding[axis] - pads;
}

// Adds the spatial axes to the attributes and to the three shapes.
void add_random_window(LayerDice& dice, op::ConvT& conv, Shape& input, Shape& weights, Shape& output) {
  const size_t axes = dice.one_in(5) ? 1 : 2;
  const bool plain_three = dice.one_in(3);  // these have kernels of their own
  const int64_t plain_stride = dice.pick({1, 1, 2});
  conv.pads.resize(2 * axes);
  conv.strides.resize(axes);
  conv.dilations.resize(axes);
  conv.output_padding.resize(axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    weights.push_back(plain_three ? 3 : dice.pick({1, 1, 2, 3, 3, 5}));
    conv.strides[axis] = plain_three ? plain_stride : dice.pick({1, 1, 1, 2, 2, 3, 5});
    conv.dilations[axis] = plain_three ? 1 : dice.pick({1, 1, 1, 2, 3});
    conv.pads[axis] = dice.pick({0, 0, 1, 2});
    conv.pads[axis + axes] = dice.pick({0, 0, 1, 2});
    conv.output_padding[axis] = conv.form == op::ConvForm::Transposed ? dice.between(0, conv.strides[axis] - 1) : 0;
    input.push_back(dice.pick({1, 2, 5, 7, input[1] * weights[0] < 200 || conv.groups > 3 ? 19 : 4}));
    // Sliding windows cut long rows and columns into patches.
    if (plain_three && weights[1] == 1 && input[1] < 40 && dice.one_in(4)) input.back() = axis == 0 ? 11 : 133;
    while (output_length(conv, axis, input.back(), weights.back()) < 1) ++input.back();
    output.push_back(output_length(conv, axis, input.back(), weights.back()));
  }
}

void make_winograd_window(LayerDice& dice, op::ConvT& conv, Shape& input, Shape& weights, Shape& output) {
  conv.groups = 1;
  conv.strides = conv.dilations = {1, 1};
  conv.pads = {dice.between(0, 2), dice.between(0, 2), dice.between(0, 2), dice.between(0, 2)};
  weights = {dice.pick({31, 32, 63}), dice.pick({57, 64, 95}), 3, 3};
  const bool small = dice.one_in(3);
  output = {small ? 2 : 1, weights[0], small ? dice.between(5, 6) : dice.between(19, 36),
            small ? 10 : dice.between(29, 32)};
  input = {output[0], weights[1]};
  for (size_t axis = 0; axis < 2; ++axis) input.push_back(output[2 + axis] + 2 - conv.pads[axis] - conv.pads[2 + axis]);
}

double reference_activation(const op::ConvT& conv, double x, double slope) {
  const double gate = std::clamp(conv.alpha * x + conv.beta, 0.0, 1.0);
  switch (conv.activation) {
    case Kind::None: return x;
    case Kind::Relu: return std::max(x, 0.0);
    case Kind::Clip: return std::clamp<double>(x, conv.alpha, conv.beta);
    case Kind::LeakyRelu: return x < 0 ? conv.alpha * x : x;
    case Kind::PRelu: return x < 0 ? slope * x : x;
    case Kind::Swish: return x / (1 + std::exp(-conv.alpha * x));
    case Kind::HardSigmoid: return gate;
    case Kind::HardSwish: return x * gate;
    case Kind::Sigmoid: return 1 / (1 + std::exp(-x));
    case Kind::Tanh: return std::tanh(x);
    case Kind::Gelu: return x * (1 + std::erf(x / std::sqrt(2.0))) / 2;
    case Kind::GeluTanh: return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  }
  return NAN;
}

// The element that broadcasts to position `index` of `shape`.
float broadcast_element(const Tensor& tensor, const Shape& shape, int64_t index) {
  int64_t offset = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= tensor.rank(); ++back) {
    const int64_t size = tensor.shape()[tensor.rank() - back];
    offset += index % shape[shape.size() - back] % size * stride;
    stride *= size;
    index /= shape[shape.size() - back];
  }
  return tensor.data<float>()[offset];
}

// As its readers see it. `in_steps` leaves out per-channel scales, which a Static layer's weights hold.
Tensor rounded(const Tensor& tensor, const Value& value, bool in_steps) {
  Tensor result = tensor.clone();
  if (!value.quantization) return result;
  const Quantization& grid = *value.quantization;
  const size_t axis = resolve_axis(grid.axis, tensor.rank());
  const int64_t inner = dim_product(tensor.shape(), axis + 1, tensor.rank());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const int64_t c = i / inner % tensor.shape()[axis];
    const int steps = quantize_value(tensor.data<float>()[i], grid.scale(c), grid.zero_point(c)) - grid.zero_point(c);
    result.data<float>()[i] = static_cast<float>(steps) * (in_steps && grid.per_channel() ? 1 : grid.scale(c));
  }
  return result;
}

void round_dynamically(const Tensor& tensor, int64_t run) {
  for (float* values = tensor.data<float>(); values != tensor.data<float>() + tensor.size(); values += run) {
    const float low = std::min(0.0F, *std::min_element(values, values + run));
    const float scale = std::max(0.0F, *std::max_element(values, values + run)) / 255 - low / 255;
    if (scale == 0) continue;
    const auto zero_point = static_cast<uint8_t>(std::nearbyint(-low / scale));
    for (int64_t i = 0; i < run; ++i) {
      values[i] = static_cast<float>(quantize_value(values[i], scale, zero_point) - zero_point) * scale;
    }
  }
}

// The input position that a tap joins to an output position, or -1.
int64_t source_position(const op::ConvT& conv, size_t axis, int64_t output, int64_t tap, int64_t size) {
  int64_t position = output * conv.strides[axis] - conv.pads[axis] + tap * conv.dilations[axis];
  if (conv.form == op::ConvForm::Transposed) {
    const int64_t spread = output + conv.pads[axis] - tap * conv.dilations[axis];
    position = spread % conv.strides[axis] == 0 ? spread / conv.strides[axis] : -1;
  }
  return position >= 0 && position < size ? position : -1;
}

double reference_sum(const op::ConvT& conv, const Tensor& x, const Tensor& w, const Shape& output, int64_t index) {
  const int64_t depth = w.shape()[1];
  const float* data = x.data<float>();
  const float* weights = w.data<float>();
  double sum = 0;
  if (conv.form == op::ConvForm::Dense) {
    const int64_t rows = w.shape()[0];
    for (int64_t k = 0; k < depth; ++k)
      sum += double{data[index / rows * depth + k]} * weights[index % rows * depth + k];
    return sum;
  }
  const bool flat = output.size() == 3;
  const int64_t positions = output[2] * (flat ? 1 : output[3]);
  const int64_t pixels = x.shape()[2] * (flat ? 1 : x.shape()[3]);
  const int64_t taps = w.shape()[2] * (flat ? 1 : w.shape()[3]);
  const int64_t channel = index / positions % output[1];
  const int64_t first_channel =
      index / positions / output[1] * x.shape()[1] + channel / (output[1] / conv.groups) * depth;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t column =
        source_position(conv, flat ? 0 : 1, index % output.back(), tap % w.shape().back(), x.shape().back());
    const int64_t row =
        flat ? 0 : source_position(conv, 0, index % positions / output[3], tap / w.shape()[3], x.shape()[2]);
    if (row < 0 || column < 0) continue;
    const float* pixel = data + first_channel * pixels + row * x.shape().back() + column;
    for (int64_t k = 0; k < depth; ++k) sum += double{pixel[k * pixels]} * weights[(channel * depth + k) * taps + tap];
  }
  return sum;
}

}  // namespace

LayerCase random_layer(op::Arithmetic arithmetic, uint32_t seed, bool winograd) {
  LayerDice dice(seed);
  op::ConvT conv;
  conv.arithmetic = arithmetic;
  conv.form = winograd ? op::ConvForm::Forward : static_cast<op::ConvForm>(dice.pick({0, 0, 0, 1, 2}));
  const bool dense = conv.form == op::ConvForm::Dense;
  const std::vector<int64_t> widths = {1, 3, 4, 7, 8, 9, 16, 17, 31, 33, 40};
  const bool depthwise = !dense && dice.one_in(3);
  conv.groups = depthwise ? dice.pick(widths) : dense ? 1 : dice.pick({1, 1, 1, 2, 3});
  Shape weights = {depthwise ? conv.groups : conv.groups * dice.pick(widths), depthwise ? 1 : dice.pick(widths)};
  if (dense) weights[1] = dice.pick({5, 32, 64, 131});
  Shape input = {dice.pick({1, 1, 2}), dense ? dice.pick({1, 1, 2, 13, 270}) : weights[1] * conv.groups};
  Shape output = {input[0], dense ? input[1] : weights[0]};
  if (winograd) {
    make_winograd_window(dice, conv, input, weights, output);
  } else if (dense) {
    input.push_back(weights[1]);
    output.push_back(weights[0]);
  } else {
    add_random_window(dice, conv, input, weights, output);
  }
  const int64_t axis = dense ? 2 : 1;

  conv.activation = dice.one_in(2) ? static_cast<Kind>(dice.between(0, 2)) : static_cast<Kind>(dice.between(3, 11));
  conv.alpha = conv.activation == Kind::Clip ? 0 : 0.3F;
  conv.beta = 0.6F;
  if (dice.one_in(5)) {
    conv.post_scale = -1.5F;
    conv.post_shift = 0.25F;
  }
  conv.late_residual = dice.one_in(3);

  LayerCase layer;
  Graph& graph = layer.graph;
  std::vector<ValueId> inputs(5, kNoValue);
  inputs[kConvData] = graph.add_input("x", DType::F32, input);
  layer.inputs = {dice.tensor(input)};
  float magnitude = 2 / std::sqrt(static_cast<float>(element_count(weights)) / static_cast<float>(weights[0]));
  if (arithmetic == op::Arithmetic::Static || dice.one_in(5)) {
    const Quantization& grid = graph[inputs[kConvData]].quantization.emplace(dice.quantization(input[axis], axis, 1));
    if (arithmetic == op::Arithmetic::Static && grid.per_channel()) magnitude /= 128;
  }
  inputs[kConvWeights] = graph.add_constant(dice.tensor(weights));
  if (arithmetic != op::Arithmetic::Float || (!winograd && dice.one_in(2))) {
    graph.set_packed(inputs[kConvWeights], random_packed(dice, weights, magnitude, winograd));
  }
  if (!dice.one_in(4)) inputs[kConvBias] = graph.add_constant(dice.tensor({weights[0]}));
  Shape by_channel(output.size() - axis, 1);
  by_channel[0] = weights[0];
  if (dice.one_in(3)) {
    Shape shape = output;
    if (dice.one_in(4)) shape[dense ? 1 : 2] = 1;
    inputs[kConvResidual] = graph.add_input("residual", DType::F32, shape);
    if (dice.one_in(2)) graph[inputs[kConvResidual]].quantization = dice.quantization(weights[0], axis, 1);
    layer.inputs.push_back(dice.tensor(shape));
  }
  if (conv.activation == Kind::PRelu) {
    const std::vector<Shape> shapes = {{1}, by_channel, {output.begin() + 1, output.end()}};
    inputs[kConvSlope] = graph.add_constant(dice.tensor(shapes[dice.between(0, 2)]));
  }
  layer.description = fmt::format("seed {}: {} of {} by {} in {} groups, strides {}, dilations {}, pads {}, {}", seed,
                                  EnumNameConvForm(conv.form), to_string(input), to_string(weights), conv.groups,
                                  to_string(conv.strides), to_string(conv.dilations), to_string(conv.pads),
                                  EnumNameActivationKind(conv.activation));
  graph.outputs = {graph.add_node(conv, inputs, "y")};
  graph[graph.outputs[0]].shape = output;
  if (dice.one_in(2)) graph[graph.outputs[0]].quantization = dice.quantization(weights[0], axis, 2);
  return layer;
}

Tensor reference_layer(const LayerCase& layer) {
  const Graph& graph = layer.graph;
  const Node& node = graph.nodes[0];
  const op::ConvT& conv = *node.as<op::ConvT>();
  const auto constant = [&](size_t index) {
    if (node.input(index) == kNoValue) return Tensor::scalar(0.0F);
    return graph[node.input(index)].packed ? unpack(*graph[node.input(index)].packed)
                                           : graph[node.input(index)].constant->load();
  };
  const Tensor w = constant(kConvWeights);
  const Tensor bias = constant(kConvBias);
  const Tensor slopes = constant(kConvSlope);
  const Tensor x = rounded(layer.inputs[0], graph[graph.inputs[0]], conv.arithmetic == op::Arithmetic::Static);
  const Tensor residual =
      layer.inputs.size() > 1 ? rounded(layer.inputs[1], graph[graph.inputs[1]], false) : Tensor::scalar(0.0F);
  const bool dense = conv.form == op::ConvForm::Dense;
  const bool depthwise = conv.groups > 1 && w.shape()[0] == conv.groups && w.shape()[1] == 1;
  if (conv.arithmetic == op::Arithmetic::Hybrid && !depthwise) {
    round_dynamically(x, dense ? x.shape().back() : x.size() / x.shape()[0]);
  }

  const Shape& shape = *graph[graph.outputs[0]].shape;
  const int64_t inner = dense ? 1 : dim_product(shape, 2, shape.size());
  Tensor y(DType::F32, shape);
  for (int64_t i = 0; i < y.size(); ++i) {
    const double skip = broadcast_element(residual, shape, i);
    const double sum = reference_sum(conv, x, w, shape, i) + bias.data<float>()[i / inner % bias.size()];
    const double activated =
        reference_activation(conv, sum + (conv.late_residual ? 0 : skip), broadcast_element(slopes, shape, i));
    y.data<float>()[i] =
        static_cast<float>(conv.post_scale * activated + conv.post_shift + (conv.late_residual ? skip : 0));
  }
  return y;
}

}  // namespace bitfold::test
