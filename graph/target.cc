#include "graph/target.h"

namespace bitfold {

const Target& native_target() {
  static const Target target{
      .name = "bitfold",
      .fused_activations = {std::begin(op::EnumValuesActivationKind()), std::end(op::EnumValuesActivationKind())},
      .fuses_residual = true,
      .fuses_post_affine = true,
      .native_operators = true,
      .per_channel_activations = true,
      .float_layer_outputs = true,
      .float_dense_outputs = true,
      .integer_operators = {op::Op::Pool, op::Op::Activate, op::Op::Binary, op::Op::Concat},
      .prefers_lane_budget = true,
      .asymmetric_static_weights = true,
      .blocked_static_weights = true,
      .hybrid_fallback = true,
      .packed_tables = true,
  };
  return target;
}

}  // namespace bitfold
