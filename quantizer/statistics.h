// What one activation looks like over the calibration samples.
#pragma once

#include <vector>

#include "graph/quantization.h"
#include "quantizer/matrix.h"

namespace bitfold::quantizer {

// Equal bins across a range. Exact zeros are counted apart, since every quantization holds them exactly.
struct Histogram {
  static constexpr int kBins = 2048;

  Range range;
  std::vector<double> counts;
  double zeros = 0;

  float edge(int bin) const { return range.min + (range.max - range.min) * static_cast<float>(bin) / kBins; }
  int bin_of(float value) const;
};

struct Statistics {
  bool finite = true;
  int64_t rows = 0;             // values seen in each channel
  std::vector<Range> channels;  // each holds zero
  Histogram histogram;
  Matrix sample;  // some of the rows
};

// Takes F32 tensors from Activations::channel_rows. Unless `exhaustive`, the histogram is estimated from some of the
// rows and every channel's extremes. If samples differ in their channel count, they are seen as one channel.
Statistics measure_statistics(const std::vector<Tensor>& tensors, bool exhaustive);

}  // namespace bitfold::quantizer
