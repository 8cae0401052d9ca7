#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <sstream>

#include "converter/converter.h"
#include "converter/numpy.h"
#include "runtime_min/session.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace bitfold {
namespace {

using Catch::Contains;

constexpr std::string_view kTwoBlocks = R"({"inputs": [{"name": "x", "shape": ["n", 2, "h", "w"]}], "layers": [
  {"name": "a", "op": "conv", "channels": 2, "kernel": 1, "bias": false}, {"name": "an", "op": "batch_norm"},
  {"name": "r", "op": "relu"}, {"name": "b", "op": "conv_transpose", "channels": 2, "kernel": 1}]})";

// The checkpoint's names, in the order of the description's parameters.
std::vector<NamedTensor> two_blocks_weights(const std::vector<std::string>& names) {
  const std::vector<Shape> shapes{{2, 2, 1, 1}, {2}, {2}, {2}, {2}, {2, 2, 1, 1}, {2}};
  std::vector<NamedTensor> weights;
  for (uint32_t i = 0; i < names.size(); ++i) weights.push_back({names[i], test::random_tensor(shapes[i], i, 0.5, 1)});
  return weights;
}

const std::vector<std::string> kOwnNames{"a.weight",           "an.gamma", "an.beta", "an.moving_mean",
                                         "an.moving_variance", "b.weight", "b.bias"};
const std::vector<std::string> kTorchNames{"net.2.weight",      "net.3.weight",  "net.3.bias", "net.3.running_mean",
                                           "net.3.running_var", "net.10.weight", "net.10.bias"};

std::string safetensors_of(const std::vector<NamedTensor>& tensors) {
  std::string header = R"({"__metadata__":{})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const std::string_view type = tensor.dtype() == DType::F32 ? "F32" : tensor.dtype() == DType::F16 ? "F16" : "BF16";
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, type,
                          fmt::join(tensor.shape(), ","), data.size(), data.size() + tensor.bytes().size());
    data.append(tensor.data<char>(), tensor.bytes().size());
  }
  const uint64_t size = (header += '}').size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

struct CheckpointFixture {
  test::ScratchFolder folder;
  std::string log;

  Graph load(const std::filesystem::path& checkpoint, const std::string& map = {}) {
    return read_model(folder.write("net.json", std::string(kTwoBlocks)),
                      {checkpoint, map.empty() ? "" : folder.write("map.json", map),
                       [&](const std::string& line) { log += line + '\n'; }});
  }
  Graph load(const std::vector<NamedTensor>& weights, const std::string& map = {}) {
    std::ostringstream archive;
    write_npz(weights, archive);
    return load(folder.write("weights.npz", archive.str()), map);
  }
  double agreement(const Graph& graph) {
    const std::vector<Tensor> x{test::random_tensor({1, 2, 3, 3}, 9)};
    return test::sqnr(Session(load(two_blocks_weights(kOwnNames))).run(x)[0], Session(graph).run(x)[0]);
  }
};

TEST_CASE_METHOD(CheckpointFixture, "Renamed parameters match by kind and order, past optimizer state") {
  std::vector<NamedTensor> weights = two_blocks_weights(kTorchNames);
  weights.insert(weights.begin(), {"moments.net.10.weight", test::random_tensor({2, 2, 1, 1}, 50)});
  weights.push_back({"net.3.num_batches_tracked", Tensor::scalar<int64_t>(7)});
  CHECK(agreement(load(weights)) > 200);
  CHECK_THAT(log, Contains("an.beta <- net.3.bias (2, by order)"));
}

TEST_CASE_METHOD(CheckpointFixture, "A sorted checkpoint is put back in order, unless that would be a guess") {
  std::vector<NamedTensor> weights = two_blocks_weights(kTorchNames);
  std::ranges::sort(weights, {}, &NamedTensor::name);
  CHECK(agreement(load(weights)) > 200);
  for (size_t i = 0; NamedTensor & weight : weights)
    weight.tensor = weight.tensor.cast(i++ % 2 == 0 ? DType::F16 : DType::BF16);
  CHECK(agreement(load(folder.write("half.safetensors", safetensors_of(weights)))) > 35);

  std::vector<std::string> names = kTorchNames;
  names[0] = "stem.weight";
  const auto unordered = folder.write("w.safetensors", safetensors_of(two_blocks_weights(names)));
  CHECK_THROWS_WITH(load(unordered), Contains("could be") && Contains("--name-map"));
  CHECK(agreement(load(unordered, R"({"a.weight": "stem.weight"})")) > 200);
}

TEST_CASE_METHOD(CheckpointFixture, "A folder of shards is one checkpoint") {
  const std::vector<NamedTensor> weights = two_blocks_weights(kOwnNames);
  folder.write("shards/1.safetensors", safetensors_of({weights.begin(), weights.begin() + 3}));
  folder.write("shards/2.safetensors", safetensors_of({weights.begin() + 3, weights.end()}));
  CHECK(agreement(load(folder / "shards")) > 200);
}

