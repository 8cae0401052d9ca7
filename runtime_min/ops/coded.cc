#include "runtime_min/ops/coded.h"

#include <utility>

#include "runtime_min/kernels/simd.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/walk.h"

namespace bitfold {
namespace {

constexpr size_t kTablePadding = kTensorSlack / sizeof(float);

// The positions in a formula's Walk that follow its arguments.
constexpr size_t kResultOperand = 3;
constexpr size_t kChannelOperand = 4;

size_t innermost_axis(size_t rank, Layout layout) { return layout == Layout::ChannelsLast && rank > 2 ? 1 : rank - 1; }

bool scales_follow_rows(const Quantization& quantization, size_t rank, Layout layout) {
  return !quantization.per_channel() || resolve_axis(quantization.axis, rank) == innermost_axis(rank, layout);
}

// Kernels need an argument to be contiguous or to repeat along the result's rows.
Operand ordered_like(Call& call, const Operand& argument, const Operand& y) {
  Shape shape = argument.shape;
  if (shape.size() < y.rank()) shape.insert(shape.begin(), y.rank() - shape.size(), 1);
  return expanded(call, argument, shape, y.layout);
}

}  // namespace

Operand coded_input(Call& call, size_t index, Layout layout) {
  const std::optional<Quantization>& quantization = call.declared(index).quantization;
  if (quantization && scales_follow_rows(*quantization, call.shape(index).size(), layout)) {
    return call.stored_input(index, layout);
  }
  return call.input(index, DType::F32, layout);
}

Operand coded_output(Call& call, size_t index, Shape shape, Layout layout) {
  const Quantization* quantization = call.output_quantization(index);
  if (quantization != nullptr && scales_follow_rows(*quantization, shape.size(), layout)) {
    return call.stored_output(index, std::move(shape), layout);
  }
  return call.output(index, DType::F32, std::move(shape), layout);
}

CodedOperand::CodedOperand(const Operand& operand, bool reciprocal) : operand_(operand) {
  const Quantization* quantization = operand.quantization;
  if (quantization == nullptr) return;
  const size_t count = quantization->scales.size();
  // Whole cache lines, since a load that straddles two costs double.
  const size_t size = static_cast<size_t>(round_up(static_cast<int64_t>(count), kMostLanes)) + kTablePadding;
  tables_ = Tensor(DType::F32, {2, static_cast<int64_t>(size)});
  const std::span<float> entries = tables_.values<float>();
  for (size_t i = 0; i < size; ++i) {
    const size_t channel = std::min(i, count - 1);
    entries[i] = reciprocal ? 1 / quantization->scales[channel] : quantization->scales[channel];
    entries[size + i] = quantization->zero_points[channel];
  }
}

Elements CodedOperand::rows(int64_t offset, int64_t row_stride, int64_t channel) const {
  if (!tables_) return Elements::floats(operand_.data<float>() + offset, row_stride);
  const float* scales = tables_.data<float>() + (per_channel() ? channel : 0);
  return {.data = operand_.data<uint8_t>() + offset,
          .row_stride = row_stride,
          .scales = scales,
          .zero_points = scales + tables_.size() / 2,
          .table_mask = per_channel() ? -1 : 0};
}

void formula_step(Call& call, const Formula& formula, const std::vector<Operand>& arguments, const Operand& y) {
  std::vector<CodedOperand> sources;
  std::vector<Shape> strides(kChannelOperand + 1, Shape(y.rank(), 0));
  CodedOperand result = CodedOperand::writing(y);
  bool per_channel = result.per_channel();
  for (const Operand& given : arguments) {
    const Operand argument = ordered_like(call, given, y);
    strides[sources.size()] = broadcast_strides(argument, y.shape);
    sources.push_back(CodedOperand::reading(argument));
    per_channel |= sources.back().per_channel();
  }
  strides[kResultOperand] = logical_strides(y);
  if (per_channel) strides[kChannelOperand][innermost_axis(y.rank(), y.layout)] = 1;

  call.step(
      [formula, sources = std::move(sources), result = std::move(result), walk = Walk(y.shape, y.layout, strides)] {
        walk.for_each_block([&](const Walk::Block& block) {
          const auto rows_of = [&](const CodedOperand& operand, size_t position) {
            Elements rows =
                operand.rows(block.offsets[position], walk.row_strides()[position], block.offsets[kChannelOperand]);
            rows.repeats = !rows.is_codes() && walk.column_strides()[position] == 0;
            return rows;
          };
          std::array<Elements, 3> rows;
          for (size_t i = 0; i < sources.size(); ++i) rows[i] = rows_of(sources[i], i);
          apply_formula(formula, rows, rows_of(result, kResultOperand), block.rows, block.columns);
        });
      });
}

}  // namespace bitfold
