#include <algorithm>
#include <array>
#include <cmath>

#include "runtime_min/conv/sweep.h"
#include "runtime_min/kernels/winograd.h"

namespace bitfold {
namespace {

constexpr int64_t kMostSquares = 64;
constexpr int64_t kLargestSide = 4;

// Transformed weights take up to 8 times the memory of codes, and 4 times that of floats.
constexpr int64_t kMostCodeKernels = 256 * 256;
constexpr int64_t kMostFloatKernels = 512 * 512;
constexpr double kWorthwhileShare = 0.92;

// A layer's time for one sample, in vector multiplications. The constants were fitted to timings of single layers.
struct SweepCosts {
  static constexpr double kFetching = 12;  // a vector of weights, from memory

  bool integer;
  int64_t outputs;
  int64_t channels;
  int64_t height;
  int64_t width;

  double direct() const {
    constexpr double kFinishing = 3;
    const double step = !integer || active_isa().byte_dot ? 1 : active_isa().vectors == Isa::kAvx2 ? 1.5 : 2.5;
    const double steps = 9 * parts(channels, integer ? 4 : 1);
    return output_vectors() * (parts(height, 1) * parts(width, 1) * (steps * step + kFinishing) + steps * kFetching);
  }

  double winograd(int64_t side) const {
    const double transforming = side == 2 ? 7.5 : 11;
    const int64_t depth = integer ? 2 : 1;
    const double products = parts(channels, depth) * output_vectors();
    const double moved = parts(channels, depth * active_isa().lanes()) + parts(outputs, panel_width()) * 2;
    return static_cast<double>(winograd_terms(side)) *
           (parts(height, side) * parts(width, side) * (products + moved * transforming) + products * kFetching);
  }

  static double parts(int64_t count, int64_t size) { return static_cast<double>(ceil_div(count, size)); }
  double output_vectors() const { return parts(outputs, active_isa().lanes()); }
};

// Each step of four 8-bit codes per column becomes two steps of two 16-bit ones.
std::vector<int16_t> widen_steps(const int8_t* codes, int64_t steps, int64_t width) {
  std::vector<int16_t> halves(static_cast<size_t>(steps * width * kStepBytes));
  for (int64_t step = 0; step < 2 * steps; ++step) {
    const int8_t* from = codes + step / 2 * width * kStepBytes + step % 2 * 2;
    for (int64_t i = 0; i < 2 * width; ++i) halves[step * 2 * width + i] = from[i / 2 * kStepBytes + i % 2];
  }
  return halves;
}

// The largest magnitude that any column's sum of products can reach.
int64_t largest_sum(const Panels& panels) {
  const int64_t step_codes = panels.width * kStepBytes;
  int64_t largest = 0;
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    const int8_t* codes = panels.storage.rows(panel, 1).data<int8_t>();
    std::array<int32_t, kWidestPanel * kStepBytes> magnitudes{};
    std::array<int32_t, kWidestPanel * kStepBytes> totals{};
    for (int64_t step = 0; step < panels.steps; ++step, codes += step_codes) {
      for (int64_t i = 0; i < step_codes; ++i) {
        magnitudes[i] += std::abs(codes[i]);
        totals[i] += codes[i];
      }
    }
    for (int64_t i = 0; i < step_codes; i += kStepBytes) {
      const auto of_column = [&](const auto& lanes) { return lanes[i] + lanes[i + 1] + lanes[i + 2] + lanes[i + 3]; };
      largest = std::max<int64_t>(largest, (of_column(magnitudes) + std::abs(of_column(totals))) / 2);
    }
  }
  return largest * UINT8_MAX;
}

}  // namespace

int WinogradSweep::best_side(const op::ConvT& conv, const Value& weights, const WindowAxis& y, const WindowAxis& x) {
  const auto is_plain_three = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (conv.form != op::ConvForm::Forward || conv.groups != 1 || !is_plain_three(y) || !is_plain_three(x)) return 0;
  const bool integer = conv.arithmetic != op::Arithmetic::Float;
  const PackedWeights* grid = weights.packed.get();
  // Narrower weights are to stay narrow, and Arm's dot product does four times the work of its 16-bit one.
  const bool whole_bytes = grid != nullptr && grid->bits == 8 && grid->blocks() == 1 && grid->symmetric();
  if (integer ? !whole_bytes || multiplies_signed_bytes() : !weights.constant) return 0;
  const Shape& shape = integer ? grid->shape : weights.constant->shape();
  if (shape[0] * shape[1] > (integer ? kMostCodeKernels : kMostFloatKernels)) return 0;

  const SweepCosts costs{integer, shape[0], shape[1], y.output, x.output};
  const int side = costs.winograd(4) < costs.winograd(2) ? 4 : 2;
  return costs.winograd(side) < kWorthwhileShare * costs.direct() ? side : 0;
}

