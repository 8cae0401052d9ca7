// The stages of a FinishJob, on a tile of values in registers.
#if defined(BITFOLD_KERNELS_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFOLD_KERNELS_FINISH_INL_H
#undef BITFOLD_KERNELS_FINISH_INL_H
#else
#define BITFOLD_KERNELS_FINISH_INL_H
#endif

#include "runtime_min/kernels/finish.h"
#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

// Calls visit(index) with each index as a constant. GCC unrolls loops too late to keep their arrays in registers.
template <int kCount, class Visit>
HWY_INLINE void unrolled(const Visit& visit) {
#if HWY_IS_ASAN || HWY_IS_TSAN
  BITFOLD_EACH(index, kCount) visit(index);
#else
  if constexpr (kCount > 1) unrolled<kCount - 1>(visit);
  visit(kCount - 1);
#endif
}

HWY_INLINE VF as_floats(VF sums) { return sums; }
HWY_INLINE VF as_floats(VI sums) { return hn::ConvertTo(DF(), sums); }

// Each stage is tested for once per tile. Callers are HWY_FLATTEN, or the values would not stay in registers.
template <int kRows, int kVectors>
class Finisher {
  using Kind = op::ActivationKind;
  static constexpr int kCount = kRows * kVectors;

 public:
  // The tile starts at `row` and `column` of the job. `offsets` are those of its own rows.
  // Its values are value_at(row in the tile, vector).
  template <class Values>
  HWY_INLINE Finisher(const FinishJob& job, const int64_t* offsets, int64_t row, int64_t column, const Values& value_at)
      : job_(job), offsets_(offsets), row_(row), column_(column) {
    unrolled<kCount>([&](int i) HWY_ATTR { values_[i] = as_floats(value_at(i / kVectors, i % kVectors)); });
  }

  // Calls visit(vector, its row in the tile, its first column in the job).
  template <class Visit>
  HWY_INLINE void for_each(const Visit& visit) {
    unrolled<kCount>([&](int i) HWY_ATTR { visit(values_[i], i / kVectors, column_ + i % kVectors * kLanes); });
  }

  // For a job that is_quick(), from sums.
  HWY_INLINE void finish() {
    scale();
    if (job_.floats != nullptr || job_.factors != nullptr) {
      before_activation();
      activate_quickly();
      after_activation();
    }
    store_rows();
  }

  HWY_INLINE void scale() { multiply_add(job_.scales, job_.addends); }

  HWY_INLINE void before_activation() {
    if (job_.row_scales != nullptr) {
      update([&](VF value, int r, int64_t column) HWY_ATTR {
        const VF centred = fused(load(job_.weight_sums + column), splat(-job_.row_zero_points[row_ + r]), value);
        return fused(centred, splat(job_.row_scales[row_ + r]), load(job_.bias + column));
      });
    }
    if (job_.residual != nullptr && job_.late_factors == nullptr) add_residual<false>();
  }

  HWY_INLINE void after_activation() {
    if (job_.factors == nullptr) return;
    multiply_add(job_.factors, job_.shifts);
    if (job_.late_factors != nullptr) add_residual<true>();
    if (job_.codes != nullptr) update([](VF value, int, int64_t) HWY_ATTR { return hn::Min(splat(255), value); });
  }

  HWY_INLINE void store_rows() {
    const int64_t columns = job_.columns;
    const bool whole = columns - column_ >= kVectors * kLanes;
    if (uint8_t* const codes = job_.codes) {
      return HWY_LIKELY(whole) ? store_code_rows<true>(codes + column_, 0)
                               : store_code_rows<false>(codes + column_, columns - column_);
    }
    float* const floats = job_.floats;
    if (HWY_LIKELY(whole)) {
      return for_each([&](VF value, int r, int64_t column) HWY_ATTR { store(value, floats + offsets_[r] + column); });
    }
    for_each([&](VF value, int r, int64_t column) HWY_ATTR {
      if (column < columns) store_first(value, DF(), floats + offsets_[r] + column, std::min(columns - column, kLanes));
    });
  }

 private:
  template <class Update>
  HWY_INLINE void update(const Update& update) {
    for_each([&](VF& value, int r, int64_t column) HWY_ATTR { value = update(value, r, column); });
  }

  HWY_INLINE void multiply_add(const float* factors, const float* terms) {
    update([&](VF value, int, int64_t column)
               HWY_ATTR { return fused(value, load(factors + column), load(terms + column)); });
  }

  template <bool kLate>
  HWY_INLINE VF add_term(VF value, VF term, int64_t column) const {
    return kLate ? fused(term, load(job_.late_factors + column), value) : value + term;
  }

  template <bool kLate>
  HWY_INLINE void add_residual() {
    if (job_.residual_scales != nullptr) {
      update([&](VF value, int r, int64_t column) HWY_ATTR {
        const VF codes = load_codes(static_cast<const uint8_t*>(job_.residual) + offsets_[r] + column);
        const VF term = fused(codes, load(job_.residual_scales + column), load(job_.residual_shifts + column));
        return add_term<kLate>(value, term, column);
      });
    } else {
      update([&](VF value, int r, int64_t column) HWY_ATTR {
        return add_term<kLate>(value, load(static_cast<const float*>(job_.residual) + offsets_[r] + column), column);
      });
    }
  }

  template <Kind kKind>
  HWY_INLINE void activate_all() {
    update([&](VF value, int r, int64_t column) HWY_ATTR {
      const VF alpha = kKind == Kind::PRelu ? load(job_.slopes + (job_.slopes_by_element ? offsets_[r] : 0) + column)
                                            : splat(job_.activation.alpha);
      return activate<kKind>(value, alpha, splat(job_.activation.beta));
    });
  }

  HWY_INLINE void activate_quickly() {
    switch (job_.activation.kind) {
      case Kind::Relu: return activate_all<Kind::Relu>();
      case Kind::Clip: return activate_all<Kind::Clip>();
      case Kind::LeakyRelu: return activate_all<Kind::LeakyRelu>();
      case Kind::PRelu: return activate_all<Kind::PRelu>();
      case Kind::Swish: return activate_all<Kind::Swish>();
      case Kind::HardSwish: return activate_all<Kind::HardSwish>();
      default: return;
    }
  }

  // Four vectors pack into one of codes, which is then halved until each part is a row.
  template <bool kWhole>
  HWY_INLINE void store_code_rows(uint8_t* to, int64_t columns) const {
    unrolled<(kCount + 3) / 4>([&](int pack) HWY_ATTR {
      const auto at = [&](int i) HWY_ATTR { return values_[(4 * pack + i) % kCount]; };
      store_part<kWhole, 4 / kVectors>(DU8(), pack_codes(at(0), at(1), at(2), at(3)), 4 * pack / kVectors, to, columns);
    });
  }

  template <bool kWhole, int kPartRows, class D>
  HWY_INLINE void store_part(D d, hn::Vec<D> codes, int r, uint8_t* to, int64_t columns) const {
    if (r >= kRows) return;
    if constexpr (kPartRows > 1) {
      const hn::Half<D> half;
      store_part<kWhole, kPartRows / 2>(half, hn::LowerHalf(half, codes), r, to, columns);
      store_part<kWhole, kPartRows / 2>(half, hn::UpperHalf(half, codes), r + kPartRows / 2, to, columns);
    } else if constexpr (kWhole) {
      hn::StoreU(codes, d, to + offsets_[r]);
    } else {
      store_first(codes, d, to + offsets_[r], columns);
    }
  }

  const FinishJob& job_;
  const int64_t* offsets_;
  int64_t row_;
  int64_t column_;
  VF values_[kCount];
};

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
