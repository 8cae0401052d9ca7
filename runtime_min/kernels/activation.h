#pragma once

#include <cstdint>

#include "graph/error.h"
#include "schemas/operators_generated.h"

namespace bitfold {

struct Activation {
  op::ActivationKind kind = op::ActivationKind::None;
  float alpha = 0;
  float beta = 0;
};

// Calls visit.operator()<kind>(), so that a loop is compiled for each kind.
template <int kFrom = 0, class Visitor>
void visit_activation(op::ActivationKind kind, const Visitor& visit) {
  if constexpr (kFrom > static_cast<int>(op::ActivationKind::MAX)) {
    fail("activation number {} is unknown to this version of bitfold", static_cast<int>(kind));
  } else if (static_cast<int>(kind) == kFrom) {
    visit.template operator()<static_cast<op::ActivationKind>(kFrom)>();
  } else {
    visit_activation<kFrom + 1>(kind, visit);
  }
}

// to = activation(from), in place if need be. `slopes` has one entry per element, and is read for PRelu only.
void apply_activation(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count);

}  // namespace bitfold
