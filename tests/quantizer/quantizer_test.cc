#include <catch2/catch.hpp>
#include <cmath>
#include <sstream>

#include "encoder/bfm.h"
#include "encoder/idst.h"
#include "runtime_min/threads.h"
#include "tests/quantizer/models.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

using Catch::Contains;

const Shape kImage = {1, 3, 12, 12};

std::string file_of(const Graph& graph) {
  std::ostringstream stream;
  write_bfm(graph, stream);
  return stream.str();
}

const PackedWeights& packed_weights(const Graph& graph, std::string_view layer) {
  return *graph[node_named(graph, layer).inputs[kConvWeights]].packed;
}

std::vector<int8_t> codes_of(const PackedWeights& weights) {
  std::vector<int8_t> codes(static_cast<size_t>(element_count(weights.shape)));
  unpack_codes(weights, 0, codes);
  return codes;
}

int fullest_lane(const PackedWeights& weights, int channels_per_lane) {
  const std::vector<int8_t> codes = codes_of(weights);
  std::map<std::array<int64_t, 4>, int> totals;
  int fullest = 0;
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    const int code = codes[static_cast<size_t>(i)];
    const int64_t lane = lane_of(i % weights.row_size() / weights.taps(), channels_per_lane);
    fullest = std::max(fullest, totals[{i / weights.row_size(), lane, i % weights.taps(), code < 0}] += std::abs(code));
  }
  return fullest;
}

TEST_CASE("each mode gains with every bit, and fitting beats nearest rounding") {
  const Graph graph = small_network();
  const MemorySamples calibration = smooth_samples(kImage, 16, 1);
  const MemorySamples unseen = smooth_samples(kImage, 4, 2);
  const Mode mode = GENERATE(Mode::Static, Mode::Hybrid, Mode::WeightOnly);
  double narrower = 0;
  for (int bits = 2; bits <= 8; ++bits) {
    CAPTURE(mode, bits);
    Settings settings{.precision = {.mode = mode, .bits = bits}};
    const Quantized fitted = quantize(graph, &calibration, settings, native_target());
    settings.round_to_nearest = true;
    const Quantized plain = quantize(graph, &calibration, settings, native_target());
    const double quality = model_sqnr(graph, fitted.graph, unseen);
    CHECK(quality > model_sqnr(graph, plain.graph, unseen) + (bits < 7 ? 3 : 0));
    CHECK(quality > narrower + (bits < 7 ? 2 : -0.5));
    CHECK(layer_named(fitted, "right").bits == bits);
    CHECK(layer_named(fitted, "right").mode == mode);
    CHECK(layer_named(fitted, "stem").bits == 8);
    CHECK(layer_named(fitted, "spatial").bits == 8);
    narrower = quality;
  }
  CHECK(narrower > 35);
}

TEST_CASE("the fit follows every kind of window") {
  op::ConvT conv;
  Shape weights = {12, 8, 3, 3};
  Shape input = {2, 8, 9, 11};
  SECTION("strided and dilated, with uneven pads") {
    conv.strides = {2, 1};
    conv.dilations = {1, 2};
    conv.pads = {0, 2, 1, 1};
  }
  SECTION("grouped") {
    conv.groups = 2;
    weights[1] = 4;
  }
  SECTION("depthwise") {
    conv.groups = 8;
    weights = {GENERATE(8, 16), 1, 5, 5};
  }
  SECTION("transposed") {
    conv.form = op::ConvForm::Transposed;
    conv.strides = {2, 2};
    conv.pads = {1, 0};
    weights = {12, 8, 4, 4};
  }
  SECTION("one-dimensional") {
    weights = {12, 8, 5};
    input = {1, 8, 70};
  }
  SECTION("dense") {
    weights = {12, 131};
    input = {3, 20, 131};
  }
  ModelMaker maker;
  const Graph graph = maker.finish({maker.layer("only", maker.input("x", input), weights, conv)});
  const MemorySamples calibration = smooth_samples(input, 32, 1);
  const MemorySamples unseen = smooth_samples(input, 4, 2);
  const Settings settings{.precision = {.mode = Mode::WeightOnly}, .rules = {{.precision = {.bits = 3}}}};
  const double fitted = model_sqnr(graph, quantize(graph, &calibration, settings, native_target()).graph, unseen);
  CHECK(fitted > model_sqnr(graph, quantize(graph, nullptr, settings, native_target()).graph, unseen) + 0.5);
}

