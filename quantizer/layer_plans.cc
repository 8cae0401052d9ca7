#include "quantizer/layer_plans.h"

#include <strings.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "graph/topology.h"
#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

constexpr int64_t kLeastTableSize = 1024;
// A first layer is spared only if it reads an image, or costs next to nothing.
constexpr int64_t kImageChannels = 4;
constexpr int64_t kTinyLayer = 16384;

bool matches_pattern(std::string_view pattern, std::string_view name) {
  size_t at = 0;
  size_t star = std::string_view::npos;
  size_t retry = 0;
  for (size_t i = 0; i < name.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      star = at++;
      retry = i;
    } else if (at < pattern.size() && pattern[at] == '?') {
      // One character, with its UTF-8 continuation bytes.
      for (++at, ++i; i < name.size() && (name[i] & 0xC0) == 0x80;) ++i;
    } else if (at < pattern.size() && pattern[at] == name[i]) {
      ++at;
      ++i;
    } else if (star != std::string_view::npos) {
      at = star + 1;
      i = ++retry;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

void override_precision(Precision& base, const Precision& other) {
  if (other.mode) base.mode = other.mode;
  if (other.bits) base.bits = other.bits;
  if (other.block) base.block = other.block;
  if (other.symmetric) base.symmetric = other.symmetric;
  if (other.half_scales) base.half_scales = other.half_scales;
  if (other.calibration) base.calibration = other.calibration;
  if (other.percentile) base.percentile = other.percentile;
}

// Of the magnitudes' bits, which are ordered as the magnitudes are, with infinity and NaN on top.
BITFOLD_SIMD int32_t largest_magnitude_bits(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
  return largest;
}

// A transformer's rows have outliers, which a narrow code cannot serve along with the rest of the row.
int64_t default_block(const Graph& graph, const Node& node, const LayerPlan& plan, const Target& target) {
  constexpr int64_t kSequenceBlock = 64;
  const auto* conv = node.as<op::ConvT>();
  if (conv == nullptr || conv->form != op::ConvForm::Dense || plan.bits >= 7 || !target.blocked_weights) return 0;
  const std::optional<Shape>& input = graph[node.inputs[kConvData]].shape;
  const bool reads_sequence = !input || input->size() > 2;
  return reads_sequence && graph[plan.weights].trained_ranges.empty() ? kSequenceBlock : 0;
}

Search search_for(int bits, const Settings& settings) {
  if (settings.round_to_nearest) return {};
  if (bits >= 7) return {.grids = settings.effort == Effort::Max ? 3 : 1};
  switch (settings.effort) {
    case Effort::Fast: return {.clipping_tries = 6};
    case Effort::Default: return {.clipping_tries = 16, .grids = 5, .sweeps = 2};
    case Effort::Max: break;
  }
  return {.clipping_tries = 24, .grids = 8, .sweeps = 3};
}

}  // namespace

op::Arithmetic arithmetic_of(Mode mode) {
  return mode == Mode::Static ? op::Arithmetic::Static
                              : (mode == Mode::Hybrid ? op::Arithmetic::Hybrid : op::Arithmetic::Float);
}

bool rule_applies(const LayerRule& rule, const Node& node) {
  if (rule.name.empty() && rule.type.empty()) return true;
  return std::ranges::any_of(node.origins, [&](const Origin& origin) {
    return (rule.name.empty() || matches_pattern(rule.name, origin.name)) &&
           (rule.type.empty() || strcasecmp(rule.type.c_str(), origin.type.c_str()) == 0);
  });
}

void LayerPlan::add_note(std::string_view more) {
  if (!more.empty()) note += fmt::format("{}{}", note.empty() ? "" : "; ", more);
}

std::vector<std::string> tensor_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const Value& value : graph.values) names.push_back(value.is_constant() ? "" : value.name);
  std::unordered_map<std::string_view, int> counts;
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      if (id == kNoValue || !graph[id].name.empty()) continue;
      names[static_cast<size_t>(id)] = fmt::format("{}#{}", node.name(), counts[node.name()]++);
    }
  }
  return names;
}

ValueId weights_of(const Graph& graph, const Node& node) {
  if (node.as<op::ConvT>() != nullptr) return node.input(kConvWeights);
  const auto* gather = node.as<op::GatherT>();
  if (gather == nullptr || gather->axis != 0) return kNoValue;
  const Value& table = graph[node.inputs[0]];
  const bool embedding = table.is_constant() && table.dtype == DType::F32 && table.shape->size() == 2 &&
                         (table.packed || element_count(*table.shape) >= kLeastTableSize);
  return embedding ? node.inputs[0] : kNoValue;
}

