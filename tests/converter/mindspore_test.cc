#include <catch2/catch.hpp>

#include "converter/converter.h"
#include "runtime_min/session.h"
#include "schemas/mindspore.pb.h"
#include "tests/support/scratch_folder.h"

namespace bitfold::mindspore {
namespace {

using Catch::Contains;

std::string bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

void set_matrix_type(wire::Tensor& tensor, int64_t rows) {
  tensor.set_element(1);
  tensor.add_dims(rows);
  tensor.add_dims(2);
}

enum class Generation : uint8_t { AttributesOnNodes, Primitives, AttributesAsOperands };

// y = x * w', with w = [[1, 2], [3, 4]].
std::string product_model(Generation generation, const std::string& type = "MatMul") {
  wire::Model model;
  model.set_format_version("0.1.1");
  wire::Graph& graph = *model.mutable_graph();
  graph.set_name("g");
  graph.add_inputs()->set_name("g:x");
  set_matrix_type(*graph.mutable_inputs(0)->add_types(), 1);
  graph.add_outputs()->set_name("g:y");
  wire::Tensor& weights = *graph.add_parameters();
  weights.set_name("g:fc.weight");
  weights.set_data(bytes_of({1, 2, 3, 4}));
  set_matrix_type(weights, 2);

  const auto add = [&](const std::string& operation, const std::vector<std::string>& inputs,
                       const std::string& output) {
    wire::Node* node = graph.add_nodes();
    node->set_type(operation);
    for (const std::string& input : inputs) node->add_inputs(input);
    node->add_outputs(output);
    return node;
  };
  add("Constant", {}, "monad")->add_attributes()->set_kind(23);
  add("Constant", {}, "no")->add_attributes()->set_i64(0);
  add("Constant", {}, "yes")->add_attributes()->set_i64(1);
  add("Load", {"g:fc.weight", "monad"}, "w");
  wire::Node* product = add(generation == Generation::AttributesOnNodes ? type : "REF::p", {"g:x", "w"}, "product");
  wire::Primitive* primitive = model.add_primitives();
  primitive->set_name("p");
  primitive->set_type(type);
  if (generation == Generation::AttributesAsOperands) {
    product->add_inputs("no");
    product->add_inputs("yes");
  } else {
    wire::Attribute* flag =
        generation == Generation::Primitives ? primitive->add_attributes() : product->add_attributes();
    flag->set_name("transpose_b");
    flag->set_i64(1);
  }
  add("UpdateState", {"monad", "w"}, "state");
  add("Depend", {"product", "state"}, "g:y");
  return model.SerializeAsString();
}

std::vector<float> first_column(const Graph& graph) {
  return Session(graph).run({Tensor::of<float>({1, 2}, {1, 0})})[0].to_floats();
}

std::string short_field(char number, const std::string& contents) {
  return std::string{static_cast<char>(number * 8 + 2), static_cast<char>(contents.size())} + contents;
}

std::string ckpt_entry(const std::string& name, const std::string& dims, const std::vector<float>& values) {
  std::string tensor;
  for (const char dim : dims) tensor += {'\x08', dim};
  tensor += short_field(2, "Float32") + short_field(3, bytes_of(values));
  return short_field(1, short_field(1, name) + short_field(2, tensor));
}

TEST_CASE("Each generation of MindIR reads alike") {
  const test::ScratchFolder folder;
  const auto generation =
      GENERATE(Generation::AttributesOnNodes, Generation::Primitives, Generation::AttributesAsOperands);
  const Graph graph = read_model(folder.write("net.mindir", product_model(generation)));
  CHECK(graph[graph.inputs[0]].name == "x");
  CHECK(first_column(graph) == std::vector<float>{1, 3});
  CHECK_THROWS_WITH(read_model(folder.write("net.mindir", product_model(generation, "Unheard"))), Contains("Unheard"));
}

TEST_CASE("An adaptive pool's size of None keeps the input's, fixed or free") {
  const auto [size, expected] = GENERATE(table<Shape, std::vector<float>>({
      {{-1, 2}, {5, 5, 4, 6}},
      {{1, -1}, {4, 5, 6}},
      {{-1, -1}, {1, 5, 3, 4, 2, 6}},
  }));
  wire::Model model;
  model.set_format_version("0.1.1");
  wire::Graph& graph = *model.mutable_graph();
  graph.add_inputs()->set_name("x");
  graph.add_outputs()->set_name("y");
  wire::Tensor& type = *graph.mutable_inputs(0)->add_types();
  type.set_element(1);
  for (const int64_t dim : GENERATE(Shape{1, 1, 2, 3}, Shape{1, 1, -1, -1})) type.add_dims(dim);
  wire::Node& node = *graph.add_nodes();
  node.set_type("AdaptiveMaxPool2D");
  node.add_inputs("x");
  node.add_outputs("y");
  node.add_attributes()->set_name("output_size");
  for (const int64_t dim : size) node.mutable_attributes(0)->add_i64s(dim);
  const test::ScratchFolder folder;
  Session session(read_model(folder.write("net.mindir", model.SerializeAsString())));
  CHECK(session.run({Tensor::of<float>({1, 1, 2, 3}, {1, 5, 3, 4, 2, 6})})[0].to_floats() == expected);
}

TEST_CASE("A .ckpt with a split tensor and training state replaces a graph's weights") {
  const test::ScratchFolder folder;
  const auto model = folder.write("net.mindir", product_model(Generation::Primitives));
  const std::string state = ckpt_entry("moments.head.weight", {2, 2}, {0, 0, 0, 0}) + ckpt_entry("momentum", {0}, {1});
  const std::string first_part = state + ckpt_entry("head.weight", {2, 2}, {5, 6, 7});
  const auto whole = folder.write("a.ckpt", first_part + ckpt_entry("head.weight", {2, 2}, {8}));
  CHECK(first_column(read_model(model, {.checkpoint = whole})) == std::vector<float>{5, 7});
  CHECK_THROWS_WITH(list_model(folder.write("b.ckpt", first_part)), Contains("head.weight") && Contains("cut off"));
  CHECK_THROWS_WITH(list_model(folder.write("c.ckpt", state + "crc_num0123456789")), Contains("checksum"));
  CHECK_THROWS_WITH(list_model(folder.write("d.ckpt", "\xd8\x5e\x3a\x7f....")), Contains("encrypted"));
}

}  // namespace
}  // namespace bitfold::mindspore
