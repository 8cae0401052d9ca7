#include "evaluation/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "evaluation/task_metrics.h"
#include "evaluation/tokens.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

constexpr size_t kChangedSamples = 10;

std::vector<std::string> value_names(const Graph& graph, const std::vector<ValueId>& ids) {
  std::vector<std::string> names;
  for (const ValueId id : ids) names.push_back(graph[id].name);
  return names;
}

// Where `offered` has each of `wanted`. Converters rename tensors, so names without a partner pair up in order.
std::vector<size_t> pair_names(const std::vector<std::string>& wanted, const std::vector<std::string>& offered,
                               std::string_view kind) {
  std::vector<size_t> places;
  std::vector<size_t> spare;
  for (size_t i = offered.size(); i-- > 0;) {
    if (std::ranges::find(wanted, offered[i]) == wanted.end()) spare.push_back(i);
  }
  for (const std::string& name : wanted) {
    places.push_back(static_cast<size_t>(std::ranges::find(offered, name) - offered.begin()));
    const bool missing = places.back() == offered.size();
    if ((wanted.size() != offered.size() && (missing || kind == "inputs")) || (missing && spare.empty())) {
      fail("the reference has the {} '{}', and the candidate '{}'", kind, fmt::join(wanted, "', '"),
           fmt::join(offered, "', '"));
    }
    if (!missing) continue;
    places.back() = spare.back();
    spare.pop_back();
  }
  return places;
}

struct InputSums {
  Moments moments;
  int64_t count = 0;
};

// One sample's sums, or the total of many.
struct ComparisonSums {
  std::vector<OutputStatistics> outputs;
  std::vector<InputSums> inputs;
  MaskOverlap mask;
  CharacterErrors characters;

  void add(const ComparisonSums& other) {
    outputs.resize(other.outputs.size());
    inputs.resize(other.inputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].add(other.outputs[i]);
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i].moments.add(other.inputs[i].moments);
      inputs[i].count += other.inputs[i].count;
    }
    mask.add(other.mask);
    characters.add(other.characters);
  }
};

InputSums sum_input(const Tensor& input) {
  const Tensor real = input.cast(DType::F32);
  InputSums sums;
  for (const float value : real.values<float>()) {
    if (!std::isfinite(value)) continue;
    sums.moments.add(value);
    ++sums.count;
  }
  return sums;
}

class Comparer {
 public:
  Comparer(const Session& reference, const Session& candidate, const CompareOptions& options)
      : reference_(reference),
        candidate_(candidate),
        options_(options),
        pairing_(reference.graph(), candidate.graph()),
        names_(value_names(reference.graph(), reference.graph().outputs)),
        kinds_(output_kinds(reference.graph())),
        user_metric_(options.make_user_metric ? options.make_user_metric() : nullptr) {
    require(options.task.output.empty() || std::ranges::count(names_, options.task.output) > 0,
            "--metric-output is '{}', and the outputs are '{}'", options.task.output, fmt::join(names_, "', '"));
  }

  // Runs both models. The function that it returns adds the sample to the totals.
  std::function<void()> measure(const SampleSource& samples, size_t index) {
    const std::vector<Tensor> inputs = samples.load(index);
    const std::string name = samples.name(index);
    return in_context(name, [&]() -> std::function<void()> {
      std::vector<Tensor> expected = in_context("the reference", [&] { return reference_.run(inputs); });
      std::vector<Tensor> actual = pairing_.reference_order(
          in_context("the candidate", [&] { return candidate_.run(pairing_.candidate_inputs(inputs)); }));
      const ComparisonSums sums =
          sum_sample(inputs, expected, actual, options_.labels.empty() ? kNoLabel : options_.labels[index]);
      if (!user_metric_) expected = actual = {};
      return [this, name, sums, expected, actual] {
        total_.add(sums);
        note_change(name, sums);
        if (!user_metric_) return;
        user_metric_->add(name_outputs(reference_.graph(), expected), name_outputs(reference_.graph(), actual));
      };
    });
  }

