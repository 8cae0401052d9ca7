#include "pipeline/judge.h"

#include <fmt/format.h>

#include <algorithm>

#include "evaluation/data_files.h"
#include "evaluation/hash.h"
#include "evaluation/layers.h"
#include "evaluation/timing.h"
#include "pipeline/job_files.h"
#include "pipeline/user_metric.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

constexpr double kLatencySeconds = 0.15;

std::vector<int64_t> labels_of(const Job& job, const SampleSource& samples) {
  std::vector<int64_t> labels = !job.labels.empty()         ? read_labels(job.labels, samples)
                                : !job.label_values.empty() ? job.label_values
                                                            : labels_from_folders(samples);
  require(labels.empty() || labels.size() == samples.size(), "there are {} labels for {} samples", labels.size(),
          samples.size());
  for (int64_t& label : labels) {
    if (label == kNoLabel) continue;
    label += job.label_offset;
    require(label >= 0, "--label-offset {} makes a class negative", job.label_offset);
  }
  return labels;
}

std::vector<InputHash> hash_inputs(const Job& job) {
  std::vector<InputHash> hashes;
  const auto add = [&](const char* role, const fs::path& path, const std::vector<fs::path>& files) {
    hashes.push_back({role, path.string(), sha256_of_files(files)});
  };
  add("model", job.model, files_of_model(job.model, job.checkpoint));
  if (!job.candidate.empty()) add("candidate", job.candidate, files_of_model(job.candidate));
  if (!job.calibration.path.empty()) add("calibration", job.calibration.path, list_data(job.calibration.path).files);
  if (!job.data.path.empty()) add("data", job.data.path, list_data(job.data.path).files);
  for (const auto& [role, path] : {std::pair{"labels", job.labels}, {"recipe", job.recipe}, {"ranges", job.ranges}}) {
    if (!path.empty()) add(role, path, {path});
  }
  return hashes;
}

// An option that was repeated gives one setting.
std::vector<std::pair<std::string, std::string>> settings_of(const Job& job) {
  using Setting = std::pair<std::string, std::string>;
  std::vector<Setting> settings{{"bitfold", std::string(bitfold_version())},
                                {"threads-used", std::to_string(thread_count())}};
  for (const auto& [name, text] : job.given) {
    const auto found = std::ranges::find(settings, name, &Setting::first);
    if (found == settings.end()) {
      settings.emplace_back(name, text);
    } else {
      found->second += ", " + text;
    }
  }
  return settings;
}

void add_warnings(const CandidateReport& candidate, std::vector<std::string>& warnings) {
  constexpr double kGuessingPercent = 15;
  const auto unbounded = std::ranges::find_if(
      candidate.layers, [](const LayerReport& layer) { return layer.note.ends_with("not always finite"); });
  if (unbounded != candidate.layers.end()) {
    warnings.push_back(fmt::format(
        "{}: layer '{}' is weight-only, as its input is not always finite; look for infinity in the calibration data",
        candidate.path, unbounded->name));
  }
  if (!candidate.comparison) return;
  for (const OutputMetrics& output : candidate.comparison->outputs) {
    if (!output.collapse.empty() && candidate.passed()) {
      warnings.push_back(fmt::format("{} meets its gates, but output '{}' looks collapsed: {}", candidate.path,
                                     output.name, output.collapse));
    }
    if (!output.top1 || output.top1->reference >= kGuessingPercent) continue;
    const std::string doubt =
        fmt::format("the reference's own top-1 is {:.1f}%; check the labels, --label-offset, --mean, --std and --bgr",
                    output.top1->reference);
    if (std::ranges::count(warnings, doubt) == 0) warnings.push_back(doubt);
  }
}

// Says where to look in each failed check on accuracy.
void blame_layers(CandidateReport& report) {
  constexpr size_t kBlamed = 3;
  constexpr double kPeerMargin = 6;
  std::vector<std::string> names;
  for (const size_t index : report.worst_layers) {
    const LayerReport& layer = report.layers[index];
    const LayerReport& worst = report.layers[report.worst_layers[0]];
    if (names.size() == kBlamed || layer.output_sqnr.value_or(0) > worst.output_sqnr.value_or(0) + kPeerMargin) break;
    names.push_back("'" + layer.name + "'");
  }
  for (Check& check : report.checks) {
    if (check.passed || names.empty() || check.name == "max-size") continue;
    check.message +=
        fmt::format("; most of the error comes from layer{} {}", names.size() > 1 ? "s" : "", fmt::join(names, ", "));
  }
}

}  // namespace

