// What a run measured: one data model for the terminal summary, JSON, Markdown, JUnit and the HTML page.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/quantization.h"

namespace bitfold {

// A figure of each model.
struct FigurePair {
  double reference = 0;
  double candidate = 0;
};

// In percent. The change's 95% confidence interval is in points.
struct Accuracy : FigurePair {
  double change_low = 0;
  double change_high = 0;
};

// Pooled over all samples. A figure is absent where it means nothing for the output.
struct OutputMetrics {
  std::string name;
  std::optional<double> cosine;
  std::optional<double> sqnr;  // dB
  std::optional<double> kl;
  std::optional<double> agreement;
  std::optional<Accuracy> top1;
  std::optional<Accuracy> top5;
  std::optional<FigurePair> perplexity;
  std::string collapse;  // what was seen; empty for a sound output
};

struct SampleChange {
  std::string name;
  double sqnr = 0;
  std::string detail;  // such as "class 3 became 5"
};

// The values that one input took.
struct InputStatistics {
  std::string name;
  double min = 0;
  double max = 0;
  double mean = 0;
  double deviation = 0;
};

struct Comparison {
  size_t samples = 0;
  std::vector<OutputMetrics> outputs;
  std::optional<double> mask_iou;
  std::optional<double> character_error_rate;
  std::optional<double> user_metric;
  std::vector<SampleChange> changed_samples;  // the worst first
  std::vector<InputStatistics> inputs;
};

// One gate, or the test for collapse.
struct Check {
  std::string name;  // such as "max-kl"
  bool passed = true;
  std::string message;
};

struct Histogram {
  Range span;
  std::vector<int64_t> counts;
};

struct LayerReport {
  std::string name;
  std::string type;
  std::string precision;  // such as "static, 8 bits"
  int bits = 32;
  int64_t weights = 0;
  uint64_t bytes = 0;
  std::string note;  // why it stayed in float, or wider than asked

  // SQNR in dB at the layer's output, given the float model's input: with its weights alone quantized, with its
  // activations alone, and with both.
  std::optional<double> weight_sqnr;
  std::optional<double> activation_sqnr;
  std::optional<double> own_sqnr;
  std::optional<double> accumulated_sqnr;  // with every earlier layer quantized too
  std::optional<double> output_sqnr;       // of the model's worst output, with this layer alone quantized

  Histogram histogram;                   // of the float model's values at the layer's output
  std::optional<Range> range;            // what the output's codes cover
  std::string fix;                       // a rule for a recipe's "layers"
  std::vector<std::string> rounded_for;  // the integer layers that its rounding serves, itself included
};

// One model that the precision search measured.
struct SearchPoint {
  uint64_t bytes = 0;
  double error = 0;
  bool chosen = false;
};

struct ModelFacts {
  std::string path;
  uint64_t bytes = 0;
  std::optional<double> median_ms;
};

struct CandidateReport : ModelFacts {
  std::string target;
  std::string precision;                 // such as "52 layers static at 8 bits, 1 in float"
  std::optional<Comparison> comparison;  // absent when accuracy was not measured
  std::vector<Check> checks;
  std::vector<LayerReport> layers;
  std::vector<size_t> worst_layers;  // indices in `layers`, the one that hurts most first
  std::vector<SearchPoint> search;

  bool passed() const;
};

struct InputHash {
  std::string role;  // such as "calibration"
  std::string path;
  std::string sha256;
};

struct Report {
  std::string command;
  ModelFacts reference;
  std::vector<CandidateReport> candidates;  // one per output file
  std::string measured_on;                  // such as "16 calibration samples that were not used to fit"
  std::vector<std::string> warnings;
  std::vector<InputHash> inputs;
  std::vector<std::pair<std::string, std::string>> settings;

  bool passed() const;
};

std::string to_summary(const Report& report);
std::string to_json(const Report& report);
std::string to_markdown(const Report& report);
std::string to_junit(const Report& report);
std::string to_html(const Report& report);

// Fails unless the extension is .json, .md, .xml or .html.
void check_report_path(const std::filesystem::path& path);
// In the format that the extension names.
std::string render_report(const Report& report, const std::filesystem::path& path);

// The figures and sizes of a JSON report that this or an earlier release wrote.
std::vector<CandidateReport> read_report_figures(const std::filesystem::path& path);

}  // namespace bitfold
