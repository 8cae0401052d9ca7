#include "quantizer/grid.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "graph/target.h"
#include "graph/tensor.h"
#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

// Small enough for any weights that matter, while its inverse and its product with an input scale stay normal.
constexpr float kLeastScale = 1e-18F;
constexpr float kLeastHalf = 0x1p-24F;

// By width: the narrowest share of the full span that is ever the best.
constexpr std::array<float, 9> kNarrowestSpan = {1, 1, 0.25F, 0.4F, 0.55F, 0.7F, 0.82F, 1, 1};

BITFOLD_SIMD void column_extremes(const MatrixView& block, float* __restrict low, float* __restrict high) {
  std::copy_n(block.data, block.columns, low);
  std::copy_n(block.data, block.columns, high);
  for (int64_t k = 1; k < block.rows; ++k) {
    const float* row = block.data + k * block.row_stride;
    for (int64_t i = 0; i < block.columns; ++i) {
      low[i] = lesser(row[i], low[i]);
      high[i] = greater(row[i], high[i]);
    }
  }
}

BITFOLD_SIMD void add_by_sign(const float* row, int64_t count, float* __restrict negative, float* __restrict positive) {
  for (int64_t i = 0; i < count; ++i) {
    negative[i] -= lesser(row[i], 0);
    positive[i] += greater(row[i], 0);
  }
}

// For each column, the largest total of one sign in any lane.
std::vector<float> fullest_lanes(const MatrixView& block, const WeightFormat& format) {
  const auto width = static_cast<size_t>(block.columns);
  std::vector<float> fullest(width);
  std::vector<float> unused(width);
  Matrix totals(2 * format.lane_count(block.rows), block.columns);
  for (int64_t k = 0; k < block.rows; ++k) {
    const int64_t lane = format.lane(k);
    add_by_sign(block.data + k * block.row_stride, block.columns, totals[2 * lane], totals[2 * lane + 1]);
  }
  column_extremes(totals.view(), unused.data(), fullest.data());
  return fullest;
}

// Keeps, for each column, the span with the least error of those that it is shown.
class SpanContest {
 public:
  SpanContest(const MatrixView& block, const float* importance, const WeightFormat& format, float* low, float* high)
      : block_(block), importance_(importance), format_(format), low_(low), high_(high), work_(kRows, block.columns) {
    std::fill_n(work_[kBest], block.columns, INFINITY);
    anchor();
  }

  // Later tries are relative to the best spans so far.
  void anchor() {
    std::copy_n(low_, block_.columns, work_[kLow]);
    std::copy_n(high_, block_.columns, work_[kHigh]);
  }

  // Scales the two ends about zero, or about the middle of a span that does not hold zero.
  void try_scaled(float low_factor, float high_factor) {
    enter(block_, importance_, format_.lowest_code(), format_.highest_code(), low_factor, high_factor, work_, low_,
          high_);
  }

 private:
  enum Row : int64_t { kLow, kHigh, kBest, kTriedLow, kTriedHigh, kInverse, kError, kRows };

  BITFOLD_SIMD static void enter(const MatrixView& block, const float* importance, float lowest, float highest,
                                 float low_factor, float high_factor, Matrix& work, float* best_low, float* best_high) {
    const int64_t width = block.columns;
    const float steps = highest - lowest;
    float* __restrict low = work[kTriedLow];
    float* __restrict high = work[kTriedHigh];
    float* __restrict inverse = work[kInverse];
    float* __restrict error = work[kError];
    float* __restrict best = work[kBest];
    const float* __restrict base_low = work[kLow];
    const float* __restrict base_high = work[kHigh];
    for (int64_t i = 0; i < width; ++i) {
      const float centre = base_low[i] * base_high[i] > 0 ? (base_low[i] + base_high[i]) / 2 : 0;
      low[i] = centre + (base_low[i] - centre) * low_factor;
      high[i] = centre + (base_high[i] - centre) * high_factor;
      inverse[i] = steps / greater(high[i] - low[i], kLeastScale);
      error[i] = 0;
    }
    for (int64_t k = 0; k < block.rows; ++k) {
      const float* __restrict row = block.data + k * block.row_stride;
      const float weight = importance != nullptr ? importance[k] : 1;
      for (int64_t i = 0; i < width; ++i) {
        const float position = (row[i] - low[i]) * inverse[i];
        const float miss = position - nearest_within(position, 0, steps);
        error[i] += weight * miss * miss;
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      const float total = error[i] * (high[i] - low[i]) * (high[i] - low[i]);
      const bool better = total < best[i];
      best_low[i] = better ? low[i] : best_low[i];
      best_high[i] = better ? high[i] : best_high[i];
      best[i] = lesser(total, best[i]);
    }
  }

  MatrixView block_;
  const float* importance_;
  const WeightFormat& format_;
  float* low_;
  float* high_;
  Matrix work_;
};

MatrixView block_of(const Matrix& panel, const WeightFormat& format, int64_t block) {
  const int64_t size = format.block_rows(panel.rows);
  return panel.part(block * size, 0, std::min(size, panel.rows - block * size), panel.columns);
}

float as_half(float value) { return from_half(to_half(value)); }

}  // namespace

