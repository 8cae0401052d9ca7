#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "converter/json_file.h"

namespace bitfold {

// Values to write, for `JsonValue::dump`. A number that is not finite becomes null.
JsonValue json_value(double number);
JsonValue json_value(float number);
JsonValue json_value(std::string_view text);
inline JsonValue json_value(JsonValue value) { return value; }

template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
JsonValue json_value(Integer number) {
  if constexpr (std::is_same_v<Integer, bool>)
    return {.kind = JsonValue::Kind::Bool, .text = number ? "true" : "false"};
  return {.kind = JsonValue::Kind::Number, .text = std::to_string(number)};
}

// A list of what `convert` makes of each item.
template <class Items, class Convert>
JsonValue json_list(const Items& items, const Convert& convert) {
  JsonValue list{.kind = JsonValue::Kind::Array};
  for (const auto& item : items) list.children.push_back(json_value(convert(item)));
  return list;
}

template <class Items>
JsonValue json_list(const Items& items) {
  return json_list(items, [](const auto& item) { return item; });
}

// Builds an object. Empty optionals are left out.
class JsonObject {
 public:
  template <class Member>
  JsonObject& add(std::string_view key, Member&& member) {
    value_.children.push_back(json_value(std::forward<Member>(member)));
    value_.children.back().key = key;
    return *this;
  }
  template <class Member>
  JsonObject& add_if(std::string_view key, const std::optional<Member>& member) {
    return member ? add(key, *member) : *this;
  }
  JsonValue take() { return std::move(value_); }

 private:
  JsonValue value_{.kind = JsonValue::Kind::Object};
};

// Indented, with each list or object of plain values on one line, and a final newline.
std::string format_json(const JsonValue& value);

}  // namespace bitfold
