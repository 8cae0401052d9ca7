// A small model for each kind of fault that users have met in other quantizers.
#include <catch2/catch.hpp>
#include <cmath>

#include "tests/quantizer/models.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

const Shape kMap = {1, 6, 10, 10};

Target any_target(bool native) { return native ? native_target() : per_tensor_target(); }

// Checks how many layers stay in float, and that the worst output is sound.
Quantized check_default(const Graph& graph, const Shape& input, const Target& target, int float_layers = 0) {
  CAPTURE(target.name);
  const MemorySamples calibration = smooth_samples(input, 48, 1);
  Quantized model = quantize(graph, &calibration, {}, target);
  CHECK(std::ranges::count(model.layers, Mode::Float, &LayerFacts::mode) == float_layers);
  CHECK(model_sqnr(graph, model.graph, smooth_samples(input, 8, 2)) > 28);
  return model;
}

void scale_rows(const Tensor& weights, const std::vector<float>& factors) {
  for (size_t row = 0; row < factors.size(); ++row) {
    for (float& value : weights.rows(static_cast<int64_t>(row), 1).values<float>()) value *= factors[row];
  }
}

TEST_CASE("a mask of minus infinity") {
  const Target target = any_target(GENERATE(true, false));
  ModelMaker maker;
  const ValueId x = maker.input("x", {1, 6, 16});
  op::MatMulT transposed;
  transposed.transpose_b = true;
  const ValueId scores =
      maker.add("scores", transposed, {maker.layer("q", x, Shape{4, 16}), maker.layer("k", x, Shape{4, 16})});
  const Tensor mask = Tensor::zeros(DType::F32, {6, 6});
  for (int i = 0; i < 36; ++i) mask.data<float>()[i] = i % 6 > i / 6 ? -INFINITY : 0;
  const ValueId masked = maker.binary("masked", op::BinaryKind::Add, scores, maker.constant(mask));
  const ValueId mixed = maker.add("mixed", op::MatMulT(), {maker.add("softmax", op::SoftmaxT(), {masked}), x});
  check_default(maker.finish({maker.layer("out", mixed, Shape{8, 16})}, target), {1, 6, 16}, target);
}

TEST_CASE("channels of very different size that all matter") {
  const Target target = any_target(GENERATE(true, false));
  ModelMaker maker;
  const Tensor first = maker.random_weights({8, 6, 3, 3});
  scale_rows(first, {300, 0, -1, 1000});
  const Tensor second = maker.random_weights({8, 8, 1, 1});
  for (int row = 0; row < 8; ++row) {
    second.data<float>()[row * 8] /= 300;
    second.data<float>()[row * 8 + 3] /= 1000;
  }
  const ValueId hidden = maker.relu("relu", maker.layer("first", maker.input("x", kMap), first));
  // Only a scale per input channel lets 8 bits hold both the small weights and the large.
  check_default(maker.finish({maker.layer("second", hidden, second)}, target), kMap, target,
                target.per_channel_activations ? 0 : 1);
}

TEST_CASE("boxes joined with scores") {
  const Target target = any_target(GENERATE(true, false));
  ModelMaker maker;
  const ValueId hidden = maker.relu("relu", maker.layer("trunk", maker.input("x", kMap), {12, 6, 3, 3}));
  const Tensor head = maker.random_weights({6, 12, 1, 1});
  scale_rows(head, {640, 640, 640, 640});
  const ValueId joined = maker.layer("head", hidden, head);
  op::GatherT gather;
  gather.axis = 1;
  const ValueId scores = maker.add("scores", gather, {joined, maker.constant(Tensor::of<int64_t>({4, 5}))});
  check_default(maker.finish({joined, scores}, target), kMap, target);
}

TEST_CASE("an activation that never fires, and a channel of almost no weight") {
  const Target target = any_target(GENERATE(true, false));
  ModelMaker maker;
  const ValueId x = maker.input("x", kMap);
  const ValueId lowered = maker.binary("lowered", op::BinaryKind::Add, maker.layer("dead", x, {8, 6, 3, 3}),
                                       maker.constant(Tensor::scalar(-100.0F)));
  const ValueId after = maker.layer("after", maker.relu("relu", lowered), {8, 8, 1, 1});
  const Tensor faint = maker.random_weights({8, 6, 3, 3});
  scale_rows(faint, {1e-12F, 0});
  const ValueId sum = maker.binary("sum", op::BinaryKind::Add, after, maker.layer("faint", x, faint));
  const Graph graph = check_default(maker.finish({sum}, target), kMap, target).graph;
  const Node& node = node_named(graph, "faint");
  const float step =
      graph[node.inputs[kConvData]].quantization->scale() * graph[node.inputs[kConvWeights]].packed->scales[0];
  if (target.integer_bias)
    CHECK(std::abs(graph[node.inputs[kConvBias]].constant->load().data<float>()[0]) / step < 0x1p31F);
}

TEST_CASE("an input that is not finite leaves its layer weight-only") {
  ModelMaker maker;
  const Graph graph = maker.finish({maker.layer("only", maker.input("x", {4, 8}), Shape{8, 8})});
  const MemorySamples samples = smooth_samples({4, 8}, 4, 1);
  samples.load(2)[0].data<float>()[5] = -INFINITY;
  const Quantized model = quantize(graph, &samples, {}, native_target());
  CHECK(layer_named(model, "only").mode == Mode::WeightOnly);
  CHECK(model_sqnr(graph, model.graph, smooth_samples({4, 8}, 4, 2)) > 35);
}

