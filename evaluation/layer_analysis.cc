#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>

#include "converter/json_file.h"
#include "evaluation/compare.h"
#include "evaluation/layers.h"
#include "graph/topology.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

constexpr size_t kAnalyzedSamples = 6;
constexpr size_t kLongestStretch = 64;
// So many of the layers with the largest own error are each run through to the outputs.
constexpr size_t kSuspects = 12;
constexpr size_t kWorstLayers = 5;
constexpr size_t kHistogramBins = 48;
// Above this, a difference is the float arithmetic's.
constexpr double kHarmlessSqnr = 80;

// Values that the user did not name are known by the layer that made them.
std::unordered_map<std::string, ValueId> identify_values(const Graph& graph) {
  std::unordered_map<std::string, ValueId> known;
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId id = node.outputs[i];
      if (id == kNoValue || (graph[id].name.empty() && node.origins.empty())) continue;
      const std::string key =
          graph[id].name.empty() ? fmt::format("{}\n{}\n{}", node.origins.back().name, node.type(), i) : graph[id].name;
      if (!known.emplace(key, id).second) known[key] = kNoValue;
    }
  }
  return known;
}

// Part of a graph that makes one value from others that both models have.
struct Stretch {
  Graph graph;
  std::vector<ValueId> sources;  // the reference's values that feed it
};

// One of the two models.
struct AnalyzedModel {
  explicit AnalyzedModel(const Graph& model)
      : graph(model), topology(model), in_reference(model.values.size(), kNoValue) {}

  ValueId& partner(ValueId id) { return in_reference[static_cast<size_t>(id)]; }
  ValueId partner(ValueId id) const { return in_reference[static_cast<size_t>(id)]; }

  // The nodes in order, and the paired values that they read. No nodes if the stretch is too long.
  std::pair<std::set<int>, std::set<ValueId>> trace(ValueId output) const {
    std::set<int> nodes{topology.producer(output)};
    std::set<ValueId> inputs;
    for (std::vector<int> pending{*nodes.begin()}; !pending.empty();) {
      const Node& node = graph.nodes[static_cast<size_t>(pending.back())];
      pending.pop_back();
      for (const ValueId id : variable_inputs(graph, node)) {
        if (partner(id) != kNoValue) {
          inputs.insert(id);
        } else if (topology.producer(id) == Topology::kNoNode || nodes.size() > kLongestStretch) {
          return {};
        } else if (nodes.insert(topology.producer(id)).second) {
          pending.push_back(topology.producer(id));
        }
      }
    }
    return {nodes, inputs};
  }

  std::optional<Stretch> stretch_to(ValueId output) const {
    const auto [indices, inputs] = trace(output);
    if (indices.empty()) return std::nullopt;
    std::vector<Node> nodes;
    for (const int index : indices) nodes.push_back(graph.nodes[static_cast<size_t>(index)]);
    Stretch stretch{extract(graph, nodes, std::vector(inputs.begin(), inputs.end()), {&output, 1})};
    for (const ValueId id : inputs) stretch.sources.push_back(partner(id));
    return stretch;
  }

  const Graph& graph;
  Topology topology;
  std::vector<ValueId> in_reference;
};

// The float model's values on one sample, and the candidate's.
struct RecordedSample {
  std::vector<Tensor> values;            // by the reference's ids, where they are paired
  std::vector<Tensor> candidate_values;  // by the same ids
  std::vector<Tensor> outputs;
};

class StretchRunner {
 public:
  StretchRunner(Stretch stretch, const RecordedSample& example)
      : sources_(std::move(stretch.sources)), session_(untyped(std::move(stretch.graph), example)) {}

  std::vector<Tensor> run(const std::vector<Tensor>& values) const {
    std::vector<Tensor> inputs;
    for (const ValueId id : sources_) {
      inputs.push_back(values[static_cast<size_t>(id)]);
      require(static_cast<bool>(inputs.back()), "a layer's input was not recorded");
    }
    return session_.run(inputs);
  }

