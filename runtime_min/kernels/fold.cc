#include "runtime_min/kernels/fold.h"

#include <array>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/fold.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// Independent accumulators, to hide the latency of each. Together they stay within a tensor's slack.
constexpr int64_t kFoldVectors = 4;

template <Fold kFold>
HWY_INLINE VF fold_start() {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  return splat(kFold == Fold::kSum ? 0 : (kFold == Fold::kMax ? -kInfinity : kInfinity));
}

template <Fold kFold>
HWY_INLINE VF fold_in(VF folded, VF x) {
  if constexpr (kFold == Fold::kSum) return folded + x;
  return kFold == Fold::kMax ? hn::Max(folded, x) : hn::Min(folded, x);
}

HWY_INLINE VF load_numbers(const float* from) { return load(from); }
HWY_INLINE VF load_numbers(const uint8_t* from) { return load_codes(from); }

struct EvenOffsets {
  int64_t stride;
  int64_t operator[](size_t row) const { return static_cast<int64_t>(row) * stride; }
};

template <Fold kFold, class T, class Offsets>
void fold_down(const T* x, Offsets offsets, size_t rows, int64_t columns, float scale, float* y) {
  for (int64_t i = 0; i < columns; i += kFoldVectors * kLanes) {
    VF folded[kFoldVectors];
#pragma GCC unroll 4
    for (VF& vector : folded) vector = fold_start<kFold>();
    for (size_t row = 0; row < rows; ++row) {
      const T* from = x + offsets[row] + i;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kFoldVectors; ++v) folded[v] = fold_in<kFold>(folded[v], load_numbers(from + v * kLanes));
    }
#pragma GCC unroll 4
    for (int64_t v = 0; v < kFoldVectors; ++v) {
      const int64_t column = i + v * kLanes;
      if (column < columns) store(folded[v] * splat(scale), y + column, columns - column);
    }
  }
}

template <Fold kFold>
void fold_across(const float* x, int64_t rows, int64_t columns, float scale, float* y) {
  for (int64_t row = 0; row < rows; ++row, x += columns) {
    VF even = fold_start<kFold>();
    VF odd = even;
    int64_t i = 0;
    for (; i + 2 * kLanes <= columns; i += 2 * kLanes) {
      even = fold_in<kFold>(even, load(x + i));
      odd = fold_in<kFold>(odd, load(x + i + kLanes));
    }
    for (; i < columns; i += kLanes)
      even = fold_in<kFold>(even, first_lanes(load(x + i), columns - i, fold_start<kFold>()));
    const VF all = fold_in<kFold>(even, odd);
    y[row] = scale * (kFold == Fold::kSum
                          ? sum_of_lanes(all)
                          : hn::GetLane(kFold == Fold::kMax ? hn::MaxOfLanes(DF(), all) : hn::MinOfLanes(DF(), all)));
  }
}

// Sums of codes, in 16 bits, which hold up to this many.
constexpr size_t kShortSumRows = 257;
void sum_codes_down(const uint8_t* x, std::span<const int64_t> offsets, int64_t columns, float* y) {
  constexpr hn::ScalableTag<uint16_t> kShorts;
  constexpr hn::Half<decltype(kShorts)> kHalf;
  const auto widened = [&](const uint8_t* from)
                           HWY_ATTR { return hn::PromoteTo(kShorts, hn::LoadU(hn::Half<DU8>(), from)); };
  const auto store_sums = [&](auto sums, float* to) HWY_ATTR {
    store(hn::ConvertTo(DF(), hn::PromoteTo(DI(), hn::LowerHalf(kHalf, sums))), to);
    store(hn::ConvertTo(DF(), hn::PromoteTo(DI(), hn::UpperHalf(kHalf, sums))), to + kLanes);
  };
  for (int64_t i = 0; i < columns; i += 4 * kLanes) {
    auto first = hn::Zero(kShorts);
    auto second = first;
    for (const int64_t offset : offsets) {
      first = first + widened(x + offset + i);
      second = second + widened(x + offset + i + 2 * kLanes);
    }
    store_sums(first, y + i);
    store_sums(second, y + i + 2 * kLanes);
  }
}

