#include "runtime_min/kernels/elementwise.h"

#include <iterator>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/elementwise.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

template <Formula::Kind kKind, op::ActivationKind kActivation>
HWY_INLINE VF evaluate_formula(const ElementRow& a, const ElementRow& b, const ElementRow& c, int64_t i, VF alpha,
                               VF beta) {
  const VF x = a.read(i);
  if constexpr (kKind == Formula::kAdd) return x + b.read(i);
  if constexpr (kKind == Formula::kSubtract) return x - b.read(i);
  if constexpr (kKind == Formula::kMultiply) return x * b.read(i);
  if constexpr (kKind == Formula::kDivide) return x / b.read(i);
  if constexpr (kKind == Formula::kMin) return hn::Min(b.read(i), x);
  if constexpr (kKind == Formula::kMax) return hn::Max(b.read(i), x);
  if constexpr (kKind == Formula::kMultiplyAdd) return fused(x, b.read(i), c.read(i));
  if constexpr (kKind == Formula::kSqrt) return hn::Sqrt(x);
  return activate<kActivation>(x, kActivation == op::ActivationKind::PRelu ? b.read(i) : alpha, beta);
}

template <Formula::Kind kKind, op::ActivationKind kActivation = op::ActivationKind::None>
void formula_loop(const Formula& formula, const std::array<Elements, 3>& arguments, const Elements& y, int64_t rows,
                  int64_t columns) {
  const VF alpha = splat(formula.activation.alpha);
  const VF beta = splat(formula.activation.beta);
  for (int64_t row = 0; row < rows; ++row) {
    const ElementRow a(arguments[0], row);
    const ElementRow b(arguments[1], row);
    const ElementRow c(arguments[2], row);
    const ElementRow result(y, row);
    for (int64_t i = 0; i < columns; i += kLanes) {
      result.write(evaluate_formula<kKind, kActivation>(a, b, c, i, alpha, beta), i, columns - i);
    }
  }
}

template <op::ActivationKind kKind>
constexpr auto kActivationLoop = formula_loop<Formula::kActivate, kKind>;

}  // namespace

void apply_formula(const Formula& formula, const std::array<Elements, 3>& arguments, const Elements& y, int64_t rows,
                   int64_t columns) {
  using Kind = op::ActivationKind;
  static constexpr decltype(&apply_formula) kByActivation[] = {
      kActivationLoop<Kind::None>,        kActivationLoop<Kind::Relu>,      kActivationLoop<Kind::Clip>,
      kActivationLoop<Kind::LeakyRelu>,   kActivationLoop<Kind::PRelu>,     kActivationLoop<Kind::Swish>,
      kActivationLoop<Kind::HardSigmoid>, kActivationLoop<Kind::HardSwish>, kActivationLoop<Kind::Sigmoid>,
      kActivationLoop<Kind::Tanh>,        kActivationLoop<Kind::Gelu>,      kActivationLoop<Kind::GeluTanh>};
  static constexpr decltype(&apply_formula) kByKind[] = {
      formula_loop<Formula::kAdd>,         formula_loop<Formula::kSubtract>, formula_loop<Formula::kMultiply>,
      formula_loop<Formula::kDivide>,      formula_loop<Formula::kMin>,      formula_loop<Formula::kMax>,
      formula_loop<Formula::kMultiplyAdd>, formula_loop<Formula::kSqrt>};
  static_assert(std::size(kByActivation) == static_cast<size_t>(Kind::MAX) + 1 &&
                std::size(kByKind) == Formula::kActivate);
  const auto loop = formula.kind == Formula::kActivate ? kByActivation[static_cast<size_t>(formula.activation.kind)]
                                                       : kByKind[formula.kind];
  loop(formula, arguments, y, rows, columns);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void apply_formula(const Formula& formula, const std::array<Elements, 3>& arguments, const Elements& y, int64_t rows,
                   int64_t columns) {
  BITFOLD_DISPATCH(apply_formula)(formula, arguments, y, rows, columns);
}

}  // namespace bitfold
#endif
