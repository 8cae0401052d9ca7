#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>

#include "tests/runtime_min/ops/harness.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

// For explicit pads, with every attribute given per axis.
Tensor pool_reference(const op::PoolT& pool, const Tensor& x, const Shape& shape) {
  const size_t axes = pool.kernel.size();
  return tabulate(shape, [&](const Index& to) {
    double sum = 0;
    double largest = -1e30;
    int cells = 0;
    tabulate(pool.kernel, [&](const Index& tap) {
      Index from = to;
      bool inside = true;
      bool padded = true;
      for (size_t a = 0; a < axes; ++a) {
        const int64_t i = from[a + 2] = to[a + 2] * pool.strides[a] + tap[a] * pool.dilations[a] - pool.pads[a];
        inside &= i >= 0 && i < x.shape()[a + 2];
        padded &= i < x.shape()[a + 2] + pool.pads[axes + a];
      }
      cells += (pool.count_padding ? padded : inside) ? 1 : 0;
      if (inside) {
        sum += at(x, from);
        largest = std::max(largest, at(x, from));
      }
      return 0;
    });
    return pool.kind == op::PoolKind::Max ? largest : sum / cells;
  });
}

Tensor resized(const op::ResizeT& resize, const std::vector<float>& row, int64_t size) {
  return OpCase(resize, {Tensor::of({1, std::ssize(row)}, row), {}, ints({1, size})}).result();
}

}  // namespace

TEST_CASE("pooling matches its definition") {
  struct Geometry {
    Shape x;
    op::PoolT pool;
    Shape y;
  };
  const std::vector<Geometry> geometries{
      {{1, 35, 6, 5}, {.kernel = {3, 3}, .strides = {2, 2}, .dilations = {1, 1}, .pads = {1, 1, 1, 1}}, {1, 35, 3, 3}},
      {{2, 3, 6, 7},
       {.kernel = {3, 2},
        .strides = {2, 2},
        .dilations = {1, 2},
        .pads = {0, 1, 0, 0},
        .ceil_mode = true,
        .count_padding = true},
       {2, 3, 3, 4}},
      {{1, 70, 9}, {.kernel = {4}, .strides = {3}, .dilations = {1}, .pads = {2, 0}}, {1, 70, 3}},
      {{1, 9, 3, 3, 4},
       {.kernel = {2, 2, 2}, .strides = {1, 1, 2}, .dilations = {1, 2, 1}, .pads = {1, 0, 0, 0, 0, 0}},
       {1, 9, 3, 1, 2}},
  };
  for (Geometry geometry : geometries) {
    for (const op::PoolKind kind : op::EnumValuesPoolKind()) {
      geometry.pool.kind = kind;
      const Tensor x = random_tensor(geometry.x, 1);
      const OpCase test(geometry.pool, {x});
      test.check_against(pool_reference(geometry.pool, x, geometry.y));
      test.check_stored_forms();
    }
  }
}

TEST_CASE("global and adaptive pooling choose their own windows") {
  const Tensor x = counting({1, 2, 1, 5});
  const op::PoolT global{.kind = op::PoolKind::Average, .extent = op::PoolExtent::Global};
  OpCase(global, {x}).check_against(Tensor::of<float>({1, 2, 1, 1}, {2, 7}));
  CHECK(holds(OpCase(op::PoolT{.extent = op::PoolExtent::Adaptive, .kernel = {1, 3}}, {x}).result(), {1, 2, 1, 3},
              {1, 3, 4, 6, 8, 9}));

  const Tensor map = random_tensor({2, 37, 3, 5}, 1);
  OpCase(global, {map}).check_stored_forms();
  // Tall enough for sums of codes to pass 16 bits.
  OpCase(global, {random_tensor({1, 2, 300, 1}, 2, 0.9F, 1)}).check_stored_forms();
  OpCase(op::PoolT{.extent = op::PoolExtent::Global}, {map}).check_stored_forms();
  OpCase(op::ReduceT{.kind = op::ReduceKind::Mean}, {map, ints({2, 3})}).check_stored_forms();
  CHECK_THROWS_AS(OpCase(op::PoolT{.kernel = {2}}, {map}).run(), InputError);
}