void WinogradSweep::transform(int side, Panels& panels) {
  const bool codes = panels.integer();
  if (codes && largest_sum(panels) >= winograd_sum_limit(side)) return;
  const int64_t term_words = panels.steps / 9 * (codes ? 2 : 1) * panels.width;
  const int64_t panel_words = winograd_terms(side) * term_words;
  const Tensor terms(DType::I32, {panels.count(), panel_words});
  parallel_ranges(panels.count(), panel_words, [&](int64_t first, int64_t last) {
    for (int64_t panel = first; panel < last; ++panel) {
      const Tensor taps = panels.storage.rows(panel, 1);
      void* to = terms.rows(panel, 1).data<void>();
      if (codes) {
        winograd_weights(side, widen_steps(taps.data<int8_t>(), panels.steps, panels.width).data(), 2 * term_words,
                         true, to);
      } else {
        winograd_weights(side, taps.data<void>(), term_words, false, to);
      }
    }
  });
  panels.storage = terms;
  panels.panel_bytes = panel_words * kStepBytes;
  panels.winograd_side = side;
}

// A run of squares, with their input transformed.
class WinogradSweep::Chunk {
 public:
  Chunk(const WinogradSweep& owner, const SweepInput& input)
      : owner_(owner), sweep_(owner.sweep_), input_(input), side_(sweep_.panels->winograd_side) {}

  void move_to(int64_t first, int64_t count) {
    const int64_t across = ceil_div(sweep_.x.count, side_);
    const int64_t down = ceil_div(sweep_.y.count, side_);
    count_ = count;
    term_stride_ = spread_over_sets(count * owner_.square_bytes_);
    terms_ = thread_scratch(ScratchUse::Input, winograd_terms(side_) * term_stride_);
    int64_t sample = input_.first_sample + first / (down * across);
    int64_t top = first / across % down * side_;
    int64_t left = first % across * side_;
    for (int64_t square = 0; square < count; ++square) {
      transform_input(square, sample, top, left);
      list_outputs(square, sample, top, left);
      if ((left += side_) < sweep_.x.count) continue;
      left = 0;
      if ((top += side_) < sweep_.y.count) continue;
      top = 0;
      ++sample;
    }
  }

  void multiply(int64_t panel, const ColumnTerms& terms, const LayerTensors& tensors) const {
    const Panels& panels = *sweep_.panels;
    const int64_t row_bytes = panels.width * kStepBytes;
    const int64_t sums_stride = spread_over_sets(count_ * row_bytes);
    std::byte* term_sums = thread_scratch(ScratchUse::Tables, winograd_terms(side_) * sums_stride);
    multiply_terms(panel, term_sums, sums_stride);

    // A few squares at a time, so that their sums are finished from the first-level cache.
    const int64_t at_once = 64 / (side_ * side_);
    std::byte* sums = thread_scratch(ScratchUse::Sums, kMostJobRows * row_bytes);
    const FinishJob finish = sweep_.epilogue->finish_job(panels, panel, terms, tensors);
    for (int64_t first = 0; first < count_; first += at_once) {
      const int64_t last = std::min(first + at_once, count_);
      winograd_output(side_, term_sums + first * row_bytes, sums_stride,
                      {outputs_.data() + first, outputs_.data() + last}, panels.integer(), sums);
      finish_sums(finish, {sums, panels.integer(), first_rows_[last] - first_rows_[first],
                           output_offsets_.data() + first_rows_[first]});
    }
  }

 private:
  // An odd count of cache lines from one term to the next.
  static int64_t spread_over_sets(int64_t bytes) { return round_up(bytes, 64) | 64; }

  void multiply_terms(int64_t panel, std::byte* sums, int64_t sums_stride) const {
    const Panels& panels = *sweep_.panels;
    const auto steps = static_cast<int32_t>(owner_.step_offsets_.size());
    const int64_t term_bytes = panels.panel_bytes / winograd_terms(side_);
    TileJob job{.multiplier = panels.integer() ? Multiplier::Halves : Multiplier::Floats,
                .rows = count_,
                .columns = panels.columns(panel),
                .input = terms_,
                .row_offsets = owner_.square_offsets_.data(),
                .step_offsets = owner_.step_offsets_.data(),
                .weights = panels.storage.data<std::byte>() + panel * panels.panel_bytes,
                .block_steps = &steps,
                .sums = sums};
    const std::byte* const end = panels.storage.bytes().data() + panels.storage.bytes().size();
    for (int64_t term = 0; term < winograd_terms(side_); ++term) {
      const std::byte* next = job.weights + term_bytes;
      job.next_weights = {next, next == end ? 0 : static_cast<size_t>(term_bytes)};
      multiply_tiles(job);
      job.input += term_stride_;
      job.weights = next;
      job.sums += sums_stride;
    }
  }

