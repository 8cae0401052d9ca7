#include "graph/topology.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace bitfold {
namespace {

// Copies values into another graph on first mention.
class Renumbering {
 public:
  Renumbering(const Graph& from, Graph& to) : from_(from), to_(to) {}

  void apply(std::vector<ValueId>& ids) {
    for (ValueId& id : ids) {
      if (id == kNoValue) continue;
      const auto [entry, added] = new_ids_.try_emplace(id, static_cast<ValueId>(to_.values.size()));
      if (added) to_.values.push_back(from_[id]);
      id = entry->second;
    }
  }

  void apply(std::vector<Node>& nodes) {
    for (Node& node : nodes) {
      apply(node.inputs);
      for (Block& block : node.blocks) {
        apply(block.nodes);
        apply(block.outputs);
      }
      apply(node.outputs);
    }
  }

 private:
  const Graph& from_;
  Graph& to_;
  std::unordered_map<ValueId, ValueId> new_ids_;
};

}  // namespace

Topology::Topology(const Graph& graph) : entries_(graph.values.size()) {
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const ValueId id : graph.nodes[index].inputs) {
      if (id != kNoValue) entries_[static_cast<size_t>(id)].readers.push_back(static_cast<int>(index));
    }
    for (const ValueId id : graph.nodes[index].outputs) {
      if (id != kNoValue) entries_[static_cast<size_t>(id)].producer = static_cast<int>(index);
    }
  }
  for (const ValueId id : graph.outputs) entries_[static_cast<size_t>(id)].is_output = true;
}

Graph extract(const Graph& graph, std::span<const Node> nodes, std::span<const ValueId> inputs,
              std::span<const ValueId> outputs) {
  Graph part{.nodes = {nodes.begin(), nodes.end()},
             .inputs = {inputs.begin(), inputs.end()},
             .outputs = {outputs.begin(), outputs.end()}};
  Renumbering renumbering(graph, part);
  renumbering.apply(part.inputs);
  renumbering.apply(part.nodes);
  renumbering.apply(part.outputs);
  return part;
}

Graph isolate(const Graph& graph, const Node& node) {
  std::vector<ValueId> outputs = node.outputs;
  std::erase(outputs, kNoValue);
  return extract(graph, {&node, 1}, variable_inputs(graph, node), outputs);
}

std::vector<ValueId> variable_inputs(const Graph& graph, const Node& node) {
  std::vector<ValueId> inputs;
  std::unordered_set<ValueId> seen;
  for (const ValueId id : node.inputs) {
    if (id != kNoValue && !graph[id].is_constant() && seen.insert(id).second) inputs.push_back(id);
  }
  return inputs;
}

std::vector<ValueId> outer_reads(std::span<const Block> blocks) {
  std::vector<ValueId> reads;
  std::unordered_set<ValueId> seen;
  const auto read = [&](ValueId id) {
    if (id != kNoValue && seen.insert(id).second) reads.push_back(id);
  };
  for (const Block& block : blocks) {
    for (const Node& node : block.nodes) {
      std::ranges::for_each(node.inputs, read);
      seen.insert(node.outputs.begin(), node.outputs.end());
    }
    std::ranges::for_each(block.outputs, read);
  }
  return reads;
}

void prune(Graph& graph) {
  std::unordered_set<ValueId> needed(graph.outputs.begin(), graph.outputs.end());
  // An input cuts off whatever used to compute it.
  const std::unordered_set<ValueId> given(graph.inputs.begin(), graph.inputs.end());
  const auto is_needed = [&](ValueId id) {
    return id != kNoValue && needed.contains(id) && !given.contains(id) && !graph[id].is_constant();
  };
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    std::ranges::replace_if(
        node->outputs, [&](ValueId id) { return given.contains(id); }, kNoValue);
    needed.insert(node->inputs.begin(), node->inputs.end());
    kept.push_back(std::move(*node));
  }
  std::ranges::reverse(kept);
  graph = extract(graph, kept, graph.inputs, graph.outputs);
}

}  // namespace bitfold
