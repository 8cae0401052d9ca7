#include "runtime_min/kernels/activation.h"

#include "graph/error.h"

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
  using Kind = op::ActivationKind;
  static constexpr decltype(&activate_span) kByKind[] = {
      activate_all<Kind::None>,        activate_all<Kind::Relu>,      activate_all<Kind::Clip>,
      activate_all<Kind::LeakyRelu>,   activate_all<Kind::PRelu>,     activate_all<Kind::Swish>,
      activate_all<Kind::HardSigmoid>, activate_all<Kind::HardSwish>, activate_all<Kind::Sigmoid>,
      activate_all<Kind::Tanh>,        activate_all<Kind::Gelu>,      activate_all<Kind::GeluTanh>};
  static_assert(std::size(kByKind) == static_cast<size_t>(Kind::MAX) + 1);
  const auto kind = static_cast<size_t>(activation.kind);
  if (kind >= std::size(kByKind)) fail("activation number {} is unknown to this version of bitfold", kind);
  kByKind[kind](activation, slopes, from, to, count);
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
