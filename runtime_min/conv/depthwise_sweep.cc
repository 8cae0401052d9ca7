#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "graph/error.h"
#include "runtime_min/conv/sweep.h"

namespace bitfold {
namespace {

// A staged patch stays in the first-level cache, beside the input that it is made from.
constexpr int64_t kStagedPatchBytes = 20 << 10;
constexpr int64_t kWidestPatch = 16;

int64_t evenly(int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace

DepthwiseSweep::DepthwiseSweep(const Sweep& sweep)
    : sweep_(sweep), row_steps_(ceil_div(sweep.x.kernel, sweep.panels->step_depth)) {
  // Only the columns where some step begins are staged.
  column_step_ =
      row_steps_ > 1 ? std::gcd(sweep.x.stride, sweep.panels->step_depth * sweep.x.dilation) : sweep.x.stride;
  patch_columns_ = evenly(sweep.x.count, kWidestPatch);
  const int64_t line_bytes = element_count(Shape{staged_columns(patch_columns_), sweep.panels->width}) * kStepBytes;
  const int64_t fitting = (kStagedPatchBytes / line_bytes - sweep.y.span(1)) / sweep.y.stride + 1;
  // A tall window needs a tall patch, or most of the staging would be margin.
  const int64_t rows = std::max({fitting, sweep.y.span(1) / sweep.y.stride, int64_t{1}});
  patch_rows_ = evenly(sweep.y.count, std::min(rows, kMostJobRows / patch_columns_));
  require(sweep.y.span(patch_rows_) < std::numeric_limits<int32_t>::max() / line_bytes,
          "one window spans more than 2 GiB of its input");
}

int64_t DepthwiseSweep::staged_columns(int64_t windows) const {
  const int64_t last_step = std::max<int64_t>(row_steps_ - 1, 0) * sweep_.panels->step_depth * sweep_.x.dilation;
  return ((windows - 1) * sweep_.x.stride + last_step) / column_step_ + 1;
}

void DepthwiseSweep::run_patch(const SweepInput& input, int64_t patch, int64_t first_panel, int64_t last_panel,
                               const ColumnTerms& terms, const LayerTensors& tensors) const {
  const Panels& panels = *sweep_.panels;
  const SweepAxis& y = sweep_.y;
  const SweepAxis& x = sweep_.x;
  const int64_t across = ceil_div(x.count, patch_columns_);
  const int64_t down = ceil_div(y.count, patch_rows_);
  const int64_t sample = input.first_sample + patch / (across * down);
  const int64_t top = patch / across % down * patch_rows_;
  const int64_t left = patch % across * patch_columns_;
  const int64_t rows = std::min(patch_rows_, y.count - top);
  const int64_t columns = std::min(patch_columns_, x.count - left);

  const int64_t element_bytes = panels.integer() ? 1 : kStepBytes;
  DepthwisePatch staging{.codes = panels.integer(),
                         .height = y.input,
                         .width = x.input,
                         .pixel_bytes = sweep_.input_channels * element_bytes,
                         .top = y.origin + top * y.stride,
                         .left = x.origin + left * x.stride,
                         .rows = y.span(rows),
                         .columns = staged_columns(columns),
                         .column_step = column_step_};
  const int64_t column_bytes = panels.width * kStepBytes;
  const int64_t line_bytes = staging.columns * column_bytes;
  staging.staged = thread_scratch(ScratchUse::Input, staging.rows * line_bytes);

  auto* step_offsets = reinterpret_cast<int32_t*>(thread_scratch(ScratchUse::Tables, panels.steps * kStepBytes));
  const int64_t step_bytes = panels.step_depth * x.dilation / column_step_ * column_bytes;
  for (int64_t step = 0; step < panels.steps; ++step) {
    const int64_t line = step / row_steps_ % y.kernel * y.dilation;
    step_offsets[step] = static_cast<int32_t>(line * line_bytes + step % row_steps_ * step_bytes);
  }
  std::array<int64_t, kMostJobRows> input_offsets;
  std::array<int64_t, kMostJobRows> output_offsets;
  const int64_t window_bytes = x.stride / column_step_ * column_bytes;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first_output = sweep_.output_offset(sample, top + row, left);
    for (int64_t column = 0; column < columns; ++column) {
      input_offsets[row * columns + column] = row * y.stride * line_bytes + column * window_bytes;
      output_offsets[row * columns + column] = first_output + column * x.output_step * sweep_.output_channels;
    }
  }

  const TileJob job{.rows = rows * columns,
                    .input = staging.staged,
                    .row_offsets = input_offsets.data(),
                    .step_offsets = step_offsets,
                    .output_offsets = output_offsets.data()};
  for (int64_t panel = first_panel; panel < last_panel; ++panel) {
    const int64_t channel_bytes = panel * panels.width * element_bytes;
    staging.image = input.images + sample * y.input * x.input * staging.pixel_bytes + channel_bytes;
    staging.padding = input.padding + channel_bytes;
    stage_depthwise(staging);
    sweep_.epilogue->run(panels, panel, terms, job, tensors);
  }
}

void DepthwiseSweep::run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const {
  const int64_t patches =
      input.samples * ceil_div(sweep_.y.count, patch_rows_) * ceil_div(sweep_.x.count, patch_columns_);
  const int64_t cost = patch_rows_ * patch_columns_ * (sweep_.panels->steps + 8);
  share_out(patches, sweep_.panels->count(), cost, [&](const auto& for_each_patch) {
    for_each_patch([&](int64_t patch, int64_t first_panel, int64_t last_panel) {
      run_patch(input, patch, first_panel, last_panel, terms, tensors);
    });
  });
}

}  // namespace bitfold
