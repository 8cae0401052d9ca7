#include "runtime_min/kernels/staging.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime_min/kernels/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/staging.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// A window of kDepth pixels that slides along a row, for two vectors of channels.
template <int kDepth>
class SlidingWords {
  using D = hn::ScalableTag<uint32_t>;
  static constexpr int kTapBits = 32 / kDepth;

 public:
  HWY_INLINE SlidingWords() {}  // NOLINT(modernize-use-equals-default): that would not get the target's attributes

  HWY_INLINE void push(const std::byte* pixel) {
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      if constexpr (kDepth == 1) {
        words_[v] = hn::LoadU(D(), reinterpret_cast<const uint32_t*>(pixel) + v * kLanes);
      } else {
        const VU8 codes = hn::LoadDup128(DU8(), reinterpret_cast<const uint8_t*>(pixel) + v * kLanes);
        words_[v] = hn::Or(hn::ShiftRight<kTapBits>(words_[v]), hn::TableLookupBytesOr0(codes, to_last_tap_));
      }
    }
  }

  HWY_INLINE void store_to(std::byte* staged) const {
    hn::Store(words_[0], D(), reinterpret_cast<uint32_t*>(staged));
    hn::Store(words_[1], D(), reinterpret_cast<uint32_t*>(staged) + kLanes);
  }

 private:
  // Puts byte i in the last tap of lane i, and zeros (0x80) around it.
  const hn::Vec<D> to_last_tap_ =
      hn::Or(hn::ShiftLeft<32 - kTapBits>(hn::Iota(D(), 0)), hn::Set(D(), 0x80808080U & ~(0xFFU << (32 - kTapBits))));
  hn::Vec<D> words_[2] = {hn::Zero(D()), hn::Zero(D())};
};

// kStep is the patch's column step, or 0 for any.
template <int kDepth, int kStep>
void stage_patch(const DepthwisePatch& shared_patch) {
  const DepthwisePatch patch = shared_patch;  // a copy, which stores cannot change
  constexpr int64_t kStagedBytes = 2 * kLanes * kStepBytes;
  const int64_t step = kStep != 0 ? kStep : patch.column_step;
  SlidingWords<kDepth> words;
  std::byte* staged = patch.staged;
  for (int64_t y = patch.top; y < patch.top + patch.rows; ++y) {
    const bool inside = y >= 0 && y < patch.height;
    const auto width = static_cast<uint64_t>(inside ? patch.width : 0);
    const std::byte* row = patch.image + (inside ? y : 0) * patch.width * patch.pixel_bytes;
    int64_t x = patch.left;
    const auto push = [&](int64_t pixels) HWY_ATTR {
#pragma GCC unroll 4
      for (int64_t i = 0; i < pixels; ++i, ++x) {
        words.push(static_cast<uint64_t>(x) < width ? row + x * patch.pixel_bytes : patch.padding);
      }
    };
    const int64_t skipped = std::max<int64_t>(step - kDepth, 0);
    push(kDepth - (step - skipped));
    for (int64_t column = 0; column < patch.columns; ++column, staged += kStagedBytes, x += skipped) {
      push(step - skipped);
      words.store_to(staged);
    }
  }
}

template <int kDepth>
void stage_at_depth(const DepthwisePatch& patch) {
  if (patch.column_step == 1) return stage_patch<kDepth, 1>(patch);
  patch.column_step == 2 ? stage_patch<kDepth, 2>(patch) : stage_patch<kDepth, 0>(patch);
}

}  // namespace

void stage_depthwise(const DepthwisePatch& patch) {
  if (!patch.codes) return stage_at_depth<1>(patch);
  depthwise_depth() == 2 ? stage_at_depth<2>(patch) : stage_at_depth<4>(patch);
}

Range range_with_zero(const float* values, int64_t count) {
  const VF zero = splat(0);
  VF least = zero;
  VF greatest = zero;
  VF poison = zero;  // x * 0 is zero unless x is infinite or NaN
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const VF a = load(values + i);
    const VF b = load(values + i + kLanes);
    least = hn::Min(least, hn::Min(a, b));
    greatest = hn::Max(greatest, hn::Max(a, b));
    poison = hn::Or(poison, (a + b) * zero);
  }
  for (; i < count; i += kLanes) {
    const VF a = hn::IfThenElseZero(hn::FirstN(DF(), static_cast<size_t>(count - i)), load(values + i));
    least = hn::Min(least, a);
    greatest = hn::Max(greatest, a);
    poison = hn::Or(poison, a * zero);
  }
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  if (!hn::AllTrue(DF(), poison == zero)) return {kNaN, kNaN};
  return {hn::GetLane(hn::MinOfLanes(DF(), least)), hn::GetLane(hn::MaxOfLanes(DF(), greatest))};
}

void offset_terms(const OffsetJob& job, float* terms) {
  for (int64_t row = 0; row < job.rows; ++row, terms += 2 * kLanes) {
    VF totals[2] = {splat(0), splat(0)};
    for (int64_t block = 0; block < job.blocks; ++block) {
      const VF sum = splat(job.code_sums[row * job.blocks + block]);
      totals[0] = fused(sum, load(job.offsets + 2 * block * kLanes), totals[0]);
      totals[1] = fused(sum, load(job.offsets + (2 * block + 1) * kLanes), totals[1]);
    }
    store(fused(totals[0], splat(job.scale), load(job.addend)), terms);
    store(fused(totals[1], splat(job.scale), load(job.addend + kLanes)), terms + kLanes);
  }
}

int64_t sum_codes(const uint8_t* codes, int64_t count) {
  const hn::Full128<uint8_t> bytes;
  const hn::Full128<uint64_t> words;
  auto sums = hn::Zero(words);
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) sums += hn::SumsOf8(hn::LoadU(bytes, codes + i));
  sums +=
      hn::SumsOf8(hn::IfThenElseZero(hn::FirstN(bytes, static_cast<size_t>(count - i)), hn::LoadU(bytes, codes + i)));
  return static_cast<int64_t>(hn::GetLane(hn::SumOfLanes(words, sums)));
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void stage_depthwise(const DepthwisePatch& patch) { BITFOLD_DISPATCH(stage_depthwise)(patch); }

Range range_with_zero(const float* values, int64_t count) { return BITFOLD_DISPATCH(range_with_zero)(values, count); }

DynamicGrid DynamicGrid::covering(Range range) {
  const float scale = range.max / 255 - range.min / 255;
  // A NaN scale is kept, so that it reaches the output.
  if (!std::isnormal(scale)) return {std::isnan(scale) ? scale : 1, 0};
  return {scale, std::nearbyint(-range.min / scale)};
}

void offset_terms(const OffsetJob& job, float* terms) { BITFOLD_DISPATCH(offset_terms)(job, terms); }

int64_t sum_codes(const uint8_t* codes, int64_t count) { return BITFOLD_DISPATCH(sum_codes)(codes, count); }

std::byte* thread_scratch(ScratchUse use, int64_t bytes) {
  thread_local std::array<Tensor, static_cast<size_t>(ScratchUse::Sums) + 1> memories;
  Tensor& memory = memories[static_cast<size_t>(use)];
  if (!memory || memory.size() < bytes) memory = Tensor::zeros(DType::U8, {bytes});
  return memory.data<std::byte>();
}

}  // namespace bitfold
#endif
