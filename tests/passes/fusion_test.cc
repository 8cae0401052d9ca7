#include "tests/passes/optimized.h"

namespace bitfold::test {
namespace {

using Activation = op::ActivationKind;
using Arithmetic = op::BinaryKind;

const op::ConvT& conv_at(const Graph& graph, size_t index) {
  REQUIRE(graph.nodes.at(index).as<op::ConvT>() != nullptr);
  return *graph.nodes[index].as<op::ConvT>();
}

}  // namespace

TEST_CASE("a residual block becomes one Conv that remembers its layers") {
  GraphMaker m;
  const ValueId x = m.input({kFreeDim, 4, kFreeDim, kFreeDim});
  const ValueId sum = m.plus(x, m.batch_norm(m.conv(x, {4, 4, 3, 3}, {.pads = {1, 1}}), 4));
  const Graph original = m.finish({m.plus(m.times(m.relu(sum), m.weights({1})), m.weights({1}))});
  const Graph graph = optimized(original);
  REQUIRE(operators_of(graph) == "Conv");
  REQUIRE(graph.nodes[0].origins.size() == 6);
  for (size_t i = 0; i < 6; ++i) CHECK(graph.nodes[0].origins[i].name == "layer" + std::to_string(i));
  CHECK(operators_of(optimized(original, Target{})) == "Conv Binary Activate Binary Binary");
}

TEST_CASE("a residual may come late, but may not be the larger operand") {
  GraphMaker m;
  const ValueId x = m.input({1, 4, kFreeDim, kFreeDim});
  CHECK(conv_at(optimized(m.finish({m.plus(m.relu(m.conv(x, {4, 4, 1, 1})), x)})), 0).late_residual);
  const ValueId pooled = m.add(op::PoolT{.extent = op::PoolExtent::Global}, {x});
  CHECK(operators_of(optimized(m.finish({m.plus(m.conv(pooled, {4, 4, 1, 1}), x)}))) == "Pool Conv Binary");
  CHECK(operators_of(optimized(m.finish({m.plus(m.conv(x, {4, 4, 1, 1}), pooled)}))) == "Pool Conv");
}

TEST_CASE("nothing is folded across a value that is read elsewhere, or rounded") {
  GraphMaker m;
  const ValueId y = m.conv(m.input({1, 3, 4, 4}), {4, 3, 1, 1});
  const ValueId normalized = m.batch_norm(y, 4);
  CHECK(operators_of(optimized(m.finish({normalized, y}))) == "Conv BatchNorm");
  m.graph[y].quantization = Quantization{{0.1F}, {128}};
  CHECK(operators_of(optimized(m.finish({normalized}))) == "Conv BatchNorm");
}

TEST_CASE("a constant along another axis, or of higher rank, is not a bias") {
  GraphMaker m;
  const ValueId y = m.conv(m.input({1, 4, 4, 4}), {4, 4, 1, 1});
  CHECK(operators_of(optimized(m.finish({m.plus(y, m.weights({4}))}))) == "Conv Binary");
  CHECK(operators_of(optimized(m.finish({m.plus(y, m.weights({1, 1, 1, 1, 1}))}))) == "Conv Binary");
}

TEST_CASE("folding leaves shared weights alone, and scales trained ranges") {
  GraphMaker m;
  const ValueId x = m.input({1, 2, 3, 3});
  const ValueId shared = m.weights({2, 2, 1, 1});
  m.graph[shared].trained_ranges = {{-1, 0.5F}};
  const ValueId scales = m.graph.add_constant(Tensor::of<float>({2, 1, 1}, {2, -4}));
  const ValueId scaled = m.times(m.add(op::ConvT{}, {x, shared}), scales);
  const Graph graph = optimized(m.finish({scaled, m.add(op::ConvT{}, {x, shared})}));
  REQUIRE(operators_of(graph) == "Conv Conv");
  const std::vector<Range>& ranges = graph[graph.nodes[0].inputs[kConvWeights]].trained_ranges;
  REQUIRE(ranges.size() == 2);
  CHECK((ranges[1].min == -2 && ranges[1].max == 4));
}

TEST_CASE("a step before a Conv is folded where padding allows, and where it is mild") {
  GraphMaker m;
  const ValueId x = m.input({1, 4, 5, 5});
  const ValueId scaled = m.times(x, m.weights({4, 1, 1}, 1, 2));
  const ValueId shifted = m.plus(scaled, m.weights({4, 1, 1}));
  const op::ConvT padded{.pads = {1, 1}};
  CHECK(operators_of(optimized(m.finish({m.conv(shifted, {6, 2, 3, 3}, {.groups = 2})}))) == "Conv");
  CHECK(operators_of(optimized(m.finish({m.conv(scaled, {6, 4, 3, 3}, padded)}))) == "Conv");
  CHECK(optimized(m.finish({m.conv(shifted, {6, 4, 3, 3}, padded)})).nodes.size() > 1);
  CHECK(operators_of(optimized(m.finish({m.conv(m.plus(x, m.scalar(-1000)), {6, 4, 1, 1})}))) == "Binary Conv");
}

TEST_CASE("zero padding moves into the Conv") {
  GraphMaker m;
  const ValueId padded = m.add(op::PadT{}, {m.input({1, 2, 5, 5}), m.ints({1, 2}), kNoValue, m.ints({-1})});
  CHECK(conv_at(optimized(m.finish({m.conv(padded, {3, 2, 3, 3}, {.pads = {1, 1}})})), 0).pads == Shape{1, 2, 1, 3});
}

TEST_CASE("zero padding moves into average pooling, but not into max pooling") {
  GraphMaker m;
  const ValueId padded = m.add(op::PadT{}, {m.input({1, 2, 5, 5}), m.ints({0, 0, 1, 1, 0, 0, 1, 0})});
  const auto pool = [&](op::PoolKind kind) {
    return m.finish({m.add(op::PoolT{.kind = kind, .kernel = {3, 3}}, {padded})});
  };
  CHECK(operators_of(optimized(pool(op::PoolKind::Average))) == "Pool");
  CHECK(operators_of(optimized(pool(op::PoolKind::Max))) == "Pad Pool");
}

TEST_CASE("spelled-out activations are recognized") {
  GraphMaker m;
  const ValueId x = m.conv(m.input({1, 3, 6, 6}), {8, 3, 3, 3});
  const auto gate = [&] { return m.activate(Activation::Clip, m.plus(x, m.scalar(3)), 0, 6); };
  const auto sixth = [&](ValueId y) { return m.binary(Arithmetic::Div, y, m.scalar(6)); };
  const std::vector<std::pair<ValueId, Activation>> forms = {
      {sixth(m.times(x, gate())), Activation::HardSwish},
      {m.times(sixth(gate()), x), Activation::HardSwish},
      {m.times(m.times(x, m.scalar(1.0F / 6)), gate()), Activation::HardSwish},
      {m.times(x, m.activate(Activation::HardSigmoid, x, 1.0F / 6, 0.5F)), Activation::HardSwish},
      {sixth(gate()), Activation::HardSigmoid},
      {m.times(x, m.activate(Activation::Sigmoid, m.times(x, m.scalar(1.702F)))), Activation::Swish},
      {m.binary(Arithmetic::Max, m.binary(Arithmetic::Min, x, m.scalar(6)), m.scalar(0)), Activation::Clip},
      {m.binary(Arithmetic::Max, m.times(x, m.scalar(0.2F)), x), Activation::LeakyRelu},
      {m.binary(Arithmetic::Max, x, m.scalar(0)), Activation::Relu},
  };
  for (const auto& form : forms) {
    CAPTURE(form.first);
    const Graph graph = optimized(m.finish({form.first}));
    REQUIRE(operators_of(graph) == "Conv");
    CHECK(conv_at(graph, 0).activation == form.second);
    CHECK(conv_at(graph, 0).post_scale == 1);
  }
}

TEST_CASE("a channels-last model keeps only its first Transpose") {
  GraphMaker m;
  const auto conv = [&](ValueId x) {
    const ValueId y = m.add(op::ConvT{}, {m.transpose(x, {0, 3, 1, 2}), m.weights({4, 4, 1, 1})});
    return m.plus(m.transpose(y, {0, 2, 3, 1}), m.weights({4}));
  };
  const ValueId first = m.relu(conv(m.input({kFreeDim, 5, 6, 4})));
  const ValueId padded = m.add(op::PadT{}, {m.plus(conv(first), first), m.ints({0, 1, 0, 0, 0, 0, 2, 0})});
  const ValueId mean = m.add(op::ReduceT{.kind = op::ReduceKind::Mean}, {conv(padded), m.ints({1, 2})});
  CHECK(operators_of(optimized(m.finish({mean}))) == "Transpose Conv Conv Conv Pool Flatten");
}

TEST_CASE("chains that only move channels become one Gather") {
  GraphMaker m;
  const ValueId x = m.input({kFreeDim, 6, 4, 4});
  const auto shuffle = [&](const Shape& perm) {
    return m.finish({m.reshape(m.transpose(m.reshape(x, {-1, 2, 3, 4, 4}), perm), {-1, 6, 4, 4})});
  };
  CHECK(operators_of(optimized(shuffle({0, 2, 1, 3, 4}))) == "Gather");
  CHECK(operators_of(optimized(shuffle({0, 2, 1, 3, 4}), Target{})) == "Reshape Transpose Reshape");
  CHECK(operators_of(optimized(shuffle({0, 2, 1, 4, 3}))) == "Reshape Transpose Reshape");
  CHECK(operators_of(optimized(shuffle({1, 0, 2, 3, 4}))) == "Reshape Transpose Reshape");

  const ValueId halves = m.reshape(m.transpose(m.reshape(x, {-1, 2, 16}), {1, 0, 2}), {2, -1, 3, 4, 4});
  const auto half = [&](int64_t which) {
    return m.add(op::GatherT{}, {halves, m.graph.add_constant(Tensor::scalar(which))});
  };
  const Graph graph = optimized(m.finish({half(0), half(1)}));
  REQUIRE(operators_of(graph) == "Gather Gather");
  CHECK(graph[graph.nodes[1].inputs[1]].constant->load().to_ints() == Shape{1, 3, 5});
}

}  // namespace bitfold::test
