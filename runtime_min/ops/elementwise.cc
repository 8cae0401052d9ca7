// Operators whose every output element comes from the inputs' elements at the same position.
#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime_min/ops/coded.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/walk.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

Shape broadcast_inputs(const Call& call, size_t count) {
  Shape shape = call.shape(0);
  for (size_t i = 1; i < count; ++i) shape = broadcast(shape, call.shape(i));
  return shape;
}

// Neighbouring convolutions want ChannelsLast, so one input of the result's size that has it decides.
Layout result_layout(const Call& call, size_t count, const Shape& shape) {
  for (size_t i = 0; i < count; ++i) {
    if (call.layout(i) == Layout::ChannelsLast && call.shape(i) == shape) return Layout::ChannelsLast;
  }
  return Layout::Plain;
}

// The output is a formula of the node's first `count` inputs.
void plan_formula(Call& call, const Formula& formula, size_t count) {
  const Shape shape = broadcast_inputs(call, count);
  const Layout layout = result_layout(call, count, shape);
  std::vector<Operand> arguments;
  for (size_t i = 0; i < count; ++i) {
    arguments.push_back(call.shape(i) == shape ? coded_input(call, i, layout)
                                               : call.input(i, DType::F32, call.layout(i)));
  }
  formula_step(call, formula, arguments, coded_output(call, 0, shape, layout));
}

template <class T>
void map_elements(Call& call, const Operand& x, const Operand& y, T (*function)(T)) {
  call.step([=, count = x.size()] {
    parallel_ranges(count, 4, [&](int64_t first, int64_t last) {
      std::transform(x.data<T>() + first, x.data<T>() + last, y.data<T>() + first, function);
    });
  });
}

void plan_activate(const op::ActivateT& attributes, Call& call) {
  require_known(attributes.kind);
  if (attributes.kind == op::ActivationKind::Relu && call.dtype(0) != DType::F32) {
    const Operand x = wide_input(call, 0);
    return compute_as(call, DType::I64, call.output(0, call.dtype(0), x.shape), [&](const Operand& y) {
      map_elements<int64_t>(call, x, y, [](int64_t value) { return std::max<int64_t>(value, 0); });
    });
  }
  plan_formula(call, {Formula::kActivate, {attributes.kind, attributes.alpha, attributes.beta}},
               attributes.kind == op::ActivationKind::PRelu ? 2 : 1);
}

// Comparisons and logic give 0 or 1 in the operands' type, which then becomes Bool.
template <class T>
auto unary_function(op::UnaryKind kind) -> T (*)(T) {
  using Kind = op::UnaryKind;
  switch (kind) {
    case Kind::Abs: return [](T x) { return x <= 0 ? wrapping_subtract(T{0}, x) : x; };
    case Kind::Neg: return [](T x) { return wrapping_multiply(x, T{-1}); };
    case Kind::Sign: return [](T x) { return x > 0 ? T{1} : (x < 0 ? T{-1} : x); };
    case Kind::Not: return [](T x) { return static_cast<T>(x == 0); };
    case Kind::IsNan: return [](T x) { return static_cast<T>(std::isnan(x)); };
    default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    if (kind == Kind::Floor || kind == Kind::Ceil || kind == Kind::Round) return [](T x) { return x; };
  } else {
    switch (kind) {
      case Kind::Floor: return floorf;
      case Kind::Ceil: return ceilf;
      case Kind::Round: return nearbyintf;
      case Kind::Reciprocal: return [](float x) { return 1 / x; };
      case Kind::Exp: return expf;
      case Kind::Log: return logf;
      case Kind::Erf: return erff;
      case Kind::Softplus: return [](float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); };
      case Kind::Sin: return sinf;
      case Kind::Cos: return cosf;
      case Kind::Tan: return tanf;
      case Kind::Asin: return asinf;
      case Kind::Acos: return acosf;
      case Kind::Atan: return atanf;
      case Kind::Sinh: return sinhf;
      case Kind::Cosh: return coshf;
      case Kind::Asinh: return asinhf;
      case Kind::Acosh: return acoshf;
      case Kind::Atanh: return atanhf;
      default: break;
    }
  }
  fail("{} is not defined for integers; it takes float32", op::EnumNameUnaryKind(kind));
}

void plan_unary(const op::UnaryT& attributes, Call& call) {
  require_known(attributes.kind);
  if (attributes.kind == op::UnaryKind::Sqrt) return plan_formula(call, {Formula::kSqrt}, 1);
  const Operand x = wide_input(call, 0, call.layout(0));
  const bool is_test = attributes.kind == op::UnaryKind::Not || attributes.kind == op::UnaryKind::IsNan;
  compute_as(
      call, x.dtype, call.output(0, is_test ? DType::Bool : call.dtype(0), x.shape, x.layout), [&](const Operand& y) {
        visit_wide_type(x.dtype, [&]<class T>(T) { map_elements(call, x, y, unary_function<T>(attributes.kind)); });
      });
}

template <class T>
T quotient_of(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    require(b != 0, "an integer is divided by zero");
    if (b == -1) return wrapping_subtract(T{0}, a);
  }
  return a / b;
}

template <class T>
T remainder_of(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return wrapping_subtract(a, wrapping_multiply(quotient_of(a, b), b));
  } else {
    return std::fmod(a, b);
  }
}

