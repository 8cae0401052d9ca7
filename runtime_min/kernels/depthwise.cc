#include "runtime_min/kernels/depthwise.h"

#include <algorithm>
#include <array>

#include "runtime_min/kernels/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/depthwise.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

using DWord = hn::ScalableTag<uint32_t>;
using Words = hn::Vec<DWord>;
constexpr int64_t kPanelBytes = 2 * kLanes * kStepBytes;

// One pixel's codes, each in tap kTap of its lane's kDepth, with zeros in the others.
template <int kDepth, int kTap>
HWY_INLINE Words as_tap(const std::byte* pixel) {
  static constexpr auto kSelection = [] {
    constexpr uint32_t kShift = 32 / kDepth * kTap;
    std::array<uint32_t, kLanes> lanes{};
    for (uint32_t i = 0; i < kLanes; ++i) lanes[i] = (i << kShift) | (0x80808080U & ~(0xFFU << kShift));
    return lanes;
  }();
#if HWY_TARGET == HWY_AVX2
  double eight = 0;  // a wider load would often cross a cache line
  std::memcpy(&eight, pixel, sizeof(eight));
  const VU8 codes = hn::BitCast(DU8(), hn::Set(hn::ScalableTag<double>(), eight));
#else
  const VU8 codes = hn::LoadDup128(DU8(), reinterpret_cast<const uint8_t*>(pixel));
#endif
  return hn::TableLookupBytesOr0(codes, hn::LoadU(DWord(), kSelection.data()));
}

// Moves each channel's kDepth taps along by one pixel: the oldest leaves, and that at `pixel` comes in last.
template <int kDepth>
HWY_INLINE Words slide(Words words, const std::byte* pixel) {
  if constexpr (kDepth == 1) {
    return hn::LoadU(DWord(), reinterpret_cast<const uint32_t*>(pixel));
  } else {
    return hn::Or(hn::ShiftRight<32 / kDepth>(words), as_tap<kDepth, kDepth - 1>(pixel));
  }
}

template <int kDepth>
constexpr int64_t kInputVectorBytes = kDepth == 1 ? kLanes* kStepBytes : kLanes;

// kStep is the column step, or 0 for any.
template <int kDepth, int kStep>
void stage_patch(const DepthwisePatch patch, int64_t rows, int64_t columns, int64_t column_step, std::byte* staged) {
  const int64_t step = kStep != 0 ? kStep : column_step;
  Words words[2] = {hn::Zero(DWord()), hn::Zero(DWord())};
  for (int64_t y = patch.top; y < patch.top + rows; ++y) {
    const bool inside = y >= 0 && y < patch.height;
    const auto width = static_cast<uint64_t>(inside ? patch.width : 0);
    const std::byte* row = patch.image + (inside ? y : 0) * patch.width * patch.pixel_bytes;
    int64_t x = patch.left;
    const auto push = [&](int64_t pixels) HWY_ATTR {
      for (int64_t i = 0; i < pixels; ++i, ++x) {
        const std::byte* pixel = static_cast<uint64_t>(x) < width ? row + x * patch.pixel_bytes : patch.padding;
        BITFOLD_EACH(v, 2) words[v] = slide<kDepth>(words[v], pixel + v * kInputVectorBytes<kDepth>);
      }
    };
    const int64_t skipped = std::max<int64_t>(step - kDepth, 0);
    push(kDepth - (step - skipped));
    for (int64_t column = 0; column < columns; ++column, staged += kPanelBytes, x += skipped) {
      push(step - skipped);
      BITFOLD_EACH(v, 2) hn::Store(words[v], DWord(), reinterpret_cast<uint32_t*>(staged) + v * kLanes);
    }
  }
}

template <int kDepth>
void stage_at_depth(const DepthwisePatch& patch, int64_t rows, int64_t columns, int64_t column_step,
                    std::byte* staged) {
  (column_step == 1   ? stage_patch<kDepth, 1>
   : column_step == 2 ? stage_patch<kDepth, 2>
                      : stage_patch<kDepth, 0>)(patch, rows, columns, column_step, staged);
}

// Three rows of one vector of channels, under a window that moves to the right.
template <class Dot, int kDepth>
class SlidingWindow {
  using D = typename Dot::D;
  using T = hn::TFromD<D>;
  static constexpr int kRowSteps = (3 + kDepth - 1) / kDepth;
  static constexpr int kKept = (kRowSteps - 1) * kDepth + 1;

 public:
  // The pixels that the steps of one row cover, of which those past the third have no weight.
  static constexpr int kPixels = kRowSteps * kDepth;

  HWY_INLINE SlidingWindow(const ThreeByThree& job, int vector) : start_(hn::Zero(D())) {
    BITFOLD_EACH(r, 3) BITFOLD_EACH(s, kRowSteps) {
      weights_[r][s] =
          hn::Load(D(), reinterpret_cast<const T*>(job.weights + (r * kRowSteps + s) * kPanelBytes) + vector * kLanes);
    }
    BITFOLD_EACH(r, 3) BITFOLD_EACH(i, kKept) words_[r][i] = hn::Zero(DWord());
    if constexpr (Dot::kSignedInput) start_ = hn::ShiftLeft<7>(hn::LoadU(D(), job.code_sums + vector * kLanes));
  }

  HWY_INLINE void push(int row, const std::byte* pixel) {
    BITFOLD_EACH(i, kKept - 1) words_[row][i] = words_[row][i + 1];
    words_[row][kKept - 1] = slide<kDepth>(words_[row][kKept - 1], pixel);
  }