 private:
  // What a computed value declares is only a hint.
  Graph untyped(Graph graph, const RecordedSample& example) const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Tensor& tensor = example.values[static_cast<size_t>(sources_[i])];
      Value& input = graph[graph.inputs[i]];
      input.dtype = tensor.dtype();
      input.shape.reset();
      input.dim_names.clear();
    }
    return graph;
  }

  std::vector<ValueId> sources_;
  Session session_;
};

struct MeasuredLayer {
  const Node* node = nullptr;
  ValueId output = kNoValue;  // in the candidate
  LayerReport report;
  ErrorSums accumulated;
  double harmful_share = 1;        // of its squared error on the float model's input
  bool collapses = false;          // its own output
  bool collapses_outputs = false;  // the model's
};

Histogram histogram_of(const std::vector<Tensor>& tensors) {
  Moments moments;
  for (const Tensor& tensor : tensors) {
    for (const float value : tensor.values<float>()) {
      if (std::isfinite(value)) moments.add(value);
    }
  }
  if (!(moments.min < moments.max)) return {};
  Histogram histogram{{moments.min, moments.max}, std::vector<int64_t>(kHistogramBins)};
  const double scale = kHistogramBins / (double{moments.max} - moments.min);
  for (const Tensor& tensor : tensors) {
    for (const float value : tensor.values<float>()) {
      if (std::isfinite(value))
        ++histogram.counts[std::min(static_cast<size_t>((double{value} - moments.min) * scale), kHistogramBins - 1)];
    }
  }
  return histogram;
}

Tensor with_share_of_error(const Tensor& expected, const Tensor& actual, double share) {
  if (share == 1) return actual;
  const Tensor blend = expected.clone();
  const auto scale = static_cast<float>(std::sqrt(share));
  for (int64_t i = 0; i < blend.size(); ++i)
    blend.data<float>()[i] += scale * (actual.data<float>()[i] - blend.data<float>()[i]);
  return blend;
}

std::string suggest_fix(const LayerReport& layer, std::string_view name) {
  // The layer after would round the tensor for itself.
  if (layer.weights == 0 && !layer.rounded_for.empty()) {
    return fmt::format(R"({{"name": {}, "mode": "weight-only"}})", json_quote(layer.rounded_for[0]));
  }
  const bool weights_hurt = layer.weight_sqnr && layer.activation_sqnr && *layer.weight_sqnr < *layer.activation_sqnr;
  return fmt::format(R"({{"name": {}, {}}})", json_quote(name),
                     weights_hurt && layer.bits < 8 ? R"("bits": 8)" : R"("mode": "float")");
}

class LayerAnalysis {
 public:
  LayerAnalysis(const Graph& reference, const Graph& candidate)
      : pairing_(reference, candidate), reference_(reference), candidate_(candidate) {
    const auto pair = [&](ValueId expected, ValueId actual) {
      reference_.partner(expected) = candidate_.partner(actual) = expected;
    };
    for (size_t i = 0; i < reference.inputs.size(); ++i)
      pair(reference.inputs[i], candidate.inputs[pairing_.candidate_input(i)]);
    const auto known = identify_values(reference);
    for (const auto& [key, id] : identify_values(candidate)) {
      const auto found = known.find(key);
      if (id != kNoValue && found != known.end() && found->second != kNoValue) pair(found->second, id);
    }
    for (const Node& node : candidate.nodes) {
      layers_.push_back({&node, node.outputs.empty() ? kNoValue : node.outputs[0], describe_layer(candidate, node)});
    }
  }

