#pragma once

#include "graph/graph.h"

namespace bitfold {

// Gives a node's outputs their element types, and their ranks where the inputs' hints settle them. Dimensions stay
// free, but for the length of a vector that may become a shape. Unlike `annotate_types` this needs no input shapes, and
// works on a graph that is half built, which is when importers and exporters must choose how to compose an operator.
void hint_output_types(Graph& graph, const Node& node);

}  // namespace bitfold
