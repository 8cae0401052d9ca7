// PaddleSlim's quantization operators. Every stored scale is a threshold: the magnitude that the largest code stands
// for. A rounded activation becomes an Identity with a quantized output; weights become floats on their grid, with the
// thresholds as trained ranges.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "converter/import/compose.h"
#include "converter/import/paddle/operators.h"

namespace bitfold::paddle {
namespace {

// Paddle treats a threshold this small as a dead channel.
constexpr float kLeastThreshold = 1e-30F;

float largest_code(int64_t bits) {
  if (bits < 2 || bits > 8) unsupported("{} bits", bits);
  return static_cast<float>((1 << (bits - 1)) - 1);
}

float largest_code(const ForeignLayer& l) { return largest_code(l.integer("bit_length", 8)); }

// Null for inputs and constants. A builder numbers outputs in the order of their nodes.
const Node* producer_of(const Builder& b, ValueId id) {
  const auto node = std::ranges::partition_point(
      b.graph.nodes, [&](const Node& candidate) { return candidate.outputs.empty() || candidate.outputs[0] < id; });
  return node != b.graph.nodes.end() && node->outputs[0] == id ? &*node : nullptr;
}

bool stays_above(const Builder& b, ValueId x, float floor) {
  const Node* node = producer_of(b, x);
  if (node != nullptr && node->as<op::PoolT>() != nullptr) node = producer_of(b, node->inputs[0]);
  const auto* activation = node != nullptr ? node->as<op::ActivateT>() : nullptr;
  if (activation == nullptr) return false;
  switch (activation->kind) {
    case op::ActivationKind::Relu:
    case op::ActivationKind::Sigmoid:
    case op::ActivationKind::HardSigmoid: return true;
    case op::ActivationKind::Clip: return activation->alpha >= floor;
    case op::ActivationKind::HardSwish: return -activation->beta * activation->beta / (4 * activation->alpha) >= floor;
    default: return false;
  }
}

// Round type 1 has no code below -largest; type 0 has one.
ValueId rounded_activation(const ForeignLayer& l, float threshold, int64_t default_round_type) {
  require(std::isfinite(threshold) && threshold >= 0, "the scale is {}, but must be finite and not negative",
          threshold);
  threshold = std::max(threshold, kLeastThreshold);
  const float step = threshold / largest_code(l);
  const float floor = l.integer("round_type", default_round_type) == 1 ? -threshold : -threshold - step;
  ValueId x = l.input("X");
  if (l.integer("bit_length", 8) < 8 || (floor == -threshold && !stays_above(l.b, x, floor))) {
    x = l.b.activate(op::ActivationKind::Clip, x, floor, threshold);
  }
  x = l.b.add(op::IdentityT{}, {x});
  l.b.graph[x].quantization = Quantization{.scales = {step}, .zero_points = {128}};
  return x;
}

// Weights with the axis that has a threshold per index in front, where ranges belong.
struct ChannelRows {
  Constant rows;
  bool swapped = false;
};

ChannelRows channel_rows(const Constant& weights, int64_t axis) {
  if (axis <= 0) return {weights};
  if (axis != 1 || weights.shape().size() < 2) unsupported("quantization along axis {}", axis);
  return {swap_conv_channels(weights, 1), true};
}

using WeightRule = float (*)(float stored, float threshold, float largest);

float from_code(float code, float threshold, float largest) { return code * threshold / largest; }

float to_grid(float weight, float threshold, float largest) {
  return threshold <= kLeastThreshold ? 0
                                      : from_code(std::round(largest * (1 / threshold) * weight), threshold, largest);
}

ValueId gridded_weights(Builder& b, const ChannelRows& stored, const std::vector<float>& thresholds, float largest,
                        WeightRule rule) {
  const Shape& shape = stored.rows.shape();
  require(thresholds.size() == 1 || (!shape.empty() && !thresholds.empty() && std::ssize(thresholds) == shape[0]),
          "{} scales do not suit weights of shape {}", thresholds.size(), to_string(shape));
  const ValueId rows = b.constant(stored.rows.then(DType::F32, shape, [=](const Tensor& source) {
    const Tensor real = source.cast(DType::F32).clone();
    const size_t run = static_cast<size_t>(real.size()) / thresholds.size();
    for (size_t i = 0; float& weight : real.values<float>()) weight = rule(weight, thresholds[i++ / run], largest);
    return real;
  }));
  for (const float threshold : thresholds) {
    require(std::isfinite(threshold), "a scale is {}, but must be finite", threshold);
    b.graph[rows].trained_ranges.push_back({-std::abs(threshold), std::abs(threshold)});
  }
  if (!stored.swapped) return rows;
  Builder::Ints perm(shape.size());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[0], perm[1]);
  return b.transpose(rows, perm);
}

// A program without its parameter file has no scales to round to.
bool lacks_values(const ForeignLayer& l, std::string_view slot) {
  const std::optional<Constant>& constant = l.b.graph[l.input(slot)].constant;
  return constant && constant->is_missing();
}

// The operator finds the thresholds afresh, as each channel's largest magnitude.
Lowered simulate_weights(const ForeignLayer& l) {
  const std::optional<Constant> weights = l.b.graph[l.input("X")].constant;
  if (!weights) unsupported("scales that are found anew for each input");
  if (weights->is_missing() || weights->size() == 0) return l.input("X");
  const bool per_channel = l.type.find("channel_wise") != std::string_view::npos && !weights->shape().empty();
  const ChannelRows stored = channel_rows(*weights, per_channel ? l.integer("quant_axis", 0) : -1);
  const Tensor rows = stored.rows.load().cast(DType::F32);
  std::vector<float> thresholds(per_channel ? static_cast<size_t>(rows.shape()[0]) : 1);
  const size_t run = static_cast<size_t>(rows.size()) / thresholds.size();
  for (size_t i = 0; const float weight : rows.values<float>()) {
    float& threshold = thresholds[i++ / run];
    threshold = std::max(threshold, std::abs(weight));
  }
  return gridded_weights(l.b, stored, thresholds, largest_code(l), to_grid);
}

Lowered simulate_activation(const ForeignLayer& l) {
  return lacks_values(l, "InScale") ? l.input("X") : rounded_activation(l, l.real("InScale"), 1);
}

ValueId activation_codes(const ForeignLayer& l, std::string_view slot, int64_t default_round_type) {
  if (lacks_values(l, slot)) return l.input("X");
  if (l.reals(slot).size() != 1) unsupported("per-channel scales on an activation");
  const ValueId real = rounded_activation(l, l.real(slot), default_round_type);
  return l.b.divide(real, l.b.scalar(l.b.graph[real].quantization->scale()));
}

// Frozen models compute on codes, and scale each layer's result.
Lowered freeze_activation(const ForeignLayer& l) {
  return std::vector{activation_codes(l, "InScale", 1), l.input("InScale")};
}

Lowered scale_frozen_result(const ForeignLayer& l) {
  return l.b.times(l.input("X"), l.b.affine(l.input("Scale"), 1 / l.real("max_range")));
}

Lowered scale_frozen_channels(const ForeignLayer& l) {
  const std::vector<ValueId> scales = l.inputs("Scales");
  const Builder::Ints bits = l.integers("quant_bits", {8});
  require(scales.size() <= 2 && bits.size() >= scales.size(), "{} scales with {} widths; one or two of each are needed",
          scales.size(), bits.size());
  ValueId steps = l.b.affine(scales[0], 1 / largest_code(bits[0]));
  if (scales.size() == 2) steps = l.b.times(steps, l.b.affine(scales[1], 1 / largest_code(bits[1])));
  const int64_t axis = scales.size() == 2 ? l.integer("x_num_col_dims", 1) : l.integer("quant_axis", 0);
  const auto later_axes = static_cast<int64_t>(l.shape("X").size() - 1 - resolve_axis(axis, l.shape("X").size()));
  return l.b.times(l.input("X"), along_channels(l.b, steps, later_axes + 2));
}

float to_code(float weight, float threshold, float largest) {
  if (threshold <= kLeastThreshold) return 0;
  return std::clamp(std::nearbyint(largest * (1 / threshold) * weight), -largest - 1, largest);
}

int64_t linear_axis(const ForeignLayer& l) { return l.reals("Scale").size() > 1 ? l.integer("quant_axis", 0) : -1; }

Lowered quantize_linear(const ForeignLayer& l) {
  if (l.flag("only_observer") || lacks_values(l, "Scale")) return l.input("X");
  const std::optional<Constant> weights = l.b.graph[l.input("X")].constant;
  if (!weights) return activation_codes(l, "Scale", 0);
  if (weights->is_missing()) return l.input("X");
  const ChannelRows stored = channel_rows(*weights, linear_axis(l));
  const ValueId codes = gridded_weights(l.b, stored, l.reals("Scale"), largest_code(l), to_code);
  if (!stored.swapped) return l.b.constant(*l.b.graph[codes].constant);
  return l.b.constant(channel_rows(*l.b.graph[outputs_first(l.b, codes)].constant, 1).rows);
}

Lowered dequantize_linear(const ForeignLayer& l) {
  if (l.flag("only_observer") || lacks_values(l, "Scale")) return l.input("X");
  const std::vector<float> thresholds = l.reals("Scale");
  if (const std::optional<Constant> codes = l.b.graph[l.input("X")].constant) {
    return gridded_weights(l.b, channel_rows(*codes, linear_axis(l)), thresholds, largest_code(l), from_code);
  }
  if (thresholds.size() != 1) unsupported("per-channel scales on an activation");
  const float step = std::max(thresholds[0], kLeastThreshold) / largest_code(l);
  // After a quantize_linear with the same scale, the two scalings cancel.
  const Node* codes = producer_of(l.b, l.input("X"));
  if (codes != nullptr && codes->origins.front().type == "quantize_linear") {
    const std::optional<Quantization>& rounding = l.b.graph[codes->inputs[0]].quantization;
    if (rounding && rounding->scale() == step) return codes->inputs[0];
  }
  return l.b.affine(l.b.cast(l.input("X"), DType::F32), step);
}

constexpr OperatorRow kQuantizationRows[] = {
    {"fake_quantize_dequantize_abs_max fake_channel_wise_quantize_dequantize_abs_max",
     "fake_quantize_dequantize_abs_max fake_channel_wise_quantize_dequantize_abs_max", "X", "Out", simulate_weights},
    {"fake_quantize_dequantize_moving_average_abs_max", "fake_quantize_dequantize_moving_average_abs_max",
     "X InScale InAccum InState", "Out", simulate_activation},
    {"fake_quantize_moving_average_abs_max fake_quantize_range_abs_max", "", "", "Out OutScale", freeze_activation},
    {"fake_dequantize_max_abs", "", "", "Out", scale_frozen_result},
    {"fake_channel_wise_dequantize_max_abs", "", "", "Out", scale_frozen_channels},
    {"moving_average_abs_max_scale", "moving_average_abs_max_scale", "X InAccum InState", "Out", lower_copy},
    {"quantize_linear", "quantize_linear", "X Scale ZeroPoint InAccum InState", "Y", quantize_linear},
    {"dequantize_linear", "dequantize_linear", "X Scale ZeroPoint InAccum InState", "Y", dequantize_linear},
};

}  // namespace

