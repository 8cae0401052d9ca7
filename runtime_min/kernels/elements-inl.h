// Reading and writing one vector of Elements.
#if defined(BITFOLD_KERNELS_ELEMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFOLD_KERNELS_ELEMENTS_INL_H
#undef BITFOLD_KERNELS_ELEMENTS_INL_H
#else
#define BITFOLD_KERNELS_ELEMENTS_INL_H
#endif

#include "runtime_min/kernels/elements.h"
#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

// One row. The tests of its form go the same way for a whole kernel, so they cost little, and spare a copy of every
// kernel for each combination of forms.
class ElementRow {
 public:
  HWY_INLINE ElementRow(const Elements& elements, int64_t row)
      : data_(static_cast<uint8_t*>(elements.data) + row * elements.row_stride * (elements.is_codes() ? 1 : 4)),
        scales_(elements.scales),
        zero_points_(elements.zero_points),
        mask_(elements.table_mask),
        repeats_(elements.repeats) {}

  HWY_INLINE VF read(int64_t column) const {
    if (scales_ != nullptr) return (load_codes(data_ + column) - zero_points(column)) * scales(column);
    return repeats_ ? splat(*floats()) : load(floats() + column);
  }

  // Writes min(count, kLanes) elements.
  HWY_INLINE void write(VF value, int64_t column, int64_t count) const {
    if (scales_ == nullptr) return store(value, floats() + column, count);
    store_codes(fused(value, scales(column), zero_points(column)), data_ + column, count);
  }

  HWY_INLINE VF scales(int64_t column) const { return load(scales_ + (column & mask_)); }
  HWY_INLINE VF zero_points(int64_t column) const { return load(zero_points_ + (column & mask_)); }

 private:
  HWY_INLINE float* floats() const { return reinterpret_cast<float*>(data_); }

  uint8_t* data_;
  const float* scales_;
  const float* zero_points_;
  int64_t mask_;
  bool repeats_;
};

// The first `count` lanes of `value`, then those of `filler`.
HWY_INLINE VF first_lanes(VF value, int64_t count, VF filler) {
  return HWY_LIKELY(count >= kLanes) ? value
                                     : hn::IfThenElse(hn::FirstN(DF(), static_cast<size_t>(count)), value, filler);
}

HWY_INLINE float sum_of_lanes(VF value) { return hn::GetLane(hn::SumOfLanes(DF(), value)); }

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