bool is_depthwise(const Graph& graph, const Node& node) {
  const auto* conv = node.as<op::ConvT>();
  if (conv == nullptr || conv->groups == 1) return false;
  const std::optional<Shape>& shape = graph[node.input(kConvWeights)].shape;
  return shape && shape->size() > 2 && (*shape)[1] == 1;
}

std::vector<std::string_view> sensitive_layers(const Graph& graph) {
  std::vector<std::string_view> reasons(graph.nodes.size());
  std::vector<bool> after_layer(graph.values.size());
  std::unordered_set<ValueId> tables;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const ValueId weights = weights_of(graph, node);
    const auto is_after = [&](ValueId id) { return id != kNoValue && after_layer[static_cast<size_t>(id)]; };
    const bool after = weights != kNoValue || std::ranges::any_of(node.inputs, is_after);
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) after_layer[static_cast<size_t>(id)] = after;
    }
    if (weights == kNoValue || !graph[weights].is_constant()) continue;
    if (node.as<op::GatherT>() != nullptr) tables.insert(weights);
    const Shape& shape = *graph[weights].shape;
    if (tables.contains(weights)) {
      reasons[index] = "an embedding table";
    } else if (is_depthwise(graph, node)) {
      reasons[index] = "a depthwise layer";
    } else if (!is_after(node.inputs[0]) && shape.size() >= 2 &&
               (shape[1] <= kImageChannels || element_count(shape) <= kTinyLayer)) {
      reasons[index] = "a first layer";
    }
  }
  return reasons;
}

LayerPlan plan_layer(const Graph& graph, const Node& node, const Settings& settings, Mode model_mode,
                     const Target& target, std::string_view sensitivity) {
  LayerPlan plan{.precision = settings.precision};
  plan.precision.mode = model_mode;
  if (!sensitivity.empty()) plan.precision.bits.reset();
  for (const LayerRule& rule : settings.rules) {
    if (rule_applies(rule, node)) override_precision(plan.precision, rule.precision);
  }
  plan.kept_float = plan.precision.mode == Mode::Float;
  const ValueId weights = weights_of(graph, node);
  if (weights == kNoValue) return plan;
  const Value& value = graph[weights];
  if (value.packed) {
    plan.note = node.note.empty() ? "kept as the model had quantized it" : node.note;
  } else if (plan.kept_float) {
    plan.note = "kept in float by the recipe";
  } else if (!value.constant) {
    plan.note = "its weights are not constant";
  } else if (value.constant->size() > 0) {
    require(value.dtype == DType::F32 && value.shape->size() >= 2, "{}: its weights are {} {}; expected a float matrix",
            node.describe(), to_string(*value.shape), to_string(value.dtype));
    plan.weights = weights;
    plan.mode = node.as<op::ConvT>() != nullptr ? *plan.precision.mode : Mode::WeightOnly;
    plan.bits = plan.precision.bits.value_or(8);
    if (!plan.precision.bits && settings.precision.bits.value_or(8) < 8) {
      plan.note = fmt::format("{} stays at 8 bits", sensitivity);
    }
    if (plan.mode == Mode::Hybrid && !target.hybrid_convolutions && value.shape->size() > 2) {
      plan.mode = Mode::WeightOnly;
      plan.add_note(fmt::format("weight-only, as {} runs hybrid convolutions slowly", target.name));
    }
  }
  return plan;
}