  // Returns the bytes that it keeps.
  uint64_t record(const Session& reference, const Session& candidate, const std::vector<Tensor>& inputs) {
    RecordedSample& sample = samples_.emplace_back();
    sample.values.resize(reference_.graph.values.size());
    uint64_t bytes = 0;
    const Observer keep = [&](ValueId id, const Tensor& tensor) {
      if (reference_.partner(id) == kNoValue) return;
      sample.values[static_cast<size_t>(id)] = tensor;
      bytes += tensor.bytes().size();
    };
    for (size_t i = 0; i < inputs.size(); ++i) keep(reference_.graph.inputs[i], inputs[i]);
    sample.candidate_values = sample.values;
    sample.outputs = reference.run(inputs, keep);
    candidate.run(pairing_.candidate_inputs(inputs), [&](ValueId id, const Tensor& actual) {
      const int producer = candidate_.topology.producer(id);
      if (producer == Topology::kNoNode || candidate_.partner(id) == kNoValue) return;
      sample.candidate_values[static_cast<size_t>(candidate_.partner(id))] = actual;
      MeasuredLayer& layer = layers_[static_cast<size_t>(producer)];
      const Tensor& expected = sample.values[static_cast<size_t>(candidate_.partner(id))];
      if (layer.output != id || !expected || expected.dtype() != DType::F32 || actual.dtype() != DType::F32 ||
          expected.shape() != actual.shape())
        return;
      for (int64_t i = 0; i < actual.size(); ++i)
        layer.accumulated.add(expected.data<float>()[i], actual.data<float>()[i]);
    });
    return 2 * bytes;
  }

  void finish(CandidateReport& report) {
    parallel_for(std::ssize(layers_), [&](int64_t i) {
      where_possible(&LayerAnalysis::measure_own_error, layers_[static_cast<size_t>(i)]);
    });
    std::erase_if(layers_, [](const MeasuredLayer& layer) {
      const LayerReport& row = layer.report;
      return row.weights == 0 && row.note.empty() && row.own_sqnr.value_or(kSqnrLimit) > kHarmlessSqnr;
    });
    std::vector<MeasuredLayer*> suspects;
    for (MeasuredLayer& layer : layers_) {
      if (layer.report.own_sqnr.value_or(kSqnrLimit) < kHarmlessSqnr) suspects.push_back(&layer);
    }
    keep_least(suspects, kSuspects,
               [](const MeasuredLayer* layer) { return std::pair(!layer->collapses, *layer->report.own_sqnr); });
    parallel_for(std::ssize(suspects),
                 [&](int64_t i) { where_possible(&LayerAnalysis::measure_effect, *suspects[static_cast<size_t>(i)]); });
    std::erase_if(suspects, [](const MeasuredLayer* layer) { return layer->report.output_sqnr == kSqnrLimit; });
    keep_least(suspects, kWorstLayers, [](const MeasuredLayer* layer) {
      return std::pair(!layer->collapses_outputs, layer->report.output_sqnr.value_or(kSqnrLimit));
    });

    report.worst_layers.clear();
    for (MeasuredLayer* layer : suspects) {
      const bool is_quantized = layer->report.bits < 32 || layer->report.range;
      const std::string name = name_in_reference(*layer);
      layer->report.rounded_for = integer_layers_from(*layer->node);
      if (is_quantized && !name.empty()) layer->report.fix = suggest_fix(layer->report, name);
      report.worst_layers.push_back(static_cast<size_t>(layer - layers_.data()));
    }
    report.layers.clear();
    for (MeasuredLayer& layer : layers_) report.layers.push_back(std::move(layer.report));
  }

 private:
  template <class Key>
  static void keep_least(std::vector<MeasuredLayer*>& layers, size_t count, const Key& key) {
    std::stable_sort(layers.begin(), layers.end(), [&](const auto* a, const auto* b) { return key(a) < key(b); });
    layers.resize(std::min(layers.size(), count));
  }

  // The node if it is an integer layer, and otherwise those that its output reaches as codes.
  std::vector<std::string> integer_layers_from(const Node& first) const {
    std::vector<std::string> names;
    std::set<const Node*> seen;
    for (std::vector pending{&first}; !pending.empty();) {
      const Node& node = *pending.back();
      pending.pop_back();
      if (!seen.insert(&node).second) continue;
      if (const auto* conv = node.as<op::ConvT>(); conv != nullptr && conv->arithmetic != op::Arithmetic::Float) {
        if (!node.origins.empty()) names.emplace_back(node.name());
        continue;
      }
      for (const ValueId id : node.outputs) {
        if (id == kNoValue || !candidate_.graph[id].quantization) continue;
        for (const int reader : candidate_.topology.readers(id)) pending.push_back(&candidate_.graph.nodes[reader]);
      }
    }
    return names;
  }

