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

}  // namespace bitfold