TEST_CASE("the baseline uses abs-max or min/max scales") {
  ModelMaker maker;
  const Tensor weights = Tensor::of<float>({2, 4}, {-0.7F, 0.1F, 0.2F, 0.33F, 1, 2, 2.5F, 4});
  const Graph graph = maker.finish({maker.layer("only", maker.input("x", {1, 4}), weights)});
  Settings settings{.rules = {{.precision = {.bits = 4, .symmetric = true, .half_scales = false}}},
                    .round_to_nearest = true};
  const Graph symmetric = quantize(graph, nullptr, settings, native_target()).graph;
  CHECK(packed_weights(symmetric, "only").scales[0] == Approx(0.1));
  CHECK(codes_of(packed_weights(symmetric, "only"))[0] == -7);
  settings.rules[0].precision.symmetric = false;
  const Graph asymmetric = quantize(graph, nullptr, settings, native_target()).graph;
  CHECK(packed_weights(asymmetric, "only").scales[1] == Approx(0.2));
  CHECK(unpack(packed_weights(asymmetric, "only")).data<float>()[4] == Approx(1));
}

TEST_CASE("blocks, offsets and fp16 scales work in every mode") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 8, 1);
  const Mode mode = GENERATE(Mode::Static, Mode::Hybrid, Mode::WeightOnly);
  const bool symmetric = GENERATE(false, true);
  const Settings settings{
      .precision = {.mode = mode, .bits = 5, .block = 16, .symmetric = symmetric, .half_scales = true}};
  const Graph quantized = quantize(graph, &samples, settings, native_target()).graph;
  const PackedWeights& weights = packed_weights(quantized, "right");
  CHECK(weights.blocks() == 2);
  CHECK(weights.symmetric() == symmetric);
  if (mode != Mode::Static) CHECK(weights.half_scales);
  if (weights.half_scales) CHECK(from_half(to_half(weights.scales[3])) == weights.scales[3]);
  CHECK(model_sqnr(graph, quantized, samples) > 25);
}

TEST_CASE("narrow layers over sequences get blocks by default") {
  const auto block_for = [](const Shape& input, const Precision& precision, const Target& target) {
    ModelMaker maker;
    const Graph graph = maker.finish({maker.layer("only", maker.input("x", input), Shape{200, 128})}, target);
    return layer_named(quantize(graph, nullptr, {.precision = precision}, target), "only").block;
  };
  Target no_blocks = native_target();
  no_blocks.blocked_weights = false;
  CHECK(block_for({1, 5, 128}, {.bits = 4}, native_target()) == 64);
  CHECK(block_for({1, 5, 128}, {.bits = 4, .block = 0}, native_target()) == 0);
  CHECK(block_for({1, 5, 128}, {.bits = 8}, native_target()) == 0);
  CHECK(block_for({1, 128}, {.bits = 4}, native_target()) == 0);
  CHECK(block_for({1, 5, 128}, {.bits = 4}, no_blocks) == 0);
}

TEST_CASE("the bytes do not depend on the number of threads") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 24, 1);
  const Settings settings{.precision = {.bits = GENERATE(4, 8)}};
  set_thread_count(1);
  const std::string alone = file_of(quantize(graph, &samples, settings, native_target()).graph);
  set_thread_count(0);
  CHECK((alone == file_of(quantize(graph, &samples, settings, native_target()).graph)));
}

TEST_CASE("8-bit codes keep the lane budget") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 8, 1);
  CHECK(fullest_lane(packed_weights(quantize(graph, nullptr, {}, native_target()).graph, "right"), 2) <= kLaneBudget);
  CHECK(fullest_lane(packed_weights(quantize(graph, &samples, {}, native_target()).graph, "right"), 2) <= kLaneBudget);
}

TEST_CASE("maps pass from layer to layer as codes, and the ends stay in float") {
  const MemorySamples samples = smooth_samples(kImage, 8, 1);
  const Graph graph = quantize(small_network(), &samples, {}, native_target()).graph;
  CHECK(std::ranges::count(graph.nodes, "Identity", &Node::type) == 1);
  CHECK_FALSE(graph[graph.inputs[0]].quantization);
  CHECK_FALSE(graph[graph.outputs[0]].quantization);
  const Quantization& pooled = *graph[graph.find("pool")].quantization;
  CHECK(pooled.scale(10) == graph[graph.find("right.relu")].quantization->scale(0));
}

TEST_CASE("a target's limits are kept") {
  const Target target = per_tensor_target();
  const Graph graph = small_network(target);
  const MemorySamples samples = smooth_samples(kImage, 16, 1);
  const Graph quantized = quantize(graph, &samples, {}, target).graph;
  for (const Value& value : quantized.values) CHECK_FALSE((value.quantization && value.quantization->per_channel()));
  CHECK(quantized[quantized.find("left.relu")].quantization == quantized[quantized.find("pool")].quantization);
  const Node& right = node_named(quantized, "right");
  const PackedWeights& weights = packed_weights(quantized, "right");
  for (const int8_t code : codes_of(weights)) REQUIRE(std::abs(code) <= 64);
  const float bias = quantized[right.inputs[kConvBias]].constant->load().data<float>()[0];
  const float steps = bias / weights.scales[0] / quantized[right.inputs[kConvData]].quantization->scale();
  CHECK(steps == Approx(std::round(steps)).margin(0.01));
  CHECK(model_sqnr(graph, quantized, smooth_samples(kImage, 4, 2)) > 30);

  const Graph narrow = quantize(graph, &samples, {.precision = {.mode = Mode::WeightOnly, .bits = 4}}, target).graph;
  const float zero_point = packed_weights(narrow, "right").offsets[2] / packed_weights(narrow, "right").scales[2];
  CHECK(zero_point == Approx(std::round(zero_point)).margin(1e-4));
}