  // A recipe knows the reference's layers only, and not the rounding nodes that an exporter added.
  std::string name_in_reference(const MeasuredLayer& layer) const {
    for (const Node& node : reference_.graph.nodes) {
      if (std::ranges::count(node.origins, layer.report.name, &Origin::name) > 0) return layer.report.name;
    }
    const int producer = reference_.topology.producer(candidate_.partner(layer.output));
    const std::vector<Origin>& origins = reference_.graph.nodes[static_cast<size_t>(producer)].origins;
    return origins.empty() ? "" : origins[0].name;
  }

  // Two tensors of one name may be different things in models from different tools. Such a layer gets no figures.
  void where_possible(void (LayerAnalysis::*measure)(MeasuredLayer&) const, MeasuredLayer& layer) const {
    try {
      (this->*measure)(layer);
    } catch (const InputError&) {
      layer.report.output_sqnr.reset();
    }
  }

  void measure_own_error(MeasuredLayer& layer) const {
    if (layer.accumulated.count + layer.accumulated.broken == 0) return;
    layer.report.accumulated_sqnr = layer.accumulated.sqnr();
    const std::optional<Stretch> stretch = candidate_.stretch_to(layer.output);
    if (!stretch) return;
    const StretchRunner whole(*stretch, samples_[0]);
    std::vector<Tensor> expected;
    std::vector<Tensor> actual;
    OutputStatistics own;
    for (const RecordedSample& sample : samples_) {
      expected.push_back(sample.values[static_cast<size_t>(candidate_.partner(layer.output))]);
      actual.push_back(whole.run(sample.values)[0]);
      own.add(OutputStatistics(expected.back(), actual.back()));
    }
    layer.report.own_sqnr = own.errors().sqnr();
    layer.collapses = !own.collapse().empty();
    layer.report.histogram = histogram_of(expected);
    if (layer.report.bits < 32) {
      split_error(layer, *stretch, expected, actual);
    } else if (layer.report.range) {
      layer.report.activation_sqnr = layer.report.own_sqnr;
    }
  }

