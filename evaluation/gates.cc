#include "evaluation/gates.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "evaluation/text.h"
#include "graph/error.h"

namespace bitfold {
namespace {

using Figure = std::optional<double>;

struct GateRule {
  std::string_view name;
  std::string_view label;
  std::optional<double> Gates::*limit;
  Figure (*of_output)(const OutputMetrics&);  // or else:
  Figure Comparison::*of_model;
  std::string_view needs;
  // Turns the figure into an error that is 0 for a perfect model, and gives the least growth that is not noise.
  double (*as_error)(double);
  double noise;

  bool is_minimum() const { return name.starts_with("min"); }
};

constexpr double as_is(double figure) { return figure; }
constexpr double short_of_one(double figure) { return 1 - figure; }

const std::array<GateRule, 10> kGateRules{{
    {"max-top1-drop", "the drop in top-1", &Gates::max_top1_drop,
     [](const OutputMetrics& output) {
       return output.top1 ? Figure(output.top1->reference - output.top1->candidate) : Figure();
     },
     nullptr, "labels and an output of class scores", as_is, 1},
    {"min-agreement", "agreement", &Gates::min_agreement, [](const OutputMetrics& output) { return output.agreement; },
     nullptr, "an output of class scores, integers or boxes", short_of_one, 0.01},
    {"min-cosine", "cosine", &Gates::min_cosine, [](const OutputMetrics& output) { return output.cosine; }, nullptr,
     "a float output", short_of_one, 1e-8},
    {"min-sqnr", "SQNR", &Gates::min_sqnr, [](const OutputMetrics& output) { return output.sqnr; }, nullptr,
     "a float output", [](double sqnr) { return std::pow(10.0, -sqnr / 10); }, 1e-8},
    {"max-kl", "KL", &Gates::max_kl, [](const OutputMetrics& output) { return output.kl; }, nullptr,
     "an output of class scores", as_is, 1e-6},
    {"max-perplexity-rise", "the rise in perplexity", &Gates::max_perplexity_rise,
     [](const OutputMetrics& output) {
       return output.perplexity ? Figure(100 * (output.perplexity->candidate / output.perplexity->reference - 1))
                                : Figure();
     },
     nullptr, "token ids as an input and their logits as an output", as_is, 0.5},
    {"min-mask-iou", "mask IoU", &Gates::min_mask_iou, nullptr, &Comparison::mask_iou, "a mask", short_of_one, 0.002},
    {"max-cer", "the character error rate", &Gates::max_cer, nullptr, &Comparison::character_error_rate, "CTC scores",
     as_is, 0.002},
    {"min-metric", "the metric", &Gates::min_metric, nullptr, &Comparison::user_metric, "--metric-command",
     [](double figure) { return -figure; }, 0},
    {"max-metric", "the metric", &Gates::max_metric, nullptr, &Comparison::user_metric, "--metric-command", as_is, 0},
}};

struct WorstFigure {
  Figure value;
  std::string place;
};

WorstFigure worst_figure(const Comparison& comparison, const GateRule& rule) {
  if (rule.of_output == nullptr) return {comparison.*rule.of_model, ""};
  WorstFigure worst;
  for (const OutputMetrics& output : comparison.outputs) {
    const Figure figure = rule.of_output(output);
    if (!figure || (worst.value && (rule.is_minimum() ? *figure >= *worst.value : *figure <= *worst.value))) continue;
    worst = {figure, comparison.outputs.size() > 1 ? fmt::format(" on '{}'", output.name) : ""};
  }
  return worst;
}

Check check_collapse(const Comparison& comparison) {
  for (const OutputMetrics& output : comparison.outputs) {
    if (output.collapse.empty()) continue;
    return {"collapse", false, fmt::format("output '{}' collapsed: {}", output.name, output.collapse)};
  }
  return {"collapse", true, "no output collapsed"};
}

}  // namespace

bool Gates::on_accuracy() const {
  return std::ranges::any_of(kGateRules, [&](const GateRule& rule) { return (this->*rule.limit).has_value(); });
}

std::vector<Check> check_accuracy(const Comparison& comparison, const Gates& gates) {
  if (!gates.on_accuracy()) return {check_collapse(comparison)};
  std::vector<Check> checks;
  for (const GateRule& rule : kGateRules) {
    const Figure& limit = gates.*rule.limit;
    if (!limit) continue;
    const auto [value, place] = worst_figure(comparison, rule);
    require(value.has_value(), "--{} needs {}", rule.name, rule.needs);
    // Percentages of counts are not exact in binary, and a figure that equals its limit meets it.
    const double slack = 1e-12 * std::abs(*limit);
    const bool passed = rule.is_minimum() ? *value >= *limit - slack : *value <= *limit + slack;
    checks.push_back({std::string(rule.name), passed,
                      fmt::format("{} is {:.6g}{}; the {} allowed is {}", rule.label, *value, place,
                                  rule.is_minimum() ? "least" : "most", *limit)});
  }
  return checks;
}

Check check_size(uint64_t bytes, uint64_t limit) {
  return {"max-size", bytes <= limit, fmt::format("the size is {} bytes; the most allowed is {}", bytes, limit)};
}

Check check_baseline(const CandidateReport& candidate, const CandidateReport& baseline, const Gates& gates,
                     double tolerance) {
  std::vector<std::string> worse;
  if (static_cast<double>(candidate.bytes) > static_cast<double>(baseline.bytes) * (1 + tolerance)) {
    worse.push_back(
        fmt::format("the size went from {} to {}", format_bytes(baseline.bytes), format_bytes(candidate.bytes)));
  }
  for (const GateRule& rule : kGateRules) {
    // Only its gate says which way the user's metric is better.
    const bool has_direction = rule.of_model != &Comparison::user_metric || gates.*rule.limit;
    if (!baseline.comparison || !candidate.comparison || !has_direction) continue;
    const Figure before = worst_figure(*baseline.comparison, rule).value;
    const Figure now = worst_figure(*candidate.comparison, rule).value;
    if (!before || !now) continue;
    const double error = rule.as_error(*before);
    if (rule.as_error(*now) <= error + std::max(std::abs(error) * tolerance, tolerance > 0 ? rule.noise : 0)) continue;
    worse.push_back(fmt::format("{} went from {:.6g} to {:.6g}", rule.label, *before, *now));
  }
  if (worse.empty()) return {"baseline", true, "nothing is worse than in the earlier report"};
  return {"baseline", false, fmt::format("against the earlier report, {}", fmt::join(worse, "; "))};
}

}  // namespace bitfold
