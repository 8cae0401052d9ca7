#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "converter/export/export.h"
#include "evaluation/layers.h"
#include "evaluation/text.h"
#include "pipeline/job_files.h"
#include "pipeline/judge.h"
#include "pipeline/precision_search.h"
#include "pipeline/recipe.h"
#include "pipeline/rescue.h"

namespace bitfold {
namespace {

Recipe recipe_of(const Job& job) {
  Recipe recipe;
  if (!job.recipe_json.empty())
    recipe = in_context("the recipe", [&] { return parse_recipe(parse_json(job.recipe_json)); });
  if (!job.recipe.empty())
    recipe = in_context(job.recipe.string(), [&] { return parse_recipe(read_json_file(job.recipe)); });
  for (const auto& [key, text] : job.settings) set_recipe_key(recipe, key, text);
  if (!job.ranges.empty()) {
    recipe.settings.ranges = in_context(job.ranges.string(), [&] { return parse_ranges(read_json_file(job.ranges)); });
  }
  recipe.settings.memory_limit = job.memory_limit;
  return recipe;
}

// Which samples are fitted on, and which measured on.
class SamplePlan {
 public:
  SamplePlan(const Job& job, const Graph& graph) {
    if (!job.calibration.empty()) calibration_ = open_data(job.calibration, graph, job.images);
    if (!job.data.empty()) evaluation_ = open_data(job.data, graph, job.images);
    if (evaluation_) {
      measured_ = spread_evenly(evaluation_->size(), evaluation_->size());
      std::error_code no_paths;
      const bool reused = std::filesystem::equivalent(job.data.path, job.calibration.path, no_paths);
      description_ =
          counted(measured_.size(), "sample") + (reused ? " that also served to fit, which flatters the result" : "");
    } else if (calibration_) {
      hold_back(job.gates.on_accuracy() || !job.labels.empty() || !job.label_values.empty() || !job.baseline.empty());
    }
  }

  const SampleSource* fitted() const { return rest_ ? &*rest_ : calibration_.get(); }
  const SampleSource* measured_source() const { return evaluation_ ? evaluation_.get() : calibration_.get(); }
  const std::vector<size_t>& measured() const { return measured_; }
  const std::string& description() const { return description_; }

 private:
  // A few samples show a collapse. A gate needs more.
  void hold_back(bool gated) {
    constexpr size_t kTooFewToSpare = 4;
    const size_t total = calibration_->size();
    if (total < kTooFewToSpare) {
      measured_ = spread_evenly(total, total);
      description_ = counted(total, "calibration sample") + " that also served to fit, which flatters the result";
      return;
    }
    measured_ = spread_evenly(total, gated ? std::min<size_t>(total / 4, 256) : std::min<size_t>((total + 7) / 8, 16));
    std::vector<size_t> rest = spread_evenly(total, total);
    std::erase_if(rest, [&](size_t index) { return std::ranges::binary_search(measured_, index); });
    rest_.emplace(*calibration_, std::move(rest));
    description_ = counted(measured_.size(), "calibration sample") + " held back from the fit";
  }