  // As two pushes, after which a stride of 2 reads only every other word.
  HWY_INLINE void push_two(int row, const std::byte* pixel, const std::byte* next) {
    if constexpr (kDepth == 1) {
      push(row, pixel);
      push(row, next);
    } else {
      const Words incoming = hn::Or(as_tap<kDepth, kDepth - 2>(pixel), as_tap<kDepth, kDepth - 1>(next));
      Words& last = words_[row][kKept - 1];
      words_[row][0] = last;
      last = kDepth == 2 ? incoming : hn::Or(hn::ShiftRight<16>(last), incoming);
    }
  }

  HWY_INLINE void store_sum(std::byte* to) const {
    hn::Vec<D> sum = start_;
    BITFOLD_EACH(r, 3) BITFOLD_EACH(s, kRowSteps) {
      const Words words = words_[r][s * kDepth];
      const Words input = Dot::kSignedInput ? hn::Xor(words, hn::Set(DWord(), 0x80808080U)) : words;
      sum = Dot::add(sum, hn::BitCast(D(), input), weights_[r][s]);
    }
    hn::Store(sum, D(), reinterpret_cast<T*>(to));
  }

 private:
  hn::Vec<D> start_;
  hn::Vec<D> weights_[3][kRowSteps];
  Words words_[3][kKept];
};

template <class Dot, int kDepth, int kStride>
void slide_over_patch(const DepthwisePatch patch, const ThreeByThree job, int vector) {
  using Window = SlidingWindow<Dot, kDepth>;
  Window window(job, vector);
  const std::byte* const padding = patch.padding + vector * kInputVectorBytes<kDepth>;
  std::byte* sums = job.sums + vector * kLanes * kStepBytes;
  // The outputs from `first_inner` to `last_inner` take in no pixel from beside the image.
  const int64_t first_pixel = patch.left + Window::kPixels - kStride;
  const int64_t first_inner = std::clamp<int64_t>((kStride - 1 - first_pixel) / kStride, 0, job.columns);
  const int64_t last_inner = std::clamp((patch.width - first_pixel) / kStride, first_inner, job.columns);
  for (int64_t row = 0; row < job.rows; ++row) {
    const std::byte* lines[3];
    int64_t steps[3];
    BITFOLD_EACH(r, 3) {
      const int64_t y = patch.top + row * kStride + r;
      const bool inside = y >= 0 && y < patch.height;
      lines[r] =
          inside ? patch.image + y * patch.width * patch.pixel_bytes + vector * kInputVectorBytes<kDepth> : padding;
      steps[r] = inside ? patch.pixel_bytes : 0;
    }
    int64_t x = patch.left;
    const auto push_any = [&]() HWY_ATTR {
      const bool inside = x >= 0 && x < patch.width;
      BITFOLD_EACH(r, 3) window.push(r, inside ? lines[r] + x * steps[r] : padding);
      ++x;
    };
    BITFOLD_EACH(i, Window::kPixels - kStride) push_any();
    for (int64_t column = 0; column < job.columns; ++column, sums += kPanelBytes) {
      if (column == first_inner && first_inner < last_inner) {
        const std::byte* pixels[3];
        BITFOLD_EACH(r, 3) pixels[r] = lines[r] + x * steps[r];
#pragma GCC unroll 3
        for (; column < last_inner; ++column, sums += kPanelBytes) {
          BITFOLD_EACH(r, 3) {
            kStride == 1 ? window.push(r, pixels[r]) : window.push_two(r, pixels[r], pixels[r] + steps[r]);
            pixels[r] += kStride * steps[r];
          }
          window.store_sum(sums);
        }
        x += (last_inner - first_inner) * kStride;
        if (column == job.columns) break;
      }
      BITFOLD_EACH(i, kStride) push_any();
      window.store_sum(sums);
    }
  }
}

template <class Dot, int kDepth>
void slide_each_vector(const DepthwisePatch& patch, const ThreeByThree& job) {
  for (int vector = 0; vector * kLanes < job.channels; ++vector) {
    (job.stride == 1 ? slide_over_patch<Dot, kDepth, 1> : slide_over_patch<Dot, kDepth, 2>)(patch, job, vector);
  }
}

}  // namespace

void stage_depthwise(const DepthwisePatch& patch, int64_t rows, int64_t columns, int64_t column_step,
                     std::byte* staged) {
  (!patch.codes             ? stage_at_depth<1>
   : depthwise_depth() == 2 ? stage_at_depth<2>
                            : stage_at_depth<4>)(patch, rows, columns, column_step, staged);
}

void sum_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job) {
  if (!patch.codes) return slide_each_vector<FloatDot, 1>(patch, job);
  if constexpr (HWY_TARGET != HWY_AVX3) {
    if (!active_isa().byte_dot) return slide_each_vector<HalvesDot, 2>(patch, job);
  }
  if constexpr (HWY_TARGET != HWY_EMU128) slide_each_vector<ByteDot, 4>(patch, job);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void stage_depthwise(const DepthwisePatch& patch, int64_t rows, int64_t columns, int64_t column_step,
                     std::byte* staged) {
  BITFOLD_DISPATCH(stage_depthwise)(patch, rows, columns, column_step, staged);
}

void sum_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job) {
  BITFOLD_DISPATCH(sum_three_by_three)(patch, job);
}

}  // namespace bitfold
#endif
