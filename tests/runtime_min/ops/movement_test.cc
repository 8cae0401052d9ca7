#include <algorithm>
#include <catch2/catch.hpp>
#include <limits>

#include "encoder/idst.h"
#include "runtime_min/session.h"
#include "tests/runtime_min/ops/harness.h"
#include "tests/support/tensors.h"

namespace bitfold::test {

using Catch::Contains;

TEST_CASE("shapes change without touching elements") {
  const Tensor x = counting({2, 1, 6});
  CHECK(OpCase(op::ReshapeT{}, {x, ints({0, -1, 2})}).result().shape() == Shape{2, 3, 2});
  CHECK(OpCase(op::FlattenT{.axis = 3}, {x}).result().shape() == Shape{12, 1});
  CHECK(OpCase(op::SqueezeT{}, {x}).result().shape() == Shape{2, 6});
  CHECK(OpCase(op::UnsqueezeT{}, {x, ints({-1, 0})}).result().shape() == Shape{1, 2, 1, 6, 1});
  CHECK(holds(OpCase(op::ShapeOfT{}, {x}).result(), {3}, {2, 1, 6}));
  CHECK(holds(OpCase(op::RangeT{}, {ints({7}), ints({0}), ints({-3})}).result(), {3}, {7, 4, 1}));

  CHECK_THROWS_WITH(OpCase(op::ReshapeT{}, {x, ints({5, -1})}).run(), Contains("2x1x6 cannot become 5x?"));
  CHECK_THROWS_WITH(OpCase(op::SqueezeT{}, {x, ints({0})}).run(), Contains("axis 0 has size 2"));
  CHECK_THROWS_WITH(OpCase(op::RangeT{}, {ints({0}), ints({int64_t{1} << 60}), ints({1})}).run(), Contains("limit"));
}

TEST_CASE("Transpose is right for every permutation") {
  const Tensor x = random_tensor({2, 9, 17, 3}, 1);
  Index perm{0, 1, 2, 3};
  do {
    Shape shape;
    for (const int64_t axis : perm) shape.push_back(x.shape()[axis]);
    OpCase(op::TransposeT{.perm = perm}, {x}).check_against(tabulate(shape, [&](const Index& to) {
      Index from(4);
      for (size_t axis = 0; axis < 4; ++axis) from[perm[axis]] = to[axis];
      return at(x, from);
    }));
  } while (std::ranges::next_permutation(perm).found);
  CHECK_THROWS_WITH(OpCase(op::TransposeT{.perm = {0, 1, 1, 2}}, {x}).run(), Contains("given twice"));
}

TEST_CASE("parts are joined, split and sliced") {
  const Tensor x = counting({2, 5});
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  CHECK(holds(OpCase(op::ConcatT{.axis = -1}, {counting({2, 1}), counting({2, 0}), counting({2, 2})}).result(), {2, 3},
              {0, 0, 1, 1, 2, 3}));
  CHECK(holds(OpCase(op::SplitT{.axis = 1}, {x}, 2).run()[1], {2, 2}, {3, 4, 8, 9}));
  CHECK(holds(OpCase(op::SliceT{}, {x, ints({-1}), ints({kLowest}), ints({1}), ints({-2})}).result(), {2, 3},
              {4, 2, 0, 9, 7, 5}));
  CHECK(holds(OpCase(op::SliceT{}, {x, ints({9}), ints({kLowest}), ints({0}), ints({kLowest})}).result(), {1, 5},
              {5, 6, 7, 8, 9}));
  CHECK(holds(OpCase(op::SliceT{}, {x, ints({3}), ints({1})}).result(), {0, 5}, {}));
  CHECK(
      holds(OpCase(op::ExpandT{}, {counting({2, 1}), ints({2, 1, 2})}).result(), {2, 2, 2}, {0, 0, 1, 1, 0, 0, 1, 1}));
  CHECK(holds(OpCase(op::TileT{}, {counting({2, 1}), ints({2, 2})}).result(), {4, 2}, {0, 0, 1, 1, 0, 0, 1, 1}));

  CHECK_THROWS_WITH(OpCase(op::ConcatT{.axis = 0}, {x, counting({2, 4})}).run(), Contains("cannot be joined"));
  CHECK_THROWS_WITH(OpCase(op::SplitT{.axis = 1}, {x, ints({2, 2})}, 2).run(), Contains("add up to 4"));
}

TEST_CASE("Pad fills, mirrors, wraps and crops") {
  const auto padded = [](op::PadFill fill, const Index& pads) {
    return OpCase(op::PadT{.fill = fill}, {counting({1, 3}), ints(pads), Tensor::scalar(9.0F)}).result();
  };
  CHECK(holds(padded(op::PadFill::Constant, {1, -1, 0, 1}), {2, 3}, {9, 9, 9, 1, 2, 9}));
  CHECK(holds(padded(op::PadFill::Reflect, {0, 3, 0, 1}), {1, 7}, {1, 2, 1, 0, 1, 2, 1}));
  CHECK(holds(padded(op::PadFill::Edge, {0, 1, 1, 0}), {2, 4}, {0, 0, 1, 2, 0, 0, 1, 2}));
  CHECK(holds(padded(op::PadFill::Wrap, {0, 4, 0, 0}), {1, 7}, {2, 0, 1, 2, 0, 1, 2}));
  CHECK_THROWS_WITH(padded(op::PadFill::Edge, {0, -3, 0, 2}), Contains("no elements left"));
}

TEST_CASE("indices gather and scatter, and are checked") {
  const Tensor x = counting({2, 3});
  const Tensor pairs = Tensor::of<int64_t>({2, 2}, {1, -1, 0, 1});
  CHECK(holds(OpCase(op::GatherT{.axis = 1}, {x, pairs}).result(), {2, 2, 2}, {1, 2, 0, 1, 4, 5, 3, 4}));
  CHECK(holds(OpCase(op::GatherT{.axis = 0}, {x, Tensor::scalar<int32_t>(1)}).result(), {3}, {3, 4, 5}));
  CHECK(holds(OpCase(op::GatherElementsT{.axis = 1}, {x, pairs}).result(), {2, 2}, {1, 2, 3, 4}));
  CHECK(holds(OpCase(op::GatherNdT{}, {x, pairs}).result(), {2}, {5, 1}));
  CHECK(holds(OpCase(op::GatherNdT{.batch_dims = 1}, {x, Tensor::of<int64_t>({2, 1}, {2, 0})}).result(), {2}, {2, 3}));
  CHECK(holds(OpCase(op::ScatterElementsT{.axis = 1}, {x, pairs, counting({2, 2})}).result(), {2, 3},
              {0, 0, 1, 2, 3, 5}));
  CHECK(holds(OpCase(op::ScatterNdT{}, {x, pairs, Tensor::of<float>({8, 9})}).result(), {2, 3}, {0, 9, 2, 3, 4, 8}));
  CHECK(holds(OpCase(op::NonZeroT{}, {counting({2, 2})}).result(), {2, 3}, {0, 1, 1, 1, 0, 1}));

  CHECK_THROWS_WITH(OpCase(op::GatherT{.axis = 0}, {x, ints({2})}).run(),
                    Contains("index 2 is outside an axis of size 2"));
  CHECK_THROWS_WITH(OpCase(op::GatherElementsT{.axis = 0}, {x, Tensor::zeros(DType::I64, {1, 4})}).run(),
                    Contains("do not fit"));
  CHECK_THROWS_WITH(OpCase(op::ScatterNdT{}, {x, pairs, counting({3})}).run(), Contains("the updates have shape 3"));
}

TEST_CASE("Gather decodes rows of a packed table") {
  const std::vector<int8_t> codes{1, -2, 3, 4, 5, -6, 7, -8, 1};
  Graph graph;
  const ValueId table = graph.add_value();
  graph.set_packed(table, pack_weights({.shape = {3, 3}, .bits = 4, .scales = {1, 2, 4}}, codes));
  graph.outputs = {graph.add_node(op::GatherT{}, {table, graph.add_input("ids", DType::I64, Shape{2})}, "y")};
  const Session session(graph);
  CHECK(holds(session.run({ints({-1, 1})})[0], {2, 3}, {28, -32, 4, 8, 10, -12}));
  CHECK_THROWS_WITH(session.run({ints({0, 3})}), Contains("index 3 is outside"));
}

TEST_CASE("moved elements are the same in every stored form") {
  const Tensor x = random_tensor({2, 18, 3, 5}, 2);
  const Tensor other = random_tensor(x.shape(), 3);
  const std::vector<OpCase> cases{
      {op::IdentityT{}, {x}},
      {op::ReshapeT{}, {x, ints({2, 18, 15})}},
      {op::ReshapeT{}, {x, ints({3, 18, 10})}},
      {op::FlattenT{}, {x}},
      {op::TransposeT{.perm = {0, 2, 3, 1}}, {x}},
      {op::TransposeT{.perm = {3, 1, 0, 2}}, {x}},
      {op::ConcatT{.axis = 1}, {x, other}},
      {op::ConcatT{.axis = 2}, {x, other}},
      {op::SplitT{.axis = 1}, {x}, 2},
      {op::SplitT{.axis = 3}, {x}, 2},
      {op::SliceT{}, {x, ints({-1}), ints({-99}), ints({1}), ints({-1})}},
      {op::SliceT{}, {x, ints({1, 1}), ints({9, 5}), ints({1, 3}), ints({1, 2})}},
      {op::GatherT{.axis = 1}, {x, ints({17, 0, 0, 4})}},
      {op::GatherT{.axis = 3}, {x, ints({4, 1})}},
      {op::ExpandT{}, {x, ints({2, 1, 1, 1, 1})}},
      {op::TileT{}, {x, ints({1, 2, 1, 2})}},
      {op::PadT{}, {x, ints({0, 0, 1, 2, 0, 0, -1, 1}), Tensor::scalar(0.25F)}},
      {op::PadT{}, {x, ints({0, 1, 0, 0, 0, -1, 0, 0})}},
      {op::PadT{.fill = op::PadFill::Reflect}, {x, ints({0, 0, 1, 2, 0, 0, 2, 1})}},
  };
  for (const OpCase& test : cases) test.check_stored_forms();
}

}  // namespace bitfold::test
