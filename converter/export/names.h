#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

// Hands out names that differ from each other.
class UniqueNames {
 public:
  // `wanted` if it is free, and otherwise that with a number after it.
  std::string take(std::string_view wanted);

 private:
  std::unordered_map<std::string, int64_t> last_suffix_;
};

// A name for every value, indexed by ValueId. Inputs and outputs keep theirs, and so do others where they can; the rest
// are named after their node's origin.
std::vector<std::string> name_values(const Graph& graph, UniqueNames& names);

}  // namespace bitfold
