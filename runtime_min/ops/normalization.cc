#include <cmath>

#include "runtime_min/kernels/normalize.h"
#include "runtime_min/ops/coded.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/walk.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

void plan_batch_norm(const op::BatchNormT& attributes, Call& call) {
  const Shape shape = call.shape(0);
  require(shape.size() >= 2, "the input has rank {}; it needs a batch and a channel axis", shape.size());
  const int64_t channels = shape[1];
  const auto parameter = [&](size_t index) {
    Operand operand = call.input(index, DType::F32);
    require(operand.size() == channels, "input {} has {} elements for {} channels", index, operand.size(), channels);
    return operand;
  };
  Shape per_channel(shape.size(), 1);
  per_channel[1] = channels;
  const Operand scale = call.scratch(DType::F32, per_channel);
  const Operand shift = call.scratch(DType::F32, per_channel);
  call.step([=, gamma = parameter(1), beta = parameter(2), mean = parameter(3), variance = parameter(4),
             epsilon = attributes.epsilon] {
    const auto values = [](const Operand& operand) { return operand.data<float>(); };
    const std::array in{values(gamma), values(beta), values(mean), values(variance)};
    float* scales = values(scale);
    float* shifts = values(shift);
    for (int64_t c = 0; c < channels; ++c) {
      scales[c] = in[0][c] / std::sqrt(in[3][c] + epsilon);
      shifts[c] = in[1][c] - in[2][c] * scales[c];
    }
  });
  const Layout layout = call.layout(0);
  const Operand x = coded_input(call, 0, layout);
  formula_step(call, {Formula::kMultiplyAdd}, {x, scale, shift}, coded_output(call, 0, shape, layout));
}

// A scale or bias with one element per normalized element, or nothing if the node has none.
Operand norm_parameter(Call& call, size_t index, const Shape& row_shape) {
  return call.has_input(index) ? expanded(call, call.input(index, DType::F32), row_shape) : Operand();
}

void normalize_step(Call& call, const op::LayerNormT& attributes, const Operand& x, int64_t columns,
                    const Operand& scale, const Operand& bias, const Operand& y) {
  if (columns == 0) return;
  call.step([=, rows = x.size() / columns, result = CodedOperand::writing(y)] {
    const RowNorm norm{attributes.epsilon, attributes.rms, scale ? scale.data<float>() : nullptr,
                       bias ? bias.data<float>() : nullptr};
    parallel_ranges(rows, columns, [&](int64_t first, int64_t last) {
      normalize_rows(norm, x.data<float>() + first * columns, last - first, columns,
                     result.rows(first * columns, columns));
    });
  });
}

void plan_layer_norm(const op::LayerNormT& attributes, Call& call) {
  const Operand x = call.input(0, DType::F32);
  const size_t axis = resolve_axis(attributes.axis, x.rank());
  Shape row_shape = x.shape;
  std::fill_n(row_shape.begin(), axis, 1);
  const int64_t columns = element_count(row_shape);
  const auto is_per_row = [&](size_t index) {
    return call.has_input(index) && broadcast(call.shape(index), row_shape) != row_shape;
  };
  if (is_per_row(1) || is_per_row(2)) {
    const Operand normalized = call.scratch(DType::F32, x.shape);
    normalize_step(call, attributes, x, columns, {}, {}, normalized);
    std::vector<Operand> arguments{normalized};
    for (const size_t index : {1, 2}) {
      if (call.has_input(index)) arguments.push_back(call.input(index, DType::F32));
    }
    const Formula::Kind alone = call.has_input(1) ? Formula::kMultiply : Formula::kAdd;
    return formula_step(call, {arguments.size() == 3 ? Formula::kMultiplyAdd : alone}, arguments,
                        coded_output(call, 0, x.shape, Layout::Plain));
  }
  const Operand scale = norm_parameter(call, 1, row_shape);
  const Operand bias = norm_parameter(call, 2, row_shape);
  const Operand y =
      axis + 1 == x.rank() ? coded_output(call, 0, x.shape, Layout::Plain) : call.output(0, DType::F32, x.shape);
  normalize_step(call, attributes, x, columns, scale, bias, y);
}

void plan_softmax(const op::SoftmaxT& attributes, Call& call) {
  const Shape shape = call.shape(0);
  const size_t axis = resolve_axis(attributes.axis, shape.size());
  // A few classes per pixel would leave most of each vector empty.
  constexpr int64_t kFewChannels = 8;
  const bool few_channels = shape.size() > 2 && shape[1] < kFewChannels;
  const Operand x = call.input(0, DType::F32, axis == 1 && !few_channels ? call.layout(0) : Layout::Plain);
  const Operand y = call.output(0, DType::F32, shape, x.layout);
  if (y.size() == 0) return;
  constexpr int64_t kCost = 4;
  call.step([=, split = split_at(x, axis), log = attributes.log] {
    const int64_t slice = split.size * split.inner;
    parallel_ranges(split.outer, slice * kCost, [&](int64_t first, int64_t last) {
      if (split.inner == 1) {
        return softmax_rows(x.data<float>() + first * slice, last - first, slice, log, y.data<float>() + first * slice);
      }
      for (int64_t i = first; i < last; ++i) {
        softmax_columns(x.data<float>() + i * slice, split.size, split.inner, log, y.data<float>() + i * slice);
      }
    });
  });
}

}  // namespace

void add_normalization_ops(Registry& registry) {
  registry.add(plan_batch_norm);
  registry.add(plan_layer_norm);
  registry.add(plan_softmax);
}

}  // namespace bitfold
