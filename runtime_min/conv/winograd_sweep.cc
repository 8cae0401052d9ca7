#include <algorithm>
#include <array>
#include <cstring>

#include "runtime_min/conv/sweep.h"
#include "runtime_min/kernels/winograd.h"

namespace bitfold {
namespace {

constexpr int64_t kMostSquares = kMostJobRows / 4;

// Writes the 16 terms of `count` kernels, whose nine taps are planes of that many values.
template <class T>
void transform_kernels(const T* __restrict taps, int64_t count, T* __restrict terms) {
  const auto line = [](T a, T b, T c) {
    return std::array{static_cast<T>(a + a), static_cast<T>(a + c + b), static_cast<T>(a + c - b),
                      static_cast<T>(c + c)};
  };
  for (int64_t i = 0; i < count; ++i) {
    const T* tap = taps + i;
    const std::array columns = {line(tap[0], tap[3 * count], tap[6 * count]),
                                line(tap[count], tap[4 * count], tap[7 * count]),
                                line(tap[2 * count], tap[5 * count], tap[8 * count])};
    for (int64_t row = 0; row < 4; ++row) {
      const std::array<T, 4> transformed = line(columns[0][row], columns[1][row], columns[2][row]);
      for (int64_t column = 0; column < 4; ++column) terms[(4 * row + column) * count + i] = transformed[column];
    }
  }
}

// Each step of four 8-bit codes per column becomes two steps of two 16-bit ones.
std::vector<int16_t> widen_steps(const int8_t* codes, int64_t steps, int64_t width) {
  std::vector<int16_t> halves(static_cast<size_t>(steps * width * kStepBytes));
  for (int64_t step = 0; step < 2 * steps; ++step) {
    const int8_t* from = codes + step / 2 * width * kStepBytes + step % 2 * 2;
    for (int64_t i = 0; i < 2 * width; ++i) halves[step * 2 * width + i] = from[i / 2 * kStepBytes + i % 2];
  }
  return halves;
}

}  // namespace

bool WinogradSweep::suits(const WeightSource& source, const WindowAxis& y, const WindowAxis& x) {
  const auto is_plain_three = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (!is_plain_three(y) || !is_plain_three(x) || source.groups != 1) return false;
  // Narrow layers would spend their time in the transforms. The widest ones work on small maps, where fetching the
  // larger weights would cost what the products save.
  const int64_t rows = source.shape()[0];
  const int64_t channels = source.shape()[1];
  if (source.packed == nullptr) return channels >= 8 && rows >= 8 && rows * channels <= 512 * 256;
  // A byte dot product does twice the work of a 16-bit one, and narrower weights are to stay narrow.
  const PackedWeights& grid = *source.packed;
  return source.integer() && !active_isa().byte_dot && grid.bits == 8 && grid.blocks() == 1 && grid.symmetric() &&
         channels >= 24 && channels <= 1024 && rows >= 16 && rows * channels <= 256 * 256;
}

void WinogradSweep::transform(Panels& panels) {
  const bool codes = panels.integer();
  const int64_t term_steps = panels.steps / 9 * (codes ? 2 : 1);
  const int64_t term_words = term_steps * panels.width;
  const Tensor terms(DType::I32, {panels.count(), kWinogradTerms * term_words});
  parallel_ranges(panels.count(), kWinogradTerms * term_words, [&](int64_t first, int64_t last) {
    for (int64_t panel = first; panel < last; ++panel) {
      const Tensor taps = panels.storage.rows(panel, 1);
      const Tensor to = terms.rows(panel, 1);
      if (codes) {
        transform_kernels(widen_steps(taps.data<int8_t>(), panels.steps, panels.width).data(), 2 * term_words,
                          to.data<int16_t>());
      } else {
        transform_kernels(taps.data<float>(), term_words, to.data<float>());
      }
    }
  });
  panels.storage = terms;
  panels.panel_bytes = kWinogradTerms * term_words * kStepBytes;
  panels.winograd = true;
}

// A run of squares, with their input transformed.
class WinogradSweep::Chunk {
 public:
  Chunk(const WinogradSweep& owner, const SweepInput& input) : owner_(owner), sweep_(owner.sweep_), input_(input) {}

  void move_to(int64_t first, int64_t count) {
    const int64_t across = ceil_div(sweep_.x.count, 2);
    const int64_t down = ceil_div(sweep_.y.count, 2);
    count_ = count;
    term_stride_ = (count * owner_.square_bytes_) | 64;  // an odd count of cache lines spreads the terms over the sets
    terms_ = thread_scratch(ScratchUse::Input, kWinogradTerms * term_stride_);
    int64_t sample = input_.first_sample + first / (down * across);
    int64_t top = first / across % down * 2;
    int64_t left = first % across * 2;
    overhangs_.clear();
    for (int64_t square = 0; square < count; ++square) {
      add_square(square, sample, top, left);
      if ((left += 2) < sweep_.x.count) continue;
      left = 0;
      if ((top += 2) < sweep_.y.count) continue;
      top = 0;
      ++sample;
    }
    // Outputs past an odd edge give up their places to the last ones.
    std::ranges::reverse(overhangs_);
    rows_ = 4 * count;
    for (const int64_t row : overhangs_) output_offsets_[row] = output_offsets_[--rows_];
  }