  // The weights' part is what separates the two models' layers when both read the same rounded input and round
  // nothing else. The activations' part is the rest. Refitted weights also differ on purpose, to undo earlier layers'
  // errors: what they do undo in the running candidate is not held against them.
  void split_error(MeasuredLayer& layer, Stretch unrounded, const std::vector<Tensor>& expected,
                   const std::vector<Tensor>& actual) const {
    std::optional<Stretch> exact = reference_.stretch_to(candidate_.partner(layer.output));
    if (!exact) return;
    Graph& graph = unrounded.graph;
    graph[graph.outputs[0]].quantization.reset();
    for (Node& node : graph.nodes) {
      auto* conv = node.as<op::ConvT>();
      if (conv != nullptr && conv->arithmetic == op::Arithmetic::Hybrid) conv->arithmetic = op::Arithmetic::Float;
    }
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      const auto place =
          static_cast<size_t>(std::ranges::find(exact->sources, unrounded.sources[i]) - exact->sources.begin());
      if (place < exact->sources.size())
        exact->graph[exact->graph.inputs[place]].quantization = rounding_of(graph, graph.inputs[i]);
    }
    const StretchRunner with_codes(std::move(unrounded), samples_[0]);
    const StretchRunner with_floats(std::move(*exact), samples_[0]);
    double signal = 0;
    double of_weights = 0;
    double of_activations = 0;
    double of_both = 0;
    double undone = 0;
    for (size_t s = 0; s < samples_.size(); ++s) {
      const Tensor coded = with_codes.run(samples_[s].values)[0];
      const Tensor plain = with_floats.run(samples_[s].values)[0];
      const Tensor inherited = with_floats.run(samples_[s].candidate_values)[0];
      const Tensor& result = samples_[s].candidate_values[static_cast<size_t>(candidate_.partner(layer.output))];
      require(inherited.size() == expected[s].size() && result.size() == inherited.size(), "the shapes differ");
      for (int64_t i = 0; i < expected[s].size(); ++i) {
        const double value = expected[s].data<float>()[i];
        const double weights = double{coded.data<float>()[i]} - plain.data<float>()[i];
        const double rest = actual[s].data<float>()[i] - value - weights;
        const double earlier = inherited.data<float>()[i] - value;
        const double change = double{result.data<float>()[i]} - inherited.data<float>()[i];
        if (!std::isfinite(rest + change)) continue;
        undone -= change * earlier;
        of_both += (weights + rest) * (weights + rest);
        signal += value * value;
        of_weights += weights * weights;
        of_activations += rest * rest;
      }
    }
    undone = std::clamp(undone, 0.0, 0.99 * std::min(of_weights, of_both));
    if (undone > 0) {
      layer.harmful_share = 1 - undone / of_both;
      layer.report.own_sqnr = sqnr_of(signal, of_both - undone);
    }
    layer.report.weight_sqnr = sqnr_of(signal, of_weights - undone);
    layer.report.activation_sqnr = sqnr_of(signal, of_activations);
  }

  static std::optional<Quantization> rounding_of(const Graph& graph, ValueId input) {
    for (const Node& node : graph.nodes) {
      if (node.as<op::IdentityT>() && node.inputs[0] == input && !graph[input].quantization)
        return graph[node.outputs[0]].quantization;
    }
    return graph[input].quantization;
  }

  // Runs the rest of the float model from this layer's quantized output.
  void measure_effect(MeasuredLayer& layer) const {
    const ValueId replaced = candidate_.partner(layer.output);
    Stretch rest{reference_.graph, reference_.graph.inputs};
    for (ValueId& id : rest.graph.nodes[static_cast<size_t>(reference_.topology.producer(replaced))].outputs) {
      if (id == replaced) id = rest.graph.add_value();
    }
    rest.graph.inputs.push_back(replaced);
    rest.sources.push_back(replaced);
    prune(rest.graph);
    const StretchRunner after(std::move(rest), samples_[0]);
    const StretchRunner own(*candidate_.stretch_to(layer.output), samples_[0]);
    const std::vector<OutputKind> kinds = output_kinds(reference_.graph);
    std::vector<OutputStatistics> outputs(kinds.size());
    for (RecordedSample sample : samples_) {
      Tensor& value = sample.values[static_cast<size_t>(replaced)];
      value = with_share_of_error(value, own.run(sample.values)[0], layer.harmful_share);
      const std::vector<Tensor> actual = after.run(sample.values);
      for (size_t i = 0; i < outputs.size(); ++i)
        outputs[i].add(OutputStatistics(sample.outputs[i], actual[i], {.kind = kinds[i]}));
    }
    for (const OutputStatistics& output : outputs) {
      layer.report.output_sqnr = std::min(layer.report.output_sqnr.value_or(kSqnrLimit), output.errors().sqnr());
      layer.collapses_outputs = layer.collapses_outputs || !output.collapse().empty();
    }
  }

  ModelPairing pairing_;
  AnalyzedModel reference_;
  AnalyzedModel candidate_;
  std::vector<MeasuredLayer> layers_;  // one per node of the candidate, until `finish`
  std::vector<RecordedSample> samples_;
};

}  // namespace

void analyze_layers(const Session& reference, const Session& candidate, const SampleSource& samples,
                    uint64_t memory_limit, CandidateReport& report) {
  LayerAnalysis analysis(reference.graph(), candidate.graph());
  uint64_t held = 0;
  for (const size_t index : spread_evenly(samples.size(), kAnalyzedSamples)) {
    const uint64_t bytes = analysis.record(reference, candidate, samples.load(index));
    held += bytes;
    if (held + bytes > memory_limit / 2) break;
  }
  analysis.finish(report);
}

}  // namespace bitfold