std::vector<LayerPlan> plan_layers(Graph& graph, const Settings& settings, Mode model_mode, const Target& target) {
  const std::vector<std::string_view> sensitivities = sensitive_layers(graph);
  std::vector<LayerPlan> plans;
  std::unordered_map<ValueId, std::vector<size_t>> users;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    LayerPlan& plan = plans.emplace_back(plan_layer(graph, node, settings, model_mode, target, sensitivities[index]));
    if (plan.weights != kNoValue && node.as<op::GatherT>() != nullptr && !target.packed_tables) {
      plan = {.note = fmt::format("{} cannot read a quantized table", target.name)};
    }
    if (plan.weights != kNoValue) users[plan.weights].push_back(index);
  }
  const Topology topology(graph);
  const auto original_values = static_cast<ValueId>(graph.values.size());
  for (ValueId id = 0; id < original_values; ++id) {
    const auto found = users.find(id);
    if (found == users.end()) continue;
    ValueId own = id;
    if (found->second.size() < topology.readers(id).size() || topology.is_output(id)) {
      own = graph.add_constant(Constant(*graph[id].constant));
      graph[own].trained_ranges = graph[id].trained_ranges;
    }
    for (const size_t index : found->second) {
      Node& node = graph.nodes[index];
      LayerPlan& plan = plans[index];
      plan.weights = node.inputs[node.as<op::ConvT>() != nullptr ? size_t{kConvWeights} : 0] = own;
      plan.shared = found->second.size() > 1;
      // Shared weights cannot hold the scales of one reader's input channels.
      if (plan.shared && plan.mode == Mode::Static && target.per_channel_activations) {
        plan.mode = Mode::Hybrid;
        plan.add_note("hybrid, so that its shared weights are stored once");
      }
    }
  }
  return plans;
}

WeightFormat weight_format(const Graph& graph, const Node& node, const LayerPlan& plan, const Settings& settings,
                           const Target& target) {
  const Shape& shape = *graph[plan.weights].shape;
  const Precision& precision = plan.precision;
  const bool is_static = plan.mode == Mode::Static;
  // With several filters per channel, runtimes use their dense kernels.
  const bool depthwise_kernel = is_depthwise(graph, node) && shape[0] == node.as<op::ConvT>()->groups;
  const bool multiplies_integers = plan.mode != Mode::WeightOnly && !depthwise_kernel;
  WeightFormat format{.bits = plan.bits, .taps = dim_product(shape, 2, shape.size())};
  if (!is_static || target.blocked_static_weights) {
    format.block = precision.block.value_or(default_block(graph, node, plan, target));
  }
  if (format.block >= shape[1]) format.block = 0;
  // Offsets cost time in integer kernels, and gain little until the codes are few.
  format.symmetric = precision.symmetric.value_or(plan.bits > (plan.mode == Mode::WeightOnly ? 6 : 3)) ||
                     (is_static && !target.asymmetric_static_weights);
  format.integer_zero_points = !format.symmetric && target.integer_zero_points;
  if (multiplies_integers) format.code_limit = target.dense_code_limit;
  if (multiplies_integers && target.prefers_lane_budget && format.symmetric && plan.bits == 8) format.lane_channels = 2;
  // Weights that hold their inputs' scales are too small for fp16.
  const bool narrow_model = settings.precision.bits.value_or(8) < 8 || plan.bits < 8;
  format.half_scales = precision.half_scales.value_or(narrow_model && !is_static) && !format.integer_zero_points &&
                       !(is_static && target.per_channel_activations);
  return format;
}

LayerProblem pose_problem(const Graph& graph, const Node& node, LayerPlan& plan, const Settings& settings,
                          const Target& target) {
  const Value& value = graph[plan.weights];
  const auto* conv = node.as<op::ConvT>();
  LayerProblem problem{.weights = value.constant->load(), .groups = conv != nullptr ? conv->groups : 1};
  const Shape& shape = problem.weights.shape();
  require(problem.groups > 0 && shape[0] % problem.groups == 0, "{} output channels cannot form {} groups", shape[0],
          problem.groups);
  const auto largest =
      std::bit_cast<float>(largest_magnitude_bits(problem.weights.data<float>(), problem.weights.size()));
  require(std::isfinite(largest), "its weights '{}' hold {}", value.name, std::isnan(largest) ? "NaN" : "infinity");
  require(largest < 1e30F, "its weights '{}' reach {}, which is too large to quantize", value.name, largest);

  WeightFormat& format = problem.format = weight_format(graph, node, plan, settings, target);
  format.half_scales &= largest < 3e4F && largest > std::ldexp(1.0F, plan.bits - 17);
  if (plan.precision.half_scales.value_or(false) && !format.half_scales) plan.add_note("its scales need fp32");

  const size_t ranges = value.trained_ranges.size();
  if (format.block == 0 && (ranges == 1 || ranges == static_cast<size_t>(shape[0]))) {
    problem.trained_ranges = value.trained_ranges;
    format.lane_channels = 0;
  }
  problem.search = search_for(plan.bits, settings);
  return problem;
}

}  // namespace bitfold::quantizer
