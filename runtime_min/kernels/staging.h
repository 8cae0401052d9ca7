// Getting a layer's input ready for the multiply kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/quantization.h"

namespace bitfold {

// Copies one panel of channels from a patch of an image, as the depthwise multipliers read it: 4 bytes per channel and
// position. For codes, those hold the pixel there and the next ones to its right, depthwise_depth() in all.
struct DepthwisePatch {
  const std::byte* image = nullptr;    // at the panel's first channel
  const std::byte* padding = nullptr;  // one pixel, likewise
  bool codes = false;
  int64_t height = 0;
  int64_t width = 0;
  int64_t pixel_bytes = 0;

  int64_t top = 0;  // may lie outside the image
  int64_t left = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t column_step = 1;  // pixels from one staged column to the next
  std::byte* staged = nullptr;
};
void stage_depthwise(const DepthwisePatch& patch);

// The least and greatest of the values and zero. Both are NaN if a value is not finite.
Range range_with_zero(const float* values, int64_t count);

// real = (code - zero_point) * scale, as chosen on the fly for a range that holds zero.
struct DynamicGrid {
  float scale = 1;
  float zero_point = 0;

  static DynamicGrid covering(Range range);
};

int64_t sum_codes(const uint8_t* codes, int64_t count);

// Asymmetric weights add offset * (the sum of a block's input codes) to each result.
struct OffsetJob {
  const float* code_sums = nullptr;  // [rows][blocks]
  int64_t rows = 0;
  int64_t blocks = 0;
  const float* offsets = nullptr;  // [blocks][panel width]
  float scale = 1;
  const float* addend = nullptr;  // [panel width]
};
// terms[row] = addend + scale * (the sum of those products over blocks).
void offset_terms(const OffsetJob& job, float* terms);

// Memory for the calling thread until its next call with the same `use`, aligned to a vector and with slack after it.
enum class ScratchUse : uint8_t { Codes, Weights, Input, Tables, Sums };
std::byte* thread_scratch(ScratchUse use, int64_t bytes);

}  // namespace bitfold
