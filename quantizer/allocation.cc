#include "quantizer/allocation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <queue>
#include <unordered_map>

#include "evaluation/statistics.h"
#include "quantizer/activations.h"
#include "quantizer/layer_plans.h"
#include "quantizer/placement.h"
#include "quantizer/walk.h"
#include "runtime_min/session.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

using quantizer::Activations;
using quantizer::LayerPlan;

constexpr int kProbeBits = 4;
// A layer's error at each width, over that at the probe's. A bit less doubles the step, and clipping wins a little of
// that back. At 8 bits the activations' rounding counts too.
constexpr std::array<double, 9> kErrorByBits = {0, 0, 17, 3.9, 1, 0.26, 0.068, 0.02, 0.007};
// The probe leaves later layers as they are. Fitted in turn, they repair about half of the error that reaches them.
constexpr double kUnrepairedShare = 0.5;

size_t probe_samples(Effort effort) { return effort == Effort::Fast ? 8 : (effort == Effort::Default ? 24 : 96); }

// Runs the rest of the float model from one layer on, with that layer swapped for its quantized form.
class LayerProbe {
 public:
  // `quantized` has the graph's value ids and nodes, and more values.
  LayerProbe(const Graph& graph, const Graph& quantized, const quantizer::Batch& batch)
      : graph_(graph), quantized_(quantized), topology_(graph), spliced_(graph), floats_(graph, batch), batch_(batch) {
    const Session session(graph);
    expected_.resize(batch.inputs.size());
    quantizer::for_each_sample(batch, [&](size_t sample) { expected_[sample] = session.run(batch.inputs[sample]); });
  }

  // Indices must rise from call to call.
  double error_of(size_t index) {
    for (; reached_ < index; ++reached_) {
      floats_.run(graph_, graph_.nodes[reached_]);
      floats_.release_dead(graph_.nodes[reached_], static_cast<int>(reached_), topology_);
    }
    std::vector<Node> rest(graph_.nodes.begin() + static_cast<ptrdiff_t>(index), graph_.nodes.end());
    rest.front() = quantized_.nodes[index];
    for (ValueId& id : rest.front().inputs) {
      if (id == kNoValue || !quantized_[id].is_constant()) continue;
      spliced_.values.push_back(quantized_[id]);
      id = static_cast<ValueId>(spliced_.values.size() - 1);
    }
    std::vector<size_t> later_outputs;
    std::vector<ValueId> outputs;
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      if (topology_.producer(graph_.outputs[i]) < static_cast<int>(index)) continue;
      later_outputs.push_back(i);
      outputs.push_back(graph_.outputs[i]);
    }
    const std::vector<ValueId> inputs = floats_.live_values();
    const Session session(extract(spliced_, rest, inputs, outputs), Session::Forms::Stored);
    std::vector<std::vector<OutputStatistics>> statistics(expected_.size());
    quantizer::for_each_sample(batch_, [&](size_t sample) {
      std::vector<Tensor> tensors;
      for (const ValueId id : inputs) tensors.push_back(floats_[id][sample]);
      tensors = session.run(tensors);
      for (size_t i = 0; i < outputs.size(); ++i) {
        statistics[sample].emplace_back(expected_[sample][later_outputs[i]], to_real(tensors[i], graph_[outputs[i]]));
      }
    });
    return total_error(statistics);
  }

 private:
  static double total_error(const std::vector<std::vector<OutputStatistics>>& statistics) {
    double error = 0;
    for (size_t output = 0; output < statistics.front().size(); ++output) {
      OutputStatistics total;
      for (const auto& sample : statistics) total.add(sample[output]);
      const OutputMetrics metrics = total.metrics("");
      const double own =
          metrics.kl.value_or(metrics.sqnr ? std::pow(10.0, -*metrics.sqnr / 10) : 1 - metrics.agreement.value_or(1));
      error += std::isfinite(own) ? std::max(own, 0.0) : 1e6;
    }
    return error;
  }

  const Graph& graph_;
  const Graph& quantized_;
  Topology topology_;
  Graph spliced_;  // the float values, and the quantized ones that have been tried
  Activations floats_;
  const quantizer::Batch& batch_;
  std::vector<std::vector<Tensor>> expected_;
  size_t reached_ = 0;
};

void add_costs(LayerCosts& costs, const Graph& graph, const Node& node, LayerPlan plan, const Settings& settings,
               const Target& target, double probed, bool counts_bytes) {
  const Shape& shape = *graph[plan.weights].shape;
  const auto weights = static_cast<uint64_t>(counts_bytes ? element_count(shape) : 0);
  costs.widths.resize(8);
  for (plan.bits = 2; plan.bits <= 8; ++plan.bits) {
    const quantizer::WeightFormat format = quantizer::weight_format(graph, node, plan, settings, target);
    const WeightGrid grid{.shape = shape, .block = format.block};
    const auto groups = static_cast<uint64_t>(grid.rows() * grid.blocks());
    const auto bits = static_cast<size_t>(plan.bits);
    WidthCost& cost = costs.widths[bits - 2];
    cost.bits = plan.bits;
    cost.error += probed * kErrorByBits[bits];
    if (!counts_bytes) continue;
    cost.bytes += (weights * bits + 7) / 8 + (uint64_t{1} << bits) +
                  groups * (format.symmetric ? 1 : 2) * (format.half_scales ? 2 : 4);
  }
  costs.widths.back().bytes += weights * sizeof(float);
}

