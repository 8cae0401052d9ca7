// MNN's numbers for our elementwise operators.
#pragma once

#include <cmath>
#include <map>
#include <optional>

#include "converter/import/builder.h"
#include "schemas/mnn_generated.h"

namespace bitfold::mnn {

template <class From, class To>
To translated(From from, const std::map<From, To>& table, const char* name) {
  const auto found = table.find(from);
  if (found == table.end()) unsupported("{}", name);
  return found->second;
}

inline UnaryKind unary_kind(op::UnaryKind kind) {
  using From = op::UnaryKind;
  using To = UnaryKind;
  static const std::map<From, To> kinds = {{From::Abs, To::Abs},
                                           {From::Neg, To::Neg},
                                           {From::Sign, To::Sign},
                                           {From::Floor, To::Floor},
                                           {From::Ceil, To::Ceil},
                                           {From::Sqrt, To::Sqrt},
                                           {From::Reciprocal, To::Reciprocal},
                                           {From::Exp, To::Exp},
                                           {From::Log, To::Log},
                                           {From::Erf, To::Erf},
                                           {From::Sin, To::Sin},
                                           {From::Cos, To::Cos},
                                           {From::Tan, To::Tan},
                                           {From::Asin, To::Asin},
                                           {From::Acos, To::Acos},
                                           {From::Atan, To::Atan},
                                           {From::Sinh, To::Sinh},
                                           {From::Cosh, To::Cosh},
                                           {From::Asinh, To::Asinh},
                                           {From::Acosh, To::Acosh},
                                           {From::Atanh, To::Atanh}};
  return translated(kind, kinds, op::EnumNameUnaryKind(kind));
}

// Booleans are integers 0 and 1. MNN's Less is wrong on floats with AVX2, so that is Greater with the sides swapped.
inline BinaryKind binary_kind(op::BinaryKind kind) {
  using From = op::BinaryKind;
  using To = BinaryKind;
  static const std::map<From, To> kinds = {
      {From::Add, To::Add},     {From::Sub, To::Sub},      {From::Mul, To::Mul},
      {From::Div, To::Div},     {From::Min, To::Min},      {From::Max, To::Max},
      {From::Pow, To::Pow},

      {From::Equal, To::Equal}, {From::Less, To::Greater}, {From::LessOrEqual, To::LessOrEqual},
      {From::And, To::Mul},     {From::Or, To::Max},       {From::Xor, To::NotEqual}};
  return translated(kind, kinds, op::EnumNameBinaryKind(kind));
}

// Empty unless MNN has the activation, with these parameters, as a unary operator.
inline std::optional<UnaryKind> activation_kind(const op::ActivateT& activate) {
  const bool is_standard_gate = std::abs(activate.alpha * 6 - 1) < 1e-6F && activate.beta == 0.5F;
  if (activate.kind == op::ActivationKind::HardSwish && is_standard_gate) return UnaryKind::HardSwish;
  if (activate.kind == op::ActivationKind::Swish && activate.alpha == 1) return UnaryKind::Swish;
  if (activate.kind == op::ActivationKind::Sigmoid) return UnaryKind::Sigmoid;
  if (activate.kind == op::ActivationKind::Tanh) return UnaryKind::Tanh;
  if (activate.kind == op::ActivationKind::GeluTanh) return UnaryKind::GeluTanh;
  if (activate.kind == op::ActivationKind::Gelu) return UnaryKind::Gelu;
  return std::nullopt;
}

}  // namespace bitfold::mnn
