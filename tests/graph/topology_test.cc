#include "graph/topology.h"

#include <catch2/catch.hpp>

namespace bitfold {

TEST_CASE("prune drops what no output needs and keeps every input") {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, Shape{2});
  graph.add_input("unused", DType::F32, Shape{2});
  graph.add_node(op::UnaryT{}, {x}, "dead");
  graph.outputs = {graph.add_node(op::BinaryT{}, {x, graph.add_constant(Tensor::scalar(1.0F))}, "y")};

  prune(graph);

  REQUIRE(graph.nodes.size() == 1);
  CHECK(graph.inputs.size() == 2);
  CHECK(graph.find("dead") == kNoValue);
  CHECK(graph[graph.outputs[0]].name == "y");
}

TEST_CASE("an isolated node takes each variable input once") {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, Shape{2});
  const ValueId a = graph.add_node(op::UnaryT{}, {x}, "a");
  graph.outputs = {graph.add_node(op::ConcatT{.axis = 0}, {a, graph.add_constant(Tensor::of<float>({1})), a})};

  const Graph part = isolate(graph, graph.nodes[1]);

  REQUIRE(part.inputs.size() == 1);
  CHECK(part[part.inputs[0]].name == "a");
  CHECK(Topology(graph).readers(a).size() == 2);
  CHECK(Topology(graph).only_reader(x) == 0);
}

}  // namespace bitfold
