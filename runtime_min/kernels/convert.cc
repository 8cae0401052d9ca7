#include "runtime_min/kernels/convert.h"

#include <algorithm>

#include "runtime_min/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/convert.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// Transposes one square of 16-byte rows, by interleaving its upper and lower halves log2(side) times.
template <class T>
HWY_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kSide = 16 / sizeof(T);
  const hn::Full128<T> d;
  hn::Vec<decltype(d)> rows[kSide];
  hn::Vec<decltype(d)> mixed[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) rows[i] = hn::LoadU(d, from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kSide); ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, rows[i], rows[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) hn::StoreU(rows[i], d, to + i * to_stride);
}

// An image's three planes. Returns how many columns it did.
template <class T>
int64_t interleave_three(const T* from, int64_t from_stride, T* to, int64_t columns) {
  const hn::Full128<T> d;
  constexpr int64_t kSide = 16 / sizeof(T);
  int64_t i = 0;
  for (; i + kSide <= columns; i += kSide) {
    hn::StoreInterleaved3(hn::LoadU(d, from + i), hn::LoadU(d, from + from_stride + i),
                          hn::LoadU(d, from + 2 * from_stride + i), d, to + 3 * i);
  }
  return i;
}

template <class T>
void transpose_elements(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T);
  if (rows < kSide || columns < kSide) {
    const int64_t done = rows == 3 && to_stride == 3 ? interleave_three(from, from_stride, to, columns) : 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = done; i < columns; ++i) to[i * to_stride + row] = from[row * from_stride + i];
    }
    return;
  }
  // Bands of rows fill whole cache lines of the result. The last square on each axis overlaps the one before it.
  constexpr int64_t kBand = 4 * kSide;
  for (int64_t band = 0; band < rows; band += kBand) {
    for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
      const int64_t column = std::min(next_column, columns - kSide);
      for (int64_t next_row = band; next_row < std::min(band + kBand, rows); next_row += kSide) {
        const int64_t row = std::min(next_row, rows - kSide);
        transpose_square(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
      }
    }
  }
}

}  // namespace

void transpose_any(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns,
                   size_t element_size) {
  const auto as = [&]<class T>(T) {
    transpose_elements(static_cast<const T*>(from), from_stride, static_cast<T*>(to), to_stride, rows, columns);
  };
  if (element_size == 1) as(uint8_t{});
  if (element_size == 2) as(uint16_t{});
  if (element_size == 4) as(uint32_t{});
  if (element_size == 8) as(uint64_t{});
}

// With `varying` the parameters have one entry per element; otherwise the first serves all.
void quantize_run(const float* real, uint8_t* codes, int64_t count, const float* inverse_scales,
                  const float* zero_points, bool varying) {
  const VF inverse_scale = splat(*inverse_scales);
  const VF zero_point = splat(*zero_points);
  for (int64_t i = 0; i < count; i += kLanes) {
    const VF code = varying ? fused(load(real + i), load(inverse_scales + i), load(zero_points + i))
                            : fused(load(real + i), inverse_scale, zero_point);
    store_codes(code, codes + i, count - i);
  }
}

void dequantize_run(const uint8_t* codes, float* real, int64_t count, const float* scales, const float* zero_points,
                    bool varying) {
  const VF scale = splat(*scales);
  const VF zero_point = splat(*zero_points);
  for (int64_t i = 0; i < count; i += kLanes) {
    const VF code = load_codes(codes + i);
    store(varying ? (code - load(zero_points + i)) * load(scales + i) : (code - zero_point) * scale, real + i,
          count - i);
  }
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

bool layouts_coincide(const Shape& shape) {
  return shape.size() < 3 || shape[1] == 1 || dim_product(shape, 2, shape.size()) == 1;
}

void transpose_matrix(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns,
                      size_t element_size) {
  BITFOLD_DISPATCH(transpose_any)(from, from_stride, to, to_stride, rows, columns, element_size);
}

void change_layout(const void* from, void* to, const Shape& shape, size_t element_size, Layout layout) {
  const int64_t channels = shape[1];
  const int64_t pixels = dim_product(shape, 2, shape.size());
  const auto size = static_cast<int64_t>(element_size);
  for (int64_t sample = 0; sample < shape[0] && channels > 0; ++sample) {
    const auto* source = static_cast<const std::byte*>(from) + sample * channels * pixels * size;
    auto* result = static_cast<std::byte*>(to) + sample * channels * pixels * size;
    parallel_ranges(pixels, channels, [&](int64_t first, int64_t last) {
      if (layout == Layout::ChannelsLast) {
        transpose_matrix(source + first * size, pixels, result + first * channels * size, channels, channels,
                         last - first, element_size);
      } else {
        transpose_matrix(source + first * channels * size, channels, result + first * size, pixels, last - first,
                         channels, element_size);
      }
    });
  }
}

void quantize_span(const float* real, int64_t count, float scale, float zero_point, uint8_t* codes) {
  const float inverse_scale = 1 / scale;
  BITFOLD_DISPATCH(quantize_run)(real, codes, count, &inverse_scale, &zero_point, false);
}

CodeGrid::CodeGrid(const Quantization& quantization, const Shape& shape, Layout layout)
    : size_(element_count(shape)), channels_(std::ssize(quantization.scales)) {
  constexpr int64_t kLongRun = 4096;
  constexpr int64_t kShortRun = 128;
  run_ = kLongRun;
  if (quantization.per_channel()) {
    const size_t axis = resolve_axis(quantization.axis, shape.size());
    run_ = dim_product(shape, axis + 1, shape.size());
    if (layout == Layout::ChannelsLast && axis > 0) run_ = axis == 1 ? 1 : run_ * shape[1];
    innermost_ = run_ == 1;
    if (innermost_) run_ = round_up(kShortRun, channels_);
  }
  for (int64_t i = 0; i < (innermost_ ? run_ + kMostLanes : channels_); ++i) {
    scales_.push_back(quantization.scale(i % channels_));
    inverse_scales_.push_back(1 / scales_.back());
    zero_points_.push_back(quantization.zero_point(i % channels_));
  }
}

template <class Kernel>
void CodeGrid::for_each_run(const Kernel& kernel) const {
  if (size_ == 0) return;
  parallel_ranges(ceil_div(size_, run_), run_ / 4 + 1, [&](int64_t first, int64_t last) {
    for (int64_t run = first; run < last; ++run) {
      kernel(run * run_, std::min(run_, size_ - run * run_), innermost_ ? 0 : static_cast<size_t>(run % channels_));
    }
  });
}

void CodeGrid::quantize(const float* real, uint8_t* codes) const {
  const auto kernel = BITFOLD_DISPATCH(quantize_run);
  for_each_run([&](int64_t at, int64_t count, size_t channel) {
    kernel(real + at, codes + at, count, &inverse_scales_[channel], &zero_points_[channel], innermost_);
  });
}

void CodeGrid::dequantize(const uint8_t* codes, float* real) const {
  const auto kernel = BITFOLD_DISPATCH(dequantize_run);
  for_each_run([&](int64_t at, int64_t count, size_t channel) {
    kernel(codes + at, real + at, count, &scales_[channel], &zero_points_[channel], innermost_);
  });
}

}  // namespace bitfold
#endif