  Comparison finish(size_t samples) {
    Comparison result{.samples = samples};
    const bool has_classes = std::ranges::any_of(total_.outputs, &OutputStatistics::is_class_scores);
    for (size_t i = 0; i < names_.size(); ++i) {
      OutputMetrics& metrics = result.outputs.emplace_back(total_.outputs[i].metrics(names_[i]));
      if (has_classes && metrics.kl && !total_.outputs[i].is_class_scores())
        metrics.kl = metrics.agreement = std::nullopt;
    }
    keep_labelled_outputs(result.outputs);
    if (options_.task.mask_iou) result.mask_iou = total_.mask.iou();
    if (options_.task.character_error_rate) result.character_error_rate = total_.characters.rate();
    if (user_metric_) result.user_metric = user_metric_->finish();
    result.changed_samples = changed_;
    const Graph& graph = reference_.graph();
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      const auto& [moments, count] = total_.inputs[i];
      if (count == 0) continue;
      result.inputs.push_back({graph[graph.inputs[i]].name, moments.min, moments.max,
                               moments.sum / static_cast<double>(count), std::sqrt(moments.variance(count))});
    }
    return result;
  }

 private:
  bool serves_task(size_t output) const {
    return options_.task.output.empty() || options_.task.output == names_[output];
  }

  ComparisonSums sum_sample(const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected,
                            const std::vector<Tensor>& actual, int64_t label) const {
    const Tokens tokens(reference_.graph(), inputs);
    ComparisonSums sums;
    for (const Tensor& input : inputs) sums.inputs.push_back(sum_input(input));
    for (size_t i = 0; i < names_.size(); ++i) {
      in_context("output '" + names_[i] + "'", [&] {
        const Tensor wanted = tokens.without_padding(expected[i]);
        require(wanted.dtype() != DType::F32 ||
                    std::ranges::none_of(wanted.values<float>(), [](float value) { return std::isnan(value); }),
                "the reference gives NaN; check its weights and the data");
        const std::vector<int64_t> next = tokens.next_tokens(expected[i]);
        sums.outputs.emplace_back(
            wanted, tokens.without_padding(actual[i]),
            OutputContext{kinds_[i], serves_task(i) ? label : kNoLabel, next, options_.needs_classes});
      });
    }
    const TaskOptions& task = options_.task;
    if (!task.mask_iou && !task.character_error_rate) return sums;
    // Maps and sequences have more axes than what a model gives beside them.
    size_t chosen = 0;
    for (size_t i = 1; i < names_.size(); ++i) {
      if (serves_task(i) && (!serves_task(chosen) || expected[i].rank() > expected[chosen].rank())) chosen = i;
    }
    if (task.mask_iou) sums.mask = MaskOverlap(expected[chosen], actual[chosen], task.mask_threshold);
    if (task.character_error_rate) sums.characters = CharacterErrors(expected[chosen], actual[chosen], task.ctc_blank);
    return sums;
  }

  void note_change(const std::string& name, const ComparisonSums& sums) {
    SampleChange change{.name = name, .sqnr = kSqnrLimit};
    for (const OutputStatistics& output : sums.outputs) {
      change.sqnr = std::min(change.sqnr, output.errors().sqnr());
      if (change.detail.empty()) change.detail = output.change();
    }
    if (change.sqnr == kSqnrLimit) return;
    changed_.insert(std::ranges::upper_bound(changed_, change.sqnr, {}, &SampleChange::sqnr), change);
    if (changed_.size() > kChangedSamples) changed_.pop_back();
  }

  // Labels describe the outputs that predict them, and not an embedding that the model gives as well.
  void keep_labelled_outputs(std::vector<OutputMetrics>& outputs) const {
    double best = -1;
    for (const OutputMetrics& output : outputs) best = output.top1 ? std::max(best, output.top1->reference) : best;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ClassSums& classes = total_.outputs[i].classes();
      require(best >= 0 || classes.labelled == 0 || options_.labels_are_optional,
              "the labels reach class {}, and output '{}' has {} classes; check the labels and --label-offset",
              classes.largest_label, names_[i], classes.classes);
      if (outputs[i].top1 && outputs[i].top1->reference < best / 2) outputs[i].top1 = outputs[i].top5 = std::nullopt;
    }
    require(best >= 0 || options_.labels.empty() || options_.labels_are_optional,
            "there are labels, but no output holds one score per class");
  }

  const Session& reference_;
  const Session& candidate_;
  const CompareOptions& options_;
  ModelPairing pairing_;
  std::vector<std::string> names_;
  std::vector<OutputKind> kinds_;
  std::unique_ptr<UserMetric> user_metric_;
  ComparisonSums total_;
  std::vector<SampleChange> changed_;
};

}  // namespace

