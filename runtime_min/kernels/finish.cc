#include "runtime_min/kernels/finish.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/finish.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// kPlain leaves out the tests for what few layers have: row scales, a residual, slopes by element.
template <op::ActivationKind kKind, bool kPlain>
HWY_INLINE VF finish_vector(const FinishJob& job, int64_t row, int64_t column) {
  const int64_t element = job.output_offsets[row] + column;
  VF value = load(job.sums + row * 2 * kLanes + column);
  VF shift = load(job.shifts + column);
  if constexpr (!kPlain) {
    if (job.row_scales != nullptr) {
      value = fused(load(job.weight_sums + column), splat(-job.row_zero_points[row]), value);
      value = fused(value, splat(job.row_scales[row]), load(job.bias + column));
    }
    if (job.residual_floats != nullptr || job.residual_codes != nullptr) {
      const VF residual = job.residual_floats != nullptr
                              ? load(job.residual_floats + element)
                              : fused(load_codes(job.residual_codes + element), load(job.residual_scales + column),
                                      load(job.residual_shifts + column));
      if (job.late_residual) {
        shift = fused(residual, load(job.late_factors + column), shift);
      } else {
        value += residual;
      }
    }
  }
  const VF alpha = kKind == op::ActivationKind::PRelu
                       ? load(job.slopes + (!kPlain && job.slopes_by_element ? element : column))
                       : splat(job.activation.alpha);
  return fused(activate<kKind>(value, alpha, splat(job.activation.beta)), load(job.factors + column), shift);
}

template <op::ActivationKind kKind, bool kPlain>
void finish_rows(const FinishJob& shared_job) {
  const FinishJob job = shared_job;  // a copy, which stores to the output cannot change
  for (int64_t upper = 0; upper < job.rows; upper += 2) {
    const int64_t rows[2] = {upper, std::min(upper + 1, job.rows - 1)};
    VF results[2][2];
#pragma GCC unroll 2
    for (int r = 0; r < 2; ++r) {
      results[r][0] = finish_vector<kKind, kPlain>(job, rows[r], 0);
      results[r][1] = job.columns > kLanes ? finish_vector<kKind, kPlain>(job, rows[r], kLanes) : results[r][0];
    }
    const int64_t offsets[2] = {job.output_offsets[rows[0]], job.output_offsets[rows[1]]};
    if (job.codes != nullptr) {
      const VF most = splat(255);
      store_code_rows({hn::Min(most, results[0][0]), hn::Min(most, results[0][1])},
                      {hn::Min(most, results[1][0]), hn::Min(most, results[1][1])}, job.codes + offsets[0],
                      job.codes + offsets[1], job.columns);
    } else {
      store_float_row(results[0], job.floats + offsets[0], job.columns);
      store_float_row(results[1], job.floats + offsets[1], job.columns);
    }
  }
}

}  // namespace

void finish_tiles(const FinishJob& job) {
  const bool plain = job.row_scales == nullptr && job.residual_floats == nullptr && job.residual_codes == nullptr &&
                     !job.slopes_by_element;
  visit_activation(job.activation.kind, [&]<op::ActivationKind kKind>() {
    // These are the activations that often come alone, after short sums.
    constexpr bool kOftenAlone = kKind == op::ActivationKind::LeakyRelu || kKind == op::ActivationKind::HardSwish ||
                                 kKind == op::ActivationKind::PRelu || kKind == op::ActivationKind::Swish;
    plain ? finish_rows<kKind, kOftenAlone>(job) : finish_rows<kKind, false>(job);
  });
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void finish_tiles(const FinishJob& job) { BITFOLD_DISPATCH(finish_tiles)(job); }

}  // namespace bitfold
#endif