  void multiply(int64_t panel, const ColumnTerms& terms, const LayerTensors& tensors) const {
    const Panels& panels = *sweep_.panels;
    const int64_t row_bytes = panels.width * kStepBytes;
    std::byte* term_sums = thread_scratch(ScratchUse::Tables, kWinogradTerms * count_ * row_bytes);
    const auto steps = static_cast<int32_t>(owner_.step_offsets_.size());
    TileJob job{.multiplier = panels.integer() ? Multiplier::Halves : Multiplier::Floats,
                .rows = count_,
                .columns = panels.columns(panel),
                .row_offsets = owner_.square_offsets_.data(),
                .step_offsets = owner_.step_offsets_.data(),
                .block_steps = &steps};
    for (int64_t term = 0; term < kWinogradTerms; ++term) {
      job.input = terms_ + term * term_stride_;
      job.weights =
          panels.storage.data<std::byte>() + panel * panels.panel_bytes + term * (panels.panel_bytes / kWinogradTerms);
      job.sums = term_sums + term * count_ * row_bytes;
      multiply_tiles(job);
    }
    std::byte* sums = thread_scratch(ScratchUse::Sums, kMostJobRows * row_bytes);
    winograd_output(term_sums, count_, panels.integer(), sums);
    int64_t last = 4 * count_;
    for (const int64_t row : overhangs_)
      std::memmove(sums + row * row_bytes, sums + --last * row_bytes, static_cast<size_t>(row_bytes));
    finish_sums(sweep_.epilogue->finish_job(panels, panel, terms, tensors),
                {sums, panels.integer(), rows_, output_offsets_.data()});
  }

 private:
  void add_square(int64_t square, int64_t sample, int64_t top, int64_t left) {
    const SweepAxis& y = sweep_.y;
    const SweepAxis& x = sweep_.x;
    const bool codes = sweep_.panels->integer();
    const int64_t pixel_bytes = sweep_.input_channels * (codes ? 1 : kStepBytes);
    std::array<const std::byte*, kWinogradTerms> pixels;
#pragma GCC unroll 16
    for (int64_t i = 0; i < kWinogradTerms; ++i) {
      const int64_t row = y.origin + top + i / 4;
      const int64_t column = x.origin + left + i % 4;
      const bool inside = row >= 0 && row < y.input && column >= 0 && column < x.input;
      pixels[i] = inside ? input_.images + ((sample * y.input + row) * x.input + column) * pixel_bytes : input_.padding;
    }
    winograd_input(pixels, sweep_.input_channels, codes, terms_ + square * owner_.square_bytes_, term_stride_);
    for (int64_t i = 0; i < 4; ++i) {
      output_offsets_[4 * square + i] = sweep_.output_offset(sample, top + i / 2, left + i % 2);
      if (top + i / 2 == y.count || left + i % 2 == x.count) overhangs_.push_back(4 * square + i);
    }
  }

  const WinogradSweep& owner_;
  const Sweep& sweep_;
  const SweepInput& input_;
  int64_t count_ = 0;
  int64_t rows_ = 0;
  std::byte* terms_ = nullptr;
  int64_t term_stride_ = 0;
  std::array<int64_t, kMostJobRows> output_offsets_;
  std::vector<int64_t> overhangs_;
};

WinogradSweep::WinogradSweep(const Sweep& sweep) : sweep_(sweep) {
  const int64_t bytes = sweep.input_channels * (sweep.panels->integer() ? 2 : kStepBytes);
  square_bytes_ = round_up(bytes, kMostLanes * kStepBytes);
  for (int32_t at = 0; at < bytes; at += kStepBytes) step_offsets_.push_back(at);
  for (int64_t square = 0; square < kMostSquares; ++square) square_offsets_.push_back(square * square_bytes_);
}

void WinogradSweep::run(const SweepInput& input, const ColumnTerms& terms, const LayerTensors& tensors) const {
  const Panels& panels = *sweep_.panels;
  const int64_t squares = input.samples * ceil_div(sweep_.y.count, 2) * ceil_div(sweep_.x.count, 2);
  // Short chunks keep their terms in the first-level cache; long ones fetch large weights less often.
  const int64_t usual = panels.count() * panels.panel_bytes > kSecondLevelBytes ? 2 * kRowMultiple : kRowMultiple;
  const int64_t length = squares <= kMostSquares ? squares : usual;
  if (length == 0) return;
  share_out(ceil_div(squares, length), panels.count(), length * kWinogradTerms * std::ssize(step_offsets_),
            [&](const auto& for_each_chunk) {
              Chunk chunk(*this, input);
              for_each_chunk([&](int64_t index, int64_t first_panel, int64_t last_panel) {
                chunk.move_to(index * length, std::min(length, squares - index * length));
                for (int64_t panel = first_panel; panel < last_panel; ++panel) chunk.multiply(panel, terms, tensors);
              });
            });
}

}  // namespace bitfold
