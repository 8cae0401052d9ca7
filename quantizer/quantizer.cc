#include "quantizer/quantizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "graph/topology.h"
#include "quantizer/layer_plans.h"
#include "quantizer/walk.h"

namespace bitfold {
namespace {

void check_precision(const Precision& precision) {
  const int bits = precision.bits.value_or(8);
  require(bits >= 2 && bits <= 8, "weights cannot have {} bits; use 2 to 8", bits);
  require(precision.block.value_or(0) >= 0, "the block size is {}; use a positive size, or 0 for whole channels",
          precision.block.value_or(0));
  const double percentile = precision.percentile.value_or(100);
  require(percentile > 50 && percentile <= 100, "the percentile is {}; it must be above 50, and at most 100",
          percentile);
}

bool rule_applies_within(const LayerRule& rule, const std::vector<Node>& nodes) {
  return std::ranges::any_of(nodes, [&](const Node& node) {
    return quantizer::rule_applies(rule, node) ||
           std::ranges::any_of(node.blocks, [&](const Block& block) { return rule_applies_within(rule, block.nodes); });
  });
}

std::vector<LayerFacts> layer_facts(const Graph& graph) {
  std::vector<LayerFacts> layers;
  std::unordered_set<ValueId> counted;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const ValueId id = quantizer::weights_of(graph, node);
    if (id == kNoValue || !graph[id].is_constant()) continue;
    LayerFacts facts{.node = index,
                     .name = std::string(node.name()),
                     .type = node.origins.empty() ? std::string(node.type()) : node.origins.front().type,
                     .weights = element_count(*graph[id].shape)};
    facts.bytes = static_cast<uint64_t>(facts.weights) * sizeof(float);
    if (const auto& packed = graph[id].packed) {
      const auto* conv = node.as<op::ConvT>();
      const op::Arithmetic arithmetic = conv != nullptr ? conv->arithmetic : op::Arithmetic::Float;
      facts.mode = Mode::WeightOnly;
      if (arithmetic != op::Arithmetic::Float)
        facts.mode = arithmetic == op::Arithmetic::Static ? Mode::Static : Mode::Hybrid;
      facts.bits = packed->bits;
      facts.block = packed->block;
      facts.bytes = packed->stream.bytes().size() +
                    (packed->scales.size() + packed->offsets.size()) * (packed->half_scales ? 2 : 4);
    }
    if (!counted.insert(id).second) facts.bytes = 0;
    layers.push_back(std::move(facts));
  }
  return layers;
}

}  // namespace

Mode resolve_mode(const Graph& graph, const Settings& settings, bool has_samples) {
  const bool has_ranges = std::ranges::any_of(graph.values, [](const Value& value) {
    return !value.is_constant() && (value.quantization || !value.trained_ranges.empty());
  });
  return settings.precision.mode.value_or(has_samples || has_ranges || !settings.ranges.empty() ? Mode::Static
                                                                                                : Mode::Hybrid);
}

void check_settings(const Graph& graph, const Settings& settings) {
  check_precision(settings.precision);
  for (const LayerRule& rule : settings.rules) {
    const std::string what = fmt::format("the rule for{}{}", rule.name.empty() ? "" : " name '" + rule.name + "'",
                                         rule.type.empty() ? "" : " type '" + rule.type + "'");
    in_context(what, [&] { check_precision(rule.precision); });
    require(rule_applies_within(rule, graph.nodes), "{} matches no layer; `bitfold inspect` lists them", what);
  }
  if (settings.ranges.empty()) return;
  const std::vector<std::string> names = quantizer::tensor_names(graph);
  const std::unordered_set<std::string_view> known(names.begin(), names.end());
  for (const auto& [name, ranges] : settings.ranges) {
    require(!name.empty() && known.contains(name), "there is a range for '{}', but the model has no such tensor", name);
    require(!ranges.empty(), "the list of ranges for '{}' is empty", name);
    for (const Range range : ranges) {
      require(std::isfinite(range.max - range.min) && range.min <= range.max,
              "the range of '{}' is [{}, {}]; it must be finite, with the minimum first", name, range.min, range.max);
    }
  }
}

Quantized quantize(const Graph& graph, const SampleSource* calibration, const Settings& settings, const Target& target,
                   const QuantizeProgress& progress) {
  check_settings(graph, settings);
  const Mode mode = resolve_mode(graph, settings, calibration != nullptr);
  require(
      mode != Mode::Static || calibration != nullptr || resolve_mode(graph, {.ranges = settings.ranges}, false) == mode,
      "static mode needs calibration data or saved ranges; give one of them, or use hybrid mode");
  Quantized result = quantizer::walk(graph, calibration, settings, target, quantizer::Coupling::Sequential, progress);
  // Biases that were replaced, and ranges that were used, have no place in a file.
  const std::vector<Node> nodes = result.graph.nodes;
  for (Value& value : result.graph.values) value.trained_ranges.clear();
  result.graph = extract(result.graph, nodes, result.graph.inputs, result.graph.outputs);
  std::unordered_map<ValueId, ValueId> new_ids;
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (size_t i = 0; i < nodes[index].outputs.size(); ++i) {
      new_ids[nodes[index].outputs[i]] = result.graph.nodes[index].outputs[i];
    }
  }
  for (TensorFacts& tensor : result.tensors) tensor.value = new_ids[tensor.value];
  result.layers = layer_facts(result.graph);
  return result;
}

}  // namespace bitfold
