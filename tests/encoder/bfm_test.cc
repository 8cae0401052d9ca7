#include "encoder/bfm.h"

#include <catch2/catch.hpp>
#include <sstream>

#include "encoder/idst.h"
#include "tests/support/tensors.h"

namespace bitfold {
namespace {

// Uses every field of version 1 of the format. version-1.bfm holds this graph: never change either.
Graph version_1_graph() {
  Graph graph;
  const ValueId x = graph.add_input("图像", DType::F32, Shape{kFreeDim, 5, 4, 4});
  graph[x].dim_names = {"batch", "", "", ""};
  graph[x].quantization = Quantization{{0.5F}, {128}};
  const ValueId flag = graph.add_input("flag", DType::Bool, Shape{});

  const ValueId weights = graph.add_value("weights");
  graph.set_packed(weights, pack_weights({{2, 5, 1, 1}, 3, 4, {0.25, 1, 2, 0.5}, {0, -1, 1, 0.125}, true},
                                         std::vector<int8_t>{3, -2, 1, -3, 0, 2, -4, 1, 2, -1}));
  graph[weights].trained_ranges = {{-1, 1}, {-7, 5}};
  const ValueId bias = graph.add_constant(Tensor::of<float>({1.5, -2}), "bias");
  const ValueId y = graph.add_node(
      op::ConvT{
          .arithmetic = op::Arithmetic::Static, .strides = {2, 2}, .activation = op::ActivationKind::Clip, .beta = 6},
      {x, weights, bias, kNoValue}, "y");
  graph[y].quantization = Quantization{{0.125F, 0.25F}, {0, 3}, 1};
  graph.nodes.back().origins = {{"conv", "conv2d"}, {"", "relu6"}};
  graph.nodes.back().note = "first layer";

  const ValueId table = graph.add_value("table");
  std::vector<int8_t> codes(200);
  codes[77] = -128;
  graph.set_packed(table, pack_weights({{2, 100}, 8, 0, {0.1F, 0.2F}}, codes));
  const ValueId row = graph.add_node(op::GatherT{}, {table, graph.add_constant(Tensor::scalar<int64_t>(0))}, "row");

  const ValueId negated = graph.add_value();
  const ValueId chosen = graph.add_node(op::IfT{}, {flag, y}, "chosen");
  graph.nodes.back().blocks = {{{Node::of(op::UnaryT{.kind = op::UnaryKind::Neg}, {y}, {negated})}, {negated}},
                               {{}, {y}}};
  graph[row].shape = Shape{100};
  graph.outputs = {chosen, row};
  return graph;
}

std::string bfm_bytes(const Graph& graph) {
  std::ostringstream out;
  write_bfm(graph, out);
  return out.str();
}

void check_is_version_1_graph(const Graph& graph) {
  CHECK(bfm_bytes(graph) == bfm_bytes(version_1_graph()));
  const Value& x = graph[graph.inputs.at(0)];
  CHECK(x.name == "图像");
  CHECK(x.shape == Shape{kFreeDim, 5, 4, 4});
  CHECK(x.dim_names.at(0) == "batch");
  CHECK(graph[graph.inputs.at(1)].shape == Shape{});
  CHECK(graph[graph.inputs.at(1)].dtype == DType::Bool);
  CHECK(graph[graph.find("y")].quantization == Quantization{{0.125F, 0.25F}, {0, 3}, 1});
  CHECK(unpack(*graph[graph.find("weights")].packed).to_floats() ==
        std::vector<float>{0.75, -0.5, 0.25, -0.75, -1, 5, -7, 3, 5, -0.375});
  CHECK(graph[graph.find("weights")].trained_ranges.at(1).min == -7);
  CHECK(graph[graph.find("table")].packed->sparse);
  CHECK(unpack(*graph[graph.find("table")].packed).to_floats().at(77) == -12.8F);
  CHECK(graph[graph.find("bias")].constant->load().to_floats() == std::vector<float>{1.5, -2});
  CHECK(graph.nodes.at(0).as<op::ConvT>()->strides == Shape{2, 2});
  CHECK(graph.nodes.at(0).origins.at(1).type == "relu6");
  CHECK(graph.nodes.at(0).note == "first layer");
  CHECK(graph.nodes.at(2).blocks.at(0).nodes.at(0).as<op::UnaryT>()->kind == op::UnaryKind::Neg);
}

}  // namespace

TEST_CASE("a graph comes back whole from a .bfm of the predicted size") {
  const std::string bytes = bfm_bytes(version_1_graph());
  CHECK(bytes.size() == bfm_size(version_1_graph()));
  check_is_version_1_graph(read_bfm(MappedFile::copy_of(bytes)));
}

TEST_CASE("a file of version 1 still opens") { check_is_version_1_graph(read_bfm("tests/encoder/version-1.bfm")); }

TEST_CASE("large constants are aligned, and sizing a model past 4 GB loads none of it") {
  Graph graph;
  const Tensor large = test::random_tensor({33, 33}, 1);
  graph.outputs = {graph.add_constant(Tensor::of<uint8_t>({1, 2, 3}), "odd"), graph.add_constant(large, "large")};
  const Tensor mapped = read_bfm(MappedFile::copy_of(bfm_bytes(graph))).values[1].constant->load();
  CHECK(reinterpret_cast<uintptr_t>(mapped.data<float>()) % 64 == 0);
  CHECK(mapped.to_floats() == large.to_floats());

  graph.add_constant(Constant::missing(DType::F32, {1 << 16, 1 << 15}));
  CHECK(bfm_size(graph) > uint64_t{1} << 33);
}

TEST_CASE("a .bfm that is cut off, damaged or from a later release is refused") {
  const std::string whole = bfm_bytes(version_1_graph());
  for (size_t length = 0; length < whole.size(); ++length) {
    REQUIRE_THROWS_AS(read_bfm(MappedFile::copy_of(whole.substr(0, length))), InputError);
  }
  std::string later = whole;
  later[4] = 2;
  CHECK_THROWS_WITH(read_bfm(MappedFile::copy_of(later)), Catch::Contains("version 2"));

  // Any other exception, or a crash, fails the test.
  size_t refused = 0;
  for (size_t position = 0; position < whole.size(); ++position) {
    std::string damaged = whole;
    damaged[position] = static_cast<char>(~damaged[position]);
    try {
      for (const Value& value : read_bfm(MappedFile::copy_of(damaged)).values) {
        if (value.packed) unpack(*value.packed);
      }
    } catch (const InputError&) {
      ++refused;
    }
  }
  CHECK(refused > whole.size() / 3);
}

}  // namespace bitfold
