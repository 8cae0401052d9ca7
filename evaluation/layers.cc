#include "evaluation/layers.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace bitfold {
namespace {

// A Conv's weights, or an embedding table.
ValueId weights_of_layer(const Graph& graph, const Node& node) {
  const ValueId id = node.as<op::ConvT>()     ? node.input(kConvWeights)
                     : node.as<op::GatherT>() ? node.input(0)
                                              : kNoValue;
  if (id == kNoValue || !graph[id].is_constant() || graph[id].dtype != DType::F32) return kNoValue;
  return graph[id].packed || graph[id].constant->shape().size() >= 2 ? id : kNoValue;
}

std::string describe_packing(const Node& node, const PackedWeights& packed) {
  const auto* conv = node.as<op::ConvT>();
  const op::Arithmetic arithmetic = conv != nullptr ? conv->arithmetic : op::Arithmetic::Float;
  const char* mode = arithmetic == op::Arithmetic::Static   ? "static"
                     : arithmetic == op::Arithmetic::Hybrid ? "hybrid"
                                                            : "weight-only";
  return fmt::format("{}, {} bits{}{}", mode, packed.bits, packed.symmetric() ? "" : ", asymmetric",
                     packed.blocks() > 1 ? fmt::format(", blocks of {}", packed.block) : "");
}

}  // namespace

LayerReport describe_layer(const Graph& graph, const Node& node) {
  LayerReport layer{.name = std::string(node.name()),
                    .type = node.origins.empty() ? std::string(node.type()) : node.origins[0].type,
                    .precision = "float",
                    .note = node.note};
  const ValueId output = node.outputs.empty() ? kNoValue : node.outputs[0];
  if (output != kNoValue && graph[output].quantization) {
    const Quantization& grid = *graph[output].quantization;
    layer.range = Range{};
    for (int64_t channel = 0; channel < std::ssize(grid.scales); ++channel) {
      const float zero = grid.zero_point(channel);
      layer.range->min = std::min(layer.range->min, -zero * grid.scale(channel));
      layer.range->max = std::max(layer.range->max, (255 - zero) * grid.scale(channel));
    }
  }
  const ValueId id = weights_of_layer(graph, node);
  if (id == kNoValue) {
    if (layer.range) layer.precision = "8-bit output";
  } else if (const auto& packed = graph[id].packed) {
    layer.precision = describe_packing(node, *packed);
    layer.bits = packed->bits;
    layer.weights = element_count(packed->shape);
    layer.bytes = packed->stream.bytes().size() +
                  (packed->scales.size() + packed->offsets.size()) * (packed->half_scales ? 2 : 4);
  } else {
    layer.weights = graph[id].constant->size();
    layer.bytes = static_cast<uint64_t>(layer.weights) * size_of(graph[id].constant->dtype());
  }
  return layer;
}

std::vector<LayerReport> describe_layers(const Graph& graph) {
  std::vector<LayerReport> layers;
  std::set<const void*> counted;
  const std::function<void(const std::vector<Node>&)> visit = [&](const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      for (const Block& block : node.blocks) visit(block.nodes);
      const ValueId id = weights_of_layer(graph, node);
      if (id == kNoValue && node.note.empty()) continue;
      LayerReport& layer = layers.emplace_back(describe_layer(graph, node));
      if (id == kNoValue) continue;
      const Value& weights = graph[id];
      if (counted.insert(weights.packed ? static_cast<const void*>(weights.packed.get()) : &weights).second) continue;
      layer.bytes = 0;
      layer.note += (layer.note.empty() ? "" : "; ") + std::string("shares an earlier layer's weights");
    }
  };
  visit(graph.nodes);
  return layers;
}

std::string summarize_precision(const std::vector<LayerReport>& layers) {
  std::map<std::string, int> counts;
  for (const LayerReport& layer : layers) {
    if (layer.weights > 0) ++counts[layer.precision];
  }
  std::vector<std::pair<std::string, int>> kinds(counts.begin(), counts.end());
  std::stable_sort(kinds.begin(), kinds.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
  std::vector<std::string> parts;
  parts.reserve(kinds.size());
  for (const auto& [precision, count] : kinds)
    parts.push_back(fmt::format("{} layer{} {}", count, count > 1 ? "s" : "", precision));
  return fmt::to_string(fmt::join(parts, "; "));
}

}  // namespace bitfold