Judge::Judge(const Job& job, const SampleSource* samples, const std::vector<size_t>& indices)
    : job_(job), source_(samples) {
  const Gates& gates = job.gates;
  const bool has_labels = !job.labels.empty() || !job.label_values.empty();
  if (!job.baseline.empty()) baselines_ = read_report_figures(job.baseline);
  require(job.baseline.empty() || !baselines_.empty(), "{}: the report has no model in it", job.baseline.string());
  if (samples == nullptr) {
    require(!gates.on_accuracy() && !has_labels && (baselines_.empty() || !baselines_[0].comparison),
            "labels and gates on accuracy need samples to measure on; give --eval or --calibration");
    return;
  }
  samples_.emplace(*samples, indices);
  if (const std::vector<int64_t> labels = labels_of(job, *samples); !labels.empty()) {
    for (const size_t index : indices) options_.labels.push_back(labels[index]);
  }
  require(!gates.max_top1_drop || !options_.labels.empty(),
          "--max-top1-drop needs --labels, or images in class subfolders");
  options_.labels_are_optional = !has_labels && !gates.max_top1_drop;
  options_.task = job.task;
  options_.task.mask_iou = job.task.mask_iou || gates.min_mask_iou;
  options_.task.character_error_rate = job.task.character_error_rate || gates.max_cer;
  options_.needs_classes = gates.max_kl || gates.min_agreement;
  options_.make_user_metric = user_metric_of(job, *samples_);
  require(options_.make_user_metric || (!gates.min_metric && !gates.max_metric),
          "--min-metric and --max-metric need --metric-command");
  options_.progress = [&job, total = indices.size()](size_t done) { show_progress(job, "Comparing", done, total); };
}

void Judge::set_reference(Graph reference) {
  in_context(job_.model.string(), [&] { reference_.emplace(std::move(reference)); });
}

Comparison Judge::compare(const Session& candidate) const {
  return compare_models(*reference_, candidate, *samples_, options_);
}

// The few samples that a small calibration set can spare may all be blank, so a collapse must also show on more.
void Judge::confirm_collapse(const Session& candidate, Comparison& comparison) const {
  constexpr size_t kConvincingSamples = 8;
  const size_t count = std::min(source_->size(), 2 * kConvincingSamples);
  if (samples_->size() >= std::min(count, kConvincingSamples) || check_accuracy(comparison, {})[0].passed) return;
  const SampleSubset more(*source_, spread_evenly(source_->size(), count));
  const Comparison wider = compare_models(*reference_, candidate, more);
  for (size_t i = 0; i < wider.outputs.size(); ++i) {
    if (wider.outputs[i].collapse.empty()) comparison.outputs[i].collapse.clear();
  }
}

bool Judge::wants_details() const { return job_.full_report || job_.json || !job_.reports.empty(); }

std::optional<double> Judge::latency(const Session& session, const std::vector<Tensor>& inputs) const {
  if (!wants_details() && job_.command != Command::Compare) return std::nullopt;
  return time_model(session, inputs, kLatencySeconds).median_ms;
}

const CandidateReport& Judge::baseline_for(const CandidateReport& report) const {
  const auto likeness = [&](const CandidateReport& earlier) {
    const fs::path before = earlier.path;
    const fs::path now = report.path;
    return (before.filename() == now.filename()) + (before.extension() == now.extension());
  };
  return *std::ranges::max_element(baselines_, {}, likeness);
}

void Judge::examine(const Graph& candidate, CandidateReport& report) const {
  report.layers = describe_layers(candidate);
  report.precision = summarize_precision(report.layers);
  std::optional<Session> session;
  if (measures()) {
    in_context(report.path, [&] { session.emplace(candidate); });
    report.comparison = compare(*session);
    confirm_collapse(*session, *report.comparison);
    report.checks = check_accuracy(*report.comparison, job_.gates);
  }
  if (!baselines_.empty())
    report.checks.push_back(check_baseline(report, baseline_for(report), job_.gates, job_.baseline_tolerance));
  if (session && (wants_details() || !report.passed())) {
    analyze_layers(*reference_, *session, *samples_, job_.memory_limit, report);
    blame_layers(report);
  }
  if (session)
    report.median_ms =
        latency(*session, ModelPairing(reference_->graph(), candidate).candidate_inputs(samples_->load(0)));
  if (job_.gates.max_size) report.checks.push_back(check_size(report.bytes, *job_.gates.max_size));
}

void Judge::complete(Report& report) const {
  report.reference = model_facts(job_.model, job_.checkpoint);
  if (measures()) report.reference.median_ms = latency(*reference_, samples_->load(0));
  for (const std::string& warning : unused_image_options(job_)) report.warnings.push_back(warning);
  for (const CandidateReport& candidate : report.candidates) add_warnings(candidate, report.warnings);
  report.settings = settings_of(job_);
  if (wants_details()) report.inputs = hash_inputs(job_);
}

JobResult publish_report(const Job& job, Report report, OutputFiles& files) {
  for (const fs::path& path : job.reports) files.write(path, render_report(report, path));
  files.commit();
  for (const std::string& warning : report.warnings) tell(job, "warning: " + warning);
  return {report.passed(), job.json ? to_json(report) : to_summary(report), std::move(report)};
}

}  // namespace bitfold
