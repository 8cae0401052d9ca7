// Text and JSON that people write, with messages that give the line.
// Messages leave out the path, which callers add with `in_context`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace bitfold {

// As UTF-8, without a byte order mark. UTF-16, which Windows calls "Unicode", is converted.
std::string read_text_file(const std::filesystem::path& path);

// One value of a document. The `as_` functions fail on another kind, naming the line and the key.
struct JsonValue {
  enum class Kind : uint8_t { Null, Bool, Number, String, Array, Object };

  Kind kind = Kind::Null;
  std::string key;  // in the object that holds it; the items of an array share the array's
  size_t line = 0;
  std::string text;                 // a string's contents, or how a number, true, false or null is spelled
  std::vector<JsonValue> children;  // in the document's order

  bool as_bool() const;
  double as_number() const;
  int64_t as_int(int64_t min = std::numeric_limits<int64_t>::min(),
                 int64_t max = std::numeric_limits<int64_t>::max()) const;
  const std::string& as_string() const;
  const std::vector<JsonValue>& as_array() const;
  const std::vector<JsonValue>& as_object() const;
  // An array's items, or any other value as a list of one.
  std::vector<JsonValue> one_or_many() const;

  // An object's member: null if it is absent, or a failure.
  const JsonValue* find(std::string_view member) const;
  const JsonValue& at(std::string_view member) const;
  // Fails on any other key, suggesting the nearest of these. "$schema", which editors use, is always accepted.
  void allow_keys(const std::vector<std::string_view>& known) const;

  // As `line 3, "bits"`, for `in_context`.
  std::string where() const;
  // Compact JSON.
  std::string dump() const;
};

// Comments are accepted. A key that appears twice in one object is an error.
JsonValue parse_json(std::string_view text);
JsonValue read_json_file(const std::filesystem::path& path);

// A JSON string, quotes included.
std::string json_quote(std::string_view text);

// "; did you mean 'x'?" if one of `known` is close to `word`, and otherwise nothing.
std::string suggest_nearest(std::string_view word, const std::vector<std::string_view>& known);

}  // namespace bitfold
