#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace bitfold {

// Collects what a format cannot hold, so that one message lists it all.
class Refusals {
 public:
  // Runs `write`, and says whether it succeeded. An UnsupportedError is kept; other errors gain the node's name.
  bool attempt(const Node& node, const std::function<void()>& write);
  void fail_if_any(std::string_view format) const;

 private:
  std::map<std::string, std::string> first_nodes_;  // by what was refused
};

}  // namespace bitfold
