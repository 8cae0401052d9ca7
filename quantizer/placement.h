// Which activations should be stored as codes, worked out backwards from the Static layers that read them.
#pragma once

#include <optional>
#include <vector>

#include "graph/topology.h"
#include "quantizer/activations.h"
#include "quantizer/layer_plans.h"

namespace bitfold::quantizer {

// What the readers of one value want of it.
struct Demand {
  bool direct = false;       // a Static layer multiplies it
  bool wanted = false;       // that, or it reaches one through operators that run on codes
  bool blocked = false;      // some reader needs it unrounded
  bool pinned = false;       // a rule keeps a neighbour in float
  bool feeds_layer = false;  // by any path
  // Of the Static layers that would get its scales:
  bool dense_readers = false;     // any of Dense form
  bool spatial_readers = false;   // any convolution
  bool weights_at_stake = false;  // any but a depthwise one
  int first_reader = Topology::kNoNode;
  std::vector<float> importance;  // each channel's squared weight in them; empty if unknown

  ChannelAxis axis() const { return dense_readers && !spatial_readers ? ChannelAxis::Last : ChannelAxis::Second; }
};

// The inputs whose elements a node only selects or rearranges, so that it can work on codes of one scale.
// None for other nodes.
std::vector<ValueId> moved_inputs(const Graph& graph, const Node& node);

// The quantization that costs output `index` nothing, given those of the node's inputs.
std::optional<Quantization> inherited_quantization(const Graph& graph, const Node& node, size_t index,
                                                   const Target& target);

// One for each value.
std::vector<Demand> find_demands(const Graph& graph, const std::vector<LayerPlan>& plans, const Target& target);

// Whether the target has an integer kernel for this node, which is no layer.
bool runs_on_codes(const Node& node, const Target& target);

// Axis 1 of the value's shape hint, or 0.
int64_t channel_count(const Value& value);

}  // namespace bitfold::quantizer
