// Scales and offsets for weights.
//
// Weights are worked on in panels: some output channels, transposed, so that each channel is a column and every loop
// runs across channels. A panel's rows are in the weights' own order, [input channel, kernel tap].
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantizer/matrix.h"

namespace bitfold::quantizer {

// Everything that limits a layer's codes.
struct WeightFormat {
  int bits = 8;
  int64_t block = 0;
  bool symmetric = true;
  bool half_scales = false;
  bool integer_zero_points = false;
  int code_limit = 127;
  int lane_channels = 0;  // 2 or 4 to keep the lane budget of graph/target.h
  int64_t taps = 1;

  float lowest_code() const;
  float highest_code() const;
  // Of a panel with this many rows.
  int64_t block_rows(int64_t rows) const { return block > 0 && block * taps < rows ? block * taps : rows; }
  int64_t lane_count(int64_t rows) const;
  int64_t lane(int64_t row) const;
};

// The real values that codes should span: [blocks, channels].
struct Spans {
  Matrix low;
  Matrix high;
};

// weight = code * scale + offset: [blocks, channels].
struct Grid {
  Matrix scales;
  Matrix offsets;
};

// Abs-max or min/max. With a lane budget, the fullest lane is made to fit too.
Spans full_spans(const Matrix& panel, const WeightFormat& format);

// Narrows the spans to those with the least squared error, trying about `tries` for each. `importance` weights the
// panel's rows, and may be empty.
void clip_spans(const Matrix& panel, std::span<const float> importance, const WeightFormat& format, int tries,
                Spans& spans);

// A grid that the format can store, over the spans widened by `stretch`. `least_scales` is per channel, or empty.
Grid make_grid(const Spans& spans, const WeightFormat& format, float stretch, std::span<const float> least_scales);

}  // namespace bitfold::quantizer
