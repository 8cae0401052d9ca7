#include "tests/quantizer/models.h"

#include <algorithm>
#include <cmath>

#include "passes/passes.h"
#include "runtime_min/session.h"
#include "tests/support/tensors.h"

namespace bitfold::test {

Tensor ModelMaker::random_weights(const Shape& shape) {
  const float bound = std::sqrt(3 * static_cast<float>(shape[0]) / static_cast<float>(element_count(shape)));
  const Tensor weights = random_tensor(shape, ++seed_, -bound, bound);
  const Tensor more = random_tensor(shape, ++seed_, -bound, bound);
  for (int64_t i = 0; i < weights.size(); ++i) weights.data<float>()[i] += more.data<float>()[i];
  return weights;
}

ValueId ModelMaker::layer(const std::string& name, ValueId x, const Tensor& weights, op::ConvT attributes) {
  if (weights.rank() == 2) {
    attributes.form = op::ConvForm::Dense;
  } else if (attributes.pads.empty()) {
    attributes.pad_mode = op::PadMode::SameUpper;
  }
  const Tensor bias = random_tensor({weights.shape()[0]}, ++seed_, -0.1F, 0.1F);
  return add(name, attributes, {x, graph.add_constant(weights, name + ".weight"), constant(bias)});
}

ValueId ModelMaker::relu(const std::string& name, ValueId x) {
  op::ActivateT activate;
  activate.kind = op::ActivationKind::Relu;
  return add(name, activate, {x});
}

ValueId ModelMaker::binary(const std::string& name, op::BinaryKind kind, ValueId a, ValueId b) {
  op::BinaryT attributes;
  attributes.kind = kind;
  return add(name, attributes, {a, b});
}

Graph ModelMaker::finish(const std::vector<ValueId>& outputs, const Target& target) {
  graph.outputs = outputs;
  optimize(graph, target);
  return graph;
}

Graph small_network(const Target& target) {
  ModelMaker maker;
  const ValueId stem =
      maker.relu("stem.relu", maker.layer("stem", maker.input("image", {1, 3, 12, 12}), {24, 3, 3, 3}));
  op::ConvT depthwise;
  depthwise.groups = 24;
  const ValueId spatial = maker.relu("spatial.relu", maker.layer("spatial", stem, {24, 1, 3, 3}, depthwise));
  const ValueId mixed = maker.layer("mix", spatial, {24, 24, 1, 1});
  const ValueId sum = maker.relu("sum.relu", maker.binary("sum", op::BinaryKind::Add, mixed, stem));
  const ValueId left = maker.relu("left.relu", maker.layer("left", sum, {10, 24, 1, 1}));
  const ValueId right = maker.relu("right.relu", maker.layer("right", sum, {13, 24, 3, 3}));
  op::ConcatT concat;
  concat.axis = 1;
  op::PoolT pool;
  pool.kernel = pool.strides = {2, 2};
  const ValueId pooled = maker.add("pool", pool, {maker.add("joined", concat, {left, right})});
  return maker.finish({maker.layer("head", pooled, {16, 23, 1, 1})}, target);
}

MemorySamples smooth_samples(const Shape& shape, size_t count, uint32_t seed) {
  std::vector<std::vector<Tensor>> samples;
  for (size_t i = 0; i < count; ++i) {
    const Tensor tensor = random_tensor(shape, seed * 1000 + static_cast<uint32_t>(i));
    float level = 0;
    for (float& value : tensor.values<float>()) value = level = 0.8F * level + 0.6F * value;
    samples.push_back({tensor});
  }
  return MemorySamples(samples);
}

double model_sqnr(const Graph& reference, const Graph& candidate, const SampleSource& samples) {
  const auto outputs_of = [&](const Graph& graph) {
    const Session session(graph);
    std::vector<std::vector<float>> outputs(graph.outputs.size());
    for (size_t sample = 0; sample < samples.size(); ++sample) {
      const std::vector<Tensor> tensors = session.run(samples.load(sample));
      for (size_t i = 0; i < tensors.size(); ++i) {
        outputs[i].insert(outputs[i].end(), tensors[i].data<float>(), tensors[i].data<float>() + tensors[i].size());
      }
    }
    return outputs;
  };
  const auto expected = outputs_of(reference);
  const auto actual = outputs_of(candidate);
  double worst = INFINITY;
  for (size_t i = 0; i < expected.size(); ++i) {
    worst = std::min(worst, sqnr(Tensor::of(expected[i]), Tensor::of(actual[i])));
  }
  return worst;
}

Target per_tensor_target() {
  return {.name = "other",
          .fused_activations = {op::ActivationKind::None, op::ActivationKind::Relu},
          .float_dense_outputs = true,
          .integer_operators = {op::Op::Pool, op::Op::Binary, op::Op::Concat},
          .dense_code_limit = 64,
          .integer_bias = true,
          .integer_zero_points = true};
}

const Node& node_named(const Graph& graph, std::string_view name) {
  const auto found = std::ranges::find(graph.nodes, name, &Node::name);
  require(found != graph.nodes.end(), "no node '{}'", name);
  return *found;
}

const LayerFacts& layer_named(const Quantized& model, std::string_view name) {
  const auto found = std::ranges::find(model.layers, name, &LayerFacts::name);
  require(found != model.layers.end(), "no layer '{}'", name);
  return *found;
}

}  // namespace bitfold::test