TEST_CASE("rules pick layers by the user's names, even after fusion") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 8, 1);
  Settings settings{.rules = {{.type = "conv", .precision = {.bits = 6}},
                              {.name = "l?f*", .precision = {.bits = 3}},
                              {.name = "sum", .precision = {.mode = Mode::Float}}}};
  const Quantized model = quantize(graph, &samples, settings, native_target());
  CHECK(layer_named(model, "stem").bits == 6);
  CHECK(layer_named(model, "left").bits == 3);
  CHECK(layer_named(model, "mix").mode == Mode::Float);
  CHECK_THAT(node_named(model.graph, "mix").note, Contains("recipe"));
  CHECK_FALSE(model.graph[node_named(model.graph, "mix").inputs[kConvData]].quantization);
  settings.rules.push_back({.name = "absent*"});
  CHECK_THROWS_WITH(quantize(graph, &samples, settings, native_target()), Contains("'absent*' matches no layer"));
}

TEST_CASE("saved ranges stand in for calibration") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 8, 1);
  const Quantized calibrated = quantize(graph, &samples, {}, native_target());
  Settings settings;
  for (const TensorFacts& tensor : calibrated.tensors) settings.ranges[tensor.name] = tensor.ranges;
  const Quantized reused = quantize(graph, nullptr, settings, native_target());
  for (const LayerFacts& layer : reused.layers) CHECK(layer.mode == Mode::Static);
  CHECK(reused.graph[reused.graph.find("pool")].quantization ==
        calibrated.graph[calibrated.graph.find("pool")].quantization);
  CHECK(model_sqnr(graph, reused.graph, samples) > 30);
  settings.ranges["sum.relu"].resize(5);
  CHECK_THROWS_WITH(quantize(graph, nullptr, settings, native_target()), Contains("each of its 24 channels"));
  settings.ranges["absent"] = {{0, 1}};
  CHECK_THROWS_WITH(quantize(graph, nullptr, settings, native_target()), Contains("no such tensor"));
  CHECK_THROWS_WITH(quantize(graph, nullptr, {.precision = {.mode = Mode::Static}}, native_target()),
                    Contains("needs calibration data"));
}

TEST_CASE("what a model brings with it is kept") {
  ModelMaker maker;
  const ValueId x = maker.input("x", {1, 8});
  const Graph plain = maker.finish({maker.layer("only", x, Shape{4, 8})});
  Graph graph = plain;
  graph[graph.inputs[0]].trained_ranges = {{0, 5.1F}};
  graph[graph.nodes[0].inputs[kConvWeights]].trained_ranges = {{-2.54F, 2.54F}};
  const Graph quantized = quantize(graph, nullptr, {}, native_target()).graph;
  CHECK(quantized[node_named(quantized, "only").inputs[kConvData]].quantization->scale() == Approx(0.02));
  CHECK(packed_weights(quantized, "only").scales[3] == Approx(0.02));
  const MemorySamples samples = smooth_samples({1, 8}, 4, 1);
  const Graph again = quantize(quantized, &samples, {.precision = {.bits = 4}}, native_target()).graph;
  CHECK(codes_of(packed_weights(again, "only")) == codes_of(packed_weights(quantized, "only")));
}

TEST_CASE("samples are spread evenly, and no more are taken than fit in memory") {
  const Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 40, 1);
  CHECK(quantize(graph, &samples, {.max_samples = 4}, native_target()).fitted_samples ==
        std::vector<size_t>{5, 15, 25, 35});
  const std::vector<size_t> few = quantize(graph, &samples, {.memory_limit = 500'000}, native_target()).fitted_samples;
  CHECK(few.size() < 8);
  CHECK(few.back() - few.front() >= 20);
}

TEST_CASE("NaN is an error that says where it is") {
  Graph graph = small_network();
  const MemorySamples samples = smooth_samples(kImage, 4, 1);
  SECTION("in a sample") {
    samples.load(1)[0].data<float>()[7] = NAN;
    CHECK_THROWS_WITH(quantize(graph, &samples, {}, native_target()), Contains("sample 1") && Contains("NaN"));
  }
  SECTION("in weights") {
    const ValueId id = node_named(graph, "left").inputs[kConvWeights];
    const Tensor weights = graph[id].constant->load().clone();
    weights.data<float>()[3] = NAN;
    graph.set_constant(id, Constant(weights));
    CHECK_THROWS_WITH(quantize(graph, &samples, {}, native_target()), Contains("'left'") && Contains("NaN"));
  }
}

}  // namespace
}  // namespace bitfold::test
