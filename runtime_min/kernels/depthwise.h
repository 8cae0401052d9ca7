// Depthwise windows over one panel of channels, in a patch of a channels-last image.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime_min/kernels/finish.h"

namespace bitfold {

struct DepthwisePatch {
  const std::byte* image = nullptr;    // at the panel's first channel
  const std::byte* padding = nullptr;  // one pixel, likewise
  bool codes = false;
  int64_t height = 0;
  int64_t width = 0;
  int64_t pixel_bytes = 0;
  int64_t top = 0;  // may lie outside the image
  int64_t left = 0;
};

// For any window: copies the patch as the tile kernel's depthwise multipliers read it, 4 bytes per channel and
// position. For codes, those hold the pixel there and the next ones to its right, depthwise_depth() in all.
// `column_step` is the pixels from one staged column to the next.
void stage_depthwise(const DepthwisePatch& patch, int64_t rows, int64_t columns, int64_t column_step,
                     std::byte* staged);

// Rows of output that slide together. They share most of their input, and give enough sums to finish in registers.
constexpr int kSlidingBand = 4;

// The commonest window needs no copy, since it slides along in registers. The patch's padding must be a whole row of
// it.
struct ThreeByThree {
  int64_t stride = 1;  // 1 or 2
  int64_t rows = 0;    // of output
  int64_t columns = 0;
  // As in TileJob.
  const std::byte* weights = nullptr;
  const int32_t* code_sums = nullptr;
  const int64_t* output_offsets = nullptr;
  std::byte* sums = nullptr;
  const FinishJob* finish = nullptr;
};
void slide_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job);

}  // namespace bitfold
