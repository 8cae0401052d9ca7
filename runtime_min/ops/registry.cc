#include "runtime_min/ops/registry.h"

namespace bitfold {

void Registry::plan(Call& call) {
  static const Registry registry = [] {
    Registry all;
    return all;
  }();
  const auto& plan = registry.plans_.at(static_cast<size_t>(call.node().op.type));
  require(plan != nullptr, "this build cannot run {}", call.node().type());
  plan(call);
}

}  // namespace bitfold
