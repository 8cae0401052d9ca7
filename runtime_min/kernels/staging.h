// Getting a layer's input ready for the multiply kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/quantization.h"

namespace bitfold {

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
