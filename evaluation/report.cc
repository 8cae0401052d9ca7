#include "evaluation/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "converter/converter.h"
#include "evaluation/data.h"
#include "evaluation/report_tables.h"

namespace bitfold {
namespace {

struct ReportFormat {
  std::string_view extension;
  std::string (*render)(const Report&);
};

const ReportFormat& report_format(const std::filesystem::path& path) {
  static constexpr std::array<ReportFormat, 4> kFormats{
      {{".json", to_json}, {".md", to_markdown}, {".xml", to_junit}, {".html", to_html}}};
  for (const ReportFormat& format : kFormats) {
    if (extension_of(path) == format.extension) return format;
  }
  fail("{}: a report's name ends in .json, .html, .md or .xml", path.string());
}

void add_paragraph(std::string& text, const std::string& paragraph) {
  if (!paragraph.empty()) text += paragraph + '\n';
}

std::string summarize_candidate(const CandidateReport& candidate) {
  std::string text;
  if (candidate.comparison) {
    add_paragraph(text, plain_table(outputs_table(*candidate.comparison)));
    add_paragraph(text, plain_table(task_table(*candidate.comparison)));
    add_paragraph(text, plain_table(input_ranges_table(*candidate.comparison)));
  }
  if (!candidate.worst_layers.empty())
    add_paragraph(text, "The layers that hurt most:\n" + plain_table(worst_layers_table(candidate)));
  add_paragraph(text, plain_table(checks_table(candidate)));
  return text;
}

std::string folded_markdown(std::string_view title, const Table& table) {
  return table.size() < 2
             ? ""
             : fmt::format("<details><summary>{}</summary>\n\n{}\n</details>\n", title, markdown_table(table));
}

std::string candidate_markdown(const CandidateReport& candidate) {
  // A pull request's comment holds 65,536 characters.
  constexpr size_t kMostMarkdownRows = 250;
  std::string text;
  add_paragraph(text, markdown_table(checks_table(candidate)));
  if (candidate.comparison) {
    add_paragraph(text, markdown_table(outputs_table(*candidate.comparison)));
    add_paragraph(text, markdown_table(task_table(*candidate.comparison)));
  }
  if (!candidate.worst_layers.empty())
    add_paragraph(text, "**The layers that hurt most**\n\n" + markdown_table(worst_layers_table(candidate)));
  if (candidate.comparison) {
    add_paragraph(text, folded_markdown("The samples that changed most", changed_samples_table(*candidate.comparison)));
    add_paragraph(text, folded_markdown("The input range seen", input_ranges_table(*candidate.comparison)));
  }
  if (candidate.layers.size() <= kMostMarkdownRows)
    add_paragraph(text, folded_markdown("Every layer", layers_table(candidate.layers)));
  return text;
}

std::string junit_suite(const Report& report, const CandidateReport& candidate) {
  const std::string name = escape_markup(candidate.path);
  const auto test_case = [&](std::string_view test, std::string_view body) {
    return fmt::format("    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n", name, test, body);
  };
  std::string cases;
  for (const Check& check : candidate.checks) {
    const std::string message = escape_markup(check.message);
    cases += test_case(check.name, check.passed ? "<system-out>" + message + "</system-out>"
                                                : "<failure message=\"" + message + "\"/>");
  }
  const bool skipped = !candidate.comparison;
  if (skipped) cases += test_case("accuracy", "<skipped message=\"" + escape_markup(measurement_of(report)) + "\"/>");
  std::string output;
  for (const std::string& line : split_text(summarize_candidate(candidate), "\n")) output += escape_markup(line) + '\n';
  return fmt::format(
      "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{:d}\">\n{}    "
      "<system-out>{}</system-out>\n  </testsuite>\n",
      name, candidate.checks.size() + skipped, std::ranges::count(candidate.checks, false, &Check::passed), skipped,
      cases, output);
}

}  // namespace

bool CandidateReport::passed() const { return std::ranges::all_of(checks, &Check::passed); }

bool Report::passed() const { return std::ranges::all_of(candidates, &CandidateReport::passed); }

std::string to_summary(const Report& report) {
  std::string text = plain_table(models_table(report));
  if (report.command == "convert") return text;
  text += '\n' + printable(measurement_of(report)) + "\n\n";
  for (const CandidateReport& candidate : report.candidates) {
    const std::string details = summarize_candidate(candidate);
    if (report.candidates.size() > 1 && !details.empty()) text += "== " + printable(candidate.path) + "\n\n";
    text += details;
  }
  return text + verdict_of(report) + ".\n";
}

std::string to_markdown(const Report& report) {
  std::string text = fmt::format("## bitfold {}: {}\n\n{}\n{}\n\n", report.command, verdict_of(report),
                                 markdown_table(models_table(report)), escape_markdown(measurement_of(report)));
  for (const std::string& warning : report.warnings) text += "> **Warning:** " + escape_markdown(warning) + "\n\n";
  for (const CandidateReport& candidate : report.candidates) {
    if (report.candidates.size() > 1) text += "### " + escape_markdown(candidate.path) + "\n\n";
    text += candidate_markdown(candidate);
  }
  add_paragraph(text, folded_markdown("Settings", settings_table(report)));
  return text + folded_markdown("Input hashes", hashes_table(report));
}

std::string to_junit(const Report& report) {
  std::string text =
      fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"bitfold {}\">\n", report.command);
  for (const CandidateReport& candidate : report.candidates) text += junit_suite(report, candidate);
  return text + "</testsuites>\n";
}

void check_report_path(const std::filesystem::path& path) { report_format(path); }

std::string render_report(const Report& report, const std::filesystem::path& path) {
  return report_format(path).render(report);
}

}  // namespace bitfold
