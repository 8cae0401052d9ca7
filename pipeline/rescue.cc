#include "pipeline/rescue.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "converter/export/export.h"
#include "evaluation/compare.h"
#include "evaluation/layers.h"

namespace bitfold {
namespace {

// An output is poor past the first if it holds class scores, and otherwise below the second.
constexpr double kPoorKl = 0.05;
constexpr double kPoorSqnr = 25;
// Float arithmetic is slow, so it must halve the error at least.
constexpr double kLeastGain = 2;
// In dB at the outputs: how much more than the whole model the worst layer alone may keep, and how much the next ones.
constexpr double kLeaderMargin = 1;
constexpr double kFollowerMargin = 10;
constexpr size_t kFirstLayers = 8;

// Most models are sound, and a glance tells so.
constexpr size_t kGlancedSamples = 2;
constexpr size_t kJudgedSamples = 8;

bool leaves_the_choice(const Settings& settings) {
  const auto is_narrow = [](const Precision& precision) { return precision.bits.value_or(8) < 7; };
  return !settings.precision.mode && settings.effort != Effort::Fast && !settings.round_to_nearest &&
         settings.ranges.empty() && !is_narrow(settings.precision) &&
         std::ranges::none_of(settings.rules, is_narrow, &LayerRule::precision);
}

// Samples that were fitted on flatter a model, so they serve only if there are too few others.
SampleSubset samples_to_judge(const SampleSource& calibration, const std::vector<size_t>& fitted) {
  std::vector<size_t> indices = spread_evenly(calibration.size(), calibration.size());
  if (indices.size() >= fitted.size() + kJudgedSamples) {
    std::erase_if(indices, [&](size_t index) { return std::ranges::binary_search(fitted, index); });
  }
  return {calibration, std::move(indices)};
}

// Of the worst output, as a multiple of what counts as poor.
double poorness_of(const Comparison& comparison) {
  double worst = 0;
  for (const OutputMetrics& output : comparison.outputs) {
    worst = std::max(
        worst, output.kl ? *output.kl / kPoorKl : std::pow(10.0, (kPoorSqnr - output.sqnr.value_or(INFINITY)) / 10));
  }
  return worst;
}

// A layer that magnifies its own rounding magnifies that of the layers before it, so near the input those go with it.
void add_first_layers(const Graph& graph, std::set<std::string>& layers) {
  std::vector<std::string> first;
  for (const Node& node : graph.nodes) {
    if (node.as<op::ConvT>() == nullptr || node.origins.empty()) continue;
    first.emplace_back(node.name());
    if (layers.contains(first.back())) layers.insert(first.begin(), first.end());
    if (first.size() == kFirstLayers) return;
  }
}

class Rescue {
 public:
  Rescue(const SearchProblem& problem, const Session& reference, const SampleSource& judged)
      : problem_(problem), reference_(reference), judged_(judged) {}

  void improve(SearchResult& result) const {
    const Session session = session_of(result.model);
    if (poorness_of(compare(session, kGlancedSamples)) <= 1) return;
    const Comparison before = compare(session, kJudgedSamples);
    if (poorness_of(before) <= 1) return;
    const std::set<std::string> layers = culprits(session, before);
    if (layers.empty()) return;
    SearchResult next = quantize_without_rounding(layers);
    if (poorness_of(compare(session_of(next.model), kJudgedSamples)) * kLeastGain <= poorness_of(before))
      result = std::move(next);
  }

 private:
  SampleSubset samples(size_t count) const { return {judged_, spread_evenly(judged_.size(), count)}; }

  Session session_of(const Quantized& model) const {
    return Session(as_written(model.graph, problem_.target).value_or(model.graph));
  }

  Comparison compare(const Session& candidate, size_t count) const {
    return compare_models(reference_, candidate, samples(count));
  }

  // None if the error is spread over many layers.
  std::set<std::string> culprits(const Session& candidate, const Comparison& comparison) const {
    double whole = kSqnrLimit;
    for (const OutputMetrics& output : comparison.outputs) whole = std::min(whole, output.sqnr.value_or(kSqnrLimit));
    CandidateReport report;
    analyze_layers(reference_, candidate, samples(kGlancedSamples), problem_.settings.memory_limit, report);
    std::set<std::string> layers;
    for (const size_t index : report.worst_layers) {
      const LayerReport& layer = report.layers[index];
      if (layer.output_sqnr.value_or(kSqnrLimit) > whole + (layers.empty() ? kLeaderMargin : kFollowerMargin)) break;
      layers.insert(layer.rounded_for.begin(), layer.rounded_for.end());
    }
    add_first_layers(problem_.graph, layers);
    return layers;
  }

  SearchResult quantize_without_rounding(const std::set<std::string>& layers) const {
    Settings settings = problem_.settings;
    // These come first, so that the user's rules override them.
    for (const std::string& name : layers) {
      settings.rules.insert(settings.rules.begin(), {.name = name, .precision = {.mode = Mode::WeightOnly}});
    }
    Quantized model = quantize(problem_.graph, problem_.calibration, settings, problem_.target,
                               [&](size_t done, size_t total) { problem_.progress("Quantizing again", done, total); });
    for (const LayerFacts& layer : model.layers) {
      if (layer.mode != Mode::WeightOnly || !layers.contains(layer.name)) continue;
      model.graph.nodes[layer.node].note = "weight-only, as rounding here spoiled the model's outputs";
    }
    return {std::move(model), std::move(settings)};
  }

  const SearchProblem& problem_;
  const Session& reference_;
  const SampleSource& judged_;
};

}  // namespace

void rescue_sensitive_layers(const SearchProblem& problem, const Session& reference, SearchResult& result) {
  if (problem.calibration == nullptr || !leaves_the_choice(problem.settings)) return;
  const SampleSubset judged = samples_to_judge(*problem.calibration, result.model.fitted_samples);
  try {
    Rescue(problem, reference, judged).improve(result);
  } catch (const InputError&) {
    // Samples may serve to calibrate although the outputs cannot be compared on them, as when those are NaN.
  }
}

}  // namespace bitfold
