#include "evaluation/html_page.h"

#include <fmt/format.h>

#include <algorithm>

#include "evaluation/hash.h"

namespace bitfold {
namespace {

constexpr std::string_view kPageStyle = R"(
:root { color-scheme: light dark; --page: #f4f5f7; --card: #fff; --ink: #1c2330; --soft: #5d6778; --line: #e2e5ea;
  --accent: #2f62d9; --good: #16794a; --bad: #c0352b; --mark: #d9730d; }
@media (prefers-color-scheme: dark) { :root { --page: #12151b; --card: #1b2029; --ink: #e6e9ef; --soft: #9aa4b5;
  --line: #2d3442; --accent: #7aa2ff; --good: #4cc38a; --bad: #ff7b72; --mark: #f0a04b; } }
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 28px 24px; max-width: 1280px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; } h2 { margin: 28px 0 0; font-size: 18px; } h3 { margin: 0 0 4px; font-size: 15px; }
h1, h2, p { overflow-wrap: anywhere; }
p { margin: 2px 0 10px; color: var(--soft); }
.verdict { margin-right: 12px; padding: 3px 14px; border-radius: 16px; font-size: 16px; vertical-align: 3px;
  color: var(--card); background: var(--good); }
.verdict.failed { background: var(--bad); }
.warning { padding-left: 10px; border-left: 3px solid var(--mark); color: var(--ink); }
section, .figure { padding: 14px 18px; background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
section { margin-top: 12px; overflow-x: auto; }
.figures { display: flex; flex-wrap: wrap; gap: 12px; margin-top: 12px; }
.figure { flex: 1 1 150px; color: var(--soft); } .figure b { display: block; font-size: 22px; color: var(--ink); }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 14px 5px 0; text-align: left; border-bottom: 1px solid var(--line); }
tbody tr:last-child td { border-bottom: 0; }
td { white-space: nowrap; } td.long { white-space: normal; overflow-wrap: anywhere; min-width: 200px; }
td.failed { color: var(--bad); font-weight: 600; } td.passed { color: var(--good); }
th { color: var(--soft); font-size: 12px; cursor: pointer; user-select: none; }
th[aria-sort=ascending]::after { content: " \25B2"; } th[aria-sort=descending]::after { content: " \25BC"; }
input { margin-bottom: 8px; padding: 6px 10px; width: 280px; font: inherit; color: inherit; background: var(--page);
  border: 1px solid var(--line); border-radius: 6px; }
svg { display: block; } .chart text { fill: var(--soft); font-size: 11px; } .grid { stroke: var(--line); }
.trend { fill: none; stroke: var(--accent); stroke-width: 2; } .dot { fill: var(--soft); } .marked { fill: var(--mark); }
.histogram path { fill: var(--accent); opacity: .75; } .histogram rect { fill: var(--mark); fill-opacity: .14; stroke: var(--mark); }
)";

constexpr std::string_view kPageScript = R"(
const units = {kB: 1e3, MB: 1e6, GB: 1e9};
function figure(text) {
  const match = /^([-+]?[\d.]+(?:e[-+]?\d+)?)(?:$|%| (\S+))/.exec(text);
  return text === "exact" ? 1e300 : match ? match[1] * (units[match[2]] || 1) : NaN;
}
function compare(a, b, sign) {
  if (a === "" || b === "") return (a === "") - (b === "");
  const difference = figure(a) - figure(b);
  return sign * (Number.isNaN(difference) ? a.localeCompare(b, "en", {numeric: true}) : difference);
}
for (const table of document.querySelectorAll("table")) {
  const rows = [...table.tBodies[0].rows];
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    heading.tabIndex = 0;
    heading.onkeydown = event => { if (event.key === "Enter") heading.click(); };
    heading.onclick = () => {
      const next = {null: "ascending", ascending: "descending"}[heading.getAttribute("aria-sort")];
      for (const other of headings) other.removeAttribute("aria-sort");
      const sorted = [...rows];
      if (next) {
        heading.setAttribute("aria-sort", next);
        sorted.sort((a, b) => compare(a.cells[column].textContent, b.cells[column].textContent, next === "ascending" ? 1 : -1));
      }
      for (const row of sorted) table.tBodies[0].append(row);
    };
  });
  const filter = table.previousElementSibling;
  if (filter?.type !== "search") continue;
  filter.oninput = () => {
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(filter.value.toLowerCase());
  };
}
)";

std::string html_cell(const std::string& text) {
  constexpr size_t kLongCell = 32;
  const char* style = text == "FAILED"          ? R"( class="failed")"
                      : text == "passed"        ? R"( class="passed")"
                      : text.size() > kLongCell ? R"( class="long")"
                                                : "";
  return fmt::format("<td{}>{}</td>", style, escape_markup(text));
}

}  // namespace

std::string html_page(std::string_view title, std::string_view body) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{}'">
<title>{}</title><style>{}</style></head>
<body>
{}<script>{}</script></body></html>
)",
                     sha256_in_base64(kPageScript), escape_markup(title), kPageStyle, body, kPageScript);
}

std::string html_table(const Table& table, const std::vector<std::string>& last_column) {
  constexpr size_t kFilteredFromRows = 12;
  if (table.size() < 2) return "";
  const Table cells = without_empty_columns(table);
  std::string html = cells.size() > kFilteredFromRows || !last_column.empty()
                         ? R"(<input type="search" placeholder="Filter" aria-label="Filter the rows">)"
                         : "";
  html += "<table><thead><tr>";
  for (const std::string& heading : cells[0]) html += "<th>" + escape_markup(heading) + "</th>";
  if (!last_column.empty()) html += "<th>" + last_column[0] + "</th>";
  html += "</tr></thead><tbody>\n";
  for (size_t row = 1; row < cells.size(); ++row) {
    html += "<tr>";
    for (const std::string& cell : cells[row]) html += html_cell(cell);
    if (!last_column.empty()) html += "<td>" + last_column[row] + "</td>";
    html += "</tr>\n";
  }
  return html + "</tbody></table>";
}

std::string html_section(std::string_view title, std::string_view remark, std::string_view content) {
  if (content.empty()) return "";
  return fmt::format("<section><h3>{}</h3>{}{}</section>\n", escape_markup(title),
                     remark.empty() ? "" : "<p>" + escape_markup(remark) + "</p>", content);
}

}  // namespace bitfold
