// Optimizes each branch of a conditional as a graph of its own.
#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_set>

#include "graph/topology.h"
#include "passes/passes.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

// Smaller constants are not worth comparing.
constexpr int64_t kLeastSharedElements = 256;

void renumber_block(Block& block, const std::vector<ValueId>& new_ids) {
  const auto renumber = [&](std::vector<ValueId>& ids) {
    for (ValueId& id : ids) id = id == kNoValue ? id : new_ids[id];
  };
  for (Node& node : block.nodes) {
    renumber(node.inputs);
    renumber(node.outputs);
    for (Block& inner : node.blocks) renumber_block(inner, new_ids);
  }
  renumber(block.outputs);
}

// Branches often read the same weights, as a decoder's first and later steps do, and each has rewritten its own copy.
class SharedConstants {
 public:
  explicit SharedConstants(Graph& graph) : graph_(graph) {
    for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
      if (graph[id].packed) packed_.emplace(graph[id].packed.get(), id);
    }
  }

  // The number of an equal constant that the graph has, or else of this value, added.
  ValueId add(Value value) {
    const auto id = static_cast<ValueId>(graph_.values.size());
    const ValueId found = value.packed ? packed_.try_emplace(value.packed.get(), id).first->second : find(value, id);
    if (found == id) graph_.values.push_back(std::move(value));
    return found;
  }

  // A constant that the graph has already.
  void offer(ValueId id) { find(graph_[id], id); }

 private:
  ValueId find(const Value& value, ValueId otherwise) {
    const std::optional<Constant>& constant = value.constant;
    if (!constant || constant->is_missing() || constant->size() < kLeastSharedElements) return otherwise;
    const Tensor tensor = constant->load();
    const std::string_view bytes(tensor.data<char>(), tensor.bytes().size());
    const Key key{tensor.dtype(), tensor.shape(), std::hash<std::string_view>()(bytes)};
    const ValueId id = by_contents_.try_emplace(key, otherwise).first->second;
    const bool equal =
        id == otherwise || std::memcmp(graph_[id].constant->load().data<void>(), bytes.data(), bytes.size()) == 0;
    return equal ? id : otherwise;
  }

  using Key = std::tuple<DType, Shape, size_t>;

  Graph& graph_;
  std::map<const PackedWeights*, ValueId> packed_;
  std::map<Key, ValueId> by_contents_;
};

class BlockOptimizer {
 public:
  BlockOptimizer(Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        constants_(graph),
        inputs_(graph.inputs.begin(), graph.inputs.end()),
        fixed_inputs_(std::ranges::all_of(graph.inputs,
                                          [&](ValueId id) { return graph[id].shape && is_fixed(*graph[id].shape); })) {
    const Topology topology(graph);
    const auto is_plain = [&](int reader) { return graph.nodes[reader].blocks.empty(); };
    for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
      if (std::ranges::any_of(topology.readers(id), is_plain)) constants_.offer(id);
    }
  }

  void optimize_block(Block& block) {
    std::vector<ValueId> new_ids = outer_reads({&block, 1});
    std::erase_if(new_ids, [&](ValueId id) { return graph_[id].is_constant(); });
    Graph part = extract(graph_, block.nodes, new_ids, block.outputs);
    for (size_t i = 0; i < new_ids.size(); ++i) {
      // Rewrites take an input's sizes for certain, and these hints are only evidence.
      std::optional<Shape>& shape = part[part.inputs[i]].shape;
      if (shape && !fixed_inputs_ && !inputs_.contains(new_ids[i])) std::ranges::fill(*shape, kFreeDim);
    }
    try {
      optimize(part, target_);
    } catch (const InputError&) {
      return;  // a branch need not be able to run on inputs that do not take it
    }
    // Pruning has numbered the part's inputs first.
    for (size_t id = new_ids.size(); id < part.values.size(); ++id) {
      new_ids.push_back(constants_.add(std::move(part.values[id])));
    }
    block = {std::move(part.nodes), std::move(part.outputs)};
    renumber_block(block, new_ids);
  }

 private:
  Graph& graph_;
  const Target& target_;
  SharedConstants constants_;
  std::unordered_set<ValueId> inputs_;
  bool fixed_inputs_;
};

}  // namespace

void optimize_blocks(Graph& graph, const Target& target) {
  if (std::ranges::all_of(graph.nodes, [](const Node& node) { return node.blocks.empty(); })) return;
  BlockOptimizer optimizer(graph, target);
  for (Node& node : graph.nodes) {
    if (node.blocks.empty()) continue;
    for (Block& block : node.blocks) optimizer.optimize_block(block);
    node.inputs.resize(1);
    std::ranges::copy(outer_reads(node.blocks), std::back_inserter(node.inputs));
  }
}

}  // namespace bitfold