TEST_CASE_METHOD(CheckpointFixture, "What does not add up is an error") {
  std::vector<NamedTensor> weights = two_blocks_weights(kTorchNames);
  SECTION("a tensor too few") {
    weights.pop_back();
    CHECK_THROWS_WITH(load(weights), Contains("do not add up") && Contains("b.bias"));
  }
  SECTION("a tensor too many") {
    weights.push_back({"aux.weight", test::random_tensor({3, 2}, 1)});
    CHECK_THROWS_WITH(load(weights), Contains("aux.weight"));
    CHECK(agreement(load(weights, R"({"ignore": ["aux.*"]})")) > 200);
  }
  SECTION("a wrong shape") {
    weights[0].tensor = test::random_tensor({2, 2, 3, 3}, 1);
    CHECK_THROWS_WITH(load(weights), Contains("2x2x1x1") && Contains("2x2x3x3"));
  }
  SECTION("a bias on another layer") {
    weights.back().name = "net.2.bias";
    CHECK_THROWS_WITH(load(weights), Contains("different layers"));
  }
  SECTION("a slip in the name map") {
    CHECK_THROWS_WITH(load(weights, R"({"a.wieght": "net.2.weight"})"), Contains("did you mean 'a.weight'"));
  }
}

TEST_CASE_METHOD(CheckpointFixture, "minq and maxq become ranges") {
  const std::vector<std::string> names{"c.weight",          "c.gamma",  "c.beta", "c.moving_mean",
                                       "c.moving_variance", "d.weight", "d.bias"};
  std::vector<NamedTensor> weights = two_blocks_weights(names);
  weights[1].tensor = Tensor::of<float>({2, -4});
  weights[4].tensor = Tensor::of<float>({1, 1});
  for (const std::string path : {"fake_quant_input", "c.fake_quant_weight", "act.fake_quant_act"}) {
    weights.push_back({path + ".minq", Tensor::of<float>({-1})});
    weights.push_back({path + ".maxq", Tensor::of<float>({static_cast<float>(path.size())})});
  }
  const Graph graph = load(weights);
  CHECK(graph[graph.find("x")].trained_ranges.at(0).max == 16);
  CHECK(graph[graph.find("r")].trained_ranges.at(0).max == 18);
  // The cell holds its gamma, so it observed the folded weights.
  const std::vector<Range>& rows = graph[graph.find("a.weight")].trained_ranges;
  CHECK(rows.at(0).max == Approx(19.0 / 2));
  CHECK(rows.at(1).min == Approx(-19.0 / 4));
}

TEST_CASE_METHOD(CheckpointFixture, "A checkpoint is listed, and refused as a model or when cut off") {
  const std::string contents = safetensors_of(two_blocks_weights(kOwnNames));
  const auto path = folder.write("w.safetensors", contents);
  CHECK(list_model(path).parameters.size() == kOwnNames.size());
  CHECK_THROWS_WITH(read_model(path), Contains("--checkpoint"));
  for (size_t size = 0; size < contents.size(); size += 7) {
    CHECK_THROWS_WITH(load(folder.write("cut.safetensors", contents.substr(0, size))), Contains("cut.safetensors"));
  }
}

TEST_CASE("A description's mistakes are named, with their line") {
  const test::ScratchFolder folder;
  const auto read = [&](const std::string& layer) {
    return read_model(folder.write("net.json", R"({"inputs": [{"name": "x", "shape": [1, 3, 8, null]}],)"
                                               "\r\n\"layers\": [" +
                                                   layer + "]}"));
  };
  CHECK_THROWS_WITH(read(R"({"op": "rellu"})"), Contains("line 2") && Contains("did you mean 'relu'"));
  CHECK_THROWS_WITH(read(R"({"op": "conv", "channels": 2, "kernel": 3, "strides": 2})"), Contains("stride"));
  CHECK_THROWS_WITH(read(R"({"op": "conv", "channels": "2", "kernel": 3})"), Contains("channels"));
  CHECK_THROWS_WITH(read(R"({"op": "conv", "kernel": 3})"), Contains("'channels' is missing"));
  CHECK_THROWS_WITH(read(R"({"op": "flatten"}, {"op": "dense", "channels": 2})"), Contains("must be fixed"));
  CHECK_THROWS_WITH(read(R"({"op": "add", "inputs": ["x", "y"]})"), Contains("'y' is no input"));
}

TEST_CASE("The LeNet example has LeNet's parameters") {
  const ModelListing listing = list_model("examples/lenet.json");
  REQUIRE(listing.parameters.size() == 8);
  CHECK(listing.parameters[2].name == "fc1.weight");
  CHECK(listing.parameters[2].shape == Shape{120, 400});
}

}  // namespace
}  // namespace bitfold
