#pragma once

#include "graph/graph.h"

namespace bitfold {

// Fails unless the graph is well formed: every id names a value, each value is made once and before it is read, scales
// are usable, and each layer has the weights and scales that its arithmetic needs. Operators check shapes when planned.
void validate(const Graph& graph);

}  // namespace bitfold
