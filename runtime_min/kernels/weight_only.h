// Quantized weights in float arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bitfold {

// A panel with one code per column and step.
struct CodePanel {
  const int8_t* codes = nullptr;
  const int32_t* block_steps = nullptr;
  int64_t blocks = 0;
  const float* scales = nullptr;   // [blocks][panel width]
  const float* offsets = nullptr;  // likewise, or null
};

// Gives the floats that the tile kernel reads.
void dequantize_panel(const CodePanel& panel, float* weights);

// The sums of one row, which would not repay that. `step_offsets` are as in TileJob.
void multiply_row(const CodePanel& panel, const std::byte* input, const int32_t* step_offsets, float* sums);

}  // namespace bitfold
