#include "quantizer/allocation.h"

#include <catch2/catch.hpp>

#include "tests/quantizer/models.h"

namespace bitfold::test {
namespace {

TEST_CASE("bytes go where they remove the most error") {
  const std::vector<LayerCosts> costs = {{{"touchy"}, {{2, 20, 100}, {4, 40, 10}, {32, 320, 0}}},
                                         {{"calm", "twin"}, {{2, 20, 1}, {4, 40, 0.1}, {32, 320, 0}}}};
  CHECK(allocate_bits(costs, 0).bytes == 40);
  const Allocation tight = allocate_bits(costs, 79);
  CHECK(tight.rules.at(0).precision.bits == 4);
  CHECK(tight.rules.at(2).name == "twin");
  CHECK(tight.rules.at(2).precision.bits == 2);
  CHECK(allocate_bits(costs, 400).rules.at(0).precision.mode == Mode::Float);
  CHECK(allocate_bits(costs, UINT64_MAX).error == 0);
}

TEST_CASE("a layer costs what it does to the output") {
  ModelMaker maker;
  const ValueId x = maker.input("x", {8, 32});
  const ValueId quiet = maker.relu("relu", maker.layer("quiet", x, Shape{16, 32}));
  const ValueId faint = maker.binary("faint", op::BinaryKind::Mul, quiet, maker.constant(Tensor::scalar(0.01F)));
  const ValueId sum = maker.binary("sum", op::BinaryKind::Add, maker.layer("loud", x, Shape{16, 32}), faint);
  const Graph graph = maker.finish({sum, maker.layer("fixed", x, Shape{16, 32})});
  const Settings settings{.rules = {{.name = "fixed", .precision = {.bits = 5}}}};
  const std::vector<LayerCosts> costs =
      measure_layer_costs(graph, smooth_samples({8, 32}, 32, 1), settings, native_target());
  REQUIRE(costs.size() == 2);
  const size_t loud = costs[0].names.at(0) == "loud" ? 0 : 1;
  CHECK(costs[loud].widths[2].error > 100 * costs[1 - loud].widths[2].error);
}

}  // namespace
}  // namespace bitfold::test
