// Rewrites of a graph that keep its float result. Each takes time in proportion to the graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "graph/target.h"

namespace bitfold {

// Folds constants and linear layers, then fuses as far as the target can. Inputs and outputs keep their names, order
// and layout. Values are numbered afresh, and carry the hints of `annotate_types`.
void optimize(Graph& graph, const Target& target);

// Fills in the type and shape hints of computed values, by trying several sizes for the inputs' free dimensions.
// A dimension that differs between tries is kFreeDim. A shape that depends on data is left empty.
void annotate_types(Graph& graph);

// Whether a parameter has yet to come from a checkpoint.
bool lacks_weights(const Graph& graph);

// Fixes an input's free dimensions. An empty name means the only input.
void set_input_shape(Graph& graph, std::string_view name, const Shape& shape);

// Keeps the part of the graph between the named values. An empty list leaves that end as it is. With new inputs, the
// model's own inputs stay, after them, only if they are still read.
void cut(Graph& graph, const std::vector<std::string>& input_names, const std::vector<std::string>& output_names);

}  // namespace bitfold
