#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "graph/error.h"
#include "runtime_min/conv/sweep.h"

namespace bitfold {
namespace {

bool leaves_image(const SweepAxis& axis) { return axis.origin < 0 || axis.origin + axis.span(axis.count) > axis.input; }

// A chunk of rows meets every panel in turn. If all the weights fit the first-level cache the chunk should too;
// otherwise it should be as large as the second level holds, so that weights are fetched less often.
int64_t rows_per_chunk(const Panels& panels, int64_t rows, int64_t input_bytes, int64_t output_bytes) {
  const bool small = panels.count() * panels.panel_bytes <= kFirstLevelBytes;
  const int64_t fitting = small ? kFirstLevelBytes / (input_bytes + output_bytes) : kSecondLevelBytes / input_bytes;
  const int64_t most = std::clamp(fitting / kRowMultiple, int64_t{2}, kMostJobRows / kRowMultiple) * kRowMultiple;
  // A few rows over are not worth another pass over the weights.
  if (rows <= std::min(most + most / 2, kMostJobRows)) return rows;
  return round_up(ceil_div(rows, ceil_div(rows, most)), kRowMultiple);
}

}  // namespace

// A run of output pixels, and where the kernel finds their windows.
class DenseSweep::Chunk {
 public:
  Chunk(const DenseSweep& owner, const SweepInput& input) : owner_(owner), sweep_(owner.sweep_), input_(input) {}

  // With padding, the pixels must be of one sample.
  void move_to(int64_t first, int64_t count) {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    first_ = first;
    count_ = count;
    summed_from_ = -1;
    int64_t sample = input_.first_sample + first / (y.count * x.count);
    int64_t row = first / x.count % y.count;
    int64_t column = first % x.count;
    if (owner_.padded_) stage(sample, row, (column + count - 1) / x.count + 1);

    for (int64_t i = 0; i < count; column = 0) {
      const int64_t line =
          owner_.padded_ ? (row - staged_row_) * y.stride : sample * y.input + y.origin + row * y.stride;
      int64_t from =
          line * owner_.line_bytes_ + ((owner_.padded_ ? 0 : x.origin) + column * x.stride) * owner_.pixel_bytes_;
      int64_t to = sweep_.output_offset(sample, row, column);
      const int64_t from_step = x.stride * owner_.pixel_bytes_;
      const int64_t to_step = x.output_step * sweep_.output_channels;
      for (const int64_t end = std::min(count, i + x.count - column); i < end; ++i, from += from_step, to += to_step) {
        input_offsets_[i] = from;
        output_offsets_[i] = to;
      }
      if (++row == y.count) {
        row = 0;
        ++sample;
      }
    }
  }

  void multiply(int64_t panel, const ColumnTerms& terms, const LayerTensors& tensors) {
    const Panels& panels = *sweep_.panels;
    const int64_t channel = panels.places[panel].first_channel;
    const TileJob job{.rows = count_,
                      .input = (owner_.padded_ ? staged_ : input_.images) + channel * owner_.element_bytes_,
                      .row_offsets = input_offsets_.data(),
                      .step_offsets = owner_.step_offsets_.data(),
                      .output_offsets = output_offsets_.data()};
    const bool has_offsets = panels.integer() && !panels.offsets.empty();
    if (has_offsets && std::exchange(summed_from_, channel) != channel) sum_blocks(job.input);
    sweep_.epilogue->run(panels, panel, terms, job, tensors, first_, has_offsets ? code_sums_ : nullptr);
  }

 private:
  // Copies the input under some rows of output, with its padding. Small images are copied whole, once.
  void stage(int64_t sample, int64_t row, int64_t rows) {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    if (sample == staged_sample_ && row >= staged_row_ && row + rows <= staged_row_ + staged_rows_) return;
    const int64_t fitting = (kSecondLevelBytes / 2 / owner_.line_bytes_ - y.span(1)) / y.stride + 1;
    staged_sample_ = sample;
    staged_row_ = row;
    staged_rows_ = std::min(std::max({rows, fitting, 2 * y.span(1) / y.stride}), y.count - row);
    const int64_t lines = y.span(staged_rows_);
    staged_ = thread_scratch(ScratchUse::Input, element_count(Shape{lines, owner_.line_bytes_}));

    const int64_t pixel = owner_.pixel_bytes_;
    const int64_t width = x.span(x.count);
    const auto pad = [&](std::byte* line, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) std::memcpy(line + i * pixel, input_.padding, static_cast<size_t>(pixel));
    };
    const int64_t first = std::clamp<int64_t>(-x.origin, 0, width);
    const int64_t last = std::clamp(x.input - x.origin, first, width);
    for (int64_t line = 0; line < lines; ++line) {
      std::byte* to = staged_ + line * owner_.line_bytes_;
      const int64_t source_row = y.origin + row * y.stride + line;
      if (source_row < 0 || source_row >= y.input || first == last) {
        pad(to, 0, width);
        continue;
      }
      pad(to, 0, first);
      std::memcpy(to + first * pixel,
                  input_.images + ((sample * y.input + source_row) * x.input + x.origin + first) * pixel,
                  static_cast<size_t>((last - first) * pixel));
      pad(to, last, width);
    }
  }

