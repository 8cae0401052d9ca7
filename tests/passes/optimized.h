#pragma once

#include <catch2/catch.hpp>
#include <string>

#include "passes/passes.h"
#include "tests/support/random_graph.h"

namespace bitfold::test {

// Optimizes a copy, and checks that it has the same results, inputs and outputs.
inline Graph optimized(const Graph& original, const Target& target = native_target(), int64_t free_size = 2) {
  Graph graph = original;
  optimize(graph, target);
  REQUIRE(worst_sqnr(original, graph, free_size) > 90);
  for (size_t i = 0; i < original.inputs.size(); ++i) {
    REQUIRE(graph[graph.inputs.at(i)].name == original[original.inputs[i]].name);
  }
  for (size_t i = 0; i < original.outputs.size(); ++i) {
    REQUIRE(graph[graph.outputs.at(i)].name == original[original.outputs[i]].name);
  }
  return graph;
}

// As "Conv Pool".
inline std::string operators_of(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes) text += (text.empty() ? "" : " ") + std::string(node.type());
  return text;
}

}  // namespace bitfold::test