  std::unique_ptr<SampleSource> calibration_;
  std::unique_ptr<SampleSource> evaluation_;
  std::optional<SampleSubset> rest_;
  std::vector<size_t> measured_;
  std::string description_;
};

// One run of the quantizer, and the outputs that it serves.
struct Fit {
  Target target;
  std::vector<size_t> outputs;
  Graph graph;  // float, and optimized for the target
};

bool has_embedding_table(const Graph& graph) {
  return std::ranges::any_of(
      graph.nodes, [&](const Node& node) { return node.as<op::GatherT>() && describe_layer(graph, node).weights > 0; });
}

// With float arithmetic, what is fused changes no result. So one weight-only fit can serve several runtimes.
void narrow_to_suit(Target& target, const Target& other) {
  std::erase_if(target.fused_activations,
                [&](op::ActivationKind kind) { return std::ranges::count(other.fused_activations, kind) == 0; });
  target.fuses_residual = target.fuses_residual && other.fuses_residual;
  target.fuses_post_affine = target.fuses_post_affine && other.fuses_post_affine;
  target.native_operators = target.native_operators && other.native_operators;
  target.blocked_weights = target.blocked_weights && other.blocked_weights;
  target.packed_tables = target.packed_tables && other.packed_tables;
  target.integer_zero_points = target.integer_zero_points || other.integer_zero_points;
}

bool is_weight_only(const Settings& settings) {
  return settings.precision.mode == Mode::WeightOnly && std::ranges::none_of(settings.rules, [](const LayerRule& rule) {
           return rule.precision.mode == Mode::Static || rule.precision.mode == Mode::Hybrid;
         });
}

std::vector<Fit> plan_fits(const Graph& model, const std::vector<const Target*>& targets, const Recipe& recipe) {
  // A search weighs each format's own sizes.
  const bool weight_only = is_weight_only(recipe.settings) && !recipe.auto_bits;
  const bool has_table = has_embedding_table(model);
  std::vector<Fit> fits;
  for (size_t output = 0; output < targets.size(); ++output) {
    const Target& target = *targets[output];
    auto fit = std::ranges::find_if(fits, [&](const Fit& earlier) {
      return earlier.target == target ||
             (weight_only && (!has_table || earlier.target.packed_tables == target.packed_tables));
    });
    if (fit == fits.end()) fit = fits.insert(fit, {.target = target});
    narrow_to_suit(fit->target, target);
    fit->outputs.push_back(output);
  }
  return fits;
}

// What the model as a whole, and then each rule, asks the target to hold.
std::vector<ExportPlan> export_plans(const Settings& settings, Mode mode) {
  const Precision& model = settings.precision;
  std::vector<Precision> asked{model};
  for (const LayerRule& rule : settings.rules) asked.push_back(rule.precision);
  std::vector<ExportPlan> plans;
  for (const Precision& precision : asked) {
    const Mode own = precision.mode.value_or(mode);
    if (own == Mode::Float && !plans.empty()) continue;
    plans.push_back({.quantized = own != Mode::Float,
                     .arithmetic = own == Mode::Static   ? op::Arithmetic::Static
                                   : own == Mode::Hybrid ? op::Arithmetic::Hybrid
                                                         : op::Arithmetic::Float,
                     .bits = precision.bits.value_or(model.bits.value_or(8)),
                     .block = precision.block.value_or(model.block.value_or(0)),
                     .asymmetric = !precision.symmetric.value_or(model.symmetric.value_or(true))});
  }
  return plans;
}

// Such as a recurrent layer's weights, or a constant that is multiplied from the left.
void warn_of_float_weights(const Graph& graph, const std::string& path, std::vector<std::string>& warnings) {
  constexpr int64_t kWorthMentioning = 1 << 16;
  int64_t packed = 0;
  int64_t floats = 0;
  const Value* largest = nullptr;
  for (const Value& value : graph.values) {
    if (value.packed) packed += element_count(value.packed->shape);
    if (!value.constant || value.dtype != DType::F32) continue;
    floats += value.constant->size();
    if (largest == nullptr || value.constant->size() > largest->constant->size()) largest = &value;
  }
  if (floats <= std::max(packed, kWorthMentioning)) return;
  warnings.push_back(fmt::format("{}: {}% of the model's constants stay in float; the largest is '{}', of shape {}",
                                 path, 100 * floats / (floats + packed), largest->name,
                                 to_string(largest->constant->shape())));
}

// As written, a hybrid layer may be a weight-only one after nodes that round its input.
void name_hybrid_layers(const Graph& fitted, CandidateReport& candidate) {
  std::map<std::string, std::string> hybrid;
  for (const LayerReport& layer : describe_layers(fitted)) {
    if (layer.precision.starts_with("hybrid")) hybrid[layer.name] = layer.precision;
  }
  for (LayerReport& layer : candidate.layers) {
    if (layer.bits < 32 && hybrid.contains(layer.name)) layer.precision = hybrid[layer.name];
  }
  candidate.precision = summarize_precision(candidate.layers);
}

class QuantizeRun {
 public:
  explicit QuantizeRun(const Job& job)
      : job_(job),
        targets_(output_targets(job)),
        recipe_(recipe_of(job)),
        model_(read_job_model(job)),
        inputs_(check_job_outputs(job)),
        samples_(job, model_),
        judge_(job, samples_.measured_source(), samples_.measured()),
        models_(inputs_),
        notes_(inputs_),
        report_{.command = "quantize",
                .candidates = std::vector<CandidateReport>(targets_.size()),
                .measured_on = samples_.description()} {}

