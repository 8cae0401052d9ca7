#include "runtime_min/ops/registry.h"

namespace bitfold {

void Registry::plan(Call& call) {
  static const Registry registry = [] {
    Registry all;
    add_conv_ops(all);
    add_elementwise_ops(all);
    add_indexing_ops(all);
    add_movement_ops(all);
    add_nms_ops(all);
    add_normalization_ops(all);
    add_pool_ops(all);
    add_product_ops(all);
    add_recurrent_ops(all);
    add_reduce_ops(all);
    add_resize_ops(all);
    add_shape_ops(all);
    return all;
  }();
  const auto& plan = registry.plans_.at(static_cast<size_t>(call.node().op.type));
  require(plan != nullptr, "this build cannot run {}", call.node().type());
  plan(call);
}

}  // namespace bitfold