TEST_CASE("samples of different sizes") {
  ModelMaker maker;
  const ValueId x = maker.input("x", {kFreeDim, 6, kFreeDim, kFreeDim});
  const Graph graph =
      maker.finish({maker.layer("second", maker.relu("relu", maker.layer("first", x, {8, 6, 3, 3})), {8, 8, 3, 3})});
  std::vector<std::vector<Tensor>> samples;
  for (int64_t i = 0; i < 12; ++i)
    samples.push_back(smooth_samples({1 + i % 2, 6, 1 + i, 20 - i}, 1, static_cast<uint32_t>(i)).load(0));
  const MemorySamples calibration(samples);
  const Graph quantized = quantize(graph, &calibration, {}, native_target()).graph;
  CHECK(model_sqnr(graph, quantized, smooth_samples({1, 6, 9, 31}, 2, 99)) > 30);
}

TEST_CASE("a tied table is quantized, and stored once") {
  ModelMaker maker;
  const ValueId table = maker.constant(maker.random_weights({100, 32}));
  const ValueId tokens = maker.add("embed", op::GatherT(), {table, maker.input("ids", {1, 9}, DType::I64)});
  op::ConvT dense;
  dense.form = op::ConvForm::Dense;
  const ValueId hidden = maker.relu("relu", maker.layer("hidden", tokens, Shape{32, 32}));
  const Graph graph = maker.finish({maker.add("head", dense, {hidden, table})});
  std::vector<std::vector<Tensor>> samples;
  for (uint32_t i = 0; i < 30; ++i) samples.push_back({random_tensor({1, 9}, i, 0, 100).cast(DType::I64)});
  const MemorySamples calibration(samples);
  const Quantized model = quantize(graph, GENERATE(true, false) ? &calibration : nullptr, {}, native_target());
  CHECK(layer_named(model, "embed").bits == 8);
  CHECK(layer_named(model, "head").bytes == 0);
  CHECK(model_sqnr(graph, model.graph, calibration) > 30);
}

TEST_CASE("padding does not count in ranges") {
  ModelMaker maker;
  const ValueId x = maker.input("x", {1, 4, 8});
  maker.input("attention_mask", {1, 4}, DType::I64);
  const Graph graph = maker.finish({maker.layer("only", x, Shape{8, 8})});
  std::vector<std::vector<Tensor>> samples;
  for (uint32_t i = 0; i < 8; ++i) {
    samples.push_back({random_tensor({1, 4, 8}, i), Tensor::of<int64_t>({1, 4}, {1, 1, 1, 0})});
    samples.back()[0].data<float>()[30] = 1000;
  }
  const MemorySamples calibration(samples);
  CHECK(quantize(graph, &calibration, {}, native_target()).tensors.at(0).observed.max <= 1);
}

TEST_CASE("tokens of very different size get a scale each") {
  ModelMaker maker;
  const Graph graph = maker.finish({maker.layer("only", maker.input("x", {16, 32}), Shape{8, 32})});
  const MemorySamples samples = smooth_samples({16, 32}, 8, 1);
  for (size_t i = 0; i < samples.size(); ++i) scale_rows(samples.load(i)[0], {200});
  const Quantized model = quantize(graph, &samples, {}, native_target());
  CHECK(layer_named(model, "only").mode == Mode::Hybrid);
  CHECK(model_sqnr(graph, model.graph, smooth_samples({16, 32}, 4, 2)) > 30);
}

TEST_CASE("a few very long tokens do not spoil the fit for the rest") {
  ModelMaker maker;
  const ValueId hidden = maker.relu("relu", maker.layer("up", maker.input("x", {16, 32}), Shape{64, 32}));
  const Graph graph = maker.finish({maker.layer("down", hidden, Shape{32, 64})});
  const MemorySamples samples = smooth_samples({16, 32}, 8, 1);
  for (size_t i = 0; i < samples.size(); ++i) std::fill_n(samples.load(i)[0].data<float>(), 32, 1000.0F);
  const Quantized model = quantize(graph, &samples, {.precision = {.mode = Mode::WeightOnly}}, native_target());
  CHECK(model_sqnr(graph, model.graph, smooth_samples({16, 32}, 4, 2)) > 38);
  // With one scale for all tokens, the others would round to nothing.
  CHECK(layer_named(quantize(graph, &samples, {}, per_tensor_target()), "down").mode == Mode::WeightOnly);
}

TEST_CASE("layers inside a conditional are quantized too") {
  ModelMaker maker;
  const ValueId condition = maker.input("condition", {}, DType::Bool);
  const ValueId x = maker.input("x", {2, 8});
  const ValueId inner = maker.layer("inner", x, Shape{8, 8});
  Node branch = Node::of(op::IfT(), maker.graph.nodes[0].inputs, {maker.graph.add_value("y")});
  branch.inputs.insert(branch.inputs.begin(), condition);
  branch.blocks = {{maker.graph.nodes, {inner}}, {{}, {x}}};
  maker.graph.nodes = {branch};
  const Graph graph = maker.finish(branch.outputs);
  const MemorySamples samples({{Tensor::scalar(true), random_tensor({2, 8}, 1)}});
  const Graph quantized = quantize(graph, &samples, {}, native_target()).graph;
  CHECK(std::ranges::any_of(quantized.values, [](const Value& value) { return value.packed != nullptr; }));
  CHECK(model_sqnr(graph, quantized, samples) > 30);
}

}  // namespace
}  // namespace bitfold::test
