#include "pipeline/parsing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "evaluation/text.h"
#include "graph/error.h"

namespace bitfold {

bool parse_flag(std::string_view text) {
  return parse_choice(text, std::array<std::string_view, 2>{"false", "true"}) == 1;
}

double parse_real(std::string_view text, double min, double max) {
  const std::optional<double> number = parse_number(text);
  require(number.has_value(), "expected a number, found '{}'", text);
  require(*number >= min && *number <= max, "expected a number from {} to {}, found {}", min, max, text);
  return *number;
}

int64_t parse_integer(std::string_view text, int64_t min, int64_t max) {
  const std::optional<double> number = parse_number(text);
  require(number && *number == std::floor(*number) && *number >= static_cast<double>(min) &&
              *number <= static_cast<double>(max),
          "expected a whole number from {} to {}, found '{}'", min, max, text);
  return static_cast<int64_t>(*number);
}

uint64_t parse_size(std::string_view text) {
  const std::string spelled = lower_case(trimmed(text));
  std::string_view digits = spelled;
  if (digits.ends_with('b')) digits.remove_suffix(1);
  const bool binary = digits.ends_with('i');
  if (binary) digits.remove_suffix(1);
  const size_t power = digits.empty() ? 0 : std::string_view("kmgt").find(digits.back()) + 1;
  if (power > 0) digits.remove_suffix(1);
  const double bytes = parse_number(digits).value_or(0) * std::pow(binary ? 1024 : 1000, power);
  require(bytes >= 1 && bytes < 1e18, "expected a size such as 3500000, 3.5MB or 2GiB, found '{}'", text);
  return static_cast<uint64_t>(std::llround(bytes));
}

size_t parse_choice(std::string_view text, std::span<const std::string_view> choices) {
  std::string word = lower_case(trimmed(text));
  std::ranges::replace_if(
      word, [](char letter) { return letter == '_' || letter == ' '; }, '-');
  const auto found = std::ranges::find(choices, word);
  if (found == choices.end()) fail("expected one of {}, found '{}'", fmt::join(choices, ", "), text);
  return static_cast<size_t>(found - choices.begin());
}

}  // namespace bitfold
