// Operators that take their indices from a tensor. Indices are data, so every run checks them.
#include <algorithm>
#include <utility>

#include "encoder/idst.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/walk.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

void gather_packed_rows(Call& call, const std::shared_ptr<const PackedWeights>& table, const Shape& shape) {
  const Operand indices = index_input(call, 1);
  const Operand y = call.output(0, DType::F32, shape);
  call.step([=, count = indices.size(), row_size = table->row_size()] {
    parallel_ranges(count, row_size, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        unpack_values(*table, resolve_index(indices.data<int64_t>()[i], table->rows()),
                      {y.data<float>() + i * row_size, static_cast<size_t>(row_size)});
      }
    });
  });
}

void gather_channels(Call& call, const Shape& shape) {
  const std::vector<int64_t> indices = call.ints(1);
  const std::vector<ChannelSource> all = call.input_channels(0);
  std::vector<ChannelSource> channels;
  channels.reserve(indices.size());
  for (const int64_t index : indices)
    channels.push_back(all[static_cast<size_t>(resolve_index(index, std::ssize(all)))]);
  call.output_channels(0, shape, std::move(channels));
}

void plan_gather(const op::GatherT& attributes, Call& call) {
  Shape shape = call.shape(0);
  const Shape index_shape = call.shape(1);
  const size_t axis = resolve_axis(attributes.axis, shape.size());
  shape.insert(shape.erase(shape.begin() + static_cast<ptrdiff_t>(axis)), index_shape.begin(), index_shape.end());

  // A sparse stream cannot be entered at a row, so it is decoded whole like any other input.
  const std::shared_ptr<const PackedWeights>& table = call.declared(0).packed;
  if (table && axis == 0 && !table->sparse) return gather_packed_rows(call, table, shape);
  const bool keeps_rank = index_shape.size() == 1;
  if (axis == 1 && keeps_rank && shape[1] > 0 && has_channel_list(call, 0) && call.declared(1).is_constant()) {
    return gather_channels(call, shape);
  }

  const Operand x = keeps_rank ? movable_input(call, axis != 1) : call.input(0);
  const Operand indices = index_input(call, 1);
  const Operand resolved = call.scratch(DType::I64, indices.shape);
  const Operand y = moved_output(call, 0, x, shape);
  if (y.size() == 0) return;
  const AxisSplit split = split_at(x, axis);
  const int64_t block = split.inner * static_cast<int64_t>(size_of(x.dtype));
  call.step([=, count = indices.size()] {
    const std::span<int64_t> positions(resolved.data<int64_t>(), static_cast<size_t>(count));
    std::transform(indices.data<int64_t>(), indices.data<int64_t>() + count, positions.begin(),
                   [&](int64_t index) { return resolve_index(index, split.size); });
    parallel_ranges(split.outer, count * split.inner, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        take_blocks(x.data<std::byte>() + i * split.size * block, positions, block,
                    y.data<std::byte>() + i * count * block);
      }
    });
  });
}

// For each index of GatherElements or ScatterElements, the offset of the element that it names.
Operand element_offsets(Call& call, int64_t given_axis) {
  const Shape shape = call.shape(0);
  const size_t axis = resolve_axis(given_axis, shape.size());
  const Operand indices = index_input(call, 1);
  bool fits = indices.rank() == shape.size();
  for (size_t i = 0; fits && i < shape.size(); ++i) fits = i == axis || indices.shape[i] <= shape[i];
  if (!fits) fail("indices of shape {} do not fit in shape {}", to_string(indices.shape), to_string(shape));
  Shape strides = strides_of(shape);
  const int64_t stride = std::exchange(strides[axis], 0);
  Operand offsets = call.scratch(DType::I64, indices.shape);
  call.step([=, size = shape[axis], walk = Walk(indices.shape, Layout::Plain, {strides_of(indices.shape), strides})] {
    const auto* from = indices.data<int64_t>();
    auto* to = offsets.data<int64_t>();
    walk.for_each_element(
        [&](const Walk::Offsets& at) { to[at[0]] = at[1] + resolve_index(from[at[0]], size) * stride; });
  });
  return offsets;
}

// The slices that the index tuples of GatherNd or ScatterNd name.
struct IndexedSlices {
  Operand numbers;
  int64_t slice_size = 1;
  Shape shape;  // of all of them together
};

