#include "runtime_min/kernels/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/rows.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// Up to kVectors vectors of columns; only the last may be partial.
template <int64_t kVectors>
HWY_INLINE void sum_weighted_columns(const float* matrix, int64_t rows, int64_t row_stride, int64_t columns,
                                     const float* weights, const float* start, float* y) {
  VF sums[kVectors];
#pragma GCC unroll 8
  for (int64_t v = 0; v < kVectors; ++v) sums[v] = start != nullptr ? load(start + v * kLanes) : hn::Zero(DF());
  for (int64_t row = 0; row < rows; ++row, matrix += row_stride) {
    const VF weight = splat(weights[row]);
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) sums[v] = hn::MulAdd(load(matrix + v * kLanes), weight, sums[v]);
  }
#pragma GCC unroll 8
  for (int64_t v = 0; v < kVectors; ++v) store(sums[v], y + v * kLanes, kVectors == 1 ? columns : kLanes);
}

template <int64_t kTaps>
void blend_taps(const Blend& blend, const float* x, int64_t positions, const Elements& y) {
  const int64_t inner = blend.inner;
  const int64_t columns = y.row_stride;
  int64_t row = 0;
  for (int64_t position = 0; position < positions; ++position) {
    const float* sources[kTaps];
    VF weights[kTaps];
#pragma GCC unroll 4
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      sources[tap] = x + blend.sources[position * kTaps + tap] * inner;
      weights[tap] = splat(blend.weights[position * kTaps + tap]);
    }
    for (int64_t first = 0; first < inner; first += columns) {
      const ElementRow result(y, row++);
      for (int64_t i = 0; i < columns; i += kLanes) {
        VF sum = load(sources[0] + first + i) * weights[0];
#pragma GCC unroll 4
        for (int64_t tap = 1; tap < kTaps; ++tap) sum = fused(load(sources[tap] + first + i), weights[tap], sum);
        result.write(sum, i, columns - i);
      }
    }
  }
}

// Along the innermost axis, where each lane has sources of its own.
void blend_single_elements(const Blend& blend, const float* x, int64_t positions, float* y) {
  const Blend local = blend;
  for (int64_t position = 0, at = 0; position < positions; ++position) {
    float sum = 0;
    for (int64_t tap = 0; tap < local.taps; ++tap, ++at) sum += x[local.sources[at]] * local.weights[at];
    y[position] = sum;
  }
}

}  // namespace

void sum_weighted_rows(const float* matrix, int64_t rows, int64_t row_stride, int64_t columns, const float* weights,
                       const float* start, float* y) {
  for (int64_t i = 0; i < columns;) {
    const float* from = start != nullptr ? start + i : nullptr;
    const int64_t left = columns - i;
    if (left >= 8 * kLanes) {
      sum_weighted_columns<8>(matrix + i, rows, row_stride, left, weights, from, y + i);
      i += 8 * kLanes;
    } else if (left >= 4 * kLanes) {
      sum_weighted_columns<4>(matrix + i, rows, row_stride, left, weights, from, y + i);
      i += 4 * kLanes;
    } else {
      sum_weighted_columns<1>(matrix + i, rows, row_stride, left, weights, from, y + i);
      i += kLanes;
    }
  }
}

void dot_rows(const float* matrix, int64_t rows, int64_t columns, const float* x, float scale, float* y) {
  const VF zero = hn::Zero(DF());
  for (int64_t row = 0; row < rows; ++row, matrix += columns) {
    VF even = zero;
    VF odd = zero;
    int64_t i = 0;
    for (; i + 2 * kLanes <= columns; i += 2 * kLanes) {
      even = hn::MulAdd(load(matrix + i), load(x + i), even);
      odd = hn::MulAdd(load(matrix + i + kLanes), load(x + i + kLanes), odd);
    }
    for (; i < columns; i += kLanes) even = even + first_lanes(load(matrix + i) * load(x + i), columns - i, zero);
    y[row] = scale * sum_of_lanes(even + odd);
  }
}

void blend_rows(const Blend& blend, const float* x, int64_t positions, const Elements& y) {
  if (blend.inner == 1 && !y.is_codes()) return blend_single_elements(blend, x, positions, static_cast<float*>(y.data));
  (blend.taps == 2 ? blend_taps<2> : blend_taps<4>)(blend, x, positions, y);
}

void rotate_halves(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const VF first = load(x + i);
    const VF second = load(x + half + i);
    store(first * load(cos + i) - second * load(sin + i), y + i, half - i);
    store(second * load(cos + half + i) + first * load(sin + half + i), y + half + i, half - i);
  }
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void sum_weighted_rows(const float* matrix, int64_t rows, int64_t row_stride, int64_t columns, const float* weights,
                       const float* start, float* y) {
  BITFOLD_DISPATCH(sum_weighted_rows)(matrix, rows, row_stride, columns, weights, start, y);
}

void dot_rows(const float* matrix, int64_t rows, int64_t columns, const float* x, float scale, float* y) {
  BITFOLD_DISPATCH(dot_rows)(matrix, rows, columns, x, scale, y);
}

void blend_rows(const Blend& blend, const float* x, int64_t positions, const Elements& y) {
  BITFOLD_DISPATCH(blend_rows)(blend, x, positions, y);
}

void rotate_halves(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  BITFOLD_DISPATCH(rotate_halves)(x, cos, sin, half, y);
}

}  // namespace bitfold
#endif
