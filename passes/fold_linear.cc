// Folds scales and shifts into the weights of the layers beside them.
#include <algorithm>
#include <cmath>

#include "passes/affine.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

// Scaling shared weights makes a copy of them, which is not worth it for large ones.
constexpr int64_t kMostCopiedWeights = 1 << 20;

// A step that evens out channels, or takes away a large mean, is what makes the next layer quantize well. It is folded
// into that layer only while it is this mild.
constexpr double kMostScaleSpread = 4;
constexpr double kLargestShift = 4;

// A Conv with constant weights and bias.
struct LinearLayer {
  Shape weights;
  std::vector<double> bias;
  size_t rank = 0;  // of its input and output; for a Dense one of unknown rank, the least possible
  size_t channel_axis = 1;
  int64_t groups = 1;
  bool can_scale = false;

  int64_t outputs() const { return weights[0]; }
  int64_t inputs() const { return weights[1] * groups; }
  int64_t taps() const { return dim_product(weights, 2, weights.size()); }
  int64_t first_input(int64_t row) const { return row / (outputs() / groups) * weights[1]; }
};

std::optional<LinearLayer> linear_layer_of(const Rewriter& rewriter, const Node& node) {
  const auto* conv = node.as<op::ConvT>();
  const ValueId id = node.input(kConvWeights);
  if (conv == nullptr || id == kNoValue) return std::nullopt;
  const Value& weights = rewriter.graph[id];
  if (!weights.is_constant() || weights.dtype != DType::F32 || weights.shape->size() < 2) return std::nullopt;
  LinearLayer layer{.weights = *weights.shape, .rank = weights.shape->size(), .groups = conv->groups};
  const int64_t size = element_count(layer.weights);
  if (size == 0 || layer.groups < 1 || layer.outputs() % layer.groups != 0) return std::nullopt;
  if (conv->form == op::ConvForm::Dense) {
    layer.rank = std::max<size_t>(rewriter.shapes.rank(node.outputs[0]).value_or(1), 1);
    layer.channel_axis = layer.rank - 1;
  }
  layer.can_scale = rewriter.constant(id) != nullptr && (rewriter.readers(id) == 1 || size <= kMostCopiedWeights);
  if (node.input(kConvBias) == kNoValue) {
    layer.bias.resize(layer.outputs());
    return layer;
  }
  const Constant* bias = rewriter.constant(node.input(kConvBias));
  if (bias == nullptr || bias->size() != layer.outputs()) return std::nullopt;
  for (const float value : bias->load().to_floats()) layer.bias.push_back(value);
  return layer;
}

// Gives the node a constant of its own, which keeps the old one's name unless that is still in use.
ValueId replace_parameter(Rewriter& rewriter, Node& node, size_t index, Constant constant,
                          std::span<const ValueId> sources) {
  const ValueId old = node.input(index);
  const ValueId id = rewriter.add_constant(std::move(constant), sources);
  rewriter.set_input(node, index, id);
  if (old != kNoValue && rewriter.readers(old) == 0) rewriter.graph[id].name = rewriter.graph[old].name;
  return id;
}

void set_vector(Rewriter& rewriter, Node& node, size_t index, const std::vector<double>& values) {
  replace_parameter(rewriter, node, index, Constant(Tensor::of(values).cast(DType::F32)), {});
}

// Multiplies the weights by a scale per row, or per input channel.
void scale_weights(Rewriter& rewriter, Node& node, const LinearLayer& layer, const Affine& affine, bool by_row) {
  const ValueId old = node.inputs[kConvWeights];
  const auto scale_all = [layer, affine, by_row](const Tensor& weights) {
    Tensor scaled(DType::F32, weights.shape());
    const int64_t runs = by_row ? 1 : layer.weights[1];
    const int64_t length = weights.size() / layer.outputs() / runs;
    const float* in = weights.data<float>();
    float* out = scaled.data<float>();
    for (int64_t row = 0; row < layer.outputs(); ++row) {
      const int64_t first = by_row ? row : layer.first_input(row);
      for (int64_t run = 0; run < runs; ++run, in += length, out += length) {
        const auto scale = static_cast<float>(affine.scale(first + run));
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) out[i] = in[i] * scale;
      }
    }
    return scaled;
  };
  const ValueId id = replace_parameter(rewriter, node, kConvWeights,
                                       rewriter.constant(old)->then(DType::F32, layer.weights, scale_all), {&old, 1});

  const std::vector<Range>& ranges = rewriter.graph[old].trained_ranges;
  if (!by_row || (ranges.size() != 1 && std::ssize(ranges) != layer.outputs())) return;
  for (int64_t row = 0; row < layer.outputs(); ++row) {
    const Range range = ranges[ranges.size() == 1 ? 0 : row];
    const auto scale = static_cast<float>(affine.scale(row));
    const auto [low, high] = std::minmax({range.min * scale, range.max * scale});
    rewriter.graph[id].trained_ranges.push_back({low, high});
  }
}

bool has_epilogue(const Node& node) {
  const op::ConvT& conv = *node.as<op::ConvT>();
  return conv.activation != op::ActivationKind::None || conv.post_scale != 1 || conv.post_shift != 0 ||
         node.input(kConvResidual) != kNoValue;
}

