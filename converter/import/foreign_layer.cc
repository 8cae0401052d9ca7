#include "converter/import/foreign_layer.h"

#include <algorithm>

namespace bitfold {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 24;
constexpr int64_t kLongestSetting = 1 << 16;

[[noreturn]] void fail_absent(std::string_view names) { fail("'{}' is missing", split_words(names, '|').back()); }

}  // namespace

std::vector<std::string_view> split_words(std::string_view text, char separator) {
  std::vector<std::string_view> words;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) words.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

void ForeignSetting::add_real(double value) {
  reals.push_back(value);
  cast_elements(DType::F64, &value, DType::I64, &integers.emplace_back(), 1);
}

void ForeignSetting::add_integer(int64_t value) {
  reals.push_back(static_cast<double>(value));
  integers.push_back(value);
}

std::string_view ForeignLayer::first_present(std::string_view names) const {
  for (const std::string_view name : split_words(names, '|')) {
    if (operands.contains(name)) return name;
    const auto setting = settings.find(name);
    if (setting != settings.end() && !(setting->second.reals.empty() && setting->second.text.empty())) return name;
  }
  return {};
}

bool ForeignLayer::has(std::string_view names) const { return !first_present(names).empty(); }

const std::vector<ForeignOperand>& ForeignLayer::list(std::string_view names) const {
  const auto found = operands.find(first_present(names));
  if (found == operands.end()) fail_absent(names);
  return found->second;
}

std::vector<ValueId> ForeignLayer::inputs(std::string_view names) const {
  std::vector<ValueId> ids;
  for (const ForeignOperand& operand : list(names)) ids.push_back(operand.id);
  return ids;
}

ValueId ForeignLayer::optional_input(std::string_view names) const { return has(names) ? input(names) : kNoValue; }

const Shape& ForeignLayer::shape(std::string_view names) const {
  const ForeignOperand& operand = list(names)[0];
  if (!operand.shape) unsupported("input '{}' of undeclared rank", first_present(names));
  return *operand.shape;
}

bool ForeignLayer::is_constant(std::string_view names) const {
  const auto found = operands.find(first_present(names));
  return found == operands.end() || std::ranges::all_of(found->second, [&](const ForeignOperand& operand) {
           const std::optional<Constant>& constant = b.graph[operand.id].constant;
           return constant && !constant->is_missing() && constant->size() <= kLongestSetting;
         });
}

ForeignSetting ForeignLayer::constant_setting(std::string_view names) const {
  const std::string_view name = first_present(names);
  if (name.empty()) return {};
  if (!operands.contains(name)) return settings.find(name)->second;
  if (!is_constant(name)) unsupported("'{}' that is not a constant", name);
  ForeignSetting setting;
  for (const ForeignOperand& operand : list(name)) {
    const Tensor tensor = b.constant_of(operand.id);
    if (tensor.dtype() == DType::F32) {
      for (const float value : tensor.values<float>()) setting.add_real(value);
    } else {
      for (const int64_t value : tensor.to_ints()) setting.add_integer(value);
    }
  }
  return setting;
}

Builder::Ints ForeignLayer::integers(std::string_view names, Builder::Ints fallback) const {
  ForeignSetting setting = constant_setting(names);
  return setting.integers.empty() ? std::move(fallback) : std::move(setting.integers);
}

std::vector<float> ForeignLayer::reals(std::string_view names) const {
  return Tensor::of(constant_setting(names).reals).to_floats();
}

int64_t ForeignLayer::integer(std::string_view names, std::optional<int64_t> fallback) const {
  const Builder::Ints values = integers(names);
  if (values.empty() && !fallback) fail_absent(names);
  return values.empty() ? *fallback : values[0];
}

float ForeignLayer::real(std::string_view names, std::optional<float> fallback) const {
  const std::vector<float> values = reals(names);
  if (values.empty() && !fallback) fail_absent(names);
  return values.empty() ? *fallback : values[0];
}

int64_t ForeignLayer::count(std::string_view names, std::optional<int64_t> fallback) const {
  const int64_t value = integer(names, fallback);
  require(value >= 1 && value <= kLargestCount, "'{}' is {}, but must be from 1 to {}", first_present(names), value,
          kLargestCount);
  return value;
}

std::string ForeignLayer::text(std::string_view names, std::string_view fallback) const {
  const auto found = settings.find(first_present(names));
  return found == settings.end() ? std::string(fallback) : found->second.text;
}

ValueId ForeignLayer::optional_vector(std::string_view names) const {
  if (!has(names)) return kNoValue;
  if (is_constant(names)) return b.ints(integers(names));
  std::vector<ValueId> parts;
  for (const ForeignOperand& operand : list(names)) {
    const Tensor known = b.graph[operand.id].constant ? b.constant_of(operand.id) : Tensor();
    parts.push_back(known ? b.ints(known.to_ints()) : b.reshape_to(b.cast(operand.id, DType::I64), {-1}));
  }
  return parts.size() == 1 ? parts[0] : b.concat(parts, 0);
}

ValueId ForeignLayer::vector(std::string_view names) const {
  const ValueId id = optional_vector(names);
  if (id == kNoValue) fail_absent(names);
  return id;
}

ValueId ForeignLayer::scalar(std::string_view names, DType dtype, double fallback) const {
  if (!is_constant(names)) return b.reshape_to(b.cast(input(names), dtype), {});
  const ForeignSetting setting = constant_setting(names);
  if (setting.reals.empty()) return literal(fallback, dtype);
  return dtype == DType::I64 ? b.integer(setting.integers[0]) : literal(setting.reals[0], dtype);
}

}  // namespace bitfold
