// Depthwise windows over one panel of channels, in a patch of a channels-last image.
#pragma once

#include <cstddef>
#include <cstdint>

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

// The commonest window needs no copy, since it slides along in registers.
struct ThreeByThree {
  int64_t stride = 1;  // 1 or 2
  int64_t rows = 0;    // of output
  int64_t columns = 0;
  int64_t channels = 0;                // of the panel
  const std::byte* weights = nullptr;  // as in TileJob, like these two
  const int32_t* code_sums = nullptr;
  std::byte* sums = nullptr;
};
void sum_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job);

}  // namespace bitfold