TEST_CASE("Resize follows its coordinate rules") {
  using op::Coordinates;
  constexpr auto kLinear = op::Interpolation::Linear;
  CHECK(holds(resized({.coordinates = Coordinates::Asymmetric, .rounding = op::NearestRounding::Floor}, {1, 2}, 5),
              {1, 5}, {1, 1, 1, 2, 2}));
  CHECK(holds(resized({}, {1, 2, 3, 4}, 2), {1, 2}, {1, 3}));
  CHECK(holds(resized({.interpolation = kLinear}, {0, 4}, 4), {1, 4}, {0, 1, 3, 4}));
  CHECK(holds(resized({.interpolation = kLinear, .coordinates = Coordinates::AlignCorners}, {0, 4}, 5), {1, 5},
              {0, 1, 2, 3, 4}));
  CHECK(holds(resized({.interpolation = op::Interpolation::Cubic}, {0, 32, 0, 0}, 2), {1, 2}, {19, -3}));
  CHECK_THROWS_WITH(OpCase(op::ResizeT{}, {counting({2}), Tensor::of<float>({-1})}).run(),
                    Catch::Contains("out of range"));
}

TEST_CASE("bilinear Resize reproduces a plane, in every stored form") {
  const auto plane = [](double rows, double columns) {
    return [=](const Index& i) { return i[1] / 40.0 + i[2] / rows / 2 - i[3] / columns; };
  };
  const Tensor x = tabulate({1, 19, 3, 6}, plane(2, 5));
  const OpCase linear(
      op::ResizeT{.interpolation = op::Interpolation::Linear, .coordinates = op::Coordinates::AlignCorners},
      {x, {}, ints({1, 19, 7, 4})});
  linear.check_against(tabulate({1, 19, 7, 4}, plane(6, 3)));
  linear.check_stored_forms();
  OpCase(op::ResizeT{}, {x, Tensor::of<float>({1, 1, 2, 2})}).check_stored_forms();
}

TEST_CASE("GridSample reads between and beyond cells") {
  const Tensor grid = Tensor::of<float>({1, 1, 3, 2}, {0, 0, 1, -1, 2, 1});
  const auto sampled = [&](op::PadFill fill) {
    return OpCase(op::GridSampleT{.fill = fill, .align_corners = true}, {counting({1, 1, 2, 2}), grid}).result();
  };
  CHECK(holds(sampled(op::PadFill::Constant), {1, 1, 1, 3}, {1.5F, 1, 1.5F}));
  CHECK(holds(sampled(op::PadFill::Edge), {1, 1, 1, 3}, {1.5F, 1, 3}));
  CHECK(holds(sampled(op::PadFill::Reflect), {1, 1, 1, 3}, {1.5F, 1, 2.5F}));
}

TEST_CASE("RoiAlign averages each part of a box") {
  const auto aligned = [](bool half_pixel, int64_t image) {
    const Tensor box = Tensor::of<float>({1, 4}, {1, 1, 3, 3});
    return OpCase(op::RoiAlignT{.width = 2, .half_pixel = half_pixel}, {counting({2, 1, 4, 4}), box, ints({image})})
        .result();
  };
  CHECK(holds(aligned(true, 0), {1, 1, 1, 2}, {7, 8}));
  CHECK(holds(aligned(false, 1), {1, 1, 1, 2}, {25.5F, 26.5F}));
  CHECK_THROWS_WITH(aligned(true, 2), Catch::Contains("image 2 of 2"));
}

TEST_CASE("overlapping boxes are suppressed") {
  const Tensor boxes = Tensor::of<float>({1, 3, 4}, {0, 0, 4, 4, 0, 0, 4, 3, 8, 8, 9, 9});
  const Tensor scores = Tensor::of<float>({1, 2, 3}, {2, 3, 1, 5, 0, 0});
  const Tensor half = Tensor::scalar(0.5F);
  CHECK(
      holds(OpCase(op::NmsT{}, {boxes, scores, ints({9}), half, half}).result(), {3, 3}, {0, 0, 1, 0, 0, 2, 0, 1, 0}));

  const auto found =
      OpCase(op::MulticlassNmsT{.score_threshold = 0.5F, .iou_threshold = 0.5F, .keep = 2}, {boxes, scores}, 3).run();
  CHECK(holds(found[0], {2, 6}, {0, 3, 0, 0, 4, 3, 1, 5, 0, 0, 4, 4}));
  CHECK(holds(found[1], {2, 1}, {1, 0}));
  CHECK(holds(found[2], {1}, {2}));
}

}  // namespace bitfold::test
