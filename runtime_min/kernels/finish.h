// What follows a layer's sums, where the multiply kernel's own clamp is not enough: residual, activation and rounding.
#pragma once

#include <cstdint>

#include "runtime_min/kernels/activation.h"

namespace bitfold {

// Every pointer is at the panel's first column. Those marked "by element" are indexed as the output is.
struct FinishJob {
  const float* sums = nullptr;  // [rows][panel width]
  int64_t rows = 0;
  int64_t columns = 0;
  const int64_t* output_offsets = nullptr;

  // Input that was quantized row by row:  value = row scale * (sum - row zero point * weight sum) + bias.
  const float* row_scales = nullptr;
  const float* row_zero_points = nullptr;
  const float* weight_sums = nullptr;
  const float* bias = nullptr;

  const float* residual_floats = nullptr;   // by element
  const uint8_t* residual_codes = nullptr;  // by element:  real = code * scale + shift
  const float* residual_scales = nullptr;
  const float* residual_shifts = nullptr;
  bool late_residual = false;

  Activation activation;
  const float* slopes = nullptr;
  bool slopes_by_element = false;

  // Last of all:  result = value * factor + shift, plus a late residual * its own factor.
  const float* factors = nullptr;
  const float* shifts = nullptr;
  const float* late_factors = nullptr;
  float* floats = nullptr;  // by element; one of the two
  uint8_t* codes = nullptr;
};

void finish_tiles(const FinishJob& job);

}  // namespace bitfold
