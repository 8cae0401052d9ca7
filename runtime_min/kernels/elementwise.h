// Elementwise arithmetic that decodes, computes and encodes in one pass.
#pragma once

#include <array>

#include "runtime_min/kernels/activation.h"
#include "runtime_min/kernels/elements.h"

namespace bitfold {

// A function of up to three arguments.
struct Formula {
  enum Kind : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kMin, kMax, kMultiplyAdd, kSqrt, kActivate };

  Kind kind = kActivate;
  Activation activation;  // for kActivate; PRelu's slopes are the second argument
};

// `y` may be one of the arguments.
void apply_formula(const Formula& formula, const std::array<Elements, 3>& arguments, const Elements& y, int64_t rows,
                   int64_t columns);

}  // namespace bitfold