  void sum_blocks(const std::byte* input) {
    const std::vector<ChannelRun>& blocks = sweep_.panels->blocks;
    code_sums_ = reinterpret_cast<float*>(thread_scratch(ScratchUse::Tables, count_ * std::ssize(blocks) * kStepBytes));
    float* to = code_sums_;
    for (int64_t row = 0; row < count_; ++row) {
      const auto* window = reinterpret_cast<const uint8_t*>(input + input_offsets_[row]);
      for (const ChannelRun& block : blocks) {
        int64_t sum = 0;
        for (const int64_t tap : owner_.tap_offsets_) sum += sum_codes(window + tap + block.first, block.count);
        *to++ = static_cast<float>(sum);
      }
    }
  }

  const DenseSweep& owner_;
  const Sweep& sweep_;
  const SweepInput& input_;
  int64_t first_ = 0;
  int64_t count_ = 0;
  std::array<int64_t, kMostJobRows> input_offsets_;
  std::array<int64_t, kMostJobRows> output_offsets_;

  std::byte* staged_ = nullptr;
  int64_t staged_sample_ = -1;
  int64_t staged_row_ = 0;
  int64_t staged_rows_ = 0;

  float* code_sums_ = nullptr;
  int64_t summed_from_ = -1;
};

DenseSweep::DenseSweep(const Sweep& sweep)
    : sweep_(sweep),
      element_bytes_(sweep.panels->integer() ? 1 : kStepBytes),
      pixel_bytes_(sweep.input_channels * element_bytes_),
      padded_(leaves_image(sweep.y) || leaves_image(sweep.x)) {
  line_bytes_ = element_count(Shape{padded_ ? sweep.x.span(sweep.x.count) : sweep.x.input, sweep.input_channels}) *
                element_bytes_;
  constexpr int64_t kFarthest = std::numeric_limits<int32_t>::max();
  require(sweep.x.span(1) < kFarthest / 2 / pixel_bytes_ && sweep.y.span(1) - 1 <= kFarthest / 2 / line_bytes_,
          "one window spans more than 1 GiB of its input");
  for (int64_t row = 0; row < sweep.y.kernel; ++row) {
    for (int64_t column = 0; column < sweep.x.kernel; ++column) {
      tap_offsets_.push_back(row * sweep.y.dilation * line_bytes_ + column * sweep.x.dilation * pixel_bytes_);
    }
  }
  step_offsets_.reserve(static_cast<size_t>(sweep.panels->steps));
  for (const ChannelRun& block : sweep.panels->blocks) {
    for (const int64_t tap : tap_offsets_) {
      const int64_t first = tap + block.first * element_bytes_;
      for (int64_t at = first; at < first + block.count * element_bytes_; at += kStepBytes) {
        step_offsets_.push_back(static_cast<int32_t>(at));
      }
    }
  }
}

void DenseSweep::run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const {
  const Panels& panels = *sweep_.panels;
  // Samples run together, unless each needs its own padded copy.
  const int64_t images = padded_ ? input.samples : 1;
  const int64_t rows = input.samples / std::max<int64_t>(images, 1) * sweep_.y.count * sweep_.x.count;
  if (rows == 0) return;
  const int64_t chunk_rows = rows_per_chunk(panels, rows, pixel_bytes_, sweep_.output_channels * element_bytes_);
  const int64_t chunks = ceil_div(rows, chunk_rows);

  share_out(images * chunks, panels.count(), chunk_rows * (panels.steps + 4), [&](const auto& for_each_chunk) {
    Chunk chunk(*this, input);
    for_each_chunk([&](int64_t index, int64_t first_panel, int64_t last_panel) {
      const int64_t row = index % chunks * chunk_rows;
      chunk.move_to(index / chunks * rows + row, std::min(chunk_rows, rows - row));
      for (int64_t panel = first_panel; panel < last_panel; ++panel) chunk.multiply(panel, terms, tensors);
    });
  });
}

}  // namespace bitfold
