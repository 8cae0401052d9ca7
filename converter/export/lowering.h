// Rewrites a graph with the simpler nodes that other formats have.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace bitfold {

// Replaces each node for which `keeps` is false, if it is one of these, and asks again about the replacements:
//   Conv        a bare Conv, then Binary and Activate nodes for its residual, activation and final affine step
//   Activate    Swish, HardSwish, HardSigmoid, Gelu and GeluTanh, by their formulas
//   Pool        Adaptive, by a window or by matrix products
//   Binary      Mod on floats
//   LayerNorm, Attention and Rotary, by their formulas
// Any other node stays, for the exporter to refuse. The last replacement takes over the node's output, with its name
// and quantization; the values between have no name, and the hints of import/type_hints.h.
//
// Every Conv but a Dense one, and every Window Pool, then has strides, dilations and Explicit pads (every start, then
// every end) for each axis, and no `output_size`. Only a SAME mode whose pads depend on a free dimension stays.
// Shapes are read from the hints that `optimize` leaves.
Graph lower(Graph graph, const std::function<bool(const Graph&, const Node&)>& keeps);

// Whether a Conv does no more than multiply and add its bias.
bool is_bare_conv(const Node& node);

// Whether a Relu or Clip changes nothing once the result is rounded so, because the codes end where it would clip.
bool saturation_clips(op::ActivationKind kind, float alpha, float beta, const Quantization& quantization);

}  // namespace bitfold
