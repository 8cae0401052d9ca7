#include <fmt/format.h>

#include <algorithm>

#include "evaluation/html_page.h"
#include "evaluation/report.h"
#include "evaluation/report_charts.h"
#include "evaluation/report_tables.h"

namespace bitfold {
namespace {

std::string figure_card(std::string_view label, const std::string& figure, const std::string& remark) {
  return fmt::format(R"(<div class="figure">{}<b>{}</b>{}</div>)", label, figure, escape_markup(remark));
}

std::string accuracy_cards(const Comparison& comparison) {
  const auto& outputs = comparison.outputs;
  std::string cards;
  const auto labelled =
      std::ranges::find_if(outputs, [](const OutputMetrics& output) { return output.top1.has_value(); });
  if (labelled != outputs.end()) {
    cards += figure_card("Top-1", fmt::format("{:.2f}%", labelled->top1->candidate),
                         fmt::format("from {:.2f}%", labelled->top1->reference));
  }
  const auto diverged = std::ranges::max_element(outputs, {}, &OutputMetrics::kl);
  if (diverged != outputs.end() && diverged->kl) {
    cards += figure_card("KL divergence", fmt::format("{:.3g}", *diverged->kl),
                         fmt::format("top class agrees in {:.1f}%", 100 * diverged->agreement.value_or(0)));
  }
  const auto noisiest =
      std::ranges::min_element(outputs, {}, [](const OutputMetrics& output) { return output.sqnr.value_or(1e9); });
  if (noisiest != outputs.end() && noisiest->sqnr) {
    cards += figure_card(
        "SQNR", fmt::format("{:.1f} dB", *noisiest->sqnr),
        outputs.size() > 1 ? "on the worst output" : fmt::format("cosine {:.5f}", noisiest->cosine.value_or(0)));
  }
  return cards;
}

std::string headline_cards(const ModelFacts& reference, const CandidateReport& candidate) {
  std::string cards = candidate.comparison ? accuracy_cards(*candidate.comparison) : "";
  cards += figure_card("Size", format_bytes(candidate.bytes), "from " + format_bytes(reference.bytes));
  if (candidate.median_ms && reference.median_ms) {
    cards += figure_card("Latency on bitfold's runtime", fmt::format("{:.3g} ms", *candidate.median_ms),
                         fmt::format("from {:.3g} ms", *reference.median_ms));
  }
  return R"(<div class="figures">)" + cards + "</div>\n";
}

std::string layers_section(const std::vector<LayerReport>& layers) {
  std::vector<std::string> histograms{"Output values and chosen range"};
  for (const LayerReport& layer : layers) histograms.push_back(histogram_chart(layer));
  const bool drawn =
      std::ranges::any_of(layers, [](const LayerReport& layer) { return !layer.histogram.counts.empty(); });
  return html_section("Every layer", "Click a heading to sort.",
                      html_table(layers_table(layers), drawn ? histograms : std::vector<std::string>()));
}

std::string candidate_html(const Report& report, const CandidateReport& candidate) {
  const Comparison comparison = candidate.comparison.value_or(Comparison());
  std::string html = report.candidates.size() > 1 ? "<h2>" + escape_markup(candidate.path) + "</h2>" : "";
  html += headline_cards(report.reference, candidate);
  html += html_section("Checks", "", html_table(checks_table(candidate)));
  html += html_section("Outputs", "", html_table(outputs_table(comparison)) + html_table(task_table(comparison)));
  html += html_section(
      "Error along the network",
      "Higher is better. Dots: each layer's own SQNR, in orange for those that hurt most. Line: accumulated SQNR.",
      error_chart(candidate));
  html += html_section("The layers that hurt most", "Ranked by the outputs' SQNR when that layer alone is quantized.",
                       html_table(worst_layers_table(candidate)));
  html += html_section("Size against error",
                       "The models that the precision search measured; the chosen one is orange. Lower is better.",
                       search_chart(candidate.search));
  html += html_section("The input range seen", "Wrong preprocessing shows here.",
                       html_table(input_ranges_table(comparison)));
  html += html_section("The samples that changed most", "", html_table(changed_samples_table(comparison)));
  return html + layers_section(candidate.layers);
}

}  // namespace

std::string to_html(const Report& report) {
  const std::string title = fmt::format("bitfold {}: {}", report.command, report.reference.path);
  std::string body =
      fmt::format(R"(<h1><span class="verdict{}">{}</span>{}</h1><p>{}</p>)", report.passed() ? "" : " failed",
                  verdict_of(report), escape_markup(title), escape_markup(measurement_of(report)));
  for (const std::string& warning : report.warnings) body += R"(<p class="warning">)" + escape_markup(warning) + "</p>";
  for (const CandidateReport& candidate : report.candidates) body += candidate_html(report, candidate);
  body += html_section("Models", "", html_table(models_table(report)));
  body += html_section("Settings", "", html_table(settings_table(report)));
  body += html_section("Input hashes", "", html_table(hashes_table(report)));
  return html_page(title, body);
}

}  // namespace bitfold
