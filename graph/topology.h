// Who makes and who reads each value, and parts of a graph as graphs of their own.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

// A snapshot of the top-level nodes, by index. It does not follow later edits.
class Topology {
 public:
  static constexpr int kNoNode = -1;

  explicit Topology(const Graph& graph);

  int producer(ValueId id) const { return entries_[static_cast<size_t>(id)].producer; }
  // In graph order, once for each input that reads the value.
  const std::vector<int>& readers(ValueId id) const { return entries_[static_cast<size_t>(id)].readers; }
  bool is_output(ValueId id) const { return entries_[static_cast<size_t>(id)].is_output; }
  // kNoNode unless exactly one input reads the value, and it is no graph output.
  int only_reader(ValueId id) const { return readers(id).size() == 1 && !is_output(id) ? readers(id)[0] : kNoNode; }

 private:
  struct Entry {
    int producer = kNoNode;
    std::vector<int> readers;
    bool is_output = false;
  };
  std::vector<Entry> entries_;
};

// The given nodes as a graph with values of its own, numbered afresh. Takes time in proportion to the part.
Graph extract(const Graph& graph, std::span<const Node> nodes, std::span<const ValueId> inputs,
              std::span<const ValueId> outputs);

// One node as a graph. Its inputs are `variable_inputs`, its outputs the node's.
Graph isolate(const Graph& graph, const Node& node);

// The distinct inputs of a node that are present and not constant, in order.
std::vector<ValueId> variable_inputs(const Graph& graph, const Node& node);

// The distinct values, constants included, that blocks read from the graph around them.
std::vector<ValueId> outer_reads(std::span<const Block> blocks);

// Drops the nodes and values that no output needs. Values are numbered afresh; graph inputs all stay.
void prune(Graph& graph);

}  // namespace bitfold
