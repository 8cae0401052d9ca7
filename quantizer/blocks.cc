#include "quantizer/blocks.h"

#include <algorithm>
#include <unordered_set>

#include "quantizer/layer_plans.h"

namespace bitfold::quantizer {
namespace {

void collect_layers(const Graph& graph, Node& node, std::vector<Node*>& layers) {
  for (Block& block : node.blocks) {
    for (Node& inner : block.nodes) {
      collect_layers(graph, inner, layers);
      if (weights_of(graph, inner) != kNoValue) layers.push_back(&inner);
    }
  }
}

}  // namespace

void quantize_blocks(const Graph& source, Node& node, Graph& quantized, const Settings& settings, Mode mode,
                     const Target& target) {
  std::vector<Node*> layers;
  collect_layers(source, node, layers);
  // A tied table takes the format of the layer that multiplies by it, so the tables go last.
  std::unordered_set<ValueId> tables;
  auto table = std::stable_partition(layers.begin(), layers.end(), [](Node* layer) { return layer->as<op::ConvT>(); });
  for (; table != layers.end(); ++table) tables.insert(weights_of(source, **table));
  for (Node* layer : layers) {
    auto* conv = layer->as<op::ConvT>();
    const bool is_table = tables.contains(weights_of(source, *layer));
    if (is_table && !target.packed_tables) continue;
    LayerPlan plan =
        plan_layer(source, *layer, settings, mode, target,
                   is_table ? "an embedding table" : (is_depthwise(source, *layer) ? "a depthwise layer" : ""));
    if (plan.mode == Mode::Static) {
      plan.mode = target.hybrid_fallback ? Mode::Hybrid : Mode::WeightOnly;
      plan.add_note("not calibrated, as it is inside a conditional");
    }
    if (plan.weights != kNoValue && !quantized[plan.weights].packed) {
      quantized.set_packed(plan.weights, fit_layer(pose_problem(source, *layer, plan, settings, target)).weights);
    }
    if (plan.weights != kNoValue && conv != nullptr) conv->arithmetic = arithmetic_of(plan.mode);
    layer->note = plan.note;
  }
}

}  // namespace bitfold::quantizer
