// A batch's summary, in each report format.
#include <fmt/format.h>

#include <algorithm>

#include "converter/converter.h"
#include "evaluation/html_page.h"
#include "evaluation/json_writer.h"
#include "evaluation/text.h"
#include "graph/error.h"
#include "pipeline/batch.h"

namespace bitfold {
namespace {

// By BatchOutcome::Status.
constexpr std::string_view kBatchStatusNames[] = {"passed", "missed a gate", "bad input", "fault"};

std::string_view status_name(const BatchOutcome& outcome) {
  return kBatchStatusNames[static_cast<size_t>(outcome.status)];
}

size_t count_with(const std::vector<BatchOutcome>& outcomes, BatchOutcome::Status status) {
  return std::ranges::count(outcomes, status, &BatchOutcome::status);
}

std::string batch_verdict(const std::vector<BatchOutcome>& outcomes) {
  const size_t passed = count_with(outcomes, BatchOutcome::Status::Passed);
  return fmt::format("{}: {} of {} jobs passed, {} of them unchanged", passed == outcomes.size() ? "PASSED" : "FAILED",
                     passed, outcomes.size(), std::ranges::count(outcomes, true, &BatchOutcome::unchanged));
}

std::string figure_or(std::optional<double> value, std::string_view layout, std::string_view absent = "") {
  return value ? fmt::format(fmt::runtime(layout), *value) : std::string(absent);
}

Table batch_table(const std::vector<BatchOutcome>& outcomes) {
  Table table = {{"Job", "Result", "Model", "Size", "SQNR, dB", "KL", "Top-1 change"}};
  for (const BatchOutcome& outcome : outcomes) {
    const std::string result(outcome.unchanged ? "unchanged" : status_name(outcome));
    if (outcome.models.empty()) table.push_back({outcome.name, result, "", "", "", "", ""});
    for (const BatchModel& model : outcome.models) {
      table.push_back({outcome.name, result, model.path, format_bytes(model.bytes), figure_or(model.sqnr, "{:.1f}"),
                       figure_or(model.kl, "{:.3g}"), figure_or(model.top1_change, "{:+.2f}")});
    }
  }
  return table;
}

// Each failed job's name and message, escaped and put in `layout`.
std::string batch_failures(const std::vector<BatchOutcome>& outcomes, std::string_view layout,
                           std::string (*escape)(std::string_view)) {
  std::string text;
  for (const BatchOutcome& outcome : outcomes) {
    if (outcome.status == BatchOutcome::Status::Passed) continue;
    text += fmt::format(fmt::runtime(layout), escape(outcome.name), escape(outcome.message));
  }
  return text;
}

std::string batch_json(const std::vector<BatchOutcome>& outcomes) {
  JsonObject summary;
  summary.add("version", 1).add("passed", batch_exit_code(outcomes) == 0);
  return format_json(summary.add("jobs", json_list(outcomes, batch_outcome_to_json)).take());
}

std::string batch_junit(const std::vector<BatchOutcome>& outcomes) {
  const size_t failures = count_with(outcomes, BatchOutcome::Status::MissedGate);
  const size_t errors = outcomes.size() - failures - count_with(outcomes, BatchOutcome::Status::Passed);
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"bitfold batch\" tests=\"{}\" failures=\"{}\" errors=\"{}\">\n",
      outcomes.size(), failures, errors);
  for (const BatchOutcome& outcome : outcomes) {
    text += fmt::format(R"(<testcase classname="bitfold.batch" name="{}">)", escape_markup(outcome.name));
    if (outcome.status != BatchOutcome::Status::Passed) {
      const bool missed = outcome.status == BatchOutcome::Status::MissedGate;
      text += fmt::format(R"(<{} message="{}"/>)", missed ? "failure" : "error", escape_markup(outcome.message));
    }
    text += "</testcase>\n";
  }
  return text + "</testsuite>\n</testsuites>\n";
}

std::string batch_html(const std::vector<BatchOutcome>& outcomes) {
  const std::string failures = batch_failures(outcomes, R"(<p class="warning"><b>{}</b>: {}</p>)", escape_markup);
  return html_page("bitfold batch",
                   fmt::format("<h1>{}</h1>{}{}", batch_verdict(outcomes), html_section("Failures", "", failures),
                               html_section("Jobs", "", html_table(batch_table(outcomes)))));
}

std::optional<double> batch_figure(const JsonValue& model, std::string_view key) {
  const JsonValue* figure = model.find(key);
  return figure && figure->kind == JsonValue::Kind::Number ? std::optional(figure->as_number()) : std::nullopt;
}

}  // namespace

std::string batch_summary(const std::vector<BatchOutcome>& outcomes) {
  return fmt::format("{}\n{}{}\n", plain_table(batch_table(outcomes)), batch_failures(outcomes, "{}: {}\n", printable),
                     batch_verdict(outcomes));
}

std::string render_batch_report(const std::vector<BatchOutcome>& outcomes, const std::filesystem::path& path) {
  check_report_path(path);
  if (extension_of(path) == ".json") return batch_json(outcomes);
  if (extension_of(path) == ".xml") return batch_junit(outcomes);
  if (extension_of(path) != ".md") return batch_html(outcomes);
  return fmt::format("## {}\n\n{}\n{}", batch_verdict(outcomes), markdown_table(batch_table(outcomes)),
                     batch_failures(outcomes, "- **{}**: {}\n", escape_markdown));
}

JsonValue batch_outcome_to_json(const BatchOutcome& outcome) {
  const auto model_to_json = [](const BatchModel& model) {
    JsonObject json;
    json.add("path", model.path).add("bytes", model.bytes);
    return json.add_if("sqnr", model.sqnr).add_if("kl", model.kl).add_if("top1_change", model.top1_change).take();
  };
  JsonObject json;
  json.add("name", outcome.name).add("result", status_name(outcome)).add("exit_code", static_cast<int>(outcome.status));
  json.add("unchanged", outcome.unchanged).add("message", outcome.message);
  return json.add("models", json_list(outcome.models, model_to_json)).take();
}

BatchOutcome batch_outcome_from_json(const JsonValue& object) {
  const int64_t code = object.at("exit_code").as_int(0, std::ssize(kBatchStatusNames) - 1);
  BatchOutcome outcome{object.at("name").as_string(), static_cast<BatchOutcome::Status>(code),
                       object.at("unchanged").as_bool(), object.at("message").as_string()};
  for (const JsonValue& model : object.at("models").as_array()) {
    outcome.models.push_back({model.at("path").as_string(), static_cast<uint64_t>(model.at("bytes").as_int(0)),
                              batch_figure(model, "sqnr"), batch_figure(model, "kl"),
                              batch_figure(model, "top1_change")});
  }
  return outcome;
}

}  // namespace bitfold
