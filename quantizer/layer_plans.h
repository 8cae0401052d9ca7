// What the settings, the target and the defaults ask of each node.
#pragma once

#include <string>
#include <vector>

#include "quantizer/layer_fit.h"
#include "quantizer/quantizer.h"

namespace bitfold::quantizer {

struct LayerPlan {
  ValueId weights = kNoValue;  // of a layer or an embedding table, if they are to be quantized
  Mode mode = Mode::Float;
  bool kept_float = false;  // by a rule
  bool shared = false;      // other nodes read the same weights
  int bits = 8;
  Precision precision;
  std::string note;

  void add_note(std::string_view more);
};

op::Arithmetic arithmetic_of(Mode mode);

bool rule_applies(const LayerRule& rule, const Node& node);

// The input of a node that holds weights (a Conv's, or an embedding table), or kNoValue.
ValueId weights_of(const Graph& graph, const Node& node);

bool is_depthwise(const Graph& graph, const Node& node);

// Layers that keep 8 bits unless a rule says otherwise: for each top-level node, the reason or nothing.
std::vector<std::string_view> sensitive_layers(const Graph& graph);

// For a node whose place in the graph does not matter, such as one in a block.
LayerPlan plan_layer(const Graph& graph, const Node& node, const Settings& settings, Mode model_mode,
                     const Target& target, std::string_view sensitivity);

// One plan for each top-level node. Weights that some readers need in float are given a second value.
std::vector<LayerPlan> plan_layers(Graph& graph, const Settings& settings, Mode model_mode, const Target& target);

WeightFormat weight_format(const Graph& graph, const Node& node, const LayerPlan& plan, const Settings& settings,
                           const Target& target);

// The format and the search for a planned layer, with no moments yet. Fails on weights that are not finite.
LayerProblem pose_problem(const Graph& graph, const Node& node, LayerPlan& plan, const Settings& settings,
                          const Target& target);

// How saved ranges know a tensor: by its name, or failing that by its producer's.
std::vector<std::string> tensor_names(const Graph& graph);

}  // namespace bitfold::quantizer
