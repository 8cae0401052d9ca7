// A layer's weights, repacked once for the multiply kernel.
#pragma once

#include <vector>

#include "graph/quantization.h"
#include "runtime_min/kernels/tile.h"
#include "runtime_min/kernels/weight_only.h"

namespace bitfold {

// Weights [rows, channels, taps] as the graph has them, and what to take from them.
struct WeightSource {
  Tensor floats;  // one of the two
  const PackedWeights* packed = nullptr;
  int64_t groups = 1;
  // The taps to use, row by row of the window. A phase of a transposed convolution uses some, in reverse.
  std::vector<int64_t> taps;
  int64_t window_width = 1;
  // For integer arithmetic, one per input channel; empty for float.
  std::vector<uint8_t> zero_points;

  const Shape& shape() const { return packed != nullptr ? packed->shape : floats.shape(); }
  bool integer() const { return !zero_points.empty(); }
};

struct ChannelRun {
  int64_t first = 0;
  int64_t count = 0;
};

struct PanelPlace {
  int64_t first_column = 0;
  int64_t columns = 0;
  int64_t first_channel = 0;  // of its group's input
};

// Steps go block by block, then tap by tap, then along the block's channels. Depthwise steps are runs of taps.
struct Panels {
  Multiplier multiplier = Multiplier::Floats;
  int64_t width = panel_width();
  std::vector<PanelPlace> places;
  int64_t step_depth = 1;  // channels in a step; taps, if depthwise
  std::vector<ChannelRun> blocks;
  std::vector<int32_t> block_steps;
  int64_t steps = 0;

  int bits = 0;  // of each weight in `storage`; 0 if it holds just what the kernel reads
  int64_t panel_bytes = 0;
  Tensor storage;
  int winograd_side = 0;  // if `storage` holds transformed weights

  // By panel, block and column. With float arithmetic, these dequantize the weights.
  std::vector<float> scales;
  std::vector<float> offsets;
  std::vector<int32_t> code_sums;
  // By panel and column: the sum of weight * zero point, which the products hold too much.
  std::vector<float> zero_point_sums;
  std::vector<int> lane_runs;  // by panel

  bool integer() const { return multiplier == Multiplier::Bytes || multiplier == Multiplier::DepthwiseIntegers; }
  int64_t count() const { return std::ssize(places); }
  int64_t first_column(int64_t panel) const { return places[panel].first_column; }
  int64_t columns(int64_t panel) const { return places[panel].columns; }

  bool weight_only() const { return bits != 0 && !integer(); }
  // One panel of those, unpacked into the thread's scratch memory if need be.
  CodePanel code_panel(int64_t panel) const;

  // Points a job at one panel, unpacking it into the thread's scratch memory if need be. The job's rows must be set.
  void load(int64_t panel, TileJob& job) const;
};

Panels pack_panels(const WeightSource& source);

// A step holds `taps_per_step` neighbouring taps of one row of the window.
Panels pack_depthwise_panels(const WeightSource& source, int64_t taps_per_step);

}  // namespace bitfold
