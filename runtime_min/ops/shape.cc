// Operators that make or change shapes, and touch no elements.
#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/limits.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"

namespace bitfold {
namespace {

void alias_with_shape(Call& call, Shape shape) {
  const Shape old = call.shape(0);
  if (element_count(shape) != element_count(old)) fail("shape {} cannot become {}", to_string(old), to_string(shape));
  // While the first two axes stay, ChannelsLast memory is right for the new shape too.
  const bool keeps_channels = old.size() > 1 && shape.size() > 1 && old[0] == shape[0] && old[1] == shape[1];
  const Layout layout = keeps_channels ? call.layout(0) : Layout::Plain;
  Operand x = shares_codes(call, 0, keeps_channels) ? call.stored_input(0, layout) : call.input(0, layout);
  if (shape.size() <= 2) x.layout = Layout::Plain;
  x.shape = std::move(shape);
  call.alias(0, x);
}

void plan_identity(const op::IdentityT& /*attributes*/, Call& call) { call.alias(0, movable_input(call, true)); }

void plan_reshape(const op::ReshapeT& attributes, Call& call) {
  Shape shape = call.ints(1);
  const Shape old = call.shape(0);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 0 || attributes.allow_zero) continue;
    require(axis < old.size(), "dimension {} of the new shape is 0, but the input has rank {}", axis, old.size());
    shape[axis] = old[axis];
  }
  require(std::ranges::count(shape, -1) <= 1, "the new shape has several dimensions of -1; it may have one");
  if (const auto rest = std::ranges::find(shape, -1); rest != shape.end()) {
    *rest = 1;
    const int64_t known = element_count(shape);
    if (known == 0 || element_count(old) % known != 0) {
      *rest = kFreeDim;
      fail("shape {} cannot become {}", to_string(old), to_string(shape));
    }
    *rest = element_count(old) / known;
  }
  alias_with_shape(call, std::move(shape));
}

void plan_flatten(const op::FlattenT& attributes, Call& call) {
  const Shape old = call.shape(0);
  const size_t axis = attributes.axis == std::ssize(old) ? old.size() : resolve_axis(attributes.axis, old.size());
  alias_with_shape(call, {dim_product(old, 0, axis), dim_product(old, axis, old.size())});
}

void plan_squeeze(const op::SqueezeT& /*attributes*/, Call& call) {
  const Shape old = call.shape(0);
  const std::vector<size_t> axes = resolve_axes(optional_ints(call, 1), old.size());
  Shape shape;
  for (size_t axis = 0; axis < old.size(); ++axis) {
    const bool removed = axes.empty() ? old[axis] == 1 : std::ranges::count(axes, axis) > 0;
    require(!removed || old[axis] == 1, "axis {} has size {}; only size 1 can be removed", axis, old[axis]);
    if (!removed) shape.push_back(old[axis]);
  }
  alias_with_shape(call, std::move(shape));
}

void plan_unsqueeze(const op::UnsqueezeT& /*attributes*/, Call& call) {
  const std::vector<int64_t> given = call.ints(1);
  Shape shape = call.shape(0);
  const size_t rank = shape.size() + given.size();
  require(rank <= limits::kRank, "the result has rank {}; the limit is {}", rank, limits::kRank);
  std::vector<size_t> axes = resolve_axes(given, rank);
  std::ranges::sort(axes);
  for (const size_t axis : axes) shape.insert(shape.begin() + static_cast<ptrdiff_t>(axis), 1);
  alias_with_shape(call, std::move(shape));
}

void plan_shape_of(const op::ShapeOfT& /*attributes*/, Call& call) { call.result(0, Tensor::of(call.shape(0))); }

template <class T>
Tensor range_of(T start, T limit, T step) {
  require(step != 0, "the step is 0");
  // Long double holds every 64-bit integer. Floats are subtracted as floats, like other runtimes' are.
  using Exact = std::conditional_t<std::is_integral_v<T>, long double, float>;
  const Exact count = std::ceil((static_cast<Exact>(limit) - static_cast<Exact>(start)) / static_cast<Exact>(step));
  require(count <= static_cast<Exact>(limits::kTensorElements),
          "the range from {} to {} by {} is past the limit of {} elements", start, limit, step,
          limits::kTensorElements);
  Tensor range(kDTypeOf<T>, {count > 0 ? static_cast<int64_t>(count) : 0});
  for (int64_t i = 0; i < range.size(); ++i) {
    range.data<T>()[i] = wrapping_add(start, wrapping_multiply(static_cast<T>(i), step));
  }
  return range;
}

void plan_range(const op::RangeT& /*attributes*/, Call& call) {
  require_same_dtype(call, 0, 1);
  require_same_dtype(call, 0, 2);
  visit_wide_type(call.dtype(0), [&]<class T>(T) {
    const auto scalar = [&](size_t index) { return *single_value(call, index).cast(kDTypeOf<T>).template data<T>(); };
    call.result(0, range_of(scalar(0), scalar(1), scalar(2)).cast(call.dtype(0)));
  });
}

void plan_if(const op::IfT& /*attributes*/, Call& call) {
  const std::vector<Block>& blocks = call.node().blocks;
  require(blocks.size() == 2, "the node has {} blocks; it needs 2", blocks.size());
  call.inline_block(blocks[single_value(call, 0).to_floats()[0] != 0 ? 0 : 1]);
}

}  // namespace

void add_shape_ops(Registry& registry) {
  registry.add(plan_identity);
  registry.add(plan_reshape);
  registry.add(plan_flatten);
  registry.add(plan_squeeze);
  registry.add(plan_unsqueeze);
  registry.add(plan_shape_of);
  registry.add(plan_range);
  registry.add(plan_if);
}

}  // namespace bitfold
