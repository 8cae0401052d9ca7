#include "quantizer/activations.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "runtime_min/session.h"
#include "runtime_min/threads.h"

namespace bitfold::quantizer {
namespace {

// Samples are added past the wanted count while all their activations together have fewer elements than this.
constexpr int64_t kCheapElements = 24'000'000;
// The share of the memory limit that activations may take. The rest is for moments, kernels and fragmentation.
constexpr double kActivationShare = 0.6;
constexpr size_t kLoadedAtOnce = 8;

struct Footprint {
  int64_t peak_bytes = 0;  // of the float and the quantized model together
  int64_t elements = 0;
};

Footprint footprint_of(const Graph& graph, const std::vector<Shape>& input_shapes) {
  const auto types = infer_types(graph, input_shapes);
  const Topology topology(graph);
  std::vector<int64_t> freed_after(graph.nodes.size());
  Footprint result;
  int64_t live = 0;
  const auto add = [&](ValueId id) {
    if (id == kNoValue || !types[static_cast<size_t>(id)] || topology.readers(id).empty()) return;
    const TensorType& type = *types[static_cast<size_t>(id)];
    const int64_t bytes = 2 * element_count(type.shape) * static_cast<int64_t>(size_of(type.dtype));
    result.elements += element_count(type.shape);
    live += bytes;
    freed_after[static_cast<size_t>(topology.readers(id).back())] += bytes;
    result.peak_bytes = std::max(result.peak_bytes, live);
  };
  std::ranges::for_each(graph.inputs, add);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    std::ranges::for_each(graph.nodes[index].outputs, add);
    live -= freed_after[index];
  }
  return result;
}

class Footprints {
 public:
  explicit Footprints(const Graph& graph) : graph_(graph) {}

  Footprint of(const std::vector<Tensor>& inputs) {
    std::vector<Shape> shapes;
    for (const Tensor& input : inputs) shapes.push_back(input.shape());
    const auto found = known_.find(shapes);
    return found != known_.end() ? found->second : known_[shapes] = footprint_of(graph_, shapes);
  }

 private:
  const Graph& graph_;
  std::map<std::vector<Shape>, Footprint> known_;
};

std::vector<Tensor> load_checked(const Graph& graph, const SampleSource& source, size_t index) {
  std::vector<Tensor> inputs = source.load(index);
  require(inputs.size() == graph.inputs.size(), "{} has {} arrays, but the model has {} inputs", source.name(index),
          inputs.size(), graph.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].dtype() != DType::F32) continue;
    int found = 0;
    for (const float value : inputs[i].values<float>()) found |= static_cast<int>(std::isnan(value));
    if (found != 0) fail("{}: input '{}' holds NaN", source.name(index), graph[graph.inputs[i]].name);
  }
  return inputs;
}

// Reorders evenly spread indices so that every prefix is evenly spread too.
std::vector<size_t> interleaved(const std::vector<size_t>& indices) {
  std::vector<size_t> result;
  std::vector<bool> taken(indices.size());
  for (size_t parts = 1; result.size() < indices.size(); parts *= 2) {
    for (const size_t position : spread_evenly(indices.size(), parts)) {
      if (!taken[position]) result.push_back(indices[position]);
      taken[position] = true;
    }
  }
  return result;
}

std::vector<bool> real_tokens(const Graph& graph, const std::vector<Tensor>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::string name = graph[graph.inputs[i]].name;
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    if (name.find("mask") == std::string::npos || inputs[i].rank() != 2) continue;
    // A padding mask may mean the opposite of an attention mask.
    if (name.find("pad") != std::string::npos) continue;
    const std::vector<float> mask = inputs[i].to_floats();
    const auto ones = std::ranges::count(mask, 1.0F);
    const auto zeros = std::ranges::count(mask, 0.0F);
    if (ones > 0 && zeros > 0 && ones + zeros == std::ssize(mask)) return {mask.begin(), mask.end()};
  }
  return {};
}

Tensor without_padding(const Tensor& matrix, const std::vector<bool>& tokens) {
  if (matrix.shape()[0] != std::ssize(tokens)) return matrix;
  Tensor kept(matrix.dtype(), {std::count(tokens.begin(), tokens.end(), true), matrix.shape()[1]});
  const size_t row_bytes = matrix.bytes().size() / tokens.size();
  std::byte* out = kept.bytes().data();
  for (size_t row = 0; row < tokens.size(); ++row) {
    if (tokens[row]) out = std::copy_n(matrix.bytes().data() + row * row_bytes, row_bytes, out);
  }
  return kept;
}

void spread_samples(size_t count, bool large, const std::function<void(size_t)>& work) {
  if (!large)
    return parallel_for(static_cast<int64_t>(count), [&](int64_t sample) { work(static_cast<size_t>(sample)); });
  for (size_t sample = 0; sample < count; ++sample) work(sample);
}

}  // namespace

void for_each_sample(const Batch& batch, const std::function<void(size_t)>& work) {
  spread_samples(batch.inputs.size(), batch.large, work);
}

