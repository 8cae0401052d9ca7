// Applies rewrite rules in one walk over a graph.
//
// A rule sees one node and looks only backwards, at the producers of its inputs. It returns true if it has dealt with
// the node, by `replace`, `bypass` or `absorb`. It may also edit the node, or do nothing, and return false. Nodes that
// lose their last reader disappear, and leave their origins to the node that took their place.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "passes/known_shapes.h"

namespace bitfold {

class Rewriter {
 public:
  using Rule = std::function<bool(Rewriter&, Node&)>;

  // Values keep their numbers, so prune the graph when done.
  explicit Rewriter(Graph& rewritten) : graph(rewritten) {}

  Graph& graph;
  KnownShapes shapes;

  // Tries the rules in order on each top-level node, new ones included.
  void sweep(const std::vector<Rule>& rules);

  int readers(ValueId id) const { return entries_[id].readers; }
  bool is_output(ValueId id) const { return entries_[id].is_output; }
  // Null for a value with a quantization, since no rule may look through one.
  Node* producer(ValueId id);
  // Null too if anything else reads the value.
  Node* sole_producer(ValueId id) { return id != kNoValue && readers(id) == 1 ? producer(id) : nullptr; }
  // Null unless the value is a constant whose elements can be loaded. Adding a value invalidates the pointer.
  const Constant* constant(ValueId id) const;
  std::optional<std::vector<int64_t>> ints(ValueId id) const;
  // The value of an F32 constant of one element, if broadcasting it leaves the shape of `other` as it is.
  std::optional<float> scalar(ValueId id, ValueId other) const;

  ValueId add_value(DType dtype, std::vector<Shape> tries);
  ValueId add_constant(const Tensor& tensor) { return add_constant(Constant(tensor), {}); }
  ValueId add_constant(Constant constant, std::span<const ValueId> sources);
  // `sources` are the constants that a lazy one reads when it loads.
  void set_constant(ValueId id, Constant constant, std::span<const ValueId> sources);
  void set_input(Node& node, size_t index, ValueId id);

  // Puts a node in the place of the current one. Several go in the order of the calls; the first gets the origins.
  template <class Attributes>
  bool replace(Attributes attributes, std::vector<ValueId> inputs, std::vector<ValueId> outputs) {
    return replace(Node::of(std::move(attributes), std::move(inputs), std::move(outputs)));
  }
  bool replace(Node node);
  // Makes the readers of `output` read `source`. Where names or rounding forbid that, an Identity joins the two.
  bool bypass(ValueId output, ValueId source);
  bool can_merge(ValueId output, ValueId source);
  // Lets an earlier node, the sole producer of an input, give the current node's output.
  bool absorb(Node& earlier, const Node& current);

 private:
  struct Entry {
    Node* producer = nullptr;
    int readers = 0;  // graph outputs count
    bool is_output = false;
    ValueId merged_into = kNoValue;
  };

  void count_readers();
  void visit(Node node, const std::vector<Rule>& rules);
  void follow_merges(Node& node) const;
  void follow_merges(std::vector<ValueId>& ids) const;
  bool is_read(const Node& node) const;
  void hold(std::span<const ValueId> ids);
  // Gives the origins of the nodes that were left unread, earliest first.
  std::vector<Origin> release(std::vector<ValueId> ids);

  std::vector<Entry> entries_;
  std::vector<int> load_steps_;
  std::deque<Node> done_;      // a removed node has no outputs
  std::vector<Node> pending_;  // last first
  std::vector<Node> replacements_;
  Node* absorber_ = nullptr;
};

}  // namespace bitfold
