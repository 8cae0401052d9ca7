// The calibration samples on their way through a graph, one node at a time.
#pragma once

#include <unordered_map>
#include <vector>

#include "evaluation/samples.h"
#include "graph/topology.h"

namespace bitfold::quantizer {

// Which axis of a tensor a layer sums over.
enum class ChannelAxis : uint8_t { Second, Last };

inline ChannelAxis channel_axis(const op::ConvT& conv) {
  return conv.form == op::ConvForm::Dense ? ChannelAxis::Last : ChannelAxis::Second;
}

// Samples that have been loaded for fitting.
struct Batch {
  std::vector<size_t> indices;
  std::vector<std::vector<Tensor>> inputs;
  // Whether samples are so large that only one may be in a kernel at a time.
  bool large = false;
};

// Loads about `wanted` samples, spread evenly: more (up to `most`) if they are tiny, and fewer if their activations
// would not fit in memory. Fails on NaN.
Batch load_batch(const Graph& graph, const SampleSource& source, size_t wanted, size_t most, uint64_t memory_limit);

// Calls `work` with each position in the batch, on several threads if there is memory for that.
void for_each_sample(const Batch& batch, const std::function<void(size_t)>& work);

class Activations {
 public:
  Activations() = default;
  Activations(const Graph& graph, const Batch& batch);

  size_t samples() const { return tokens_.size(); }
  bool has(ValueId id) const { return tensors_.contains(id); }
  std::vector<ValueId> live_values() const;
  // Each sample's tensor, as the runtime stores it.
  const std::vector<Tensor>& operator[](ValueId id) const { return tensors_.at(id); }

  // Each sample's tensor with its channels innermost and on axis 1, still codes if they were. For the last axis that
  // is a matrix, from which the rows of padding tokens are left out.
  std::vector<Tensor> channel_rows(const Graph& graph, ValueId id, ChannelAxis axis) const;

  void run(const Graph& graph, const Node& node);
  void release(ValueId id) { tensors_.erase(id); }
  // Releases the inputs and outputs of node `index` that no later node reads.
  void release_dead(const Node& node, int index, const Topology& topology);

 private:
  std::unordered_map<ValueId, std::vector<Tensor>> tensors_;
  std::vector<std::vector<bool>> tokens_;  // each sample's attention mask; empty where nothing is padding
  bool large_ = false;
};

}  // namespace bitfold::quantizer
