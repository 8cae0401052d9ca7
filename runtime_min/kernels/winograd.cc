#include "runtime_min/kernels/winograd.h"

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/winograd.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// value * 2^kBits
template <int kBits, class V>
HWY_INLINE V doubled(V value) {
  if constexpr (std::is_same_v<V, VF>) {
    return value * splat(1 << kBits);
  } else {
    return hn::ShiftLeft<kBits>(value);
  }
}

// Each transform works on one line of a square, in place. Together they give 2 times, or 24 times, its outputs.
template <int kSide>
struct Transforms;

template <>
struct Transforms<2> {
  template <class V>
  static HWY_INLINE void weights(V (&x)[4]) {
    const V ends = x[0] + x[2];
    x[3] = doubled<1>(x[2]);
    x[2] = ends - x[1];
    x[1] = ends + x[1];
    x[0] = doubled<1>(x[0]);
  }

  template <class V>
  static HWY_INLINE void input(V (&x)[4]) {
    const V sum = x[1] + x[2];
    x[0] = x[0] - x[2];
    x[3] = x[1] - x[3];
    x[2] = x[2] - x[1];
    x[1] = sum;
  }

  template <class V>
  static HWY_INLINE void output(V (&x)[4]) {
    x[0] = x[0] + (x[1] + x[2]);
    x[1] = (x[1] - x[2]) - x[3];
  }

  static HWY_INLINE VF unscaled(VF value) { return value * splat(0.25F); }
  static HWY_INLINE VI unscaled(VI value) { return hn::ShiftRight<2>(value); }
};

template <>
struct Transforms<4> {
  // The last term is a quarter of its due, which keeps it within 16 bits; `output` makes up for that.
  template <class V>
  static HWY_INLINE void weights(V (&x)[6]) {
    const V ends = x[0] + x[2];
    const V slope = x[0] + doubled<2>(x[2]);
    x[5] = doubled<1>(x[2]) + doubled<2>(x[2]);
    x[4] = slope - doubled<1>(x[1]);
    x[3] = slope + doubled<1>(x[1]);
    x[2] = doubled<2>(x[1] - ends);
    x[1] = hn::Neg(doubled<2>(x[1] + ends));
    x[0] = doubled<1>(x[0]) + doubled<2>(x[0]);
  }

  template <class V>
  static HWY_INLINE void input(V (&x)[6]) {
    const V near_even = x[4] - doubled<2>(x[2]);
    const V near_odd = x[3] - doubled<2>(x[1]);
    const V far_even = x[4] - x[2];
    const V odd = x[3] - x[1];
    x[0] = doubled<2>(x[0] - x[2]) + far_even;
    x[5] = (x[5] - x[3]) - doubled<2>(odd);
    x[1] = near_even + near_odd;
    x[2] = near_even - near_odd;
    x[3] = far_even + doubled<1>(odd);
    x[4] = far_even - doubled<1>(odd);
  }

  template <class V>
  static HWY_INLINE void output(V (&x)[6]) {
    const V near_even = x[1] + x[2];
    const V near_odd = x[1] - x[2];
    const V far_even = x[3] + x[4];
    const V far_odd = doubled<1>(x[3] - x[4]);
    x[0] = x[0] + near_even + far_even;
    x[1] = near_odd + far_odd;
    x[2] = near_even + doubled<2>(far_even);
    x[3] = near_odd + doubled<2>(far_odd + x[5]);
  }

  static HWY_INLINE VF unscaled(VF value) { return value * splat(1.0F / 576); }
  // The sums may have wrapped around, so they are divided by 9 by way of its inverse modulo 2^32.
  static HWY_INLINE VI unscaled(VI value) { return hn::ShiftRight<6>(value * hn::Set(DI(), 0x38E38E39)); }
};

// Applies transform(line) down a square's columns and then along its rows. It reads the first kRead entries of a line
// from get(row, column), and leaves the first kWritten for put(row, column, vector).
template <class V, int kLine, int kRead, int kWritten, class Get, class Transform, class Put>
HWY_INLINE void transform_square(const Get& get, const Transform& transform, const Put& put) {
  V rows[kWritten][kLine];
  BITFOLD_EACH(column, kRead) {
    V line[kLine];
    BITFOLD_EACH(row, kRead) line[row] = get(row, column);
    transform(line);
    BITFOLD_EACH(row, kWritten) rows[row][column] = line[row];
  }
  BITFOLD_EACH(row, kWritten) {
    transform(rows[row]);
    BITFOLD_EACH(column, kWritten) put(row, column, rows[row][column]);
  }
}

