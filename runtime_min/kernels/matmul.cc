#include "runtime_min/kernels/matmul.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "graph/shape.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/kernels/staging.h"
#include "runtime_min/kernels/tile.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// A panel of b stays in the first-level cache, and a block of a in the second.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockRows = 192;
constexpr int64_t kFloat = sizeof(float);

// Copies a matrix to row-major order.
void copy_matrix(const MatrixView& from, float* to, int64_t to_stride) {
  if (from.column_stride != 1) {
    return transpose_matrix(from.data, from.column_stride, to, to_stride, from.columns, from.rows, kFloat);
  }
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(to + row * to_stride, from.data + row * from.row_stride, static_cast<size_t>(from.columns * kFloat));
  }
}

void apply_scale(float scale, float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 8) {
    for (int64_t lane = 0; lane < 8; ++lane) values[i + lane] *= scale;  // a fixed count is vectorized at -O2
  }
}

MatrixView part_of(const MatrixView& whole, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {whole.data + row * whole.row_stride + column * whole.column_stride, std::min(rows, whole.rows - row),
          std::min(columns, whole.columns - column), whole.row_stride, whole.column_stride};
}

// One block of a, by all of b at that depth. `diagonal` is the column of c where the block's first row meets it.
void multiply_block(MatrixView a, const MatrixView& b, float* c, int64_t c_stride, const MatmulOptions& options,
                    int64_t diagonal) {
  const int64_t width = panel_width();
  if (a.column_stride != 1) {
    constexpr int64_t kStride = kBlockDepth + kMostLanes;  // not a power of two, or rows would share cache sets
    auto* rows = reinterpret_cast<float*>(thread_scratch(ScratchUse::Input, kBlockRows * kStride * kFloat));
    copy_matrix(a, rows, kStride);
    a = {rows, a.rows, a.columns, kStride, 1};
  }
  std::array<int64_t, kBlockRows> a_offsets;
  std::array<int64_t, kBlockRows> c_offsets;
  std::array<int32_t, kBlockDepth> steps;
  for (int64_t row = 0; row < a.rows; ++row) {
    a_offsets[row] = row * a.row_stride * kFloat;
    c_offsets[row] = row * c_stride;
  }
  for (int32_t step = 0; step < a.columns; ++step) steps[step] = static_cast<int32_t>(step * kFloat);
  const auto depth = static_cast<int32_t>(a.columns);
  static constexpr std::array<float, kWidestPanel> kZeros{};
  auto* panel = reinterpret_cast<float*>(thread_scratch(ScratchUse::Weights, kBlockDepth * width * kFloat));

  for (int64_t column = 0; column < b.columns; column += width) {
    const int64_t first = options.lower_triangle ? std::max<int64_t>(column - diagonal, 0) : 0;
    if (first >= a.rows) break;
    const MatrixView weights = part_of(b, 0, b.rows, column, width);
    if (weights.columns < width) std::fill_n(panel, b.rows * width, 0.0F);
    copy_matrix(weights, panel, width);
    if (options.scale != 1) apply_scale(options.scale, panel, b.rows * width);
    TileJob job{.rows = a.rows - first,
                .columns = weights.columns,
                .input = reinterpret_cast<const std::byte*>(a.data),
                .row_offsets = &a_offsets[first],
                .step_offsets = steps.data(),
                .weights = reinterpret_cast<const std::byte*>(panel),
                .block_steps = &depth,
                .output_offsets = &c_offsets[first],
                .addend = options.accumulate ? c + first * c_stride + column : kZeros.data(),
                .addend_stride = options.accumulate ? c_stride : 0,
                .results = c + column};
    if (options.accumulate && weights.columns < width) {
      // The kernel reads whole vectors, which would pass the end of c.
      auto* edge = reinterpret_cast<float*>(thread_scratch(ScratchUse::Sums, kBlockRows * width * kFloat));
      copy_matrix({job.addend, job.rows, job.columns, c_stride, 1}, edge, width);
      job.addend = edge;
      job.addend_stride = width;
    }
    multiply_tiles(job);
  }
}

}  // namespace

void matmul(const MatrixView& a, const MatrixView& b, float* c, int64_t c_row_stride, const MatmulOptions& options) {
  constexpr int64_t kTaskColumns = 512;
  constexpr int64_t kWorthSharing = 1 << 20;
  const int64_t row_blocks = ceil_div(a.rows, kBlockRows);
  const int64_t tasks = row_blocks * ceil_div(b.columns, kTaskColumns);
  const auto run_task = [&](int64_t task) {
    const int64_t row = task % row_blocks * kBlockRows;
    const int64_t column = task / row_blocks * kTaskColumns;
    if (options.lower_triangle && column >= row + kBlockRows) return;
    MatmulOptions pass = options;
    for (int64_t k = 0; k == 0 || k < a.columns; k += kBlockDepth, pass.accumulate = true) {
      multiply_block(part_of(a, row, kBlockRows, k, kBlockDepth), part_of(b, k, kBlockDepth, column, kTaskColumns),
                     c + row * c_row_stride + column, c_row_stride, pass, row - column);
    }
  };
  if (a.rows * b.columns >= kWorthSharing / std::max<int64_t>(a.columns, 1)) return parallel_for(tasks, run_task);
  for (int64_t task = 0; task < tasks; ++task) run_task(task);
}

}  // namespace bitfold
