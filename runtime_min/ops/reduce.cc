// Operators that scan along axes.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "runtime_min/kernels/fold.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/pool.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// Calls visit(outer index, inner index) for each line along the split axis.
void for_each_line(const AxisSplit& split, const std::function<void(int64_t, int64_t)>& visit) {
  parallel_ranges(split.outer * split.inner, split.size, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line) visit(line / split.inner, line % split.inner);
  });
}

Shape reduced_shape(const Shape& shape, const std::vector<size_t>& axes, bool keep_dims) {
  Shape result;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool reduced = std::ranges::count(axes, axis) > 0;
    if (!reduced || keep_dims) result.push_back(reduced ? 1 : shape[axis]);
  }
  return result;
}

template <class T>
T reduce_line(op::ReduceKind kind, const T* x, int64_t count, int64_t stride) {
  using Limits = std::numeric_limits<T>;
  const auto fold = [&](T result, const auto& combine) {
    for (int64_t i = 0; i < count; ++i) result = combine(result, x[i * stride]);
    return result;
  };
  switch (kind) {
    case op::ReduceKind::Max: return fold(Limits::lowest(), std::ranges::max);
    case op::ReduceKind::Min: return fold(Limits::max(), std::ranges::min);
    case op::ReduceKind::Prod: return fold(1, wrapping_multiply<T>);
    default: return fold(0, wrapping_add<T>);
  }
}

void fold_floats(Fold fold, const float* x, const AxisSplit& split, float scale, float* y) {
  const int64_t slice = split.size * split.inner;
  parallel_ranges(split.outer, slice, [&](int64_t first, int64_t last) {
    if (split.inner == 1) return fold_each_row(fold, x + first * slice, last - first, slice, scale, y + first);
    for (int64_t i = first; i < last; ++i) {
      fold_each_column(fold, x + i * slice, split.size, split.inner, scale, y + i * split.inner);
    }
  });
}

// Reduces one axis, and divides the result.
void reduce_step(Call& call, op::ReduceKind kind, const Operand& x, const AxisSplit& split, int64_t divisor,
                 const Operand& y) {
  if (x.dtype == DType::F32 && kind != op::ReduceKind::Prod) {
    const Fold fold =
        kind == op::ReduceKind::Max ? Fold::kMax : (kind == op::ReduceKind::Min ? Fold::kMin : Fold::kSum);
    return call.step(
        [=] { fold_floats(fold, x.data<float>(), split, 1 / static_cast<float>(divisor), y.data<float>()); });
  }
  visit_wide_type(x.dtype, [&]<class T>(T) {
    call.step([=] {
      for_each_line(split, [&](int64_t outer, int64_t inner) {
        const T result =
            reduce_line(kind, x.data<T>() + outer * split.size * split.inner + inner, split.size, split.inner);
        y.data<T>()[outer * split.inner + inner] = result / static_cast<T>(std::max<int64_t>(divisor, 1));
      });
    });
  });
}

// Each run of neighbouring axes takes one pass, from the last run to the first.
void reduce_axes(Call& call, op::ReduceKind kind, Operand x, const std::vector<size_t>& axes, const Operand& y) {
  if (y.size() == 0) return;
  Shape shape = x.memory_shape();
  std::vector<bool> reduced(shape.size());
  int64_t count = 1;
  for (const size_t axis : axes) {
    reduced[x.memory_axis(axis)] = true;
    count *= x.shape[axis];
  }
  size_t left = axes.size();
  size_t last = shape.size();
  do {
    while (last > 0 && !reduced[last - 1]) --last;
    size_t first = last;
    while (first > 0 && reduced[first - 1]) --first;
    left -= last - first;
    const AxisSplit split{dim_product(shape, 0, first), dim_product(shape, first, last),
                          dim_product(shape, last, shape.size())};
    const Operand result = left == 0 ? y : call.scratch(x.dtype, {split.outer, split.inner});
    reduce_step(call, kind, x, split, left == 0 && kind == op::ReduceKind::Mean ? count : 1, result);
    std::fill(shape.begin() + static_cast<ptrdiff_t>(first), shape.begin() + static_cast<ptrdiff_t>(last), 1);
    x = result;
    last = first;
  } while (left > 0);
}

std::pair<int64_t, int64_t> integer_limits(DType dtype) {
  switch (dtype) {
    case DType::Bool: return {0, 1};
    case DType::U8: return {0, UINT8_MAX};
    case DType::I8: return {INT8_MIN, INT8_MAX};
    case DType::I32: return {INT32_MIN, INT32_MAX};
    default: return {INT64_MIN, INT64_MAX};
  }
}

