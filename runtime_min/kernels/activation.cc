#include "runtime_min/kernels/activation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/activation.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

template <op::ActivationKind kKind>
void activate_all(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count) {
  const VF alpha = splat(activation.alpha);
  const VF beta = splat(activation.beta);
  const auto result_at = [&](int64_t i) HWY_ATTR {
    return activate<kKind>(load(from + i), kKind == op::ActivationKind::PRelu ? load(slopes + i) : alpha, beta);
  };
  int64_t i = 0;
  // Several at once, so that their long chains of multiplications overlap.
  constexpr int kAtOnce = HWY_TARGET == HWY_EMU128 ? 1 : 4;
  for (; i + kAtOnce * kLanes <= count; i += kAtOnce * kLanes) {
    VF results[kAtOnce];
#pragma GCC unroll 4
    for (int v = 0; v < kAtOnce; ++v) results[v] = result_at(i + v * kLanes);
#pragma GCC unroll 4
    for (int v = 0; v < kAtOnce; ++v) store(results[v], to + i + v * kLanes);
  }
  for (; i < count; i += kLanes) store(result_at(i), to + i, count - i);
}

}  // namespace

void activate_span(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count) {
  visit_activation(activation.kind,
                   [&]<op::ActivationKind kKind>() { activate_all<kKind>(activation, slopes, from, to, count); });
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void apply_activation(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count) {
  BITFOLD_DISPATCH(activate_span)(activation, slopes, from, to, count);
}

}  // namespace bitfold
#endif