std::span<const OperatorRow> quantization_rows() { return kQuantizationRows; }

ValueId real_weights(const ForeignLayer& layer, std::string_view slot, int64_t axis) {
  const Value weights = layer.b.graph[layer.input(slot)];
  if (!weights.constant || weights.constant->dtype() != DType::I8) return layer.input(slot);
  // Unlike all others, these scales are steps.
  std::vector<float> thresholds = layer.reals(weights.name + "_quant_scale");
  require(!thresholds.empty(), "the weights '{}' are integers, and the layer has no scales for them", weights.name);
  const float largest = largest_code(layer.integer("quantize_weight_bits", 8));
  for (float& threshold : thresholds) threshold *= largest;
  return gridded_weights(layer.b, channel_rows(*weights.constant, thresholds.size() > 1 ? axis : -1), thresholds,
                         largest, from_code);
}

ValueId outputs_first(const Builder& b, ValueId weights) {
  const Node* node = producer_of(b, weights);
  const bool is_ours = node != nullptr && node->as<op::TransposeT>() != nullptr &&
                       !b.graph[node->inputs[0]].trained_ranges.empty() && b.graph[node->inputs[0]].name.empty();
  return is_ours ? node->inputs[0] : kNoValue;
}

ValueId weighted_product(Builder& b, ValueId a, ValueId weights, bool transpose_a, bool transpose_b) {
  const ValueId rows = outputs_first(b, weights);
  if (rows == kNoValue || b.graph[rows].constant->shape().size() != 2)
    return b.matmul(a, weights, transpose_a, transpose_b);
  return b.matmul(a, rows, transpose_a, !transpose_b);
}

}  // namespace bitfold::paddle
