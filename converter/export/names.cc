#include "converter/export/names.h"

namespace bitfold {

std::string UniqueNames::take(std::string_view wanted) {
  const auto [entry, added] = last_suffix_.try_emplace(std::string(wanted), 0);
  if (added) return entry->first;
  int64_t& suffix = entry->second;
  std::string name;
  do {
    name = fmt::format("{}_{}", wanted, ++suffix);
  } while (!last_suffix_.try_emplace(name, 0).second);
  return name;
}

std::vector<std::string> name_values(const Graph& graph, UniqueNames& names) {
  std::vector<std::string> result(graph.values.size());
  const auto name = [&](ValueId id, std::string_view wanted) {
    if (id == kNoValue || wanted.empty() || !result[static_cast<size_t>(id)].empty()) return;
    result[static_cast<size_t>(id)] = names.take(wanted);
  };
  for (const ValueId id : graph.inputs) name(id, graph[id].name);
  for (const ValueId id : graph.outputs) name(id, graph[id].name);
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) name(id, graph[id].name);
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) name(id, fmt::format("{}_parameter", node.name()));
    for (const ValueId id : node.outputs) name(id, fmt::format("{}_output", node.name()));
  }
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) name(id, "value");
  return result;
}

}  // namespace bitfold
