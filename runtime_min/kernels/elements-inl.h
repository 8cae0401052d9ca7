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

// Consecutive vectors of a row.
template <int64_t kCount>
struct Vectors {
  VF each[kCount];

  // Written out, because GCC gives an implicit constructor no target attribute, and NEON's vectors need it.
  HWY_INLINE Vectors() {}
  HWY_INLINE explicit Vectors(VF first) { each[0] = first; }

  // Sets each vector to make(its number).
  template <class Make>
  HWY_INLINE void fill(const Make& make) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kCount; ++v) each[v] = make(v);
  }
};

// Rounds and saturates like store_codes, which it outruns where four vectors pack into one.
template <int64_t kCount>
HWY_INLINE void store_code_vectors(const Vectors<kCount>& values, uint8_t* to, int64_t count) {
  if constexpr (kCount == 4) {
    const auto bounded = [&](int v) HWY_ATTR { return hn::Min(splat(255), values.each[v]); };
    return hn::StoreU(pack_codes(bounded(0), bounded(1), bounded(2), bounded(3)), DU8(), to);
  }
#pragma GCC unroll 4
  for (int64_t v = 0; v < kCount; ++v) store_codes(values.each[v], to + v * kLanes, count);
}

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

  template <int64_t kCount>
  HWY_INLINE Vectors<kCount> read(int64_t column) const {
    Vectors<kCount> values;
    if (scales_ != nullptr) {
      values.fill([&](int64_t v) HWY_ATTR {
        return (load_codes(data_ + column + v * kLanes) - zero_points(column, v)) * scales(column, v);
      });
    } else if (repeats_) {
      values.fill([&](int64_t) HWY_ATTR { return splat(*floats()); });
    } else {
      values.fill([&](int64_t v) HWY_ATTR { return load(floats() + column + v * kLanes); });
    }
    return values;
  }

  // Of a single vector, writes min(count, kLanes) elements. Several are written whole.
  template <int64_t kCount>
  HWY_INLINE void write(Vectors<kCount> values, int64_t column, int64_t count) const {
    if (kCount > 1) count = kLanes;
    if (scales_ != nullptr) {
      values.fill([&](int64_t v) HWY_ATTR { return fused(values.each[v], scales(column, v), zero_points(column, v)); });
      return store_code_vectors(values, data_ + column, count);
    }
#pragma GCC unroll 4
    for (int64_t v = 0; v < kCount; ++v) store(values.each[v], floats() + column + v * kLanes, count);
  }
  HWY_INLINE void write(VF value, int64_t column, int64_t count) const { write(Vectors<1>(value), column, count); }

  HWY_INLINE VF scales(int64_t column, int64_t v = 0) const { return load(scales_ + (column & mask_) + v * kLanes); }
  HWY_INLINE VF zero_points(int64_t column, int64_t v = 0) const {
    return load(zero_points_ + (column & mask_) + v * kLanes);
  }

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