bool fold_into_conv(Rewriter& rewriter, Node& conv, const Affine& affine) {
  auto layer = linear_layer_of(rewriter, conv);
  if (!layer || has_epilogue(conv) || !affine.fits(layer->rank, layer->channel_axis, layer->outputs())) return false;
  if (affine.scales_input()) {
    if (!layer->can_scale) return false;
    scale_weights(rewriter, conv, *layer, affine, true);
  }
  if (!affine.shifts_input() && conv.input(kConvBias) == kNoValue) return true;
  for (int64_t c = 0; c < layer->outputs(); ++c) layer->bias[c] = layer->bias[c] * affine.scale(c) + affine.shift(c);
  set_vector(rewriter, conv, kConvBias, layer->bias);
  return true;
}

bool fold_into_batch_norm(Rewriter& rewriter, Node& norm, const Affine& affine) {
  const auto rank = rewriter.shapes.rank(norm.outputs[0]);
  if (!rank || !affine_of(rewriter, norm) || !affine.fits(*rank, 1, rewriter.constant(norm.inputs[1])->size()))
    return false;
  for (const size_t index : {1, 2}) {
    std::vector<double> values;
    for (const float value : rewriter.constant(norm.inputs[index])->load().to_floats()) {
      values.push_back(value * affine.scale(std::ssize(values)) + (index == 2 ? affine.shift(std::ssize(values)) : 0));
    }
    set_vector(rewriter, norm, index, values);
  }
  return true;
}

// Padding stays zero when a shift is folded in, so a layer that pads cannot take one.
bool reads_no_padding(const op::ConvT& conv, const LinearLayer& layer) {
  if (conv.form != op::ConvForm::Forward) return conv.form == op::ConvForm::Dense;
  if (conv.pad_mode != op::PadMode::Explicit) return conv.pad_mode == op::PadMode::Valid || layer.taps() == 1;
  return std::ranges::count(conv.pads, 0) == std::ssize(conv.pads);
}

bool is_mild(const Affine& affine) {
  const auto magnitude = [](double value) { return std::abs(value); };
  const auto [least, most] = std::ranges::minmax(affine.scales, {}, magnitude);
  return std::abs(most) <= kMostScaleSpread * std::abs(least) &&
         std::abs(std::ranges::max(affine.shifts, {}, magnitude)) <= kLargestShift;
}

// The longest run of steps before a layer that it can take in, as one step per input channel.
Affine steps_before(Rewriter& rewriter, const Node& conv, const LinearLayer& layer) {
  const auto channels = static_cast<size_t>(layer.inputs());
  Affine all{conv.input(kConvData), std::vector<double>(channels, 1), std::vector<double>(channels, 0)};
  while (const Node* node = rewriter.sole_producer(all.input)) {
    const auto step = affine_of(rewriter, *node);
    if (!step || !step->fits(layer.rank, layer.channel_axis, layer.inputs())) break;
    if (!rewriter.graph[all.input].trained_ranges.empty()) break;
    if (step->least_rank > 0 && !rewriter.shapes.same(step->input, all.input)) break;
    if (step->shifts_input() && !reads_no_padding(*conv.as<op::ConvT>(), layer)) break;
    Affine longer = all;
    longer.input = step->input;
    for (int64_t c = 0; c < layer.inputs(); ++c) {
      longer.shifts[c] += all.scale(c) * step->shift(c);
      longer.scales[c] *= step->scale(c);
    }
    if (!is_mild(longer)) break;
    all = std::move(longer);
  }
  return all;
}

void add_shift_to_bias(const Tensor& weights, const Affine& affine, LinearLayer& layer) {
  const float* weight = weights.data<float>();
  const int64_t taps = layer.taps();
  for (int64_t row = 0; row < layer.outputs(); ++row) {
    const int64_t first = layer.first_input(row);
    for (int64_t c = 0; c < layer.weights[1]; ++c) {
      for (int64_t tap = 0; tap < taps; ++tap) layer.bias[row] += *weight++ * affine.shift(first + c);
    }
  }
}

}  // namespace

bool fold_affine_into_producer(Rewriter& rewriter, Node& node) {
  const auto affine = affine_of(rewriter, node);
  Node* earlier = affine ? rewriter.sole_producer(affine->input) : nullptr;
  if (earlier == nullptr) return false;
  const bool folded = earlier->as<op::BatchNormT>() != nullptr ? fold_into_batch_norm(rewriter, *earlier, *affine)
                                                               : fold_into_conv(rewriter, *earlier, *affine);
  return folded && rewriter.absorb(*earlier, node);
}

bool fold_affine_into_reader(Rewriter& rewriter, Node& node) {
  const Node* before = rewriter.sole_producer(node.input(kConvData));
  if (node.as<op::ConvT>() == nullptr || before == nullptr || !affine_of(rewriter, *before)) return false;
  auto layer = linear_layer_of(rewriter, node);
  if (!layer || !layer->can_scale || !rewriter.graph[node.inputs[kConvWeights]].trained_ranges.empty()) return false;
  const Affine affine = steps_before(rewriter, node, *layer);
  if (affine.shifts_input()) {
    add_shift_to_bias(rewriter.constant(node.inputs[kConvWeights])->load(), affine, *layer);
    set_vector(rewriter, node, kConvBias, layer->bias);
  }
  if (affine.scales_input()) scale_weights(rewriter, node, *layer, affine, false);
  rewriter.set_input(node, kConvData, affine.input);
  return false;
}

}  // namespace bitfold
