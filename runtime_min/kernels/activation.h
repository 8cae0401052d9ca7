#pragma once

#include <cstdint>

#include "schemas/operators_generated.h"

namespace bitfold {

struct Activation {
  op::ActivationKind kind = op::ActivationKind::None;
  float alpha = 0;
  float beta = 0;
};

// to = activation(from), in place if need be. `slopes` has one entry per element, and is read for PRelu only.
void apply_activation(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count);

}  // namespace bitfold
