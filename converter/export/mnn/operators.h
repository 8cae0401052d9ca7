#pragma once

#include "converter/export/mnn/net.h"

namespace bitfold::mnn {

// Whether `write_node` takes the node as it is. `lower` replaces the others.
bool is_native(const Graph& graph, const Node& node);

// The MNN tensor that stands for each of a graph's values.
class ValueTensors {
 public:
  ValueTensors(NetWriter& net, const Graph& graph) : net_(net), graph_(graph), entries_(graph.values.size()) {}

  // `saturated` says that the tensor already lies within the range of the value's quantization.
  void set(ValueId id, TensorId tensor, bool saturated = false) { entries_[id] = {tensor, saturated}; }
  TensorId real(ValueId id);
  TensorId codes(ValueId id);

 private:
  struct Entry {
    std::optional<TensorId> tensor;
    bool saturated = false;
  };

  TensorId stored(ValueId id);

  NetWriter& net_;
  const Graph& graph_;
  std::vector<Entry> entries_;
};

// Throws UnsupportedError for what MNN lacks, or is known to compute differently.
void write_node(NetWriter& net, ValueTensors& tensors, const Graph& graph, const Node& node);

}  // namespace bitfold::mnn