IndexedSlices indexed_slices(Call& call, int64_t batch_dims) {
  const Shape shape = call.shape(0);
  const Operand indices = index_input(call, 1);
  if (batch_dims < 0 || batch_dims >= std::ssize(indices.shape) ||
      batch_dims + indices.shape.back() > std::ssize(shape) ||
      !std::equal(shape.begin(), shape.begin() + batch_dims, indices.shape.begin())) {
    fail("indices of shape {} with {} batch axes do not fit shape {}", to_string(indices.shape), batch_dims,
         to_string(shape));
  }
  const auto rest = shape.begin() + batch_dims + indices.shape.back();
  const Shape dims(shape.begin() + batch_dims, rest);
  Shape result(indices.shape.begin(), indices.shape.end() - 1);
  const Operand numbers = call.scratch(DType::I64, result);
  const int64_t per_batch = dim_product(result, static_cast<size_t>(batch_dims), result.size());
  call.step([=, count = numbers.size()] {
    const auto* index = indices.data<int64_t>();
    for (int64_t i = 0; i < count; ++i) {
      int64_t number = i / per_batch;
      for (const int64_t dim : dims) number = number * dim + resolve_index(*index++, dim);
      numbers.data<int64_t>()[i] = number;
    }
  });
  result.insert(result.end(), rest, shape.end());
  return {numbers, element_count(Shape(rest, shape.end())), result};
}

void gather_slices(Call& call, const IndexedSlices& slices) {
  const Operand x = call.input(0);
  const Operand y = call.output(0, x.dtype, slices.shape);
  call.step([=, numbers = slices.numbers, bytes = slices.slice_size * static_cast<int64_t>(size_of(x.dtype))] {
    take_blocks(x.data<std::byte>(), {numbers.data<int64_t>(), static_cast<size_t>(numbers.size())}, bytes,
                y.data<std::byte>());
  });
}

void scatter_slices(Call& call, const IndexedSlices& slices) {
  require_same_dtype(call, 0, 2);
  const Operand x = call.input(0);
  const Operand updates = call.input(2);
  if (updates.shape != slices.shape) {
    fail("the updates have shape {}; the indices call for {}", to_string(updates.shape), to_string(slices.shape));
  }
  const Operand y = call.output(0, x.dtype, x.shape);
  copy_region(call, x.shape, Region::whole(x), Region::whole(y));
  call.step([=, numbers = slices.numbers, bytes = slices.slice_size * static_cast<int64_t>(size_of(x.dtype))] {
    for (int64_t i = 0, count = numbers.size(); i < count; ++i) {
      copy_bytes(y.data<std::byte>() + numbers.data<int64_t>()[i] * bytes, updates.data<std::byte>() + i * bytes,
                 bytes);
    }
  });
}

void plan_gather_elements(const op::GatherElementsT& attributes, Call& call) {
  gather_slices(call, {element_offsets(call, attributes.axis), 1, call.shape(1)});
}

void plan_scatter_elements(const op::ScatterElementsT& attributes, Call& call) {
  scatter_slices(call, {element_offsets(call, attributes.axis), 1, call.shape(1)});
}

void plan_gather_nd(const op::GatherNdT& attributes, Call& call) {
  gather_slices(call, indexed_slices(call, attributes.batch_dims));
}

void plan_scatter_nd(const op::ScatterNdT& /*attributes*/, Call& call) {
  scatter_slices(call, indexed_slices(call, 0));
}

void plan_non_zero(const op::NonZeroT& /*attributes*/, Call& call) {
  const Tensor x = call.value(0).cast(DType::Bool);
  const std::span<const uint8_t> flags = x.values<uint8_t>();
  const int64_t count = x.size() - std::ranges::count(flags, 0);
  const Shape shape = x.rank() == 0 ? Shape{1} : x.shape();
  const Shape strides = strides_of(shape);
  const Tensor result(DType::I64, {std::ssize(shape), count});
  auto* column = result.data<int64_t>();
  for (int64_t i = 0; i < x.size(); ++i) {
    if (flags[static_cast<size_t>(i)] == 0) continue;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      column[static_cast<int64_t>(axis) * count] = i / strides[axis] % shape[axis];
    ++column;
  }
  call.result(0, result);
}

}  // namespace

void add_indexing_ops(Registry& registry) {
  registry.add(plan_gather);
  registry.add(plan_gather_elements);
  registry.add(plan_scatter_elements);
  registry.add(plan_gather_nd);
  registry.add(plan_scatter_nd);
  registry.add(plan_non_zero);
}

}  // namespace bitfold
