#include "runtime_min/session.h"

#include <catch2/catch.hpp>
#include <cmath>

#include "graph/topology.h"
#include "runtime_min/kernels/isa.h"
#include "runtime_min/threads.h"
#include "tests/support/tensors.h"

namespace bitfold {
namespace {

ValueId add_pointwise(Graph& graph, ValueId x, int64_t from, int64_t to, const std::string& name) {
  return graph.add_node(op::ConvT{}, {x, graph.add_constant(test::random_tensor({to, from, 1, 1}, 7))}, name);
}

// Two layers and a skip around them, for images of any size.
Graph small_network() {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, Shape{kFreeDim, 5, kFreeDim, kFreeDim});
  const ValueId wide = add_pointwise(graph, x, 5, 19, "wide");
  graph[wide].quantization = Quantization{{0.02F}, {128}};
  graph.outputs = {graph.add_node(op::BinaryT{}, {add_pointwise(graph, wide, 19, 5, "narrow"), x}, "y")};
  return graph;
}

bool identical(const Tensor& a, const Tensor& b) { return test::sqnr(a, b) == INFINITY; }

}  // namespace

TEST_CASE("nodes run alone on stored forms give what the whole graph gives, and what an observer sees") {
  const Graph graph = small_network();
  std::vector<Tensor> stored(graph.values.size());
  stored[graph.inputs[0]] = test::random_tensor({2, 5, 3, 7}, 1);
  for (const Node& node : graph.nodes) {
    std::vector<Tensor> inputs;
    for (const ValueId id : variable_inputs(graph, node)) inputs.push_back(stored[id]);
    stored[node.outputs[0]] = Session(isolate(graph, node), Session::Forms::Stored).run(inputs)[0];
  }
  CHECK(stored[graph.find("wide")].dtype() == DType::U8);
  CHECK(stored[graph.find("wide")].layout() == Layout::ChannelsLast);

  int seen = 0;
  const Tensor y = Session(graph).run({stored[graph.inputs[0]]}, [&](ValueId id, const Tensor& real) {
    CHECK(identical(real, to_real(stored[id], graph[id])));
    ++seen;
  })[0];
  CHECK(seen == 3);
  CHECK(identical(y, to_real(stored[graph.outputs[0]], graph[graph.outputs[0]])));
}

TEST_CASE("one session serves many shapes from several threads") {
  const Session shared(small_network());
  std::vector<char> right(200);
  parallel_for(std::ssize(right), [&](int64_t i) {
    const Tensor x = test::random_tensor({1, 5, 1 + i % 9, 1 + i % 11}, static_cast<uint32_t>(i));
    right[i] = static_cast<char>(identical(shared.run({x})[0], Session(small_network()).run({x})[0]));
  });
  CHECK(std::ranges::count(right, 0) == 0);
}

TEST_CASE("an input of the wrong shape or type is named, with what is accepted") {
  const Session session(small_network());
  CHECK_THROWS_WITH(session.run({Tensor::zeros(DType::F32, {1, 4, 2, 2})}),
                    "input 'x' takes shape ?x5x?x?, but was given 1x4x2x2");
  CHECK_THROWS_WITH(session.run({Tensor::zeros(DType::I64, {1, 5, 2, 2})}),
                    "input 'x' takes float32, but was given int64");
  CHECK_THROWS_AS(session.run({}), InputError);
}

TEST_CASE("outputs share no memory with inputs, each other or later runs") {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, Shape{2});
  const ValueId sum = graph.add_node(op::BinaryT{}, {x, x});
  graph.outputs = {x, sum, graph.add_node(op::IdentityT{}, {sum})};
  const Session session(graph);
  const Tensor input = Tensor::of<float>({1, 2});
  const std::vector<Tensor> outputs = session.run({input});
  session.run({Tensor::of<float>({5, 6})});

  CHECK(outputs[0].data<float>() != input.data<float>());
  CHECK(outputs[1].data<float>() != outputs[2].data<float>());
  CHECK(outputs[0].to_floats() == std::vector<float>{1, 2});
  CHECK(outputs[2].to_floats() == std::vector<float>{2, 4});
}

TEST_CASE("nodes whose shapes depend on data follow each run's data") {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, Shape{4});
  const ValueId doubled = graph.add_node(op::BinaryT{}, {x, x});
  const ValueId unrelated = graph.add_node(op::BinaryT{}, {doubled, doubled});
  const ValueId picked = graph.add_node(op::GatherT{}, {doubled, graph.add_node(op::NonZeroT{}, {x})});
  graph.outputs = {picked, graph.add_node(op::BinaryT{}, {unrelated, unrelated})};
  const Session session(graph);

  CHECK(session.run({Tensor::of<float>({0, 1, 0, 3})})[0].to_floats() == std::vector<float>{2, 6});
  const std::vector<Tensor> second = session.run({Tensor::of<float>({5, 0, 0, 0})});
  CHECK(second[0].to_floats() == std::vector<float>{10});
  CHECK(second[1].to_floats() == std::vector<float>{40, 0, 0, 0});
  CHECK_FALSE(infer_types(graph, {{4}})[picked]);
}

TEST_CASE("types are inferred without weights") {
  Graph graph = small_network();
  graph.set_constant(graph.nodes[0].input(kConvWeights), Constant::missing(DType::F32, {19, 5, 1, 1}));
  CHECK(infer_types(graph, {{3, 5, 8, 9}})[graph.find("wide")] == TensorType{DType::F32, {3, 19, 8, 9}});
  CHECK_THROWS_WITH(Session(graph).run({Tensor::zeros(DType::F32, {1, 5, 1, 1})}), Catch::Contains("--checkpoint"));
}

TEST_CASE("a graph that reads a value too early does not load") {
  Graph graph = small_network();
  std::swap(graph.nodes[0], graph.nodes[1]);
  CHECK_THROWS_WITH(Session(graph), Catch::Contains("'wide' is read before"));
}

TEST_CASE("an instruction set that the CPU lacks is refused, listing those that it has") {
  CHECK_THROWS_WITH(select_isa("mmx"), Catch::Contains("'mmx'") && Catch::Contains("portable"));
}

}  // namespace bitfold
