#include "runtime_min/kernels/normalize.h"

#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/normalize.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// The row comes from get(first column, columns wanted).
template <class Get>
HWY_INLINE float largest_in_row(int64_t columns, const Get& get) {
  const VF lowest = splat(kMinusInfinity);
  VF largest = lowest;
  int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) largest = hn::Max(largest, get(i, kLanes));
  if (i < columns) largest = hn::Max(largest, first_lanes(get(i, columns - i), columns - i, lowest));
  return hn::GetLane(hn::MaxOfLanes(DF(), largest));
}

// y = exp(x - shift), and returns the sum of that.
HWY_INLINE float exponentiate_row(const float* x, int64_t columns, VF shift, float* y) {
  VF sums = hn::Zero(DF());
  int64_t i = 0;
  // The long chain of dependent steps in exp leaves room for another beside it.
  for (; i + 2 * kLanes <= columns; i += 2 * kLanes) {
    const VF first = exp(load(x + i) - shift);
    const VF second = exp(load(x + i + kLanes) - shift);
    store(first, y + i);
    store(second, y + i + kLanes);
    sums = sums + (first + second);
  }
  for (; i < columns; i += kLanes) {
    const VF power = first_lanes(exp(load(x + i) - shift), columns - i, hn::Zero(DF()));
    store(power, y + i, columns - i);
    sums = sums + power;
  }
  return sum_of_lanes(sums);
}

// The sum of (x - centre), or of its square.
template <bool kSquared>
HWY_INLINE float sum_about(const float* x, int64_t columns, VF centre) {
  const VF zero = hn::Zero(DF());
  VF even = zero;
  VF odd = zero;
  for (int64_t i = 0; i < columns; i += kLanes) {
    const VF offset = first_lanes(load(x + i) - centre, columns - i, zero);
    const VF sum = kSquared ? hn::MulAdd(offset, offset, even) : offset + even;
    even = odd;
    odd = sum;
  }
  return sum_of_lanes(even + odd);
}

}  // namespace

void softmax_rows(const float* x, int64_t rows, int64_t columns, bool log, float* y) {
  for (int64_t row = 0; row < rows; ++row, x += columns, y += columns) {
    const VF shift = splat(largest_in_row(columns, [&](int64_t i, int64_t) HWY_ATTR { return load(x + i); }));
    const float sum = exponentiate_row(x, columns, shift, y);
    const VF last = splat(log ? std::log(sum) : 1 / sum);
    for (int64_t i = 0; i < columns; i += kLanes)
      store(log ? load(x + i) - shift - last : load(y + i) * last, y + i, columns - i);
  }
}

void weigh_scores(float* scores, const Elements& mask, int64_t rows, int64_t columns, float* shares) {
  // All the maxima come first, so that no row's exponentials wait for one.
  const bool masked = mask.data != nullptr;
  for (int64_t row = 0; row < rows; ++row) {
    float* x = scores + row * columns;
    const ElementRow added(mask, row);
    shares[row] = largest_in_row(columns, [&](int64_t i, int64_t count) HWY_ATTR {
      if (!masked) return load(x + i);
      const VF sum = load(x + i) + added.read<1>(i).each[0];
      store(sum, x + i, count);
      return sum;
    });
  }
  for (int64_t row = 0; row < rows; ++row, scores += columns) {
    const bool hidden = shares[row] == kMinusInfinity;
    const float sum = exponentiate_row(scores, columns, splat(hidden ? 0 : shares[row]), scores);
    shares[row] = hidden ? 0 : 1 / sum;
  }
}

void softmax_columns(const float* x, int64_t rows, int64_t columns, bool log, float* y) {
  const int64_t size = rows * columns;
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t count = columns - column;
    VF largest = splat(kMinusInfinity);
    for (int64_t i = column; i < size; i += columns) largest = hn::Max(largest, load(x + i));
    VF sum = hn::Zero(DF());
    for (int64_t i = column; i < size; i += columns) {
      const VF power = exp(load(x + i) - largest);
      sum = sum + power;
      store(power, y + i, count);
    }
    if (log) {
      float logs[kLanes];
      store(sum, logs);
      for (float& value : logs) value = std::log(value);
      for (int64_t i = column; i < size; i += columns) store(load(x + i) - largest - load(logs), y + i, count);
    } else {
      const VF share = splat(1) / sum;
      for (int64_t i = column; i < size; i += columns) store(load(y + i) * share, y + i, count);
    }
  }
}

void normalize_rows(const RowNorm& given, const float* x, int64_t rows, int64_t columns, const Elements& y) {
  const RowNorm norm = given;
  const auto count = static_cast<float>(columns);
  for (int64_t row = 0; row < rows; ++row, x += columns) {
    // The variance is taken about the mean, in a second pass, since a difference of squares would cancel.
    const VF mean = splat(norm.rms ? 0 : sum_about<false>(x, columns, splat(0)) / count);
    const VF inverse = splat(1 / std::sqrt(sum_about<true>(x, columns, mean) / count + norm.epsilon));
    const ElementRow result(y, row);
    for (int64_t i = 0; i < columns; i += kLanes) {
      VF value = (load(x + i) - mean) * inverse;
      if (norm.scale != nullptr) value = value * load(norm.scale + i);
      if (norm.bias != nullptr) value = value + load(norm.bias + i);
      result.write(value, i, columns - i);
    }
  }
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void softmax_rows(const float* x, int64_t rows, int64_t columns, bool log, float* y) {
  BITFOLD_DISPATCH(softmax_rows)(x, rows, columns, log, y);
}

void softmax_columns(const float* x, int64_t rows, int64_t columns, bool log, float* y) {
  BITFOLD_DISPATCH(softmax_columns)(x, rows, columns, log, y);
}

void weigh_scores(float* scores, const Elements& mask, int64_t rows, int64_t columns, float* shares) {
  BITFOLD_DISPATCH(weigh_scores)(scores, mask, rows, columns, shares);
}

void normalize_rows(const RowNorm& norm, const float* x, int64_t rows, int64_t columns, const Elements& y) {
  BITFOLD_DISPATCH(normalize_rows)(norm, x, rows, columns, y);
}

}  // namespace bitfold
#endif
