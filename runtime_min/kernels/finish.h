// What follows a layer's sums of products: scales, bias, residual, activation and rounding.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime_min/kernels/activation.h"

namespace bitfold {

// The stages run in the order of the fields, and one whose first pointer is null is left out.
// Every pointer is at the panel's first column. Those marked "by element" are indexed as the output is.
struct FinishJob {
  int64_t columns = 0;

  // value = sum * scale + addend
  const float* scales = nullptr;
  const float* addends = nullptr;

  // For input that was quantized row by row:  value = row scale * (value - row zero point * weight sum) + bias.
  const float* row_scales = nullptr;
  const float* row_zero_points = nullptr;
  const float* weight_sums = nullptr;
  const float* bias = nullptr;

  const void* residual = nullptr;          // by element
  const float* residual_scales = nullptr;  // if it is codes:  real = code * scale + shift
  const float* residual_shifts = nullptr;
  const float* late_factors = nullptr;  // if it is added last instead, times these

  Activation activation;
  const float* slopes = nullptr;
  bool slopes_by_element = false;

  // value = value * factor + shift. Without this stage, values that become codes must fit 32 bits.
  const float* factors = nullptr;
  const float* shifts = nullptr;

  float* floats = nullptr;  // by element; one of the two
  uint8_t* codes = nullptr;

  // Whether a kernel can do all this while its sums are in registers. The rarer functions would swell its code.
  bool is_quick() const {
    return activation.kind <= op::ActivationKind::Swish || activation.kind == op::ActivationKind::HardSwish;
  }
};

// Sums that a kernel has left in memory.
struct StoredSums {
  std::byte* sums = nullptr;  // [rows][panel width]; may be overwritten
  bool integers = false;
  int64_t rows = 0;
  const int64_t* output_offsets = nullptr;
  int64_t first_row = 0;  // those before it are finished already
};

void finish_sums(const FinishJob& job, const StoredSums& sums);

}  // namespace bitfold
