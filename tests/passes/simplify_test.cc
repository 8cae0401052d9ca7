#include "graph/topology.h"
#include "runtime_min/session.h"
#include "tests/passes/optimized.h"
#include "tests/support/tensors.h"

namespace bitfold::test {

TEST_CASE("optimizing keeps the results of random graphs, for any target") {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const Graph graph = random_graph(seed);
    optimized(optimized(graph, Target{.fused_activations = {op::ActivationKind::Relu}}, 5), native_target(), 5);
    optimized(graph);
  }
}

TEST_CASE("a chain of 100,000 nodes is optimized", "[slow]") {
  GraphMaker m;
  ValueId x = m.conv(m.input({1, 2, 2, 2}), {2, 2, 1, 1});
  for (int i = 0; i < 25'000; ++i) x = m.times(x, m.scalar(-1));
  for (int i = 0; i < 25'000; ++i) x = m.relu(x);
  for (int i = 0; i < 25'000; ++i) x = m.transpose(x, {0, 1, 3, 2});
  for (int i = 0; i < 25'000; ++i) x = m.add(op::UnaryT{.kind = op::UnaryKind::Neg}, {x});
  CHECK(optimized(m.finish({x})).nodes.size() == 25'001);
}

TEST_CASE("shape arithmetic folds only when the shapes are certain") {
  const int64_t length = GENERATE(int64_t{6}, kFreeDim);
  GraphMaker m;
  const ValueId x = m.input({2, length});
  // Every stand-in for the free length makes this 2x8.
  const ValueId head = m.add(op::SliceT{}, {x, m.ints({0}), m.ints({8}), m.ints({1})});
  const ValueId shape = m.add(op::GatherT{}, {m.add(op::ShapeOfT{}, {head}), m.ints({1, 0})});
  const Graph graph = optimized(m.finish({m.add(op::ReshapeT{}, {head, shape})}), native_target(), 3);
  if (length != kFreeDim) CHECK(operators_of(graph) == "Slice Reshape");
}

TEST_CASE("large folded constants stay lazy, and Expand is not stored") {
  const auto loads = std::make_shared<int>(0);
  GraphMaker m;
  const ValueId stored = m.graph.add_constant(Constant(DType::F32, {200, 100}, [loads] {
    ++*loads;
    return random_tensor({200, 100}, 1);
  }));
  const ValueId product = m.add(op::MatMulT{}, {m.input({1, 100}), m.reshape(stored, {100, 200})});
  const ValueId wide = m.add(op::ExpandT{}, {m.scalar(2), m.ints({300, 200})});
  const Graph original = m.finish({m.plus(m.times(product, m.scalar(3)), wide)});
  Graph graph = original;
  optimize(graph, Target{});
  CHECK(operators_of(graph) == "Expand Conv Binary");
  CHECK(*loads == 0);
  graph[graph.nodes[1].inputs[kConvWeights]].constant->load();
  CHECK(*loads == 1);
  CHECK(worst_sqnr(original, graph) > 100);
}

TEST_CASE("a graph without its weights is still optimized") {
  GraphMaker m;
  const ValueId weights = m.graph.add_constant(Constant::missing(DType::F32, {4, 3}));
  Graph graph = m.finish({m.relu(m.add(op::MatMulT{}, {m.input({1, 4}), weights}))});
  optimize(graph, native_target());
  CHECK(operators_of(graph) == "Conv");
}

TEST_CASE("Identity stays where names or rounding need it") {
  GraphMaker m;
  const ValueId x = m.input({3});
  const ValueId y = m.relu(m.add(op::IdentityT{}, {x}));
  const ValueId copy = m.add(op::IdentityT{}, {y});
  SECTION("nothing needs it") { CHECK(operators_of(optimized(m.finish({copy}))) == "Activate"); }
  SECTION("two outputs") { CHECK(operators_of(optimized(m.finish({y, copy}))) == "Activate Identity"); }
  SECTION("an input as output") {
    CHECK(operators_of(optimized(m.finish({m.graph.nodes[0].outputs[0]}))) == "Identity");
  }
  SECTION("rounding") {
    m.graph[copy].quantization = Quantization{{0.5F}, {0}};
    CHECK(operators_of(optimized(m.finish({m.relu(copy)}))) == "Activate Identity Activate");
  }
}

TEST_CASE("a conditional on a fixed shape becomes its branch") {
  GraphMaker m;
  const ValueId x = m.input({3});
  const ValueId condition = m.binary(op::BinaryKind::Equal, m.add(op::ShapeOfT{}, {x}), m.ints({3}));
  const ValueId inner = m.graph.add_value();
  const ValueId y = m.add(op::IfT{}, {condition, x});
  m.graph.nodes.back().blocks = {{{Node::of(op::UnaryT{}, {x}, {inner})}, {inner}}, {{}, {x}}};
  CHECK(operators_of(optimized(m.finish({y}))) == "Unary");
}

TEST_CASE("optimizing keeps the results of random graphs that end inside a conditional") {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Graph graph = random_graph(seed);
    const auto split = graph.nodes.begin() + static_cast<ptrdiff_t>(seed % graph.nodes.size());
    const Block taken{{split, graph.nodes.end()}, graph.outputs};
    graph.nodes.erase(split, graph.nodes.end());
    const ValueId condition = graph.add_node(op::ReduceT{.kind = op::ReduceKind::Max}, {graph.inputs[0]});
    for (ValueId& id : graph.outputs) id = graph.add_value("result" + std::to_string(id));
    Node& conditional = graph.nodes.emplace_back(Node::of(op::IfT{}, {condition}, graph.outputs));
    conditional.blocks = {taken, {{}, std::vector(graph.outputs.size(), graph.inputs[0])}};
    std::ranges::copy(outer_reads(conditional.blocks), std::back_inserter(conditional.inputs));
    optimized(optimized(graph, Target{}, 5), native_target(), 5);
  }
}

TEST_CASE("the branches of a conditional are optimized, and still share their weights") {
  GraphMaker m;
  const ValueId flag = m.graph.add_input("flag", DType::Bool, Shape{1});
  const ValueId x = m.relu(m.input({kFreeDim, 20}));
  const ValueId weights = m.weights({20, 16});
  const ValueId first = m.relu(m.add(op::MatMulT{}, {x, weights}));
  const ValueId second = m.add(op::MatMulT{}, {x, weights});
  const std::vector<Node> nodes = m.graph.nodes;
  m.graph.nodes.resize(1);
  const ValueId y = m.add(op::IfT{}, {flag, x, weights});
  m.graph.nodes.back().blocks = {{{nodes[1], nodes[2]}, {first}}, {{nodes[3]}, {second}}};
  const Graph original = m.finish({y});
  const Graph graph = optimized(original);
  const std::vector<Block>& blocks = graph.nodes.back().blocks;
  REQUIRE(operators_of({.nodes = blocks[0].nodes}) == "Conv");
  REQUIRE(operators_of({.nodes = blocks[1].nodes}) == "Conv");
  CHECK(blocks[0].nodes[0].inputs[kConvWeights] == blocks[1].nodes[0].inputs[kConvWeights]);

  const Session session(graph);
  std::vector<Tensor> inputs = random_inputs(original);
  for (const bool taken : {true, false, true}) {
    inputs[0] = Tensor::scalar(taken).reshaped({1});
    const Tensor result = session.run(inputs)[0];
    CHECK(sqnr(Session(original).run(inputs)[0], result) > 100);
    CHECK((std::ranges::min(result.values<float>()) >= 0) == taken);
  }
}

TEST_CASE("a matrix that several layers share is stored once") {
  GraphMaker m;
  const ValueId table = m.weights({6, 4});
  const ValueId copy = m.graph.add_constant(
      to_layout(m.graph[table].constant->load().reshaped({1, 6, 4}), Layout::ChannelsLast).reshaped({4, 6}));
  const ValueId rows = m.add(op::GatherT{}, {table, m.graph.add_input("ids", DType::I64, Shape{5})});
  const ValueId head = GENERATE(0, 1) == 0 ? copy : m.transpose(table, {1, 0});
  const Graph graph = optimized(m.finish({m.add(op::MatMulT{}, {rows, head})}));
  REQUIRE(operators_of(graph) == "Gather Conv");
  CHECK(graph.nodes[0].inputs[0] == graph.nodes[1].inputs[kConvWeights]);
}

TEST_CASE("pooling over the whole image becomes global") {
  GraphMaker m;
  const ValueId x = m.input({kFreeDim, 3, 4, 5});
  const Graph graph = optimized(m.finish({m.add(op::PoolT{.kind = op::PoolKind::Average, .kernel = {4, 5}}, {x}),
                                          m.add(op::PoolT{.kernel = {4, 4}}, {x}),
                                          m.add(op::ReduceT{.kind = op::ReduceKind::Mean}, {x, m.ints({-1, -2})})}));
  REQUIRE(operators_of(graph) == "Pool Pool Pool Flatten");
  CHECK(graph.nodes[0].as<op::PoolT>()->extent == op::PoolExtent::Global);
  CHECK(graph.nodes[1].as<op::PoolT>()->extent == op::PoolExtent::Window);
}

TEST_CASE("hints keep free dimensions free, until the input's shape is set") {
  GraphMaker m;
  const ValueId y = m.conv(m.input({kFreeDim, 3, kFreeDim, 8}), {4, 3, 3, 3});
  const ValueId best = m.add(op::ArgExtremeT{.axis = 1}, {y});
  Graph graph = m.finish({best});
  annotate_types(graph);
  CHECK(graph[y].shape == Shape{kFreeDim, 4, kFreeDim, 6});
  CHECK(graph[best].dtype == DType::I64);

  CHECK_THROWS_WITH(set_input_shape(graph, "other", {1}), Catch::Contains("'input0'"));
  CHECK_THROWS_WITH(set_input_shape(graph, "", {1, 4, 5, 8}), Catch::Contains("?x3x?x8"));
  set_input_shape(graph, "input0", {1, 3, 5, 8});
  annotate_types(graph);
  CHECK(graph[best].shape == Shape{1, 3, 6});
}

TEST_CASE("a graph is cut at named tensors") {
  GraphMaker m;
  Graph graph = m.finish({m.relu(m.batch_norm(m.conv(m.input({kFreeDim, 3, 4, 4}), {5, 3, 1, 1}), 5))});
  CHECK_THROWS_WITH(cut(graph, {"absent"}, {}), Catch::Contains("'absent'"));
  cut(graph, {"value0"}, {"value1"});
  CHECK(operators_of(graph) == "BatchNorm");
  REQUIRE(graph.inputs.size() == 1);
  CHECK(graph[graph.inputs[0]].shape == Shape{kFreeDim, 5, 4, 4});
}

}  // namespace bitfold::test