// The step to a wider form that removes the most error per byte, among those within `room`.
struct Upgrade {
  double gain = 0;
  size_t layer = 0;
  size_t width = 0;

  bool operator<(const Upgrade& other) const { return std::pair(gain, other.layer) < std::pair(other.gain, layer); }
};

Upgrade best_upgrade(const std::vector<LayerCosts>& costs, size_t layer, size_t from, uint64_t room) {
  const std::vector<WidthCost>& widths = costs[layer].widths;
  Upgrade best{.layer = layer};
  for (size_t to = from + 1; to < widths.size(); ++to) {
    if (widths[to].bytes > widths[from].bytes + room) continue;
    const double added = std::max(static_cast<double>(widths[to].bytes) - static_cast<double>(widths[from].bytes), 1.0);
    const double gain = (widths[from].error - widths[to].error) / added;
    if (gain > best.gain) best = {gain, layer, to};
  }
  return best;
}

}  // namespace

std::vector<LayerCosts> measure_layer_costs(const Graph& graph, const SampleSource& calibration,
                                            const Settings& settings, const Target& target,
                                            const QuantizeProgress& progress) {
  check_settings(graph, settings);
  Graph planned = graph;
  Settings unfixed = settings;
  unfixed.precision.bits.reset();
  const std::vector<LayerPlan> plans =
      quantizer::plan_layers(planned, unfixed, resolve_mode(graph, settings, true), target);

  // Every other sample fits the layers, and some of the rest judge them.
  std::array<std::vector<size_t>, 2> halves;
  for (size_t i = 0; i < calibration.size(); ++i) halves[i % 2].push_back(i);
  const SampleSubset fitting(calibration, halves[0]);
  const SampleSubset judging(calibration, halves[halves[1].empty() ? 0 : 1]);
  Settings probing = settings;
  probing.effort = Effort::Fast;
  probing.max_samples = 2 * probe_samples(settings.effort);
  probing.rules.push_back({.precision = {.mode = Mode::WeightOnly, .bits = kProbeBits}});
  const Graph quantized = quantizer::walk(graph, &fitting, probing, target, quantizer::Coupling::Independent, {}).graph;
  const size_t count = probe_samples(settings.effort);
  const quantizer::Batch batch = quantizer::load_batch(graph, judging, count, 4 * count, settings.memory_limit);
  LayerProbe probe(graph, quantized, batch);

  const std::vector<quantizer::Demand> demands = quantizer::find_demands(planned, plans, target);
  std::vector<LayerCosts> costs;
  std::unordered_map<ValueId, size_t> by_weights;
  std::unordered_map<std::string_view, size_t> by_name;
  for (size_t index = 0; index < plans.size(); ++index) {
    if (progress) progress(index + 1, plans.size());
    const Node& node = planned.nodes[index];
    const LayerPlan& plan = plans[index];
    if (plan.weights == kNoValue || plan.precision.bits || node.origins.empty() || node.name().empty()) continue;
    const bool new_weights = !by_weights.contains(plan.weights);
    const bool new_name = !by_name.contains(node.name());
    const size_t entry = !new_weights ? by_weights[plan.weights] : (!new_name ? by_name[node.name()] : costs.size());
    by_weights[plan.weights] = by_name[node.name()] = entry;
    if (entry == costs.size()) costs.emplace_back();
    if (new_name) costs[entry].names.emplace_back(node.name());
    const double share = demands[static_cast<size_t>(node.outputs[0])].feeds_layer ? kUnrepairedShare : 1;
    add_costs(costs[entry], planned, node, plan, settings, target, share * probe.error_of(index), new_weights);
  }
  return costs;
}

Allocation allocate_bits(const std::vector<LayerCosts>& costs, uint64_t bytes) {
  Allocation result;
  std::vector<size_t> chosen(costs.size());
  for (const LayerCosts& layer : costs) result.bytes += layer.widths.front().bytes;
  const auto upgrade_of = [&](size_t layer) {
    return best_upgrade(costs, layer, chosen[layer], std::min(bytes - std::min(bytes, result.bytes), UINT64_MAX / 2));
  };
  std::priority_queue<Upgrade> upgrades;
  for (size_t layer = 0; layer < costs.size(); ++layer) upgrades.push(upgrade_of(layer));
  while (!upgrades.empty() && upgrades.top().gain > 0) {
    const Upgrade offered = upgrades.top();
    upgrades.pop();
    // The room may have shrunk since the offer.
    if (upgrade_of(offered.layer).width == offered.width) {
      const std::vector<WidthCost>& widths = costs[offered.layer].widths;
      result.bytes += widths[offered.width].bytes - widths[chosen[offered.layer]].bytes;
      chosen[offered.layer] = offered.width;
    }
    upgrades.push(upgrade_of(offered.layer));
  }
  for (size_t layer = 0; layer < costs.size(); ++layer) {
    const WidthCost& width = costs[layer].widths[chosen[layer]];
    result.error += width.error;
    const Precision precision = width.bits > 8 ? Precision{.mode = Mode::Float} : Precision{.bits = width.bits};
    for (const std::string& name : costs[layer].names) result.rules.push_back({.name = name, .precision = precision});
  }
  return result;
}

}  // namespace bitfold