ModelPairing::ModelPairing(const Graph& reference, const Graph& candidate)
    : inputs_(pair_names(value_names(reference, reference.inputs), value_names(candidate, candidate.inputs), "inputs")),
      outputs_(
          pair_names(value_names(reference, reference.outputs), value_names(candidate, candidate.outputs), "outputs")) {
  for (const size_t place : inputs_) input_types_.push_back(candidate[candidate.inputs[place]].dtype);
}

std::vector<Tensor> ModelPairing::candidate_inputs(const std::vector<Tensor>& inputs) const {
  std::vector<Tensor> ordered(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) ordered[inputs_[i]] = inputs[i].cast(input_types_[i]);
  return ordered;
}

std::vector<Tensor> ModelPairing::reference_order(const std::vector<Tensor>& outputs) const {
  std::vector<Tensor> ordered;
  for (const size_t place : outputs_) ordered.push_back(outputs[place]);
  return ordered;
}

std::vector<OutputKind> output_kinds(const Graph& graph) {
  std::vector<OutputKind> kinds(graph.values.size(), OutputKind::Dense);
  const auto kind_of = [&](ValueId id) -> OutputKind& { return kinds[static_cast<size_t>(id)]; };
  for (const Node& node : graph.nodes) {
    OutputKind kind = OutputKind::Dense;
    for (const ValueId id : node.inputs) kind = id == kNoValue ? kind : std::max(kind, kind_of(id));
    // Masks and routing choose by integers and go on to dense layers, whose results line up again.
    if (node.as<op::ConvT>() || node.as<op::ScatterNdT>() || node.as<op::ScatterElementsT>()) kind = OutputKind::Dense;
    if (node.as<op::NmsT>() || node.as<op::NonZeroT>() || node.as<op::TopKT>())
      kind = std::max(kind, OutputKind::Selection);
    if (node.as<op::MulticlassNmsT>()) kind = OutputKind::Detections;
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) kind_of(id) = kind;
    }
  }
  std::vector<OutputKind> result;
  for (const ValueId id : graph.outputs) result.push_back(kind_of(id));
  return result;
}

NamedSample name_outputs(const Graph& graph, const std::vector<Tensor>& outputs) {
  NamedSample sample;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = graph[graph.outputs[i]].name;
    const bool repeated = std::ranges::count(sample, name, &NamedTensor::name) > 0;
    sample.push_back({name.empty() || repeated ? fmt::format("{}output_{}", name, i) : name, outputs[i]});
  }
  return sample;
}

void for_each_in_order(size_t count, const std::function<std::function<void()>(size_t)>& work) {
  const auto threads = static_cast<size_t>(thread_count());
  const size_t window = threads == 1 ? 1 : 4 * threads;
  for (size_t first = 0; first < count; first += window) {
    std::vector<std::function<void()>> results(std::min(window, count - first));
    parallel_for(std::ssize(results),
                 [&](int64_t i) { results[static_cast<size_t>(i)] = work(first + static_cast<size_t>(i)); });
    for (const auto& result : results) result();
  }
}

Comparison compare_models(const Session& reference, const Session& candidate, const SampleSource& samples,
                          const CompareOptions& options) {
  require(samples.size() > 0, "there are no samples to compare the models on");
  Comparer comparer(reference, candidate, options);
  for_each_in_order(samples.size(), [&](size_t index) {
    return [&options, index, add = comparer.measure(samples, index)] {
      add();
      if (options.progress) options.progress(index + 1);
    };
  });
  return comparer.finish(samples.size());
}

}  // namespace bitfold