  void transform_input(int64_t square, int64_t sample, int64_t top, int64_t left) const {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    const bool codes = sweep_.panels->integer();
    const int64_t pixel_bytes = sweep_.input_channels * (codes ? 1 : kStepBytes);
    std::array<const std::byte*, winograd_terms(kLargestSide)> pixels;
    const std::byte** pixel = pixels.data();
    for (int64_t row = y.origin + top, bottom = row + side_ + 2; row < bottom; ++row) {
      const auto width = static_cast<uint64_t>(row >= 0 && row < y.input ? x.input : 0);
      int64_t at = ((sample * y.input + row) * x.input + x.origin + left) * pixel_bytes;
      for (int64_t column = x.origin + left, right = column + side_ + 2; column < right; ++column, at += pixel_bytes) {
        *pixel++ = static_cast<uint64_t>(column) < width ? input_.images + at : input_.padding;
      }
    }
    winograd_input(side_, pixels.data(), sweep_.input_channels, codes, terms_ + square * owner_.square_bytes_,
                   term_stride_);
  }

  // Squares at the edges may overhang the output.
  void list_outputs(int64_t square, int64_t sample, int64_t top, int64_t left) {
    const int64_t rows = std::min(side_, sweep_.y.count - top);
    const int64_t columns = std::min(side_, sweep_.x.count - left);
    const int64_t channels = sweep_.output_channels;
    int64_t* offset = output_offsets_.data() + first_rows_[square];
    unsigned wanted = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first = sweep_.output_offset(sample, top + row, left);
      for (int64_t column = 0; column < columns; ++column) *offset++ = first + column * channels;
      wanted |= ((1U << columns) - 1) << (row * side_);
    }
    outputs_[square] = static_cast<uint16_t>(wanted);
    first_rows_[square + 1] = first_rows_[square] + rows * columns;
  }

  const WinogradSweep& owner_;
  const Sweep& sweep_;
  const SweepInput& input_;
  int64_t side_;
  int64_t count_ = 0;
  std::byte* terms_ = nullptr;
  int64_t term_stride_ = 0;
  std::array<uint16_t, kMostSquares> outputs_;
  std::array<int64_t, kMostSquares + 1> first_rows_{};  // of each square, in `output_offsets_`
  std::array<int64_t, kMostSquares * kLargestSide * kLargestSide> output_offsets_;
};

WinogradSweep::WinogradSweep(const Sweep& sweep) : sweep_(sweep) {
  const int64_t bytes = sweep.input_channels * (sweep.panels->integer() ? 2 : kStepBytes);
  square_bytes_ = round_up(bytes, kMostLanes * kStepBytes);
  for (int32_t at = 0; at < bytes; at += kStepBytes) step_offsets_.push_back(at);
  for (int64_t square = 0; square < kMostSquares; ++square) square_offsets_.push_back(square * square_bytes_);
}

void WinogradSweep::run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const {
  const Panels& panels = *sweep_.panels;
  const int64_t side = panels.winograd_side;
  const int64_t squares = input.samples * ceil_div(sweep_.y.count, side) * ceil_div(sweep_.x.count, side);
  // Short chunks keep their terms in the first-level cache; long ones fetch large weights less often.
  const int64_t most = panels.count() * panels.panel_bytes > kSecondLevelBytes ? 2 * kRowMultiple : kRowMultiple;
  if (squares == 0) return;
  const int64_t length = squares <= kMostSquares ? squares : most;
  share_out(ceil_div(squares, length), panels.count(), length * winograd_terms(side) * std::ssize(step_offsets_),
            [&](const auto& for_each_chunk) {
              Chunk chunk(*this, input);
              for_each_chunk([&](int64_t index, int64_t first_panel, int64_t last_panel) {
                chunk.move_to(index * length, std::min(length, squares - index * length));
                for (int64_t panel = first_panel; panel < last_panel; ++panel) chunk.multiply(panel, terms, tensors);
              });
            });
}

}  // namespace bitfold
