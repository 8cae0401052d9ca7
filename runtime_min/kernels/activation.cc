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
  for (int64_t i = 0; i < count; i += kLanes) {
    const VF first_parameter = kKind == op::ActivationKind::PRelu ? load(slopes + i) : alpha;
    store(activate<kKind>(load(from + i), first_parameter, beta), to + i, count - i);
  }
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
