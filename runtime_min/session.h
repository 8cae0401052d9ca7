#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// Sees a node's output, as real values in Plain layout. The tensor is its own to keep.
using Observer = std::function<void(ValueId, const Tensor&)>;

struct NodeCost {
  size_t node = 0;  // index in the graph
  double seconds = 0;
  int64_t multiply_adds = 0;
};

// Runs a graph: a whole model, or one node of it (see `isolate` in graph/topology.h).
// Weights are packed once, and a plan is kept for each recent input shape. Several threads may run it at once.
class Session {
 public:
  enum class Forms : uint8_t {
    // Inputs are checked against their declared types; outputs are real values in Plain layout.
    Public,
    // For chaining parts of a graph with no conversion between them. Outputs come as the runtime stores them: in either
    // layout, and as U8 codes where the value has a quantization. Inputs may be in those forms too, of any shape.
    Stored,
  };

  // Fails on a graph that cannot run, such as a Static layer with no input scale.
  explicit Session(Graph graph, Forms forms = Forms::Public);
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  const Graph& graph() const;

  // Inputs and outputs are in the graph's order.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs) const;
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Observer& observer) const;

  // Runs once, timing each node.
  std::vector<NodeCost> profile(const std::vector<Tensor>& inputs) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Each value's type for inputs of the given shapes, indexed by ValueId, without running the graph or reading its
// weights. Empty for a value whose shape depends on data.
std::vector<std::optional<TensorType>> infer_types(const Graph& graph, const std::vector<Shape>& input_shapes);

// A stored tensor as real values in the given layout. `value` supplies its quantization.
Tensor to_real(const Tensor& stored, const Value& value, Layout layout = Layout::Plain);

// The same elements, still codes if they were, in the given layout.
Tensor to_layout(const Tensor& tensor, Layout layout);

}  // namespace bitfold
