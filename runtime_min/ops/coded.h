// Operands that a kernel reads or writes as they are stored, floats or codes, with no conversion pass around it.
#pragma once

#include <vector>

#include "runtime_min/call.h"
#include "runtime_min/kernels/elementwise.h"

namespace bitfold {

// As codes if the value has one scale, or one per index of the innermost axis in `layout`. As F32 otherwise.
Operand coded_input(Call& call, size_t index, Layout layout);
Operand coded_output(Call& call, size_t index, Shape shape, Layout layout);

// An operand with its scales and zero points laid out for vector loads.
class CodedOperand {
 public:
  static CodedOperand reading(const Operand& operand) { return {operand, false}; }
  static CodedOperand writing(const Operand& operand) { return {operand, true}; }

  bool per_channel() const { return operand_.quantization != nullptr && operand_.quantization->per_channel(); }
  // Rows that start at element `offset`, which lies in `channel`. Valid only inside a step.
  Elements rows(int64_t offset, int64_t row_stride, int64_t channel = 0) const;

 private:
  CodedOperand(const Operand& operand, bool reciprocal);

  Operand operand_;
  Tensor tables_;  // scales, then zero points
};

// Leaves a step that fills `y`. The arguments broadcast to it, and those that are codes have its shape and layout.
void formula_step(Call& call, const Formula& formula, const std::vector<Operand>& arguments, const Operand& y);

}  // namespace bitfold
