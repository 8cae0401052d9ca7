#include "runtime_min/kernels/winograd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/winograd.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

template <class V>
HWY_INLINE void transform_input_line(V& a, V& b, V& c, V& d) {
  const V sum = b + c;
  a = a - c;
  d = b - d;
  c = c - b;
  b = sum;
}

template <class Stored, class T>
void transform_input(const std::array<const std::byte*, kWinogradTerms>& shared_pixels, int64_t channels,
                     std::byte* terms, int64_t term_stride) {
  const auto pixels = shared_pixels;  // a copy, which stores cannot change
  const hn::ScalableTag<T> d;
  for (int64_t channel = 0; channel < channels; channel += static_cast<int64_t>(hn::Lanes(d))) {
    hn::Vec<decltype(d)> x[kWinogradTerms];
#pragma GCC unroll 16
    for (int i = 0; i < kWinogradTerms; ++i) {
      const auto stored =
          hn::LoadU(hn::Rebind<Stored, decltype(d)>(), reinterpret_cast<const Stored*>(pixels[i]) + channel);
      if constexpr (std::is_same_v<Stored, T>) {
        x[i] = stored;
      } else {
        x[i] = hn::PromoteTo(d, stored);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) transform_input_line(x[i], x[4 + i], x[8 + i], x[12 + i]);
#pragma GCC unroll 4
    for (int i = 0; i < kWinogradTerms; i += 4) transform_input_line(x[i], x[i + 1], x[i + 2], x[i + 3]);
#pragma GCC unroll 16
    for (int i = 0; i < kWinogradTerms; ++i)
      hn::Store(x[i], d, reinterpret_cast<T*>(terms + i * term_stride) + channel);
  }
}

HWY_INLINE VF quarter(VF value) { return value * splat(0.25F); }
HWY_INLINE VI quarter(VI value) { return hn::ShiftRight<2>(value); }

template <class T>
void transform_output(const T* terms, int64_t squares, T* sums) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kPanel = 2 * kLanes;
  const int64_t stride = squares * kPanel;
  for (int64_t at = 0; at < stride; at += kLanes) {
    hn::Vec<decltype(d)> rows[2][4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const auto second = hn::Load(d, terms + at + (4 + i) * stride);
      const auto third = hn::Load(d, terms + at + (8 + i) * stride);
      rows[0][i] = hn::Load(d, terms + at + i * stride) + (second + third);
      rows[1][i] = (second - third) - hn::Load(d, terms + at + (12 + i) * stride);
    }
    T* square = sums + (at & -kPanel) * 4 + (at & kLanes);
#pragma GCC unroll 2
    for (int r = 0; r < 2; ++r) {
      hn::Store(quarter(rows[r][0] + (rows[r][1] + rows[r][2])), d, square + 2 * r * kPanel);
      hn::Store(quarter((rows[r][1] - rows[r][2]) - rows[r][3]), d, square + (2 * r + 1) * kPanel);
    }
  }
}

}  // namespace

void winograd_input(const std::array<const std::byte*, kWinogradTerms>& pixels, int64_t channels, bool codes,
                    std::byte* terms, int64_t term_stride) {
  (codes ? transform_input<uint8_t, int16_t> : transform_input<float, float>)(pixels, channels, terms, term_stride);
}

void winograd_output(const std::byte* terms, int64_t squares, bool integers, std::byte* sums) {
  if (integers) {
    transform_output(reinterpret_cast<const int32_t*>(terms), squares, reinterpret_cast<int32_t*>(sums));
  } else {
    transform_output(reinterpret_cast<const float*>(terms), squares, reinterpret_cast<float*>(sums));
  }
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void winograd_input(const std::array<const std::byte*, kWinogradTerms>& pixels, int64_t channels, bool codes,
                    std::byte* terms, int64_t term_stride) {
  BITFOLD_DISPATCH(winograd_input)(pixels, channels, codes, terms, term_stride);
}

void winograd_output(const std::byte* terms, int64_t squares, bool integers, std::byte* sums) {
  BITFOLD_DISPATCH(winograd_output)(terms, squares, integers, sums);
}

}  // namespace bitfold
#endif