float WeightFormat::lowest_code() const {
  return -static_cast<float>(symmetric || code_limit < 127 ? std::min(1 << (bits - 1), code_limit) : 1 << (bits - 1));
}

float WeightFormat::highest_code() const { return static_cast<float>(std::min((1 << (bits - 1)) - 1, code_limit)); }

int64_t WeightFormat::lane_count(int64_t rows) const { return ceil_div(rows / taps, 2 * lane_channels) * 2 * taps; }

int64_t WeightFormat::lane(int64_t row) const { return lane_of(row / taps, lane_channels) * taps + row % taps; }

Spans full_spans(const Matrix& panel, const WeightFormat& format) {
  const int64_t blocks = ceil_div(panel.rows, format.block_rows(panel.rows));
  Spans spans{{blocks, panel.columns}, {blocks, panel.columns}};
  const float highest = format.highest_code();
  const float lowest = format.lowest_code();
  for (int64_t b = 0; b < blocks; ++b) {
    const MatrixView block = block_of(panel, format, b);
    float* low = spans.low[b];
    float* high = spans.high[b];
    column_extremes(block, low, high);
    if (format.integer_zero_points) {
      std::transform(low, low + panel.columns, low, [](float value) { return lesser(value, 0); });
      std::transform(high, high + panel.columns, high, [](float value) { return greater(value, 0); });
    }
    if (!format.symmetric) continue;
    const std::vector<float> lanes = format.lane_channels > 0 ? fullest_lanes(block, format) : std::vector<float>();
    for (int64_t i = 0; i < panel.columns; ++i) {
      float scale = std::max(-low[i], high[i]) / highest;
      if (!lanes.empty()) scale = std::max(scale, lanes[static_cast<size_t>(i)] / kLaneBudget);
      low[i] = lowest * scale;
      high[i] = highest * scale;
    }
  }
  return spans;
}

void clip_spans(const Matrix& panel, std::span<const float> importance, const WeightFormat& format, int tries,
                Spans& spans) {
  const float narrowest = kNarrowestSpan[static_cast<size_t>(format.bits)];
  if (narrowest == 1 || tries < 2) return;
  // The extremes of a small block are no outliers.
  const int64_t size = format.block_rows(panel.rows);
  const float reach = (1 - narrowest) * (size <= 128 ? 0.7F : 1.0F);
  const int joint_tries = format.symmetric || tries < 8 ? tries : tries / 2;
  const float step = reach / static_cast<float>(joint_tries - 1);
  for (int64_t b = 0; b < spans.low.rows; ++b) {
    SpanContest contest(block_of(panel, format, b), importance.empty() ? nullptr : importance.data() + b * size, format,
                        spans.low[b], spans.high[b]);
    for (int i = 0; i < joint_tries; ++i) {
      const float factor = 1 - step * static_cast<float>(i);
      contest.try_scaled(factor, factor);
    }
    float move = reach / 3;
    for (int tried = joint_tries; tried + 4 <= tries; tried += 4, move *= 0.6F) {
      contest.anchor();
      contest.try_scaled(1 - move, 1);
      contest.try_scaled(1 + move, 1);
      contest.anchor();
      contest.try_scaled(1, 1 - move);
      contest.try_scaled(1, 1 + move);
    }
  }
}

Grid make_grid(const Spans& spans, const WeightFormat& format, float stretch, std::span<const float> least_scales) {
  Grid grid{{spans.low.rows, spans.low.columns}, {spans.low.rows, spans.low.columns}};
  const float lowest = format.lowest_code();
  const float highest = format.highest_code();
  for (size_t i = 0; i < grid.scales.values.size(); ++i) {
    const float low = spans.low.values[i];
    const float width = spans.high.values[i] - low;
    float scale = std::max(width * stretch / (highest - lowest), kLeastScale);
    if (!least_scales.empty()) scale = std::max(scale, least_scales[i % least_scales.size()]);
    if (format.half_scales) scale = as_half(std::max(scale, kLeastHalf));
    grid.scales.values[i] = scale;
    if (format.symmetric) continue;
    float offset = low + width / 2 - (lowest + highest) / 2 * scale;
    if (format.integer_zero_points) offset = -nearest_within(-offset / scale, lowest, highest) * scale;
    grid.offsets.values[i] = format.half_scales ? as_half(offset) : offset;
  }
  return grid;
}

}  // namespace bitfold::quantizer