template <int kSide, class T>
HWY_FLATTEN void transform_weights(const T* taps, int64_t count, T* terms) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  const hn::ScalableTag<T> d;
  constexpr int kLine = kSide + 2;
  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    transform_square<V, kLine, 3, kLine>(
        [&](int row, int column) HWY_ATTR { return hn::LoadU(d, taps + (3 * row + column) * count + i); },
        [](V(&line)[kLine]) HWY_ATTR { Transforms<kSide>::weights(line); },
        [&](int row, int column, V term) HWY_ATTR { hn::StoreU(term, d, terms + (kLine * row + column) * count + i); });
  }
}

template <int kSide, class Stored, class T>
HWY_FLATTEN void transform_input(const std::byte* const* pixels, int64_t channels, std::byte* terms,
                                 int64_t term_stride) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  const hn::ScalableTag<T> d;
  constexpr int kLine = kSide + 2;
  for (int64_t channel = 0; channel < channels; channel += static_cast<int64_t>(hn::Lanes(d))) {
    std::byte* to = terms + channel * sizeof(T);
    transform_square<V, kLine, kLine, kLine>(
        [&](int row, int column) HWY_ATTR {
          const auto stored = hn::LoadU(hn::Rebind<Stored, hn::ScalableTag<T>>(),
                                        reinterpret_cast<const Stored*>(pixels[kLine * row + column]) + channel);
          if constexpr (std::is_same_v<Stored, T>) {
            return stored;
          } else {
            return hn::PromoteTo(d, stored);
          }
        },
        [](V(&line)[kLine]) HWY_ATTR { Transforms<kSide>::input(line); },
        [&](int, int, V term)
            HWY_ATTR { hn::Store(term, d, reinterpret_cast<T*>(std::exchange(to, to + term_stride))); });
  }
}

template <int kSide, class T>
HWY_FLATTEN void transform_output(const std::byte* terms, int64_t term_stride, std::span<const uint16_t> squares,
                                  std::byte* sums) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  const hn::ScalableTag<T> d;
  constexpr int kLine = kSide + 2;
  T* first_row = reinterpret_cast<T*>(sums);
  for (const unsigned wanted : squares) {
    T* to = nullptr;
    for (int64_t vector = 1; vector >= 0; --vector) {
      const std::byte* from = terms + vector * kLanes * sizeof(T);
      to = first_row + vector * kLanes;
      transform_square<V, kLine, kLine, kSide>(
          [&](int row, int column)
              HWY_ATTR { return hn::Load(d, reinterpret_cast<const T*>(from + (kLine * row + column) * term_stride)); },
          [](V(&line)[kLine]) HWY_ATTR { Transforms<kSide>::output(line); },
          [&](int row, int column, V sum) HWY_ATTR {
            hn::Store(Transforms<kSide>::unscaled(sum), d, to);
            if (HWY_LIKELY(wanted >> (kSide * row + column) & 1)) to += 2 * kLanes;
          });
    }
    first_row = to;
    terms += 2 * kLanes * sizeof(T);
  }
}

}  // namespace

void winograd_weights(int64_t side, const void* taps, int64_t count, bool codes, void* terms) {
  const auto as = [&]<class T>(T) {
    (side == 2 ? transform_weights<2, T> : transform_weights<4, T>)(static_cast<const T*>(taps), count,
                                                                    static_cast<T*>(terms));
  };
  codes ? as(int16_t{}) : as(float{});
}

void winograd_input(int64_t side, const std::byte* const* pixels, int64_t channels, bool codes, std::byte* terms,
                    int64_t term_stride) {
  const auto for_codes = side == 2 ? transform_input<2, uint8_t, int16_t> : transform_input<4, uint8_t, int16_t>;
  const auto for_floats = side == 2 ? transform_input<2, float, float> : transform_input<4, float, float>;
  (codes ? for_codes : for_floats)(pixels, channels, terms, term_stride);
}

void winograd_output(int64_t side, const std::byte* terms, int64_t term_stride, std::span<const uint16_t> squares,
                     bool integers, std::byte* sums) {
  const auto for_integers = side == 2 ? transform_output<2, int32_t> : transform_output<4, int32_t>;
  const auto for_floats = side == 2 ? transform_output<2, float> : transform_output<4, float>;
  (integers ? for_integers : for_floats)(terms, term_stride, squares, sums);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void winograd_weights(int64_t side, const void* taps, int64_t count, bool codes, void* terms) {
  BITFOLD_DISPATCH(winograd_weights)(side, taps, count, codes, terms);
}

void winograd_input(int64_t side, const std::byte* const* pixels, int64_t channels, bool codes, std::byte* terms,
                    int64_t term_stride) {
  BITFOLD_DISPATCH(winograd_input)(side, pixels, channels, codes, terms, term_stride);
}

void winograd_output(int64_t side, const std::byte* terms, int64_t term_stride, std::span<const uint16_t> squares,
                     bool integers, std::byte* sums) {
  BITFOLD_DISPATCH(winograd_output)(side, terms, term_stride, squares, integers, sums);
}

}  // namespace bitfold
#endif
