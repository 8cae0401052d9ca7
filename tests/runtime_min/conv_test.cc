#include <catch2/catch.hpp>
#include <cmath>
#include <set>

#include "encoder/idst.h"
#include "runtime_min/conv/sweep.h"
#include "runtime_min/kernels/isa.h"
#include "runtime_min/kernels/matmul.h"
#include "runtime_min/session.h"
#include "runtime_min/threads.h"
#include "tests/runtime_min/conv_reference.h"
#include "tests/support/tensors.h"

namespace bitfold {
namespace {

// The largest error, as a share of what float arithmetic and the output's rounding allow.
double worst_layer_error(const Tensor& expected, const Tensor& actual, const Value& output, double slack) {
  if (expected.shape() != actual.shape()) return INFINITY;
  const std::optional<Quantization>& grid = output.quantization;
  const size_t axis = grid ? resolve_axis(grid->axis, expected.rank()) : 0;
  const int64_t inner = dim_product(expected.shape(), axis + 1, expected.rank());
  double worst = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    double wanted = expected.data<float>()[i];
    double allowed = 5e-5 * slack * (1 + std::abs(wanted));
    if (grid) {
      const int64_t channel = i / inner % expected.shape()[axis];
      const double scale = grid->scale(channel);
      wanted = std::clamp(wanted, -scale * grid->zero_point(channel), scale * (255 - grid->zero_point(channel)));
      allowed += scale / 2;
    }
    const double error = std::abs(actual.data<float>()[i] - wanted) / allowed;
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

// A Static Dense layer with one output, over codes that are all 255.
Graph saturating_layer(const std::vector<int8_t>& codes) {
  Graph graph;
  const ValueId x = graph.add_input("x", DType::F32, std::nullopt);
  graph[x].quantization = Quantization{{1}, {0}};
  const ValueId weights = graph.add_value("w");
  graph.set_packed(weights, pack_weights({.shape = {1, std::ssize(codes)}, .scales = {1}}, codes));
  op::ConvT conv;
  conv.form = op::ConvForm::Dense;
  conv.arithmetic = op::Arithmetic::Static;
  graph.outputs = {graph.add_node(conv, {x, weights}, "y")};
  return graph;
}

void check_on_every_isa(const test::LayerCase& layer, double slack = 1) {
  const Tensor expected = test::reference_layer(layer);
  const op::ConvT& conv = *layer.graph.nodes[0].as<op::ConvT>();
  const bool in_integers =
      conv.arithmetic == op::Arithmetic::Static || (conv.arithmetic == op::Arithmetic::Hybrid && conv.groups == 1);
  Tensor first;
  for (const std::string& isa : supported_isas()) {
    INFO(EnumNameArithmetic(conv.arithmetic) << " on " << isa << ", " << layer.description);
    select_isa(isa);
    const Tensor actual = Session(layer.graph).run(layer.inputs)[0];
    CHECK(worst_layer_error(expected, actual, layer.graph[layer.graph.outputs[0]], slack) <= 1);
    if (!first) first = actual;
    if (in_integers) CHECK(std::isinf(test::sqnr(first, actual)));
  }
  select_isa(supported_isas()[0]);
}

int winograd_side_of(const Graph& graph, const Shape& output) {
  const Node& node = graph.nodes[0];
  return WinogradSweep::best_side(*node.as<op::ConvT>(), graph[node.input(kConvWeights)],
                                  {.kernel = 3, .output = output[2]}, {.kernel = 3, .output = output[3]});
}

}  // namespace

TEST_CASE("random layers equal the reference on every instruction set") {
  const auto arithmetic = GENERATE(op::Arithmetic::Float, op::Arithmetic::Hybrid, op::Arithmetic::Static);
  for (uint32_t seed = 0; seed < 150; ++seed) check_on_every_isa(test::random_layer(arithmetic, seed));
}

TEST_CASE("both of Winograd's forms equal the reference on every instruction set") {
  const auto arithmetic = GENERATE(op::Arithmetic::Float, op::Arithmetic::Hybrid, op::Arithmetic::Static);
  std::set<int> sides;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    const test::LayerCase layer = test::random_layer(arithmetic, seed, true);
    // These floats sum to ten times the size of the other test's.
    check_on_every_isa(layer, arithmetic == op::Arithmetic::Float ? 10 : 1);
    for (const std::string& isa : supported_isas()) {
      select_isa(isa);
      sides.insert(winograd_side_of(layer.graph, *layer.graph[layer.graph.outputs[0]].shape));
    }
  }
  select_isa(supported_isas()[0]);
  CHECK((sides.contains(2) && sides.contains(4)));
}

TEST_CASE("Winograd's integer sums are exact at and past their limit") {
  const int8_t code = GENERATE(127, -127);
  const int64_t channels = GENERATE(115, 116);  // 255 * 127 * 9 * 115.1 is 2^25
  Graph graph = saturating_layer({code});
  const Shape shape{32, channels, 3, 3};
  graph.set_packed(graph.find("w"), pack_weights({.shape = shape, .scales = std::vector<float>(32, 1)},
                                                 std::vector<int8_t>(element_count(shape), code)));
  graph.nodes[0].as<op::ConvT>()->form = op::ConvForm::Forward;
  for (const std::string& isa : supported_isas()) {
    select_isa(isa);
    const Tensor y = Session(graph).run({test::random_tensor({1, channels, 34, 34}, 0, 300, 400)})[0];
    CHECK((winograd_side_of(graph, y.shape()) == 4 || isa == "neon-dot"));
    CHECK(std::ranges::count(y.values<float>(), static_cast<float>(255 * code * 9 * channels)) == y.size());
  }
  select_isa(supported_isas()[0]);
}

TEST_CASE("integer sums are exact at and past the edge of each lane budget") {
  const int8_t code = GENERATE(8, 9, 32, 33, 64, 65, 127, -8, -9, -32, -33, -64, -65, -128);
  const int64_t depth = GENERATE(64, 70000);  // the second passes 32 bits
  for (const std::string& isa : supported_isas()) {
    select_isa(isa);
    const Tensor x = test::random_tensor({depth < 100 ? 5 : 1, depth}, 0, 300, 400);
    const Tensor y = Session(saturating_layer(std::vector<int8_t>(depth, code))).run({x})[0];
    for (const float value : y.values<float>()) CHECK(value == Approx(255.0 * code * depth).epsilon(2e-7));
  }
  select_isa(supported_isas()[0]);
}

TEST_CASE("an int8 layer without its scales does not load") {
  Graph graph = saturating_layer({1, 2, 3});
  SECTION("input") {
    graph[graph.find("x")].quantization.reset();
    CHECK_THROWS_WITH(Session(graph), Catch::Contains("needs an input scale") && Catch::Contains("'x'"));
  }
  SECTION("weights") {
    graph.set_constant(graph.find("w"), Constant(Tensor::zeros(DType::F32, {1, 3})));
    CHECK_THROWS_WITH(Session(graph), Catch::Contains("weight scales"));
  }
  SECTION("output") {
    graph[graph.find("y")].quantization = Quantization{};
    CHECK_THROWS_WITH(Session(graph), Catch::Contains("'y' has 0 scales"));
  }
}

TEST_CASE("a hybrid layer passes NaN on") {
  Graph graph = saturating_layer({1, 2, 3});
  graph[graph.inputs[0]].quantization.reset();
  graph.nodes[0].as<op::ConvT>()->arithmetic = op::Arithmetic::Hybrid;
  const Tensor y = Session(graph).run({Tensor::of<float>({2, 3}, {1, NAN, 1, 0, 0, 0})})[0];
  CHECK(std::isnan(y.data<float>()[0]));
  CHECK(y.data<float>()[1] == 0);
}

TEST_CASE("matmul equals a plain loop, in every order of storage") {
  const auto [rows, depth, columns] =
      GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 1}, {7, 0, 3}, {13, 257, 17}, {199, 5, 33}, {3, 9, 530}}));
  const Tensor a = test::random_tensor({rows * depth}, 1);
  const Tensor b = test::random_tensor({depth * columns}, 2);
  const Tensor start = test::random_tensor({rows, columns}, 3);
  for (int variant = 0; variant < 8; ++variant) {
    const auto view = [](const Tensor& data, int64_t height, int64_t width, bool transposed) {
      return transposed ? MatrixView::row_major(data.data<float>(), width, height).transposed()
                        : MatrixView::row_major(data.data<float>(), height, width);
    };
    const MatrixView left = view(a, rows, depth, (variant & 1) != 0);
    const MatrixView right = view(b, depth, columns, (variant & 2) != 0);
    const MatmulOptions options{.scale = -2, .accumulate = (variant & 4) != 0};
    const Tensor expected = start.clone();
    for (int64_t i = 0; i < rows * columns; ++i) {
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += left.data[i / columns * left.row_stride + k * left.column_stride] *
               right.data[k * right.row_stride + i % columns * right.column_stride];
      }
      expected.data<float>()[i] = static_cast<float>(-2 * sum + (options.accumulate ? start.data<float>()[i] : 0));
    }
    for (const std::string& isa : supported_isas()) {
      select_isa(isa);
      const Tensor actual = start.clone();
      matmul(left, right, actual.data<float>(), columns, options);
      CHECK(test::sqnr(expected, actual) > 110);
    }
  }
  select_isa(supported_isas()[0]);
}

TEST_CASE("a Gram matrix's lower triangle is the full product's, with any thread count") {
  constexpr int64_t kSide = 531;
  const Tensor x = test::random_tensor({9, kSide}, 4);
  const MatrixView view = MatrixView::row_major(x.data<float>(), 9, kSide);
  const Tensor full = Tensor::zeros(DType::F32, {kSide, kSide});
  const Tensor lower = full.clone();
  set_thread_count(1);
  matmul(view.transposed(), view, full.data<float>(), kSide);
  set_thread_count(0);
  matmul(view.transposed(), view, lower.data<float>(), kSide, {.lower_triangle = true});
  int64_t differences = 0;
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    differences += i % kSide <= i / kSide && full.data<float>()[i] != lower.data<float>()[i] ? 1 : 0;
  }
  CHECK(differences == 0);
}

}  // namespace bitfold
