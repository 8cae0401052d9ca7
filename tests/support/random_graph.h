// Small float models for tests: written by hand, or drawn at random.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace bitfold::test {

// Adds nodes with random weights. Node i has the origin "layer<i>", and its output the name "value<i>".
class GraphMaker {
 public:
  explicit GraphMaker(uint32_t seed = 1) : seed_(seed * 1000) {}

  Graph graph;

  ValueId input(const Shape& shape);
  // The graph so far, with these outputs.
  Graph finish(std::vector<ValueId> outputs) const;

  template <class Attributes>
  ValueId add(Attributes attributes, std::vector<ValueId> inputs) {
    const std::string number = std::to_string(graph.nodes.size());
    const ValueId output = graph.add_node(std::move(attributes), std::move(inputs), "value" + number);
    graph.nodes.back().origins = {{"layer" + number, std::string(graph.nodes.back().type())}};
    return output;
  }

  ValueId weights(const Shape& shape, float low = -1, float high = 1);
  ValueId scalar(float value) { return graph.add_constant(Tensor::scalar(value)); }
  ValueId ints(const std::vector<int64_t>& values) { return graph.add_constant(Tensor::of(values)); }

  // With a bias. `shape` is that of the weights.
  ValueId conv(ValueId x, const Shape& shape, op::ConvT attributes = {});
  ValueId batch_norm(ValueId x, int64_t channels);
  ValueId binary(op::BinaryKind kind, ValueId a, ValueId b) { return add(op::BinaryT{.kind = kind}, {a, b}); }
  ValueId plus(ValueId a, ValueId b) { return binary(op::BinaryKind::Add, a, b); }
  ValueId times(ValueId a, ValueId b) { return binary(op::BinaryKind::Mul, a, b); }
  ValueId activate(op::ActivationKind kind, ValueId x, float alpha = 0, float beta = 0);
  ValueId relu(ValueId x) { return activate(op::ActivationKind::Relu, x); }
  ValueId reshape(ValueId x, const Shape& shape) { return add(op::ReshapeT{}, {x, ints(shape)}); }
  ValueId transpose(ValueId x, const Shape& perm) { return add(op::TransposeT{.perm = perm}, {x}); }

 private:
  uint32_t seed_;
};

// An image network of about `steps` layers, with branches, in the forms that exporters leave. The same for the same
// seed. For odd seeds the batch is free.
Graph random_graph(uint32_t seed, int steps = 12);

// `free_size` stands in for each free dimension.
std::vector<Tensor> random_inputs(const Graph& graph, uint32_t seed = 1, int64_t free_size = 2);

// The lowest SQNR among the outputs of two graphs, on random inputs.
double worst_sqnr(const Graph& expected, const Graph& actual, int64_t free_size = 2);

}  // namespace bitfold::test
