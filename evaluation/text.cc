#include "evaluation/text.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace bitfold {
namespace {

// The length of the character that starts the text, or 0 if it is malformed or a control character.
size_t printable_length(std::string_view text) {
  utf8proc_int32_t code = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
  const bool forbidden_in_xml = code == 0xFFFE || code == 0xFFFF;
  return length > 0 && utf8proc_category(code) != UTF8PROC_CATEGORY_CC && !forbidden_in_xml ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    result += length > 0 ? std::string(text.substr(0, length)) : fmt::format("\\x{:02x}", text[0] & 0xFF);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string printable_lines(std::string_view text) {
  std::string result;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    result += printable(text.substr(0, end)) + '\n';
  }
  return result + printable(text);
}

std::string escape_markup(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    result += special ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return result;
}

std::string escape_markdown(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    if (std::string_view("\\`*_[]<>|&~$#!").find(letter) != std::string_view::npos) result += '\\';
    result += letter;
    // A word joiner, so that a name cannot mention anybody in a pull request.
    if (letter == '@') result += "&#8288;";
  }
  return result;
}

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto size = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; size >= 999.5 && unit < 3; ++unit) size /= 1000;
  return fmt::format("{:.{}f} {}B", size, size < 9.995 ? 2 : size < 99.95 ? 1 : 0, "kMGT"[unit]);
}

Table without_empty_columns(Table table) {
  for (size_t column = table.front().size(); column-- > 0;) {
    if (std::any_of(table.begin() + 1, table.end(), [&](const auto& row) { return !row[column].empty(); })) continue;
    for (auto& row : table) row.erase(row.begin() + static_cast<ptrdiff_t>(column));
  }
  return table;
}

std::string plain_table(const Table& table, std::string_view indent) {
  constexpr size_t kWidestColumn = 60;
  if (table.size() < 2) return "";
  Table cells = without_empty_columns(table);
  std::vector<size_t> widths(cells.front().size());
  for (auto& row : cells) {
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::clamp(row[column].size(), widths[column], kWidestColumn);
    }
  }
  std::string text;
  for (const auto& row : cells) {
    std::string line(indent);
    for (size_t column = 0; column < row.size(); ++column) line += fmt::format("{:<{}}  ", row[column], widths[column]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string markdown_table(const Table& table) {
  if (table.size() < 2) return "";
  std::string text;
  for (const auto& row : without_empty_columns(table)) {
    const bool heading = text.empty();
    for (const std::string& cell : row) text += "| " + escape_markdown(cell) + ' ';
    text += "|\n";
    for (size_t column = 0; heading && column < row.size(); ++column) text += "|---";
    if (heading) text += "|\n";
  }
  return text;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::vector<std::string> split_text(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    if (const std::string_view part = trimmed(text.substr(0, end)); !part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::optional<double> parse_number(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return std::nullopt;
  return number;
}

}  // namespace bitfold
