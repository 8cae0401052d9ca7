#pragma once

#include "graph/graph.h"

namespace bitfold {

// Whether a Hybrid layer is written with DynamicQuantizeLinear, which rounds its whole input to one uint8 scale. The
// others are written as MatMulNBits, or else as weight-only layers: ONNX has no integer operator for them.
bool uses_dynamic_quantize_linear(const Graph& graph, const Node& node);

}  // namespace bitfold
