#include "runtime_min/kernels/normalize.h"

#include <cmath>
#include <limits>

#include "runtime_min/kernels/fold.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/normalize.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

float largest_in_row(const float* x, int64_t columns) {
  float largest = 0;
  bitfold::fold_each_row(Fold::kMax, x, 1, columns, 1, &largest);
  return largest;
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

void softmax_rows(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y) {
  const VF zero = hn::Zero(DF());
  for (int64_t row = 0; row < rows; ++row, x += columns, y += columns) {
    const float largest = largest_in_row(x, columns);
    if (form == SoftmaxForm::kMasked && largest == kMinusInfinity) {
      std::memset(y, 0, static_cast<size_t>(columns) * sizeof(float));
      continue;
    }
    const VF shift = splat(largest);
    VF sums = zero;
    for (int64_t i = 0; i < columns; i += kLanes) {
      const VF power = exp(load(x + i) - shift);
      sums = sums + first_lanes(power, columns - i, zero);
      if (form != SoftmaxForm::kLog) store(power, y + i, columns - i);
    }
    const float sum = sum_of_lanes(sums);
    if (form == SoftmaxForm::kLog) {
      const VF log_sum = splat(std::log(sum));
      for (int64_t i = 0; i < columns; i += kLanes) store(load(x + i) - shift - log_sum, y + i, columns - i);
    } else {
      const VF share = splat(1 / sum);
      for (int64_t i = 0; i < columns; i += kLanes) store(load(y + i) * share, y + i, columns - i);
    }
  }
}

void softmax_columns(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y) {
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
    if (form == SoftmaxForm::kLog) {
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

void softmax_rows(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y) {
  BITFOLD_DISPATCH(softmax_rows)(x, rows, columns, form, y);
}

void softmax_columns(const float* x, int64_t rows, int64_t columns, SoftmaxForm form, float* y) {
  BITFOLD_DISPATCH(softmax_columns)(x, rows, columns, form, y);
}

void normalize_rows(const RowNorm& norm, const float* x, int64_t rows, int64_t columns, const Elements& y) {
  BITFOLD_DISPATCH(normalize_rows)(norm, x, rows, columns, y);
}

}  // namespace bitfold
#endif
