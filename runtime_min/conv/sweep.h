// One pass of a window over a channels-last image. A convolution is one sweep; a transposed convolution is one for
// each phase of its stride; a Dense layer is one over an image that is a single row.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"
#include "runtime_min/conv/epilogue.h"
#include "runtime_min/ops/window.h"
#include "runtime_min/threads.h"

namespace bitfold {

constexpr int64_t kRowMultiple = 24;  // of every tile height
constexpr int64_t kFirstLevelBytes = 16 << 10;
constexpr int64_t kSecondLevelBytes = 192 << 10;

struct SweepAxis {
  int64_t input = 1;
  int64_t output = 1;  // of the whole layer
  int64_t kernel = 1;  // may be 0 for a phase that no tap reaches
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t origin = 0;  // where the first window starts: negative in the padding
  // The outputs that this sweep writes.
  int64_t count = 1;
  int64_t first_output = 0;
  int64_t output_step = 1;

  // The input that `windows` neighbouring windows cover.
  int64_t span(int64_t windows) const {
    return (windows - 1) * stride + std::max<int64_t>(kernel - 1, 0) * dilation + 1;
  }
};

struct Sweep {
  SweepAxis y;
  SweepAxis x;
  int64_t input_channels = 0;
  int64_t output_channels = 0;
  const Panels* panels = nullptr;
  const Epilogue* epilogue = nullptr;

  // In elements.
  int64_t output_offset(int64_t sample, int64_t row, int64_t column) const {
    const int64_t output_row = sample * y.output + y.first_output + row * y.output_step;
    return (output_row * x.output + x.first_output + column * x.output_step) * output_channels;
  }
};

// Samples [first_sample, first_sample + samples) of one run.
struct SweepInput {
  const std::byte* images = nullptr;   // sample 0
  const std::byte* padding = nullptr;  // one pixel that means zero, with slack for a panel after it
  int64_t first_sample = 0;
  int64_t samples = 1;
};

// Gives each thread a range of (chunk of output, panel) pairs; with few chunks they share out panels, and so the
// weights. `work` is called once per thread, with a function that calls back with each (chunk, first panel, last
// panel).
template <class Work>
void share_out(int64_t chunks, int64_t panels, int64_t cost, const Work& work) {
  parallel_ranges(chunks * panels, cost, [&](int64_t first, int64_t last) {
    work([&](const auto& visit) {
      for (int64_t chunk = first / panels; chunk * panels < last; ++chunk) {
        visit(chunk, std::max<int64_t>(first - chunk * panels, 0), std::min(last - chunk * panels, panels));
      }
    });
  });
}

// Dense and grouped weights.
class DenseSweep {
 public:
  explicit DenseSweep(const Sweep& sweep);
  void run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const;

 private:
  class Chunk;

  Sweep sweep_;
  int64_t element_bytes_;
  int64_t pixel_bytes_;
  bool padded_;             // windows leave the image, so each chunk reads a padded copy of its rows
  int64_t line_bytes_ = 0;  // from one row of what the kernel reads to the next
  std::vector<int64_t> tap_offsets_;
  std::vector<int32_t> step_offsets_;
};

// 3x3 windows at stride 1, with fewer products. See kernels/winograd.h.
class WinogradSweep {
 public:
  // The side of the squares that are quickest for this layer at this size, or 0 if a DenseSweep is.
  static int best_side(const op::ConvT& conv, const Value& weights, const WindowAxis& y, const WindowAxis& x);
  // Replaces the panels' weights by their transforms, unless their sums could then be inexact.
  static void transform(int side, Panels& panels);

  explicit WinogradSweep(const Sweep& sweep);
  void run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const;

 private:
  class Chunk;

  Sweep sweep_;
  int64_t square_bytes_ = 0;  // of one term of one square's input
  std::vector<int64_t> square_offsets_;
  std::vector<int32_t> step_offsets_;
};

class DepthwiseSweep {
 public:
  explicit DepthwiseSweep(const Sweep& sweep);
  void run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const;

 private:
  class Patch;

  int64_t staged_columns(int64_t windows) const;
  const std::byte* padding_line(const std::byte* pixel) const;

  Sweep sweep_;
  bool slides_ = false;      // it is a ThreeByThree, and stages nothing
  int64_t row_steps_ = 0;    // steps for one row of the window
  int64_t column_step_ = 1;  // pixels from one staged column to the next
  int64_t patch_rows_ = 1;   // of output
  int64_t patch_columns_ = 1;
};

}  // namespace bitfold