Batch load_batch(const Graph& graph, const SampleSource& source, size_t wanted, size_t most, uint64_t memory_limit) {
  require(source.size() > 0, "the calibration data has no samples");
  Footprints footprints(graph);
  const size_t middle = source.size() / 2;
  const Footprint typical =
      in_context(source.name(middle), [&] { return footprints.of(load_checked(graph, source, middle)); });
  const auto budget = static_cast<int64_t>(static_cast<double>(memory_limit) * kActivationShare);
  const auto cheap = static_cast<size_t>(kCheapElements / std::max<int64_t>(typical.elements, 1));
  const auto fitting = static_cast<size_t>(std::max<int64_t>(budget / std::max<int64_t>(typical.peak_bytes, 1), 1));
  const std::vector<size_t> candidates =
      interleaved(spread_evenly(source.size(), std::min(std::clamp(cheap, wanted, most), fitting)));

  std::map<size_t, std::vector<Tensor>> chosen;
  int64_t used = 0;
  int64_t largest = 0;
  for (size_t first = 0; first < candidates.size() && (chosen.empty() || used < budget); first += kLoadedAtOnce) {
    std::vector<std::vector<Tensor>> loaded(std::min(kLoadedAtOnce, candidates.size() - first));
    parallel_for(std::ssize(loaded), [&](int64_t i) {
      loaded[static_cast<size_t>(i)] = load_checked(graph, source, candidates[first + static_cast<size_t>(i)]);
    });
    for (size_t i = 0; i < loaded.size(); ++i) {
      const size_t index = candidates[first + i];
      const int64_t bytes = in_context(source.name(index), [&] { return footprints.of(loaded[i]).peak_bytes; });
      if (!chosen.empty() && used + bytes > budget) continue;
      used += bytes;
      largest = std::max(largest, bytes);
      chosen[index] = std::move(loaded[i]);
    }
  }
  Batch batch{.large = largest > budget / 16};
  for (auto& [index, inputs] : chosen) {
    batch.indices.push_back(index);
    batch.inputs.push_back(std::move(inputs));
  }
  return batch;
}

Activations::Activations(const Graph& graph, const Batch& batch) : large_(batch.large) {
  for (const std::vector<Tensor>& inputs : batch.inputs) {
    tokens_.push_back(real_tokens(graph, inputs));
    for (size_t i = 0; i < inputs.size(); ++i) tensors_[graph.inputs[i]].push_back(inputs[i]);
  }
}

std::vector<Tensor> Activations::channel_rows(const Graph& graph, ValueId id, ChannelAxis axis) const {
  std::vector<Tensor> result = (*this)[id];
  const std::optional<Quantization>& quantization = graph[id].quantization;
  parallel_for(std::ssize(result), [&](int64_t sample) {
    Tensor& tensor = result[static_cast<size_t>(sample)];
    const bool matrix = axis == ChannelAxis::Last || tensor.rank() <= 2;
    if (quantization && quantization->per_channel() && tensor.rank() > 0 &&
        resolve_axis(quantization->axis, tensor.rank()) != (matrix ? tensor.rank() - 1 : 1)) {
      tensor = to_real(tensor, graph[id]);
    }
    tensor = to_layout(tensor, matrix ? Layout::Plain : Layout::ChannelsLast);
    if (!matrix) return;
    const int64_t channels = tensor.rank() > 0 ? tensor.shape().back() : 1;
    tensor = tensor.reshaped({channels > 0 ? tensor.size() / channels : 0, channels});
    const std::vector<bool>& tokens = tokens_[static_cast<size_t>(sample)];
    if (!tokens.empty()) tensor = without_padding(tensor, tokens);
  });
  return result;
}

std::vector<ValueId> Activations::live_values() const {
  std::vector<ValueId> ids;
  for (const auto& entry : tensors_) ids.push_back(entry.first);
  std::ranges::sort(ids);
  return ids;
}

void Activations::release_dead(const Node& node, int index, const Topology& topology) {
  for (const std::vector<ValueId>* ids : {&node.inputs, &node.outputs}) {
    for (const ValueId id : *ids) {
      if (has(id) && (topology.readers(id).empty() || topology.readers(id).back() <= index)) release(id);
    }
  }
}

void Activations::run(const Graph& graph, const Node& node) {
  const std::vector<ValueId> input_ids = variable_inputs(graph, node);
  const Session session(isolate(graph, node), Session::Forms::Stored);
  std::vector<std::vector<Tensor>> results(samples());
  spread_samples(samples(), large_, [&](size_t sample) {
    std::vector<Tensor> inputs;
    inputs.reserve(input_ids.size());
    for (const ValueId id : input_ids) inputs.push_back((*this)[id][sample]);
    results[sample] = session.run(inputs);
  });
  size_t position = 0;
  for (const ValueId id : node.outputs) {
    if (id == kNoValue) continue;
    std::vector<Tensor>& tensors = tensors_[id] = {};
    for (std::vector<Tensor>& outputs : results) tensors.push_back(std::move(outputs[position]));
    ++position;
  }
}

}  // namespace bitfold::quantizer
