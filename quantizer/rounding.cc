#include "quantizer/rounding.h"

#include <algorithm>

#include "graph/target.h"
#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

// One row of a panel, with its grid and the codes that each channel may still take.
struct RowGrid {
  int64_t width;
  const float* scales;
  const float* inverses;
  const float* offsets;
  float lowest;
  float highest;
  float* negative_room;  // null without a lane budget
  float* positive_room;
};

BITFOLD_SIMD void round_row(const RowGrid& row, const float* __restrict wanted, float* __restrict codes) {
  const float* __restrict inverses = row.inverses;
  const float* __restrict offsets = row.offsets;
  const float lowest = row.lowest;
  const float highest = row.highest;
  if (row.negative_room == nullptr) {
    for (int64_t i = 0; i < row.width; ++i) {
      codes[i] = nearest_within((wanted[i] - offsets[i]) * inverses[i], lowest, highest);
    }
    return;
  }
  float* __restrict negative = row.negative_room;
  float* __restrict positive = row.positive_room;
  for (int64_t i = 0; i < row.width; ++i) {
    codes[i] = nearest_within(wanted[i] * inverses[i], greater(-negative[i], lowest), lesser(positive[i], highest));
    negative[i] += lesser(codes[i], 0);
    positive[i] -= greater(codes[i], 0);
  }
}

BITFOLD_SIMD void add_scaled(const float* base, const float* row, float factor, int64_t count, float* __restrict out) {
  for (int64_t i = 0; i < count; ++i) out[i] = base[i] + row[i] * factor;
}

// out = the codes' values - reference
BITFOLD_SIMD void row_errors(const RowGrid& row, const float* codes, const float* reference, float* __restrict out) {
  const float* scales = row.scales;
  const float* offsets = row.offsets;
  for (int64_t i = 0; i < row.width; ++i) out[i] = codes[i] * scales[i] + offsets[i] - reference[i];
}

// losses += factor * (weights + error - wanted)^2
BITFOLD_SIMD void add_losses(const float* error, const float* wanted, const float* weights, float factor, int64_t count,
                             float* __restrict losses) {
  for (int64_t i = 0; i < count; ++i) {
    const float miss = error[i] + weights[i] - wanted[i];
    losses[i] += factor * miss * miss;
  }
}

class RowGrids {
 public:
  RowGrids(const Matrix& panel, const Grid& grid, const WeightFormat& format)
      : grid_(grid), format_(format), block_rows_(format.block_rows(panel.rows)), inverses_(grid.scales) {
    for (float& value : inverses_.values) value = 1 / value;
    if (format.lane_channels == 0) return;
    room_ = Matrix(2 * format.lane_count(panel.rows), panel.columns);
    std::ranges::fill(room_.values, kLaneBudget);
  }

  RowGrid operator[](int64_t row) {
    const int64_t block = row / block_rows_;
    RowGrid result{inverses_.columns,     grid_.scales[block],    inverses_[block], grid_.offsets[block],
                   format_.lowest_code(), format_.highest_code(), nullptr,          nullptr};
    if (format_.lane_channels > 0) {
      result.negative_room = room_[2 * format_.lane(row)];
      result.positive_room = result.negative_room + room_.columns;
    }
    return result;
  }

 private:
  const Grid& grid_;
  const WeightFormat& format_;
  int64_t block_rows_;
  Matrix inverses_;
  Matrix room_;
};

void take_column(Matrix& to, const Matrix& from, int64_t column) {
  for (int64_t row = 0; row < to.rows; ++row) to[row][column] = from[row][column];
}

}  // namespace

Rounding round_to_nearest(const Matrix& panel, Grid grid, const WeightFormat& format) {
  Rounding result{std::move(grid), {panel.rows, panel.columns}};
  RowGrids grids(panel, result.grid, format);
  for (int64_t row = 0; row < panel.rows; ++row) round_row(grids[row], panel[row], result.codes[row]);
  return result;
}

Rounding round_with_compensation(const Matrix& panel, Grid grid, const WeightFormat& format,
                                 const Curvature& curvature) {
  const int64_t width = panel.columns;
  Rounding result{std::move(grid), {panel.rows, width}, std::vector<float>(static_cast<size_t>(width))};
  RowGrids grids(panel, result.grid, format);
  // A row holds the pull of the finished rows' errors until its turn, and then its own error.
  Matrix errors(panel.rows, width);
  Matrix wanted(1, width);
  substitute_backward(curvature.factor, errors, [&](int64_t k) {
    const int64_t row = curvature.order[static_cast<size_t>(k)];
    const float pivot = curvature.factor[k][k];
    const RowGrid row_grid = grids[row];
    add_scaled(panel[row], errors[k], 1 / pivot, width, wanted[0]);
    round_row(row_grid, wanted[0], result.codes[row]);
    row_errors(row_grid, result.codes[row], panel[row], errors[k]);
    add_losses(errors[k], wanted[0], panel[row], pivot * pivot, width, result.losses.data());
  });
  return result;
}

void descend(const Matrix& panel, const WeightFormat& format, const Curvature& curvature, Rounding& rounding) {
  constexpr int64_t kStep = 48;
  const int64_t size = panel.rows;
  const int64_t width = panel.columns;
  const Matrix& hessian = curvature.hessian;
  RowGrids grids(panel, rounding.grid, format);
  const auto row_at = [&](int64_t k) { return curvature.order[static_cast<size_t>(k)]; };
  Matrix errors(size, width);
  for (int64_t k = 0; k < size; ++k)
    row_errors(grids[row_at(k)], rounding.codes[row_at(k)], panel[row_at(k)], errors[k]);

  Matrix slopes(std::min(kStep, size), width);
  Matrix undone(slopes.rows, width);  // the old errors, less the new
  Matrix scratch(2, width);
  for (int64_t first = 0; first < size; first += kStep) {
    const int64_t count = std::min(kStep, size - first);
    matmul(hessian.part(first, 0, count, size), errors.view(), slopes[0], width);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t k = first + j;
      const int64_t row = row_at(k);
      float* now = scratch[0];
      float* wanted = scratch[1];
      subtract_combination(slopes[j], hessian.part(k, first, 1, j), undone.part(0, 0, j, width));
      add_scaled(panel[row], errors[k], 1, width, now);
      add_scaled(now, slopes[j], -1 / hessian[k][k], width, wanted);
      add_losses(errors[k], wanted, panel[row], -hessian[k][k], width, rounding.losses.data());
      round_row(grids[row], wanted, rounding.codes[row]);
      std::copy_n(errors[k], width, now);
      row_errors(grids[row], rounding.codes[row], panel[row], errors[k]);
      add_losses(errors[k], wanted, panel[row], hessian[k][k], width, rounding.losses.data());
      add_scaled(now, errors[k], -1, width, undone[j]);
    }
  }
}

void keep_better(Rounding& best, const Rounding& other) {
  for (int64_t column = 0; column < best.codes.columns; ++column) {
    const auto index = static_cast<size_t>(column);
    if (!(other.losses[index] < best.losses[index])) continue;
    best.losses[index] = other.losses[index];
    take_column(best.codes, other.codes, column);
    take_column(best.grid.scales, other.grid.scales, column);
    take_column(best.grid.offsets, other.grid.offsets, column);
  }
}

}  // namespace bitfold::quantizer
