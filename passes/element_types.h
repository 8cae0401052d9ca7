#pragma once

#include "graph/graph.h"

namespace bitfold {

// The element type of one of a node's outputs, given those of its inputs.
DType output_dtype(const Graph& graph, const Node& node, size_t output);

// Sets the element type of every computed value. Needs no shapes.
void propagate_dtypes(Graph& graph);

}  // namespace bitfold
