// Random layers, and the plainest possible account of what they compute.
#pragma once

#include <random>
#include <string>

#include "graph/graph.h"

namespace bitfold::test {

struct LayerCase {
  Graph graph;  // one Conv, whose inputs are the data and perhaps a residual
  std::vector<Tensor> inputs;
  std::string description;
};

// With `winograd`, a 3x3 layer that is large enough for one of Winograd's forms on most instruction sets.
LayerCase random_layer(op::Arithmetic arithmetic, uint32_t seed, bool winograd = false);

// In double precision, before the output is rounded to codes.
Tensor reference_layer(const LayerCase& layer);

}  // namespace bitfold::test
