// The values of options and recipes, as people type them. Each function fails with what it expected.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace bitfold {

bool parse_flag(std::string_view text);
double parse_real(std::string_view text, double min, double max);
int64_t parse_integer(std::string_view text, int64_t min, int64_t max);
// A count of bytes, with or without a unit such as MB or MiB.
uint64_t parse_size(std::string_view text);
// The position among `choices`. Letter case does not count, and an underscore or a space stands for a dash.
size_t parse_choice(std::string_view text, std::span<const std::string_view> choices);

}  // namespace bitfold
