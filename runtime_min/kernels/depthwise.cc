#include "runtime_min/kernels/depthwise.h"

#include <algorithm>
#include <array>

#include "runtime_min/kernels/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/depthwise.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/dot-inl.h"
#include "runtime_min/kernels/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

using DWord = hn::ScalableTag<uint32_t>;
using Words = hn::Vec<DWord>;
constexpr int64_t kPanelBytes = 2 * kLanes * kStepBytes;

// Puts one pixel's codes in tap kTap of each lane's kDepth, which must be zero.
template <int kDepth, int kTap>
HWY_INLINE Words with_tap(Words words, const std::byte* pixel) {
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
  const Words selection = hn::LoadU(DWord(), kSelection.data());
#if HWY_TARGET == HWY_AVX3
  constexpr __mmask64 kBytes = 0x1111111111111111U << (4 / kDepth * kTap);
  return Words{_mm512_mask_shuffle_epi8(words.raw, kBytes, codes.raw, selection.raw)};
#else
  return hn::Or(words, hn::TableLookupBytesOr0(codes, selection));
#endif
}

// Moves each channel's taps along by one pixel: the oldest leaves, and that at `pixel` comes in as tap kNewest.
template <int kDepth, int kNewest = kDepth - 1>
HWY_INLINE Words slide(Words words, const std::byte* pixel) {
  if constexpr (kDepth == 1) {
    return hn::LoadU(DWord(), reinterpret_cast<const uint32_t*>(pixel));
  } else {
    return with_tap<kDepth, kNewest>(hn::ShiftRight<32 / kDepth>(words), pixel);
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

// One vector of channels, in the rows under a band of kBand windows that moves to the right.
template <class Dot, int kDepth, int kStride, int kBand>
class SlidingWindows {
  using D = typename Dot::D;
  using T = hn::TFromD<D>;
  static constexpr int kRowSteps = (3 + kDepth - 1) / kDepth;
  static constexpr int kKept = (kRowSteps - 1) * kDepth + 1;
  static constexpr int kNewest = std::min(kDepth, 3) - 1;
  static constexpr int kLines = (kBand - 1) * kStride + 3;

 public:
  HWY_INLINE SlidingWindows(const DepthwisePatch& patch, const ThreeByThree& job, int64_t row, int64_t column)
      : padding_(patch.padding + column * kInputVectorBytes<kDepth> / kLanes),
        pixel_bytes_(patch.pixel_bytes),
        at_(std::min<int64_t>(patch.left, 0) * pixel_bytes_),
        end_(std::max<int64_t>(patch.width - std::max<int64_t>(patch.left, 0), 0) * pixel_bytes_),
        start_(hn::Zero(D())) {
    const int64_t first = (patch.width * pixel_bytes_ - end_) + column * kInputVectorBytes<kDepth> / kLanes;
    BITFOLD_EACH(line, kLines) {
      const int64_t y = patch.top + row * kStride + line;
      lines_[line] = y >= 0 && y < patch.height ? patch.image + y * patch.width * pixel_bytes_ + first : padding_;
      BITFOLD_EACH(i, kKept) words_[line][i] = hn::Zero(DWord());
    }
    BITFOLD_EACH(r, 3) BITFOLD_EACH(s, kRowSteps) {
      weights_[r][s] =
          hn::Load(D(), reinterpret_cast<const T*>(job.weights + (r * kRowSteps + s) * kPanelBytes) + column);
    }
    if constexpr (Dot::kSignedInput) start_ = hn::ShiftLeft<7>(hn::LoadU(D(), job.code_sums + column));
    // Pairs of taps cover a fourth pixel, which has no weight.
    BITFOLD_EACH(i, (kDepth == 2 ? 4 : 3) - kStride) push_one();
  }

  HWY_INLINE void advance() {
    if (kStride == 2 && kDepth > 1 && HWY_LIKELY(at_ >= 0 && at_ + pixel_bytes_ < end_)) return push_two();
    BITFOLD_EACH(i, kStride) push_one();
  }

  HWY_INLINE hn::Vec<D> sum(int window) const {
    hn::Vec<D> sum = start_;
    BITFOLD_EACH(r, 3) BITFOLD_EACH(s, kRowSteps) {
      const Words words = words_[window * kStride + r][s * kDepth];
      const Words input = Dot::kSignedInput ? hn::Xor(words, hn::Set(DWord(), 0x80808080U)) : words;
      sum = Dot::add(sum, hn::BitCast(D(), input), weights_[r][s]);
    }
    return sum;
  }

 private:
  HWY_INLINE void push(int line, const std::byte* pixel) {
    BITFOLD_EACH(i, kKept - 1) words_[line][i] = words_[line][i + 1];
    words_[line][kKept - 1] = slide<kDepth, kNewest>(words_[line][kKept - 1], pixel);
  }

  HWY_INLINE void push_one() {
    if (HWY_LIKELY(static_cast<uint64_t>(at_) < static_cast<uint64_t>(end_))) {
      BITFOLD_EACH(line, kLines) push(line, lines_[line] + at_);
    } else {
      BITFOLD_EACH(line, kLines) push(line, padding_);
    }
    at_ += pixel_bytes_;
  }

  // As two pushes inside the image, after which a stride of 2 reads only every other word.
  HWY_INLINE void push_two() {
    if constexpr (kDepth > 1) {
      BITFOLD_EACH(line, kLines) {
        Words& last = words_[line][kKept - 1];
        words_[line][0] = last;
        last = kDepth == 2 ? hn::Zero(DWord()) : hn::ShiftRight<16>(last);
        last = with_tap<kDepth, kNewest - 1>(last, lines_[line] + at_);
        last = with_tap<kDepth, kNewest>(last, lines_[line] + at_ + pixel_bytes_);
      }
    }
    at_ += 2 * pixel_bytes_;
  }

  const std::byte* padding_;
  int64_t pixel_bytes_;
  // In bytes from the patch's first column inside the image, where each of the lines starts.
  int64_t at_;
  int64_t end_;
  const std::byte* lines_[kLines];
  hn::Vec<D> start_;
  hn::Vec<D> weights_[3][kRowSteps];
  Words words_[kLines][kKept];
};

template <class Dot, int kDepth, int kStride>
HWY_NOINLINE HWY_FLATTEN void finish_bands(const DepthwisePatch& patch, const ThreeByThree& job, int64_t column) {
  for (int64_t next = 0; next < job.rows; next += kSlidingBand) {
    const int64_t row = std::min(next, job.rows - kSlidingBand);  // the last band may overlap the one before it
    SlidingWindows<Dot, kDepth, kStride, kSlidingBand> windows(patch, job, row, column);
    const int64_t columns = job.columns;
    const int64_t* next_offset = job.output_offsets + row * columns;
    const int64_t row_step = next_offset[columns] - next_offset[0];
    const FinishJob& finish = *job.finish;
    for (const int64_t* const end = next_offset + columns; next_offset != end; ++next_offset) {
      windows.advance();
      int64_t offsets[kSlidingBand];
      unrolled<kSlidingBand>([&](int r) { offsets[r] = *next_offset + r * row_step; });
      const auto sum_at = [&](int r, int) HWY_ATTR { return windows.sum(r); };
      Finisher<kSlidingBand, 1>(finish, offsets, 0, column, sum_at).finish();
    }
  }
}

template <class Dot, int kDepth, int kStride>
HWY_NOINLINE void leave_sums(const DepthwisePatch patch, const ThreeByThree job, int64_t column) {
  auto* sums = reinterpret_cast<hn::TFromD<typename Dot::D>*>(job.sums) + column;
  for (int64_t row = 0; row < job.rows; ++row) {
    SlidingWindows<Dot, kDepth, kStride, 1> window(patch, job, row, column);
#pragma GCC unroll 3
    for (int64_t i = 0; i < job.columns; ++i, sums += 2 * kLanes) {
      window.advance();
      hn::Store(window.sum(0), typename Dot::D(), sums);
    }
  }
}

template <class Dot, int kDepth>
void slide_each_vector(const DepthwisePatch& patch, const ThreeByThree& job) {
  const FinishJob& finish = *job.finish;
  if constexpr (kManyRegisters) {
    if (job.rows >= kSlidingBand && finish.is_quick()) {
      for (int64_t column = 0; column < finish.columns; column += kLanes) {
        (job.stride == 1 ? finish_bands<Dot, kDepth, 1> : finish_bands<Dot, kDepth, 2>)(patch, job, column);
      }
      return;
    }
  }
  for (int64_t column = 0; column < finish.columns; column += kLanes) {
    (job.stride == 1 ? leave_sums<Dot, kDepth, 1> : leave_sums<Dot, kDepth, 2>)(patch, job, column);
  }
  bitfold::finish_sums(finish, {job.sums, kDepth > 1, job.rows * job.columns, job.output_offsets});
}

}  // namespace

void stage_depthwise(const DepthwisePatch& patch, int64_t rows, int64_t columns, int64_t column_step,
                     std::byte* staged) {
  (!patch.codes             ? stage_at_depth<1>
   : depthwise_depth() == 2 ? stage_at_depth<2>
                            : stage_at_depth<4>)(patch, rows, columns, column_step, staged);
}

void slide_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job) {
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

void slide_three_by_three(const DepthwisePatch& patch, const ThreeByThree& job) {
  BITFOLD_DISPATCH(slide_three_by_three)(patch, job);
}

}  // namespace bitfold
#endif
