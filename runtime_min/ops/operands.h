// Small things that many operators need.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "runtime_min/call.h"

namespace bitfold {

// A shape as the dimensions before an axis, the axis, and those after it.
struct AxisSplit {
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;
};
AxisSplit split_at(const Shape& shape, size_t axis);
// The same in memory order, for a logical axis.
AxisSplit split_at(const Operand& operand, size_t axis);

// One entry per logical axis, put in the order in which `layout` stores the axes.
template <class T>
std::vector<T> in_memory_order(std::vector<T> per_axis, Layout layout) {
  if (layout == Layout::ChannelsLast && per_axis.size() > 2) {
    std::rotate(per_axis.begin() + 1, per_axis.begin() + 2, per_axis.end());
  }
  return per_axis;
}

// Fails on an axis outside the rank, or one given twice.
std::vector<size_t> resolve_axes(const std::vector<int64_t>& axes, size_t rank);

// Resolves a negative index, and fails on one outside the axis.
inline int64_t resolve_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is outside an axis of size {}", index, size);
  return index < 0 ? index + size : index;
}

// What Slice takes from one axis, once its bounds are resolved and clamped.
struct SliceRun {
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;
};
SliceRun slice_run(int64_t start, int64_t end, int64_t step, int64_t size);

// The elements of an input, now; none if it is absent.
std::vector<int64_t> optional_ints(Call& call, size_t index);
// The one element of an input, now.
Tensor single_value(Call& call, size_t index);

// A file from a later release may hold values that this one lacks.
template <class... Enums>
void require_known(Enums... values) {
  require(((values <= Enums::MAX) && ...), "an attribute's value is unknown to this version of bitfold");
}

void require_same_dtype(const Call& call, size_t first, size_t second);

// Leaves a step that converts the elements to the type of `to`.
void cast_step(Call& call, const Operand& from, const Operand& to);
// The operand, or a copy of it in another type.
Operand converted(Call& call, const Operand& operand, DType dtype);

// Arithmetic is written for F32 and I64 only. Other integers and Bool are widened on the way in and narrowed after.
Operand wide_input(Call& call, size_t index, Layout layout = Layout::Plain);
Operand index_input(Call& call, size_t index);
// Has `compute` fill an operand of type `computed`, and gives that to `destination` in its own type.
void compute_as(Call& call, DType computed, const Operand& destination,
                const std::function<void(const Operand&)>& compute);

template <class Visitor>
void visit_wide_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::F32) return visit(float{});
  visit(int64_t{});
}

// Overflow wraps around, as it does in other runtimes, where signed arithmetic would be undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
template <class T>
T wrapping_add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}
template <class T>
T wrapping_subtract(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}
template <class T>
T wrapping_multiply(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

// Whether an input's codes are right for every output too, once they have been moved about.
// Scales per channel allow that only if `keeps_channels`: each element keeps its index on axis 1.
bool shares_codes(const Call& call, size_t index, bool keeps_channels);
// Input 0 of an operator that only moves elements: as codes where `shares_codes`, and in the layout that it has.
Operand movable_input(Call& call, bool keeps_channels);
// An output of the same form as `source`.
Operand moved_output(Call& call, size_t index, const Operand& source, Shape shape);

// Whether the input is a ChannelsLast feature map, whose channels can be traded without copying.
bool has_channel_list(const Call& call, size_t index);

}  // namespace bitfold
