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
HWY_INLINE VF evaluate_formula(VF a, VF b, VF c) {
  if constexpr (kKind == Formula::kAdd) return a + b;
  if constexpr (kKind == Formula::kSubtract) return a - b;
  if constexpr (kKind == Formula::kMultiply) return a * b;
  if constexpr (kKind == Formula::kDivide) return a / b;
  if constexpr (kKind == Formula::kMin) return hn::Min(b, a);
  if constexpr (kKind == Formula::kMax) return hn::Max(b, a);
  if constexpr (kKind == Formula::kMultiplyAdd) return fused(a, b, c);
  if constexpr (kKind == Formula::kSqrt) return hn::Sqrt(a);
  return activate<kActivation>(a, b, c);
}

// One row of a formula. An activation's parameters stand in for the arguments that it lacks.
template <Formula::Kind kKind, op::ActivationKind kActivation>
struct FormulaRow {
  ElementRow a, b, c, y;
  VF alpha, beta;

  template <int64_t kCount>
  HWY_INLINE void compute(int64_t column, int64_t count) const {
    constexpr bool kReadsB = kKind < Formula::kSqrt || kActivation == op::ActivationKind::PRelu;
    constexpr bool kReadsC = kKind == Formula::kMultiplyAdd;
    Vectors<kCount> values = a.read<kCount>(column);
    const Vectors<kCount> second = kReadsB ? b.read<kCount>(column) : values;
    const Vectors<kCount> third = kReadsC ? c.read<kCount>(column) : values;
    values.fill([&](int64_t v) HWY_ATTR {
      return evaluate_formula<kKind, kActivation>(values.each[v], kReadsB ? second.each[v] : alpha,
                                                  kReadsC ? third.each[v] : beta);
    });
    y.write(values, column, count);
  }
};

template <Formula::Kind kKind, op::ActivationKind kActivation = op::ActivationKind::None>
HWY_FLATTEN void formula_loop(const Formula& formula, const std::array<Elements, 3>& arguments, const Elements& y,
                              int64_t rows, int64_t columns) {
  // An exponential dwarfs what working in groups would save, and the portable path has nothing to save.
  using Kind = op::ActivationKind;
  constexpr bool kInGroups = HWY_TARGET != HWY_EMU128 && kActivation != Kind::Swish && kActivation < Kind::Sigmoid;
  constexpr int64_t kGroup = 4;
  const VF alpha = splat(formula.activation.alpha);
  const VF beta = splat(formula.activation.beta);
  for (int64_t index = 0; index < rows; ++index) {
    const FormulaRow<kKind, kActivation> row{
        {arguments[0], index}, {arguments[1], index}, {arguments[2], index}, {y, index}, alpha, beta};
    int64_t i = 0;
    if constexpr (kInGroups) {
      for (; i + kGroup * kLanes <= columns; i += kGroup * kLanes) row.template compute<kGroup>(i, kLanes);
    }
    for (; i < columns; i += kLanes) row.template compute<1>(i, columns - i);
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
