// The files that say how to quantize: recipes and saved ranges. docs/recipes.md describes both.
// Messages leave out the path, which callers add with `in_context`.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "converter/json_file.h"
#include "quantizer/quantizer.h"

namespace bitfold {

struct Recipe {
  Settings settings;
  bool auto_bits = false;
};

Recipe parse_recipe(const JsonValue& json);
// Sets one of the keys that stand at the top of a recipe.
void set_recipe_key(Recipe& recipe, std::string_view key, std::string_view text);
std::string recipe_to_json(const Settings& settings);

std::map<std::string, std::vector<Range>> parse_ranges(const JsonValue& json);
std::string ranges_to_json(const std::vector<TensorFacts>& tensors);

}  // namespace bitfold
