// From an activation's statistics to its scales, and how much noise those add.
#pragma once

#include <span>
#include <vector>

#include "quantizer/quantizer.h"
#include "quantizer/statistics.h"

namespace bitfold::quantizer {

// The range for a whole tensor.
Range calibrate(const Histogram& histogram, CalibrationMethod method, double percentile);

// A range for each channel, within `whole`. `importance` is each channel's squared weight in the layers that read it,
// or empty. `tightness` goes from 0, where all channels' steps have equal effect, to 1, where each range is just the
// channel's own: tighter ranges round the activation better, and make the readers' weights more uneven.
std::vector<Range> channel_ranges(std::span<const Range> observed, Range whole, std::span<const float> importance,
                                  float tightness);

// Scales are always finite and positive, and zero is always exact.
Quantization quantization_for(std::span<const Range> ranges, int64_t axis, bool symmetric);

// Signal to noise in dB, as a layer that reads the tensor would see it.
struct RoundingQuality {
  double calibrated = 0;  // with the given quantization
  double per_row = 0;     // with each row scaled on its own, as in a Hybrid layer
};
// With `typical_row`, the signal is the median row's, so that a few huge tokens cannot hide the others' noise.
RoundingQuality rounding_quality(const Matrix& rows, const Quantization& quantization,
                                 std::span<const float> importance, bool typical_row);

}  // namespace bitfold::quantizer
