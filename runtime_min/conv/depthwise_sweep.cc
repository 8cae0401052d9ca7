#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "graph/error.h"
#include "runtime_min/conv/sweep.h"
#include "runtime_min/kernels/depthwise.h"

namespace bitfold {
namespace {

// A staged patch stays in the first-level cache, beside the input that it is made from.
constexpr int64_t kStagedPatchBytes = 20 << 10;
constexpr int64_t kWidestPatch = 16;
constexpr int64_t kNarrowestSlide = 5;  // a shorter row is mostly edges
constexpr int64_t kWidestSlide = 64;

int64_t evenly(int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace

DepthwiseSweep::DepthwiseSweep(const Sweep& sweep)
    : sweep_(sweep), row_steps_(ceil_div(sweep.x.kernel, sweep.panels->step_depth)) {
  const auto suits = [&](const SweepAxis& axis) {
    return axis.kernel == 3 && axis.dilation == 1 && axis.stride == sweep.x.stride && axis.stride <= 2;
  };
  const Panels& panels = *sweep.panels;
  slides_ = suits(sweep.y) && suits(sweep.x) && sweep.x.input >= kNarrowestSlide && panels.block_steps.size() == 1 &&
            panels.step_depth == (panels.integer() ? depthwise_depth() : 1);
  if (slides_) {
    patch_columns_ = evenly(sweep.x.count, kWidestSlide);
    const int64_t fitting = kMostJobRows / patch_columns_;
    patch_rows_ = sweep.y.count <= fitting ? sweep.y.count : fitting / kSlidingBand * kSlidingBand;
    return;
  }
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

const std::byte* DepthwiseSweep::padding_line(const std::byte* pixel) const {
  const int64_t bytes = sweep_.input_channels * (sweep_.panels->integer() ? 1 : kStepBytes);
  const int64_t pixels = sweep_.x.span(patch_columns_) + 1;
  std::byte* line = thread_scratch(ScratchUse::Input, pixels * bytes);
  for (int64_t i = 0; i < pixels; ++i) std::memcpy(line + i * bytes, pixel, static_cast<size_t>(bytes));
  return line;
}

// A rectangle of output, and the input under it.
class DepthwiseSweep::Patch {
 public:
  Patch(const DepthwiseSweep& owner, const SweepInput& input, int64_t index)
      : owner_(owner), sweep_(owner.sweep_), panels_(*sweep_.panels) {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    const int64_t across = ceil_div(x.count, owner.patch_columns_);
    const int64_t down = ceil_div(y.count, owner.patch_rows_);
    const int64_t sample = input.first_sample + index / (across * down);
    const int64_t top = index / across % down * owner.patch_rows_;
    const int64_t left = index % across * owner.patch_columns_;
    rows_ = std::min(owner.patch_rows_, y.count - top);
    columns_ = std::min(owner.patch_columns_, x.count - left);
    const int64_t pixel_bytes = sweep_.input_channels * element_bytes();
    source_ = {.image = input.images + sample * y.input * x.input * pixel_bytes,
               .padding = input.padding,
               .codes = panels_.integer(),
               .height = y.input,
               .width = x.input,
               .pixel_bytes = pixel_bytes,
               .top = y.origin + top * y.stride,
               .left = x.origin + left * x.stride};
    for (int64_t row = 0; row < rows_; ++row) {
      fill_offsets(output_offsets_, row, sweep_.output_offset(sample, top + row, left),
                   x.output_step * sweep_.output_channels);
    }
    if (!owner.slides_) lay_out_staging();
  }

  void multiply(int64_t panel, const ColumnTerms& terms, const LayerTensors& tensors) const {
    DepthwisePatch source = source_;
    source.image += panel * panels_.width * element_bytes();
    source.padding += panel * panels_.width * element_bytes();
    TileJob job{.rows = rows_ * columns_,
                .input = staged_,
                .row_offsets = input_offsets_.data(),
                .step_offsets = step_offsets_,
                .output_offsets = output_offsets_.data()};
    if (!owner_.slides_) {
      stage_depthwise(source, sweep_.y.span(rows_), staged_columns_, owner_.column_step_, staged_);
      return sweep_.epilogue->run(panels_, panel, terms, job, tensors);
    }
    panels_.load(panel, job);
    std::byte* sums = thread_scratch(ScratchUse::Sums, kMostJobRows * panels_.width * kStepBytes);
    const FinishJob finish = sweep_.epilogue->finish_job(panels_, panel, terms, tensors);
    slide_three_by_three(
        source, {sweep_.x.stride, rows_, columns_, job.weights, job.code_sums, job.output_offsets, sums, &finish});
  }

 private:
  using Offsets = std::array<int64_t, kMostJobRows>;

  int64_t element_bytes() const { return panels_.integer() ? 1 : kStepBytes; }

  void fill_offsets(Offsets& offsets, int64_t row, int64_t first, int64_t step) const {
    const int64_t columns = columns_;
    for (int64_t column = 0; column < columns; ++column) offsets[row * columns + column] = first + column * step;
  }

  void lay_out_staging() {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    const int64_t column_bytes = panels_.width * kStepBytes;
    staged_columns_ = owner_.staged_columns(columns_);
    const int64_t line_bytes = staged_columns_ * column_bytes;
    staged_ = thread_scratch(ScratchUse::Input, y.span(rows_) * line_bytes);
    step_offsets_ = reinterpret_cast<int32_t*>(thread_scratch(ScratchUse::Tables, panels_.steps * kStepBytes));
    const int64_t step_bytes = panels_.step_depth * x.dilation / owner_.column_step_ * column_bytes;
    for (int64_t step = 0; step < panels_.steps; ++step) {
      const int64_t line = step / owner_.row_steps_ % y.kernel * y.dilation;
      step_offsets_[step] = static_cast<int32_t>(line * line_bytes + step % owner_.row_steps_ * step_bytes);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      fill_offsets(input_offsets_, row, row * y.stride * line_bytes, x.stride / owner_.column_step_ * column_bytes);
    }
  }

  const DepthwiseSweep& owner_;
  const Sweep& sweep_;
  const Panels& panels_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  DepthwisePatch source_;
  Offsets output_offsets_;

  std::byte* staged_ = nullptr;
  int64_t staged_columns_ = 0;
  int32_t* step_offsets_ = nullptr;
  Offsets input_offsets_;
};

void DepthwiseSweep::run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const {
  const int64_t patches =
      input.samples * ceil_div(sweep_.y.count, patch_rows_) * ceil_div(sweep_.x.count, patch_columns_);
  const int64_t cost = patch_rows_ * patch_columns_ * (sweep_.panels->steps + 8);
  share_out(patches, sweep_.panels->count(), cost, [&](const auto& for_each_patch) {
    SweepInput padded = input;
    if (slides_) padded.padding = padding_line(input.padding);
    for_each_patch([&](int64_t index, int64_t first_panel, int64_t last_panel) {
      const Patch patch(*this, padded, index);
      for (int64_t panel = first_panel; panel < last_panel; ++panel) patch.multiply(panel, terms, tensors);
    });
  });
}

}  // namespace bitfold
