#include "converter/json_file.h"

#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "converter/edit_distance.h"
#include "graph/error.h"
#include "graph/mapped_file.h"

namespace bitfold {
namespace {

constexpr size_t kJsonNesting = 64;
constexpr size_t kTextFileBytes = size_t{1} << 28;

std::string utf16_to_utf8(std::string wide) {
  std::string narrow(wide.size() * 2, '\0');
  char* from = wide.data();
  char* to = narrow.data();
  size_t unread = wide.size();
  size_t room = narrow.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  require(unread == 0, "is not valid UTF-16 text; save it as UTF-8");
  narrow.resize(narrow.size() - room);
  return narrow;
}

// Builds JsonValues from the parser's events, noting the line that the parser has reached for each.
class JsonTreeBuilder {
 public:
  explicit JsonTreeBuilder(std::string_view text) : text_(text), stream_(std::string(text)) {}

  JsonValue parse() {
    open_.emplace_back();
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json, true, /*ignore_comments=*/true);
    return std::move(open_[0].value.children[0]);
  }

  bool null() { return add(JsonValue::Kind::Null, "null"); }
  bool boolean(bool value) { return add(JsonValue::Kind::Bool, value ? "true" : "false"); }
  bool number_integer(int64_t value) { return add(JsonValue::Kind::Number, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return add(JsonValue::Kind::Number, std::to_string(value)); }
  bool number_float(double value, const std::string&) { return add(JsonValue::Kind::Number, fmt::to_string(value)); }
  bool string(std::string& value) { return add(JsonValue::Kind::String, value); }
  static bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_object(size_t) { return open(JsonValue::Kind::Object); }
  bool start_array(size_t) { return open(JsonValue::Kind::Array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    require(open_.back().keys.insert(name).second, "line {}: the key \"{}\" appears twice", line(), name);
    open_.back().next_key = name;
    return true;
  }

  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) {
    std::string_view cause = error.what();
    cause = cause.substr(cause.find(" - ") == std::string_view::npos ? cause.find("] ") + 2 : cause.find(" - ") + 3);
    const auto mentions = [&](std::string_view word) { return cause.find(word) != std::string_view::npos; };
    const char* hint = mentions("backslash")                                      ? "; write paths with / or \\\\"
                       : mentions("UTF-8")                                        ? "; save the file as UTF-8"
                       : mentions("unexpected '}'") || mentions("unexpected ']'") ? "; is there a comma too many?"
                                                                                  : "";
    fail("line {}: not valid JSON: {}{}", line(), cause.substr(0, cause.find("; last read")), hint);
  }

 private:
  struct Open {
    JsonValue value;
    std::string next_key;
    std::set<std::string> keys;
  };

  size_t line() {
    // The parser has read one character past a number, which may be the end of its line.
    const auto position = static_cast<size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
    for (; counted_ + 1 < std::min(position, text_.size()); ++counted_) line_ += text_[counted_] == '\n';
    return line_;
  }
  JsonValue make(JsonValue::Kind kind, std::string text) {
    return {.kind = kind, .key = open_.back().next_key, .line = line(), .text = std::move(text)};
  }
  bool add(JsonValue::Kind kind, std::string text) {
    open_.back().value.children.push_back(make(kind, std::move(text)));
    return true;
  }
  bool open(JsonValue::Kind kind) {
    require(open_.size() <= kJsonNesting, "line {}: values are nested more than {} deep", line(), kJsonNesting);
    // Items repeat their array's key, so only a short one is handed down.
    open_.push_back({.value = make(kind, ""), .next_key = open_.back().next_key.substr(0, 80)});
    return true;
  }
  bool close() {
    JsonValue value = std::move(open_.back().value);
    open_.pop_back();
    open_.back().value.children.push_back(std::move(value));
    return true;
  }

  std::string_view text_;
  std::istringstream stream_;
  std::vector<Open> open_;
  size_t counted_ = 0;
  size_t line_ = 1;
};

void expect_json(const JsonValue& value, bool holds, std::string_view wanted) {
  if (holds) return;
  const std::string found = value.kind == JsonValue::Kind::Array    ? "a list"
                            : value.kind == JsonValue::Kind::Object ? "an object"
                                                                    : value.dump();
  fail("{}: expected {}, found {}", value.where(), wanted, found);
}

size_t spelling_distance(std::string a, std::string b) {
  for (std::string* word : {&a, &b}) {
    for (char& letter : *word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return edit_distance<char>(a, b);
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  require(file.size() <= kTextFileBytes, "has {} bytes; a text file may have {}", file.size(), kTextFileBytes);
  const std::string_view text = file.text();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) return utf16_to_utf8(std::string(text));
  return std::string(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
}

bool JsonValue::as_bool() const {
  expect_json(*this, kind == Kind::Bool, "true or false");
  return text == "true";
}

double JsonValue::as_number() const {
  expect_json(*this, kind == Kind::Number, "a number");
  double number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

int64_t JsonValue::as_int(int64_t min, int64_t max) const {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  expect_json(*this, kind == Kind::Number && error == std::errc() && end == text.data() + text.size(),
              "a whole number");
  if (number < min || number > max) expect_json(*this, false, fmt::format("a whole number from {} to {}", min, max));
  return number;
}

const std::string& JsonValue::as_string() const {
  expect_json(*this, kind == Kind::String, "a string");
  return text;
}

const std::vector<JsonValue>& JsonValue::as_array() const {
  expect_json(*this, kind == Kind::Array, "a list");
  return children;
}

const std::vector<JsonValue>& JsonValue::as_object() const {
  expect_json(*this, kind == Kind::Object, "an object");
  return children;
}

std::vector<JsonValue> JsonValue::one_or_many() const {
  return kind == Kind::Array ? children : std::vector<JsonValue>{*this};
}

const JsonValue* JsonValue::find(std::string_view member) const {
  const auto found = std::ranges::find(as_object(), member, &JsonValue::key);
  return found == children.end() ? nullptr : &*found;
}

const JsonValue& JsonValue::at(std::string_view member) const {
  const JsonValue* found = find(member);
  if (found == nullptr) fail("{}: the key \"{}\" is missing", where(), member);
  return *found;
}

void JsonValue::allow_keys(const std::vector<std::string_view>& known) const {
  for (const JsonValue& member : as_object()) {
    if (member.key == "$schema" || std::ranges::find(known, member.key) != known.end()) continue;
    const std::string suggestion = suggest_nearest(member.key, known);
    fail("line {}: unknown key \"{}\"{}", member.line, member.key,
         suggestion.empty() ? fmt::format("; accepted here: {}", fmt::join(known, ", ")) : suggestion);
  }
}

std::string JsonValue::where() const {
  return key.empty() ? fmt::format("line {}", line) : fmt::format("line {}, \"{}\"", line, key);
}

std::string JsonValue::dump() const {
  if (kind == Kind::String) return json_quote(text);
  if (kind != Kind::Array && kind != Kind::Object) return kind == Kind::Null ? "null" : text;
  std::vector<std::string> parts;
  for (const JsonValue& child : children) {
    parts.push_back(kind == Kind::Object ? json_quote(child.key) + ":" + child.dump() : child.dump());
  }
  const std::string inside = fmt::to_string(fmt::join(parts, ","));
  return kind == Kind::Object ? "{" + inside + "}" : "[" + inside + "]";
}

JsonValue parse_json(std::string_view text) { return JsonTreeBuilder(text).parse(); }

JsonValue read_json_file(const std::filesystem::path& path) { return parse_json(read_text_file(path)); }

std::string json_quote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string suggest_nearest(std::string_view word, const std::vector<std::string_view>& known) {
  size_t least = std::min<size_t>(word.size() / 3 + 1, 4) + 1;
  std::string suggestion;
  for (const std::string_view candidate : known) {
    if (candidate.size() > word.size() + least || word.size() > std::min<size_t>(candidate.size() + least, 256))
      continue;
    const size_t distance = spelling_distance(std::string(word), std::string(candidate));
    if (distance >= least) continue;
    least = distance;
    suggestion = fmt::format("; did you mean '{}'?", candidate);
  }
  return suggestion;
}

}  // namespace bitfold
