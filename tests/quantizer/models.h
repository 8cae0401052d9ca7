// Small random models, and how close their quantized forms come.
#pragma once

#include <string>
#include <vector>

#include "evaluation/samples.h"
#include "quantizer/quantizer.h"

namespace bitfold::test {

// Builds a graph whose nodes are named after their outputs.
class ModelMaker {
 public:
  Graph graph;

  ValueId input(const std::string& name, const Shape& shape, DType dtype = DType::F32) {
    return graph.add_input(name, dtype, shape);
  }
  ValueId constant(const Tensor& tensor) { return graph.add_constant(tensor); }
  // Scaled so that a layer keeps its input's magnitude.
  Tensor random_weights(const Shape& shape);

  template <class Attributes>
  ValueId add(const std::string& name, Attributes attributes, std::vector<ValueId> inputs) {
    const ValueId output = graph.add_node(std::move(attributes), std::move(inputs), name);
    graph.nodes.back().origins = {{name, std::string(graph.nodes.back().type())}};
    return output;
  }
  // Dense if the weights are a matrix, and otherwise padded to keep the size.
  ValueId layer(const std::string& name, ValueId x, const Tensor& weights, op::ConvT attributes = {});
  ValueId layer(const std::string& name, ValueId x, const Shape& weights, const op::ConvT& attributes = {}) {
    return layer(name, x, random_weights(weights), attributes);
  }
  ValueId relu(const std::string& name, ValueId x);
  ValueId binary(const std::string& name, op::BinaryKind kind, ValueId a, ValueId b);

  Graph finish(const std::vector<ValueId>& outputs, const Target& target = native_target());

 private:
  uint32_t seed_ = 1;
};

// Depthwise, residual, concatenated and pooled layers, on 1x3x12x12 images.
Graph small_network(const Target& target = native_target());

// Neighbouring elements are correlated, as in real data.
MemorySamples smooth_samples(const Shape& shape, size_t count, uint32_t seed);

// Of the worst output, pooled over the samples.
double model_sqnr(const Graph& reference, const Graph& candidate, const SampleSource& samples);

// One scale per tensor, rounded layer outputs and integer biases, as other runtimes have.
Target per_tensor_target();

const Node& node_named(const Graph& graph, std::string_view name);
const LayerFacts& layer_named(const Quantized& model, std::string_view name);

}  // namespace bitfold::test
