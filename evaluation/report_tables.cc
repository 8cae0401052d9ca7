#include "evaluation/report_tables.h"

#include <fmt/format.h>

#include <algorithm>

#include "evaluation/statistics.h"

namespace bitfold {
namespace {

std::string figure_cell(std::optional<double> figure, const char* format, double scale = 1) {
  return figure ? fmt::format(fmt::runtime(format), *figure * scale) : "";
}

std::string sqnr_cell(std::optional<double> sqnr) {
  return sqnr == kSqnrLimit ? "exact" : figure_cell(sqnr, "{:.1f} dB");
}

std::string latency_cell(std::optional<double> ms) { return figure_cell(ms, ms < 100 ? "{:.3g} ms" : "{:.0f} ms"); }

std::string accuracy_cell(const std::optional<Accuracy>& accuracy) {
  return accuracy ? fmt::format("{:.2f} to {:.2f}%", accuracy->reference, accuracy->candidate) : "";
}

std::string change_cell(const std::optional<Accuracy>& accuracy) {
  if (!accuracy) return "";
  return fmt::format("{:+.2f} ({:+.2f} to {:+.2f})", accuracy->candidate - accuracy->reference, accuracy->change_low,
                     accuracy->change_high);
}

}  // namespace

std::string verdict_of(const Report& report) {
  if (!report.passed()) return report.command == "quantize" ? "Failed: no model was written" : "Failed";
  return report.measured_on.empty() ? "Done" : "Passed";
}

std::string measurement_of(const Report& report) {
  if (!report.measured_on.empty()) return fmt::format("Measured on {}.", report.measured_on);
  return "Accuracy was not measured: there was no data. Give --calibration or --eval, or run `bitfold compare`.";
}

Table models_table(const Report& report) {
  const ModelFacts& reference = report.reference;
  Table table{{"Model", "Size", "Latency", "Target", "Precision"},
              {reference.path, format_bytes(reference.bytes), latency_cell(reference.median_ms), "", ""}};
  for (const CandidateReport& model : report.candidates) {
    const double share = static_cast<double>(model.bytes) / static_cast<double>(std::max<uint64_t>(reference.bytes, 1));
    table.push_back({model.path, fmt::format("{} ({:.1f}%)", format_bytes(model.bytes), 100 * share),
                     latency_cell(model.median_ms), model.target, model.precision});
  }
  return table;
}

Table checks_table(const CandidateReport& candidate) {
  Table table{{"Check", "Result", "Finding"}};
  for (const Check& check : candidate.checks)
    table.push_back({check.name, check.passed ? "passed" : "FAILED", check.message});
  return table;
}

Table outputs_table(const Comparison& comparison) {
  Table table{{"Output", "Cosine", "SQNR", "KL", "Agreement", "Top-1", "Change (95% interval)", "Top-5", "Perplexity"}};
  for (const OutputMetrics& output : comparison.outputs) {
    const auto& perplexity = output.perplexity;
    table.push_back({output.name, figure_cell(output.cosine, "{:.6f}"), sqnr_cell(output.sqnr),
                     figure_cell(output.kl, "{:.3g}"), figure_cell(output.agreement, "{:.2f}%", 100),
                     accuracy_cell(output.top1), change_cell(output.top1), accuracy_cell(output.top5),
                     perplexity ? fmt::format("{:.2f} to {:.2f}", perplexity->reference, perplexity->candidate) : ""});
  }
  return table;
}

Table task_table(const Comparison& comparison) {
  Table table{{"Task metric", "Value"}};
  if (comparison.mask_iou) table.push_back({"Mask IoU", figure_cell(comparison.mask_iou, "{:.4f}")});
  if (comparison.character_error_rate)
    table.push_back({"Character error rate", figure_cell(comparison.character_error_rate, "{:.4f}")});
  if (comparison.user_metric) table.push_back({"Your metric", figure_cell(comparison.user_metric, "{:.6g}")});
  return table;
}

Table changed_samples_table(const Comparison& comparison) {
  Table table{{"Sample", "SQNR", "Change"}};
  for (const SampleChange& sample : comparison.changed_samples)
    table.push_back({sample.name, sqnr_cell(sample.sqnr), sample.detail});
  return table;
}

Table input_ranges_table(const Comparison& comparison) {
  Table table{{"Input", "Least", "Greatest", "Mean", "Deviation"}};
  for (const InputStatistics& input : comparison.inputs) {
    table.push_back({input.name});
    for (const double figure : {input.min, input.max, input.mean, input.deviation})
      table.back().push_back(figure_cell(figure, "{:.4g}"));
  }
  return table;
}

Table worst_layers_table(const CandidateReport& candidate) {
  Table table{{"Layer", "Precision", "Own SQNR", "At the outputs", "Fix, for the recipe's \"layers\""}};
  for (const size_t index : candidate.worst_layers) {
    const LayerReport& layer = candidate.layers[index];
    table.push_back({layer.name, layer.precision, sqnr_cell(layer.own_sqnr), sqnr_cell(layer.output_sqnr), layer.fix});
  }
  return table;
}

Table layers_table(const std::vector<LayerReport>& layers) {
  Table table{{"Layer", "Type", "Precision", "Weights", "Bytes", "Bits/weight", "Own SQNR", "Weights alone",
               "Activations alone", "Accumulated", "Note"}};
  for (const LayerReport& layer : layers) {
    const bool stored = layer.bytes > 0 && layer.weights > 0;
    table.push_back(
        {layer.name, layer.type, layer.precision, layer.weights > 0 ? std::to_string(layer.weights) : "",
         stored ? std::to_string(layer.bytes) : "",
         stored ? fmt::format("{:.2f}", 8 * static_cast<double>(layer.bytes) / static_cast<double>(layer.weights)) : "",
         sqnr_cell(layer.own_sqnr), sqnr_cell(layer.weight_sqnr), sqnr_cell(layer.activation_sqnr),
         sqnr_cell(layer.accumulated_sqnr), layer.note});
  }
  return table;
}

Table hashes_table(const Report& report) {
  Table table{{"Role", "Path", "SHA-256"}};
  for (const InputHash& input : report.inputs) table.push_back({input.role, input.path, input.sha256});
  return table;
}

Table settings_table(const Report& report) {
  Table table{{"Setting", "Value"}};
  for (const auto& [name, value] : report.settings) table.push_back({name, value});
  return table;
}

}  // namespace bitfold
