#include "evaluation/json_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace bitfold {
namespace {

template <class Real>
JsonValue json_real(Real number) {
  return std::isfinite(number) ? JsonValue{.kind = JsonValue::Kind::Number, .text = fmt::to_string(number)}
                               : JsonValue{};
}

void append_json(const JsonValue& value, const std::string& indent, std::string& text) {
  if (value.children.empty()) {
    text += value.dump();
    return;
  }
  const bool is_object = value.kind == JsonValue::Kind::Object;
  const bool flat = !indent.empty() &&
                    std::ranges::all_of(value.children, [](const JsonValue& child) { return child.children.empty(); });
  text += is_object ? '{' : '[';
  for (const JsonValue& child : value.children) {
    if (&child != value.children.data()) text += flat ? ", " : ",";
    if (!flat) text += '\n' + indent + "  ";
    if (is_object) text += json_quote(child.key) + ": ";
    append_json(child, indent + "  ", text);
  }
  if (!flat) text += '\n' + indent;
  text += is_object ? '}' : ']';
}

}  // namespace

JsonValue json_value(double number) { return json_real(number); }
JsonValue json_value(float number) { return json_real(number); }
JsonValue json_value(std::string_view text) { return {.kind = JsonValue::Kind::String, .text = std::string(text)}; }

std::string format_json(const JsonValue& value) {
  std::string text;
  append_json(value, "", text);
  return text + '\n';
}

}  // namespace bitfold