template <class T>
T modulus_of(T a, T b) {
  const T rest = remainder_of(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T power_of(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (; exponent != 0; exponent /= 2, base = wrapping_multiply(base, base)) {
      if (exponent % 2 != 0) result = wrapping_multiply(result, base);
    }
    return result;
  } else {
    if (exponent == 2) return base * base;
    return exponent == 3 ? base * base * base : std::pow(base, exponent);
  }
}

template <class T>
auto binary_function(op::BinaryKind kind) -> T (*)(T, T) {
  using Kind = op::BinaryKind;
  switch (kind) {
    case Kind::Add: return wrapping_add<T>;
    case Kind::Sub: return wrapping_subtract<T>;
    case Kind::Mul: return wrapping_multiply<T>;
    case Kind::Div: return quotient_of<T>;
    case Kind::Min: return [](T a, T b) { return std::min(a, b); };
    case Kind::Max: return [](T a, T b) { return std::max(a, b); };
    case Kind::Pow: return power_of<T>;
    case Kind::Mod: return modulus_of<T>;
    case Kind::Fmod: return remainder_of<T>;
    case Kind::Equal: return [](T a, T b) { return static_cast<T>(a == b); };
    case Kind::Less: return [](T a, T b) { return static_cast<T>(a < b); };
    case Kind::LessOrEqual: return [](T a, T b) { return static_cast<T>(a <= b); };
    case Kind::And: return [](T a, T b) { return static_cast<T>(a != 0 && b != 0); };
    case Kind::Or: return [](T a, T b) { return static_cast<T>(a != 0 || b != 0); };
    case Kind::Xor: return [](T a, T b) { return static_cast<T>((a != 0) != (b != 0)); };
  }
  fail("operation {} is unknown", static_cast<int>(kind));
}

std::optional<Formula::Kind> formula_for(op::BinaryKind kind) {
  switch (kind) {
    case op::BinaryKind::Add: return Formula::kAdd;
    case op::BinaryKind::Sub: return Formula::kSubtract;
    case op::BinaryKind::Mul: return Formula::kMultiply;
    case op::BinaryKind::Div: return Formula::kDivide;
    case op::BinaryKind::Min: return Formula::kMin;
    case op::BinaryKind::Max: return Formula::kMax;
    default: return std::nullopt;
  }
}

template <class T>
void map_pairs(Call& call, const Operand& a, const Operand& b, const Operand& y, T (*function)(T, T)) {
  const Walk walk(y.shape, y.layout,
                  {broadcast_strides(a, y.shape), broadcast_strides(b, y.shape), logical_strides(y)});
  call.step([=] {
    const T* left = a.data<T>();
    const T* right = b.data<T>();
    T* result = y.data<T>();
    walk.for_each_element([=](const Walk::Offsets& at) { result[at[2]] = function(left[at[0]], right[at[1]]); });
  });
}

void plan_binary(const op::BinaryT& attributes, Call& call) {
  if (attributes.kind != op::BinaryKind::Pow) require_same_dtype(call, 0, 1);
  const bool floats = call.dtype(0) == DType::F32 || call.dtype(1) == DType::F32;
  if (const auto kind = formula_for(attributes.kind); kind && floats) return plan_formula(call, {*kind}, 2);

  const DType computed = floats ? DType::F32 : DType::I64;
  const Operand a = converted(call, call.input(0, call.layout(0)), computed);
  const Operand b = converted(call, call.input(1, call.layout(1)), computed);
  const Shape shape = broadcast(a.shape, b.shape);
  const bool is_test = attributes.kind >= op::BinaryKind::Equal && attributes.kind <= op::BinaryKind::Xor;
  const Operand result = call.output(0, is_test ? DType::Bool : call.dtype(0), shape, result_layout(call, 2, shape));
  compute_as(call, computed, result, [&](const Operand& y) {
    visit_wide_type(computed, [&]<class T>(T) { map_pairs(call, a, b, y, binary_function<T>(attributes.kind)); });
  });
}

void plan_where(const op::WhereT& /*attributes*/, Call& call) {
  require_same_dtype(call, 1, 2);
  const Shape shape = broadcast_inputs(call, 3);
  const Operand condition = converted(call, call.input(0, call.layout(0)), DType::Bool);
  const Operand a = call.input(1, call.layout(1));
  const Operand b = call.input(2, call.layout(2));
  const Operand y = call.output(0, a.dtype, shape, result_layout(call, 3, shape));
  const Walk walk(shape, y.layout,
                  {broadcast_strides(condition, shape), broadcast_strides(a, shape), broadcast_strides(b, shape),
                   logical_strides(y)});
  visit_element_size(size_of(y.dtype), [&]<class T>(T) {
    call.step([=] {
      const auto* flags = condition.data<uint8_t>();
      const T* chosen = a.data<T>();
      const T* otherwise = b.data<T>();
      T* result = y.data<T>();
      walk.for_each_element(
          [=](const Walk::Offsets& at) { result[at[3]] = flags[at[0]] != 0 ? chosen[at[1]] : otherwise[at[2]]; });
    });
  });
}

void plan_cast(const op::CastT& attributes, Call& call) {
  require_known(attributes.to);
  // The other float types only store constants.
  const bool is_float = attributes.to == DType::F16 || attributes.to == DType::BF16 || attributes.to == DType::F64;
  const DType to = is_float ? DType::F32 : attributes.to;
  Operand x = call.input(0, call.layout(0));
  if (attributes.to != DType::F64 && is_float) x = converted(call, x, attributes.to);
  if (x.dtype == to) return call.alias(0, x);
  cast_step(call, x, call.output(0, to, x.shape, x.layout));
}

}  // namespace

void add_elementwise_ops(Registry& registry) {
  registry.add(plan_activate);
  registry.add(plan_unary);
  registry.add(plan_binary);
  registry.add(plan_where);
  registry.add(plan_cast);
}

}  // namespace bitfold
