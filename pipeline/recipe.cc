#include "pipeline/recipe.h"

#include <array>
#include <cfloat>

#include "evaluation/json_writer.h"
#include "evaluation/text.h"
#include "pipeline/parsing.h"

namespace bitfold {
namespace {

constexpr int kRecipeVersion = 1;
constexpr int kRangesVersion = 1;

// In the order of their enums.
constexpr std::array<std::string_view, 4> kModeNames{"static", "hybrid", "weight-only", "float"};
constexpr std::array<std::string_view, 4> kCalibrationNames{"least-squares", "min-max", "percentile", "kl"};
constexpr std::array<std::string_view, 3> kEffortNames{"fast", "default", "max"};

std::vector<std::string_view> precision_keys_and(std::vector<std::string_view> keys) {
  keys.insert(keys.end(), {"mode", "bits", "block", "symmetric", "half_scales", "calibration", "percentile"});
  return keys;
}

void set_precision_key(Precision& precision, std::string_view key, std::string_view text) {
  if (key == "mode") precision.mode = static_cast<Mode>(parse_choice(text, kModeNames));
  if (key == "bits") precision.bits = static_cast<int>(parse_integer(text, 2, 8));
  if (key == "block") precision.block = parse_integer(text, 0, 1 << 24);
  if (key == "symmetric") precision.symmetric = parse_flag(text);
  if (key == "half_scales") precision.half_scales = parse_flag(text);
  if (key == "calibration")
    precision.calibration = static_cast<CalibrationMethod>(parse_choice(text, kCalibrationNames));
  if (key == "percentile") precision.percentile = parse_real(text, 50, 100);
}

void add_precision(JsonObject& json, const Precision& precision) {
  if (precision.mode) json.add("mode", kModeNames[static_cast<size_t>(*precision.mode)]);
  json.add_if("bits", precision.bits).add_if("block", precision.block);
  json.add_if("symmetric", precision.symmetric).add_if("half_scales", precision.half_scales);
  if (precision.calibration) json.add("calibration", kCalibrationNames[static_cast<size_t>(*precision.calibration)]);
  json.add_if("percentile", precision.percentile);
}

void check_file_version(const JsonValue& json, int known) {
  const JsonValue* version = json.find("version");
  if (version == nullptr || version->as_int(1) <= known) return;
  fail("has version {}, from a later release; this one reads up to {}", version->text, known);
}

// Calls `set(key, text)` for each member that is not null, but for `others`.
template <class Set>
void for_each_setting(const JsonValue& object, const std::vector<std::string_view>& others, const Set& set) {
  for (const JsonValue& member : object.as_object()) {
    if (member.kind == JsonValue::Kind::Null || member.key == "$schema" || std::ranges::count(others, member.key) > 0)
      continue;
    in_context(member.where(),
               [&] { set(member.key, member.kind == JsonValue::Kind::String ? member.text : member.dump()); });
  }
}

void add_rules(const JsonValue& json, std::vector<LayerRule>& rules) {
  json.allow_keys(precision_keys_and({"name", "type", "comment"}));
  LayerRule rule;
  int settings = 0;
  for_each_setting(json, {"name", "type", "comment"}, [&](std::string_view key, std::string_view text) {
    set_precision_key(rule.precision, key, text);
    ++settings;
  });
  const JsonValue* names = json.find("name");
  const JsonValue* type = json.find("type");
  if (type != nullptr) rule.type = type->as_string();
  require(settings > 0, "line {}: the rule sets nothing; give it \"mode\", \"bits\" or another setting", json.line);
  for (const JsonValue& name : names != nullptr ? names->one_or_many() : std::vector{json_value("")}) {
    rule.name = name.as_string();
    require(!rule.name.empty() || !rule.type.empty(),
            R"(line {}: a rule needs a "name" or a "type"; "*" matches every name)", json.line);
    rules.push_back(rule);
  }
}

Range parse_range(const JsonValue& json) {
  require(json.as_array().size() == 2, "{}: expected [min, max]", json.where());
  const double min = json.children[0].as_number();
  const double max = json.children[1].as_number();
  require(min <= max && min >= -FLT_MAX && max <= FLT_MAX,
          "{}: expected a float32 minimum and a maximum no smaller, found {}", json.where(), json.dump());
  return {static_cast<float>(min), static_cast<float>(max)};
}

}  // namespace

void set_recipe_key(Recipe& recipe, std::string_view key, std::string_view text) {
  Settings& settings = recipe.settings;
  if (key == "bits") recipe.auto_bits = lower_case(text) == "auto";
  if (key == "bits" && recipe.auto_bits) {
    settings.precision.bits.reset();
  } else if (key == "effort") {
    settings.effort = static_cast<Effort>(parse_choice(text, kEffortNames));
  } else if (key == "round_to_nearest") {
    settings.round_to_nearest = parse_flag(text);
  } else if (key == "samples") {
    settings.max_samples = static_cast<size_t>(parse_integer(text, 1, 1 << 30));
  } else {
    set_precision_key(settings.precision, key, text);
  }
}

Recipe parse_recipe(const JsonValue& json) {
  check_file_version(json, kRecipeVersion);
  json.allow_keys(precision_keys_and({"version", "comment", "layers", "effort", "round_to_nearest", "samples"}));
  Recipe recipe;
  for_each_setting(json, {"version", "comment", "layers"},
                   [&](std::string_view key, std::string_view text) { set_recipe_key(recipe, key, text); });
  if (const JsonValue* layers = json.find("layers"); layers != nullptr && layers->kind != JsonValue::Kind::Null) {
    for (const JsonValue& rule : layers->one_or_many()) add_rules(rule, recipe.settings.rules);
  }
  return recipe;
}

std::string recipe_to_json(const Settings& settings) {
  JsonObject json;
  json.add("version", kRecipeVersion);
  add_precision(json, settings.precision);
  json.add("effort", kEffortNames[static_cast<size_t>(settings.effort)]);
  if (settings.round_to_nearest) json.add("round_to_nearest", true);
  if (settings.max_samples > 0) json.add("samples", settings.max_samples);
  json.add("layers", json_list(settings.rules, [](const LayerRule& rule) {
             JsonObject line;
             if (!rule.name.empty() || rule.type.empty()) line.add("name", rule.name.empty() ? "*" : rule.name);
             if (!rule.type.empty()) line.add("type", rule.type);
             add_precision(line, rule.precision);
             return line.take();
           }));
  return format_json(json.take());
}

std::map<std::string, std::vector<Range>> parse_ranges(const JsonValue& json) {
  check_file_version(json, kRangesVersion);
  json.allow_keys({"version", "comment", "ranges"});
  std::map<std::string, std::vector<Range>> ranges;
  for (const JsonValue& tensor : json.at("ranges").as_object()) {
    const bool per_channel = !tensor.as_array().empty() && tensor.children[0].kind == JsonValue::Kind::Array;
    for (const JsonValue& range : per_channel ? tensor.children : std::vector{tensor})
      ranges[tensor.key].push_back(parse_range(range));
  }
  return ranges;
}

std::string ranges_to_json(const std::vector<TensorFacts>& tensors) {
  const auto pair = [](Range range) { return json_list(std::array{range.min, range.max}); };
  JsonObject ranges;
  for (const TensorFacts& tensor : tensors) {
    ranges.add(tensor.name, tensor.ranges.size() == 1 ? pair(tensor.ranges[0]) : json_list(tensor.ranges, pair));
  }
  return format_json(JsonObject().add("version", kRangesVersion).add("ranges", ranges.take()).take());
}

}  // namespace bitfold