  JobResult run() {
    std::vector<Fit> fits = plan_fits(model_, targets_, recipe_);
    require(fits.size() == 1 || (job_.save_ranges.empty() && (job_.save_recipe.empty() || !recipe_.auto_bits)),
            "these outputs are fitted separately, so --save-ranges and --save-recipe need a run for each");
    for (Fit& fit : fits) prepare(fit);
    if (judge_.measures()) {
      const auto native = std::ranges::find(fits, native_target(), &Fit::target);
      judge_.set_reference(native != fits.end() ? native->graph : optimized_for(job_, model_, native_target()));
    }
    for (const Fit& fit : fits) carry_out(fit);
    judge_.complete(report_);
    if (report_.passed()) models_.commit();
    return publish_report(job_, std::move(report_), notes_);
  }

 private:
  // Everything that can be refused is refused here, before the long work.
  void prepare(Fit& fit) const {
    fit.graph = optimized_for(job_, model_, fit.target);
    const std::vector<LayerReport> layers = describe_layers(fit.graph);
    require(std::ranges::none_of(layers, [](const LayerReport& layer) { return layer.bits < 32; }),
            "{}: is quantized already; give the float model, or change its format with `bitfold convert`",
            job_.model.string());
    const std::filesystem::path& blamed = !job_.recipe.empty()   ? job_.recipe
                                          : !job_.ranges.empty() ? job_.ranges
                                                                 : job_.model;
    in_context(blamed.string(), [&] { check_settings(fit.graph, recipe_.settings); });
    const Mode mode = resolve_mode(fit.graph, recipe_.settings, samples_.fitted() != nullptr);
    for (const size_t output : fit.outputs) {
      for (const ExportPlan& plan : export_plans(recipe_.settings, mode)) {
        in_context(job_.outputs[output].string(), [&] { check_exportable(fit.graph, *targets_[output], plan); });
      }
    }
  }

  SearchResult fit_model(const Fit& fit) const {
    const auto progress = [&](std::string_view stage, size_t done, size_t total) {
      show_progress(job_, stage, done, total);
    };
    const auto file_size = [&](const Graph& graph) {
      OutputFiles discarded(inputs_);
      write_model(graph, job_.outputs[fit.outputs[0]], fit.target, discarded);
      return discarded.size();
    };
    const auto compare = [&](const Graph& graph) {
      return judge_.compare(Session(as_written(graph, fit.target).value_or(graph)));
    };
    const SearchProblem problem{fit.graph,  samples_.fitted(), recipe_.settings, fit.target,
                                job_.gates, file_size,         compare,          progress};
    if (recipe_.auto_bits) return search_precision(problem);
    SearchResult result{quantize(fit.graph, samples_.fitted(), recipe_.settings, fit.target,
                                 [&](size_t done, size_t total) { progress("Quantizing", done, total); }),
                        recipe_.settings};
    if (judge_.measures()) rescue_sensitive_layers(problem, judge_.reference(), result);
    return result;
  }

  void carry_out(const Fit& fit) {
    auto [quantized, settings, search] = in_context(job_.model.string(), [&] { return fit_model(fit); });
    settings.precision.mode = quantized.mode;
    if (!job_.save_recipe.empty() && fit.outputs[0] == 0) notes_.write(job_.save_recipe, recipe_to_json(settings));
    if (!job_.save_ranges.empty()) notes_.write(job_.save_ranges, ranges_to_json(quantized.tensors));
    for (const size_t output : fit.outputs) {
      const Target& target = *targets_[output];
      const Graph graph = target == fit.target ? quantized.graph : optimized_for(job_, quantized.graph, target);
      CandidateReport& candidate = report_.candidates[output];
      candidate = write_output(job_, graph, job_.outputs[output], target, models_);
      candidate.search = search;
      judge_.examine(as_written(graph, target).value_or(graph), candidate);
      name_hybrid_layers(graph, candidate);
      if (recipe_.settings.rules.empty() && !recipe_.auto_bits && quantized.mode != Mode::Float) {
        warn_of_float_weights(graph, candidate.path, report_.warnings);
      }
    }
  }

  const Job& job_;
  std::vector<const Target*> targets_;
  Recipe recipe_;
  Graph model_;
  std::vector<std::filesystem::path> inputs_;
  SamplePlan samples_;
  Judge judge_;
  OutputFiles models_;  // kept only if every gate is met
  OutputFiles notes_;   // reports, the recipe and the ranges
  Report report_;
};

}  // namespace

JobResult quantize_job(const Job& job) {
  require(!job.outputs.empty(), "give the file to write with -o");
  return QuantizeRun(job).run();
}

}  // namespace bitfold
