#pragma once

#include <array>
#include <functional>

#include "runtime_min/call.h"

namespace bitfold {

// Each operator's function, found by the type of its attributes.
class Registry {
 public:
  template <class Attributes>
  void add(void (*plan)(const Attributes&, Call&)) {
    plans_[static_cast<size_t>(op::OpUnionTraits<Attributes>::enum_value)] = [plan](Call& call) {
      plan(*call.node().as<Attributes>(), call);
    };
  }

  static void plan(Call& call);

 private:
  std::array<std::function<void(Call&)>, static_cast<size_t>(op::Op::MAX) + 1> plans_;
};

// One per file of this folder.
void add_conv_ops(Registry& registry);
void add_elementwise_ops(Registry& registry);
void add_indexing_ops(Registry& registry);
void add_movement_ops(Registry& registry);
void add_nms_ops(Registry& registry);
void add_normalization_ops(Registry& registry);
void add_pool_ops(Registry& registry);
void add_product_ops(Registry& registry);
void add_recurrent_ops(Registry& registry);
void add_reduce_ops(Registry& registry);
void add_resize_ops(Registry& registry);
void add_shape_ops(Registry& registry);

}  // namespace bitfold
