#include "runtime_min/kernels/staging.h"

#include <algorithm>
#include <array>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/staging.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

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