// Pooling is separable: first down the window's rows, in long runs, then along each window.
template <Fold kFold>
void pool_numbers(const PoolRow& row, const Elements& x, const Elements& y, float* buffer) {
  const int64_t channels = row.channels;
  const int64_t step = row.dilation * channels;
  const size_t rows = row.row_offsets.size();
  const bool codes = x.is_codes();
  if (codes && kFold == Fold::kSum && rows <= kShortSumRows) {
    sum_codes_down(static_cast<const uint8_t*>(x.data), row.row_offsets, row.width * channels, buffer);
  } else if (codes) {
    fold_down<kFold>(static_cast<const uint8_t*>(x.data), row.row_offsets, rows, row.width * channels, 1, buffer);
  } else {
    fold_down<kFold>(static_cast<const float*>(x.data), row.row_offsets, rows, row.width * channels, 1, buffer);
  }
  const ElementRow source(x, 0);
  int64_t pixel = 0;
  for (const PoolSpan span : row.spans) {
    const ElementRow result(y, pixel++);
    const VF cells = splat(kFold == Fold::kSum ? static_cast<float>(span.count) * static_cast<float>(rows) : 1);
    const VF share = splat(kFold == Fold::kSum ? 1 / (static_cast<float>(span.divisor) * row.rows_divisor) : 1);
    for (int64_t c = 0; c < channels; c += kLanes) {
      VF folded = fold_start<kFold>();
      const float* from = buffer + span.first * channels + c;
      for (int64_t i = 0; i < span.count; ++i, from += step) folded = fold_in<kFold>(folded, load(from));
      if (codes) folded = (folded - cells * source.zero_points(c)) * source.scales(c);
      result.write(folded * share, c, channels - c);
    }
  }
}

void pool_largest_codes(const PoolRow& row, const uint8_t* x, uint8_t* y, uint8_t* buffer) {
  constexpr DU8 kBytes;
  constexpr int64_t kWidth = hn::MaxLanes(kBytes);
  const int64_t channels = row.channels;
  const int64_t step = row.dilation * channels;
  const std::span<const int64_t> offsets = row.row_offsets;
  for (int64_t i = 0, size = row.width * channels; i < size; i += 2 * kWidth) {
    VU8 first = hn::Zero(kBytes);
    VU8 second = first;
    for (const int64_t offset : offsets) {
      first = hn::Max(first, hn::LoadU(kBytes, x + offset + i));
      second = hn::Max(second, hn::LoadU(kBytes, x + offset + i + kWidth));
    }
    hn::StoreU(first, kBytes, buffer + i);
    hn::StoreU(second, kBytes, buffer + i + kWidth);
  }
  const uint8_t* end = y + std::ssize(row.spans) * channels;
  for (const PoolSpan span : row.spans) {
    for (int64_t c = 0; c < channels; c += kWidth) {
      VU8 largest = hn::Zero(kBytes);
      const uint8_t* from = buffer + span.first * channels + c;
      for (int64_t i = 0; i < span.count; ++i, from += step) largest = hn::Max(largest, hn::LoadU(kBytes, from));
      // What spills into the next pixels is overwritten in their turn.
      uint8_t last[kWidth];
      const int64_t room = end - (y + c);
      hn::StoreU(largest, kBytes, room >= kWidth ? y + c : last);
      if (room < kWidth) copy_short<kWidth / 2>(last, y + c, static_cast<size_t>(room));
    }
    y += channels;
  }
}

}  // namespace

void fold_each_row(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y) {
  static constexpr std::array kByFold{fold_across<Fold::kSum>, fold_across<Fold::kMax>, fold_across<Fold::kMin>};
  kByFold[static_cast<size_t>(fold)](x, rows, columns, scale, y);
}

void fold_each_column(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y) {
  static constexpr std::array kByFold{fold_down<Fold::kSum, float, EvenOffsets>,
                                      fold_down<Fold::kMax, float, EvenOffsets>,
                                      fold_down<Fold::kMin, float, EvenOffsets>};
  kByFold[static_cast<size_t>(fold)](x, {columns}, static_cast<size_t>(rows), columns, scale, y);
}

void pool_row(const PoolRow& row, const Elements& x, const Elements& y, void* buffer) {
  if (row.average) return pool_numbers<Fold::kSum>(row, x, y, static_cast<float*>(buffer));
  if (!row.same_codes) return pool_numbers<Fold::kMax>(row, x, y, static_cast<float*>(buffer));
  pool_largest_codes(row, static_cast<const uint8_t*>(x.data), static_cast<uint8_t*>(y.data),
                     static_cast<uint8_t*>(buffer));
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void fold_each_row(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y) {
  BITFOLD_DISPATCH(fold_each_row)(fold, x, rows, columns, scale, y);
}

void fold_each_column(Fold fold, const float* x, int64_t rows, int64_t columns, float scale, float* y) {
  BITFOLD_DISPATCH(fold_each_column)(fold, x, rows, columns, scale, y);
}

void pool_row(const PoolRow& row, const Elements& x, const Elements& y, void* buffer) {
  BITFOLD_DISPATCH(pool_row)(row, x, y, buffer);
}

}  // namespace bitfold
#endif