void plan_reduce(const op::ReduceT& attributes, Call& call) {
  require_known(attributes.kind);
  const Shape old = call.shape(0);
  std::vector<size_t> axes = resolve_axes(optional_ints(call, 1), old.size());
  if (axes.empty()) {
    axes.resize(old.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  const Shape shape = reduced_shape(old, axes, attributes.keep_dims);
  const bool spatial = has_channel_list(call, 0) && axes.size() == old.size() - 2 && std::ranges::min(axes) == 2;
  if (spatial && attributes.kind == op::ReduceKind::Mean) return pool_globally(call, op::PoolKind::Average, shape);
  if (spatial && attributes.kind == op::ReduceKind::Max) return pool_globally(call, op::PoolKind::Max, shape);

  const Operand x = wide_input(call, 0, attributes.keep_dims ? call.layout(0) : Layout::Plain);
  const bool is_extreme = attributes.kind == op::ReduceKind::Max || attributes.kind == op::ReduceKind::Min;
  compute_as(call, x.dtype, call.output(0, call.dtype(0), shape, x.layout), [&](const Operand& y) {
    if (!is_extreme || x.size() > 0 || x.dtype == DType::F32) return reduce_axes(call, attributes.kind, x, axes, y);
    // The limits of the wide type would not survive the cast back.
    const auto [lowest, highest] = integer_limits(call.dtype(0));
    const int64_t value = attributes.kind == op::ReduceKind::Max ? lowest : highest;
    call.step([=] { std::fill_n(y.data<int64_t>(), y.size(), value); });
  });
}

// A strict order in which NaN is the largest value, so that sorting is defined on any data.
template <class T>
bool ranks_before(T a, T b, bool smallest) {
  if (!smallest) std::swap(a, b);
  return a < b || (std::isnan(b) && !std::isnan(a));
}

void plan_arg_extreme(const op::ArgExtremeT& attributes, Call& call) {
  const size_t axis = resolve_axis(attributes.axis, call.shape(0).size());
  // Without its channels, a tensor has one order in both layouts.
  const Operand x = wide_input(call, 0, axis == 1 ? call.layout(0) : Layout::Plain);
  require(x.shape[axis] > 0, "axis {} is empty", axis);
  const Operand y = call.output(0, DType::I64, reduced_shape(x.shape, {axis}, attributes.keep_dims));
  visit_wide_type(x.dtype, [&]<class T>(T) {
    call.step([=, split = split_at(x, axis)] {
      for_each_line(split, [&](int64_t outer, int64_t inner) {
        const T* line = x.data<T>() + outer * split.size * split.inner + inner;
        int64_t best = 0;
        for (int64_t i = 1; i < split.size; ++i) {
          const T value = line[i * split.inner];
          const T held = line[best * split.inner];
          if (ranks_before(value, held, attributes.smallest) || (attributes.last_index && value == held)) best = i;
        }
        y.data<int64_t>()[outer * split.inner + inner] = best;
      });
    });
  });
}

template <class T>
void top_k_step(Call& call, const Operand& x, size_t axis, bool smallest, const Operand& values,
                const Operand& indices) {
  call.step([=, split = split_at(x, axis), k = values.shape[axis]] {
    for_each_line(split, [&](int64_t outer, int64_t inner) {
      const T* line = x.data<T>() + outer * split.size * split.inner + inner;
      std::vector<int64_t> order(static_cast<size_t>(split.size));
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int64_t i, int64_t j) {
        const T a = line[i * split.inner];
        const T b = line[j * split.inner];
        return ranks_before(a, b, smallest) || (i < j && !ranks_before(b, a, smallest));
      });
      for (int64_t i = 0; i < k; ++i) {
        const int64_t at = (outer * k + i) * split.inner + inner;
        const int64_t index = indices.data<int64_t>()[at] = order[static_cast<size_t>(i)];
        values.data<T>()[at] = line[index * split.inner];
      }
    });
  });
}

void plan_top_k(const op::TopKT& attributes, Call& call) {
  const int64_t k = single_value(call, 1).to_ints()[0];
  const Operand x = wide_input(call, 0);
  const size_t axis = resolve_axis(attributes.axis, x.rank());
  require(k >= 0 && k <= x.shape[axis], "k is {}; it must be from 0 to the axis's size, {}", k, x.shape[axis]);
  Shape shape = x.shape;
  shape[axis] = k;
  const Operand indices = call.output(1, DType::I64, shape);
  compute_as(call, x.dtype, call.output(0, call.dtype(0), shape), [&](const Operand& values) {
    if (k == 0) return;
    visit_wide_type(x.dtype, [&]<class T>(T) { top_k_step<T>(call, x, axis, attributes.smallest, values, indices); });
  });
}

template <class T>
void cum_sum_step(Call& call, const op::CumSumT& attributes, const Operand& x, size_t axis, const Operand& y) {
  call.step([=, split = split_at(x, axis)] {
    const T* from = x.data<T>();
    T* to = y.data<T>();
    for_each_line(split, [&](int64_t outer, int64_t inner) {
      T sum = 0;
      for (int64_t i = 0; i < split.size; ++i) {
        const int64_t at = (outer * split.size + (attributes.reverse ? split.size - 1 - i : i)) * split.inner + inner;
        const T next = wrapping_add(sum, from[at]);
        to[at] = attributes.exclusive ? sum : next;
        sum = next;
      }
    });
  });
}

void plan_cum_sum(const op::CumSumT& attributes, Call& call) {
  const size_t axis = resolve_axis(single_value(call, 1).to_ints()[0], call.shape(0).size());
  const Operand x = wide_input(call, 0);
  compute_as(call, x.dtype, call.output(0, call.dtype(0), x.shape), [&](const Operand& y) {
    visit_wide_type(x.dtype, [&]<class T>(T) { cum_sum_step<T>(call, attributes, x, axis, y); });
  });
}

}  // namespace

void add_reduce_ops(Registry& registry) {
  registry.add(plan_reduce);
  registry.add(plan_arg_extreme);
  registry.add(plan_top_k);
  registry.add(plan_cum_sum);
}

}  // namespace bitfold
