#include "quantizer/calibrator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "quantizer/ranges.h"

namespace bitfold::quantizer {
namespace {

constexpr double kDefaultPercentile = 99.99;
constexpr size_t kReportedBins = 64;

// New data passes the extremes of n rows by about this share, over the square root of n.
constexpr float kHeadroom = 10.0F;
constexpr float kAveragedHeadroom = 1.25F;

// In dB. Below the first, a Dense layer turns Hybrid if that is better by the margin; below the second, any layer stops
// rounding its input.
constexpr double kGoodQuality = 36;
constexpr double kHybridMargin = 2;
constexpr double kLeastQuality = 22;

// A model's result is rounded only if no channel's range is this many times smaller than the largest.
constexpr float kUnevenChannels = 8;

// See channel_ranges. A channel's extremes can be trusted more, the more rows they were seen in.
float tightness_for(int64_t rows, bool weights_at_stake) {
  constexpr float kFewRows = 1600;
  constexpr float kManyRows = 100000;
  const float trust = std::log(static_cast<float>(rows) / kFewRows) / std::log(kManyRows / kFewRows);
  return std::lerp(weights_at_stake ? 0.25F : 0.4F, 0.8F, std::clamp(trust, 0.0F, 1.0F));
}

// The values that a node can give at all.
Range bounds_of(const Node& node) {
  op::ActivationKind kind = op::ActivationKind::None;
  Range clip;
  if (const auto* activate = node.as<op::ActivateT>()) {
    kind = activate->kind;
    clip = {activate->alpha, activate->beta};
  } else if (const auto* conv = node.as<op::ConvT>()) {
    if (conv->post_scale == 1 && conv->post_shift == 0 && !conv->late_residual) kind = conv->activation;
    clip = {conv->alpha, conv->beta};
  }
  if (kind == op::ActivationKind::Clip) return clip;
  const bool unit = kind == op::ActivationKind::Sigmoid || kind == op::ActivationKind::HardSigmoid ||
                    kind == op::ActivationKind::Tanh || (node.as<op::SoftmaxT>() && !node.as<op::SoftmaxT>()->log);
  return unit ? Range{-1, 1} : Range{-INFINITY, INFINITY};
}

// Past these inputs, a node's result no longer changes by enough to see in 8 bits. `node` may be null.
Range telling_inputs(const Node* node) {
  const auto* activate = node != nullptr ? node->as<op::ActivateT>() : nullptr;
  if (activate == nullptr) return {-INFINITY, INFINITY};
  const float alpha = activate->alpha;
  const bool ramp = alpha > 0 && activate->beta >= 0 && activate->beta <= 1;
  using enum op::ActivationKind;
  if (activate->kind == Relu) return {0, INFINITY};
  if (activate->kind == HardSwish && ramp) return {-activate->beta / alpha, INFINITY};
  if (activate->kind == HardSigmoid && ramp) return {-activate->beta / alpha, (1 - activate->beta) / alpha};
  if (activate->kind == Swish && alpha > 0) return {-9 / alpha, INFINITY};
  if (activate->kind == Gelu || activate->kind == GeluTanh) return {-4, INFINITY};
  return {-INFINITY, INFINITY};
}

// The range with the least error after the tensor's only reader, which may be null.
Range range_for_reader(Histogram histogram, const Node* reader, bool feeds_layer) {
  const auto* pool = reader != nullptr ? reader->as<op::PoolT>() : nullptr;
  // A mean averages rounding away, but not clipping. And among a model's results, the largest matter most.
  if (pool != nullptr && pool->kind == op::PoolKind::Average && pool->extent == op::PoolExtent::Global) {
    return {histogram.range.min * kAveragedHeadroom, histogram.range.max * kAveragedHeadroom};
  }
  if (!feeds_layer) return histogram.range;
  const auto* activate = reader != nullptr ? reader->as<op::ActivateT>() : nullptr;
  if (activate != nullptr && activate->kind == op::ActivationKind::LeakyRelu) {
    for (double& count : std::span(histogram.counts).first(static_cast<size_t>(histogram.bin_of(0)))) {
      count *= activate->alpha * activate->alpha;
    }
  }
  return calibrate(histogram, CalibrationMethod::LeastSquares, 100);
}

std::vector<float> coarse_histogram(const Histogram& histogram) {
  std::vector<double> counts = histogram.counts;
  counts[static_cast<size_t>(histogram.bin_of(0))] += histogram.zeros;
  const double total = std::max(std::accumulate(counts.begin(), counts.end(), 0.0), 1.0);
  std::vector<float> shares(kReportedBins);
  for (size_t bin = 0; bin < counts.size(); ++bin) {
    shares[bin * kReportedBins / counts.size()] += static_cast<float>(counts[bin] / total);
  }
  return shares;
}

Range hull(Range a, Range b) { return {std::min(a.min, b.min), std::max(a.max, b.max)}; }

Range hull(const std::vector<Range>& ranges) {
  return std::accumulate(ranges.begin(), ranges.end(), ranges.front(), [](Range a, Range b) { return hull(a, b); });
}

bool has_uneven_channels(const Statistics& statistics) {
  const Range whole = statistics.histogram.range;
  return std::ranges::any_of(statistics.channels, [&](Range range) {
    return (range.max - range.min) * kUnevenChannels < whole.max - whole.min;
  });
}

std::span<const float> importance_for(const Demand& demand, const Statistics& statistics) {
  return demand.importance.size() == statistics.channels.size() ? demand.importance : std::span<const float>();
}

}  // namespace

Calibrator::Calibrator(const Graph& graph, const std::vector<LayerPlan>& plans, const std::vector<Demand>& demands,
                       const Settings& settings, const Target& target)
    : graph_(graph),
      plans_(plans),
      demands_(demands),
      settings_(settings),
      target_(target),
      topology_(graph),
      names_(tensor_names(graph)) {}

const Precision& Calibrator::precision(ValueId id) const {
  const int reader = demand(id).first_reader;
  return reader == Topology::kNoNode ? settings_.precision : plans_[static_cast<size_t>(reader)].precision;
}

bool Calibrator::per_channel(ValueId id) const {
  return target_.per_channel_activations && !(demand(id).dense_readers && demand(id).spatial_readers);
}

Quantization Calibrator::quantization(ValueId id, const std::vector<Range>& ranges) const {
  return quantization_for(ranges, demand(id).axis() == ChannelAxis::Last ? -1 : 1, target_.symmetric_activations);
}

Calibrated Calibrator::refused(Mode fallback, std::string note) const {
  if (!target_.hybrid_fallback) fallback = Mode::WeightOnly;
  return {.fallback = fallback,
          .note = fmt::format("{}, as {}", fallback == Mode::Hybrid ? "hybrid" : "weight-only", note)};
}

void Calibrator::share_ranges(const Batch& batch) {
  std::vector<ValueId> parents(graph_.values.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](ValueId id) {
    while (parents[static_cast<size_t>(id)] != id) {
      id = parents[static_cast<size_t>(id)] = parents[static_cast<size_t>(parents[static_cast<size_t>(id)])];
    }
    return id;
  };
  const auto is_join = [&](const Node& node) {
    return node.as<op::ConcatT>() != nullptr && demand(node.outputs[0]).wanted && !moved_inputs(graph_, node).empty();
  };
  const auto last_join = std::find_if(graph_.nodes.rbegin(), graph_.nodes.rend(), is_join).base();
  Activations floats(graph_, batch);
  std::vector<std::pair<ValueId, Range>> joined;
  for (auto node = graph_.nodes.begin(); node != last_join; ++node) {
    floats.run(graph_, *node);
    for (const ValueId input : moved_inputs(graph_, *node)) {
      for (const ValueId output : node->outputs) {
        if (output != kNoValue && demand(output).wanted) parents[static_cast<size_t>(root(input))] = root(output);
      }
    }
    const ValueId output = node->outputs[0];
    if (is_join(*node) && !graph_[output].quantization) {
      Statistics statistics = measure(output, floats);
      if (statistics.finite) joined.emplace_back(output, whole_range(output, statistics));
    }
    floats.release_dead(*node, static_cast<int>(node - graph_.nodes.begin()), topology_);
  }
  std::unordered_map<ValueId, Range> by_root;
  for (const auto& [id, range] : joined) by_root[root(id)] = hull(by_root[root(id)], range);
  for (ValueId id = 0; id < std::ssize(parents); ++id) {
    if (const auto found = by_root.find(root(id)); found != by_root.end()) shared_ranges_[id] = found->second;
  }
}

std::vector<Range> Calibrator::given_ranges(ValueId id) const {
  const std::string& name = names_[static_cast<size_t>(id)];
  const auto found = settings_.ranges.find(name);
  if (found == settings_.ranges.end()) {
    const std::vector<Range>& trained = graph_[id].trained_ranges;
    if (trained.empty()) return {};
    const Range range = hull(trained);
    require(std::isfinite(range.max - range.min), "the trained range of '{}' is not finite", name);
    return {range};
  }
  const std::vector<Range>& ranges = found->second;
  if (ranges.size() == 1 || !per_channel(id)) return {hull(ranges)};
  const size_t known = demand(id).importance.size();
  const size_t channels = known > 0 ? known : static_cast<size_t>(channel_count(graph_[id]));
  require(ranges.size() == channels, "'{}' has {} ranges; give one, or one for each of its {} channels", name,
          ranges.size(), channels);
  return ranges;
}

Statistics Calibrator::measure(ValueId id, const Activations& floats) const {
  const std::optional<CalibrationMethod> method = precision(id).calibration;
  return measure_statistics(floats.channel_rows(graph_, id, demand(id).axis()), method.has_value());
}

// Widens the channels' ranges too, if there were few rows.
Range Calibrator::whole_range(ValueId id, Statistics& statistics) const {
  const Precision& asked = precision(id);
  if (asked.calibration) {
    return quantizer::calibrate(statistics.histogram, *asked.calibration,
                                asked.percentile.value_or(kDefaultPercentile));
  }
  const int reader = per_channel(id) ? Topology::kNoNode : topology_.only_reader(id);
  const Node* next = reader == Topology::kNoNode ? nullptr : &graph_.nodes[static_cast<size_t>(reader)];
  // Rare large values are often what a model is looking for, and a scale per channel leaves little to gain by clipping.
  const Range range = per_channel(id) ? statistics.histogram.range
                                      : range_for_reader(statistics.histogram, next, demand(id).feeds_layer);
  const int producer = topology_.producer(id);
  const Range bounds = producer == Topology::kNoNode ? Range{-INFINITY, INFINITY}
                                                     : bounds_of(graph_.nodes[static_cast<size_t>(producer)]);
  const auto widened = [&](Range own, int64_t count) {
    const float factor = 1 + kHeadroom / std::sqrt(static_cast<float>(count + 1));
    return hull(own, {std::max(own.min * factor, bounds.min), std::min(own.max * factor, bounds.max)});
  };
  for (Range& channel : statistics.channels) channel = widened(channel, statistics.rows);
  // One range for all channels has seen more values than each of theirs.
  const int64_t pooled = per_channel(id) ? 1 : std::min<int64_t>(std::ssize(statistics.channels), 96);
  const Range wide = widened(range, statistics.rows * pooled);
  const Range telling = telling_inputs(next);
  return {std::max({wide.min, bounds.min, telling.min}), std::min({wide.max, bounds.max, telling.max})};
}

Calibrated Calibrator::calibrate(ValueId id, const Activations& floats) const {
  Calibrated choice{.facts = {.name = names_[static_cast<size_t>(id)], .ranges = given_ranges(id)}};
  std::vector<Range>& ranges = choice.facts.ranges;
  if (!ranges.empty()) {
    choice.facts.observed = hull(ranges);
    choice.quantization = quantization(id, ranges);
    return choice;
  }
  if (!floats.has(id) || graph_[id].quantization) return refused(Mode::Hybrid, "its input has no range");
  if (floats[id].front().dtype() != DType::F32) return refused(Mode::WeightOnly, "its input is not float");
  Statistics statistics = measure(id, floats);
  if (!statistics.finite) return refused(Mode::WeightOnly, "its input is not always finite");
  if (statistics.rows == 0) return refused(Mode::Hybrid, "its input was empty in calibration");

  const Range whole = whole_range(id, statistics);
  const auto shared = shared_ranges_.find(id);
  ranges = {shared == shared_ranges_.end() ? whole : shared->second};
  if (per_channel(id) && !settings_.round_to_nearest) {
    ranges = channel_ranges(statistics.channels, whole, importance_for(demand(id), statistics),
                            tightness_for(statistics.rows, demand(id).weights_at_stake));
  }
  choice.quantization = quantization(id, ranges);
  choice.facts.observed = statistics.histogram.range;
  choice.facts.histogram = coarse_histogram(statistics.histogram);
  return judged(id, statistics, std::move(choice));
}

Calibrated Calibrator::judged(ValueId id, const Statistics& statistics, Calibrated choice) const {
  const Demand& wants = demand(id);
  if (!wants.feeds_layer) {
    const std::vector<int>& readers = topology_.readers(id);
    const bool pooled = readers.size() == 1 && graph_.nodes[static_cast<size_t>(readers[0])].as<op::PoolT>() != nullptr;
    if (!pooled && has_uneven_channels(statistics)) return refused(Mode::WeightOnly, "its channels differ in range");
  }
  const bool tokens = wants.axis() == ChannelAxis::Last;
  const RoundingQuality quality =
      rounding_quality(statistics.sample, *choice.quantization, importance_for(wants, statistics), tokens);
  const bool per_row = tokens && target_.hybrid_fallback && quality.calibrated < kGoodQuality &&
                       quality.per_row > quality.calibrated + kHybridMargin;
  if ((per_row ? quality.per_row : quality.calibrated) < kLeastQuality) {
    return refused(Mode::WeightOnly, fmt::format("8 bits would leave its input {:.0f} dB", quality.calibrated));
  }
  if (!per_row) return choice;
  return refused(Mode::Hybrid,
                 fmt::format("its input keeps {:.0f} dB with a scale per token, and {:.0f} dB with fixed ones",
                             quality.per_row, quality.calibrated));
}

std::string Calibrator::hybrid_objection(const Node& layer, const Activations& floats) const {
  const ValueId id = layer.inputs[kConvData];
  if (layer.as<op::ConvT>()->form != op::ConvForm::Dense || !floats.has(id) || graph_[id].quantization) return {};
  const Statistics statistics = measure_statistics(floats.channel_rows(graph_, id, ChannelAxis::Last), false);
  if (!statistics.finite) return "weight-only, as its input is not always finite";
  const double quality = rounding_quality(statistics.sample, {{1}, {0}}, {}, true).per_row;
  return quality < kLeastQuality ? fmt::format("weight-only, as 8 bits would leave its input {:.0f} dB", quality) : "";
}

}  // namespace bitfold::quantizer
