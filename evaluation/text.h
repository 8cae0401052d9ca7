// Users' text, made safe to show, and figures as people read and type them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitfold {

// Valid UTF-8 on one line, with no control character that a terminal would obey.
std::string printable(std::string_view text);
// The same, keeping line breaks.
std::string printable_lines(std::string_view text);
// For XML and HTML, in text and in quoted attributes.
std::string escape_markup(std::string_view text);
// For Markdown, in paragraphs and in table cells.
std::string escape_markdown(std::string_view text);

// As "1 sample" or "16 samples".
std::string counted(size_t count, std::string_view noun);
// As "3.52 MB".
std::string format_bytes(uint64_t bytes);

// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;
Table without_empty_columns(Table table);
// Columns are aligned, and those with nothing under the heading are left out. Cells are escaped here.
std::string plain_table(const Table& table, std::string_view indent = "");
std::string markdown_table(const Table& table);

std::string lower_case(std::string_view text);
std::string_view trimmed(std::string_view text);
// Splits at any of `separators`, trimming the parts and leaving out empty ones.
std::vector<std::string> split_text(std::string_view text, std::string_view separators);
// Empty unless all of the text is a finite number.
std::optional<double> parse_number(std::string_view text);

}  // namespace bitfold
