#include "runtime_min/ops/operands.h"

#include <algorithm>
#include <utility>

namespace bitfold {

AxisSplit split_at(const Shape& shape, size_t axis) {
  return {dim_product(shape, 0, axis), shape[axis], dim_product(shape, axis + 1, shape.size())};
}

AxisSplit split_at(const Operand& operand, size_t axis) {
  return split_at(operand.memory_shape(), operand.memory_axis(axis));
}

std::vector<size_t> resolve_axes(const std::vector<int64_t>& axes, size_t rank) {
  std::vector<size_t> resolved;
  for (const int64_t axis : axes) {
    const size_t position = resolve_axis(axis, rank);
    require(std::ranges::count(resolved, position) == 0, "axis {} is given twice", position);
    resolved.push_back(position);
  }
  return resolved;
}

SliceRun slice_run(int64_t start, int64_t end, int64_t step, int64_t size) {
  require(step != 0, "a step is 0");
  if (size == 0) return {};
  step = std::clamp(step, -size, size);
  const int64_t last = step > 0 ? size : size - 1;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1, last);
  return {start, ceil_div(std::max<int64_t>(step > 0 ? end - start : start - end, 0), std::abs(step)), step};
}

std::vector<int64_t> optional_ints(Call& call, size_t index) {
  return call.has_input(index) ? call.ints(index) : std::vector<int64_t>{};
}

Tensor single_value(Call& call, size_t index) {
  Tensor value = call.value(index);
  if (value.size() != 1) fail("input {} has shape {}; it must hold one element", index, to_string(value.shape()));
  return value;
}

void require_same_dtype(const Call& call, size_t first, size_t second) {
  require(call.dtype(first) == call.dtype(second), "input {} is {} and input {} is {}; they must have one type", first,
          to_string(call.dtype(first)), second, to_string(call.dtype(second)));
}

void cast_step(Call& call, const Operand& from, const Operand& to) {
  call.step([=, count = from.size()] { cast_elements(from.dtype, from.address(), to.dtype, to.address(), count); });
}

Operand converted(Call& call, const Operand& operand, DType dtype) {
  if (operand.dtype == dtype) return operand;
  Operand result = call.scratch(dtype, operand.shape, operand.layout);
  cast_step(call, operand, result);
  return result;
}

Operand wide_input(Call& call, size_t index, Layout layout) {
  const Operand operand = call.input(index, layout);
  require(operand.dtype <= DType::Bool, "input {} holds {}; floats must be float32", index, to_string(operand.dtype));
  return converted(call, operand, operand.dtype == DType::F32 ? DType::F32 : DType::I64);
}

Operand index_input(Call& call, size_t index) {
  require(call.dtype(index) != DType::F32, "the indices are float32; they must be integers");
  return wide_input(call, index);
}

void compute_as(Call& call, DType computed, const Operand& destination,
                const std::function<void(const Operand&)>& compute) {
  if (destination.dtype == computed) return compute(destination);
  const Operand result = call.scratch(computed, destination.shape, destination.layout);
  compute(result);
  cast_step(call, result, destination);
}

bool shares_codes(const Call& call, size_t index, bool keeps_channels) {
  const std::optional<Quantization>& quantization = call.declared(index).quantization;
  if (!quantization || (quantization->per_channel() && !(keeps_channels && quantization->axis == 1))) return false;
  for (size_t output = 0; output < call.node().outputs.size(); ++output) {
    const Quantization* wanted = call.output_quantization(output);
    if (wanted == nullptr || *wanted != *quantization) return false;
  }
  return true;
}

Operand movable_input(Call& call, bool keeps_channels) {
  return shares_codes(call, 0, keeps_channels) ? call.stored_input(0, call.layout(0)) : call.input(0, call.layout(0));
}

Operand moved_output(Call& call, size_t index, const Operand& source, Shape shape) {
  if (source.quantization != nullptr) return call.stored_output(index, std::move(shape), source.layout);
  return call.output(index, source.dtype, std::move(shape), source.layout);
}

bool has_channel_list(const Call& call, size_t index) {
  if (call.layout(index) != Layout::ChannelsLast || call.dtype(index) != DType::F32) return false;
  const Shape shape = call.shape(index);
  return shape.size() > 2 && element_count(shape) > 0;
}

}  // namespace bitfold
