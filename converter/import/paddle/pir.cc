// Paddle 3's JSON programs. Their numbered values become named variables, and their positional operands fill the slots
// of the operator's row.
#include <algorithm>
#include <array>
#include <cmath>

#include "converter/import/paddle/operators.h"
#include "converter/import/paddle/program.h"
#include "converter/json_file.h"

namespace bitfold::paddle {
namespace {

using Variables = std::vector<std::string>;

constexpr int kUnknownElement = -1;

int pir_element(std::string_view tag) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kNames{{{"0.t_f32", "float32"},
                                                                                  {"0.t_f16", "float16"},
                                                                                  {"0.t_bf16", "bfloat16"},
                                                                                  {"0.t_f64", "float64"},
                                                                                  {"0.t_i8", "int8"},
                                                                                  {"0.t_ui8", "uint8"},
                                                                                  {"0.t_i16", "int16"},
                                                                                  {"0.t_i32", "int32"},
                                                                                  {"0.t_i64", "int64"},
                                                                                  {"0.t_bool", "bool"}}};
  const auto* found = std::ranges::find_if(kNames, [&](const auto& entry) { return entry.first == tag; });
  return found == kNames.end() ? kUnknownElement : *code_named(found->second);
}

const std::string& tag_of(const JsonValue& value) { return value.at("#").as_string(); }

const JsonValue& item_of(const JsonValue& list, size_t index) {
  require(index < list.as_array().size(), "{}: expected at least {} items", list.where(), index + 1);
  return list.children[index];
}

// Where there is one operand or result, it may come without a list around it.
std::span<const JsonValue> members_of(const JsonValue& object, std::string_view key) {
  const JsonValue* member = object.find(key);
  if (member == nullptr) return {};
  return member->kind == JsonValue::Kind::Array ? std::span(member->children) : std::span(member, 1);
}

Variable pir_variable(const JsonValue& type) {
  if (tag_of(type) != "0.t_dtensor") return {};
  Variable variable{pir_element(tag_of(item_of(type.at("D"), 0))), Shape()};
  for (const JsonValue& dim : item_of(type.at("D"), 1).as_array()) {
    variable.shape->push_back(std::max(dim.as_int(), kFreeDim));
  }
  return variable;
}

// Attributes nest as tagged objects and lists; their numbers and text are all that matters.
void collect_setting(const JsonValue& value, ForeignSetting& setting) {
  switch (value.kind) {
    case JsonValue::Kind::Null: return;
    case JsonValue::Kind::Bool: return setting.add_integer(int64_t{value.as_bool()});
    case JsonValue::Kind::String: setting.text = value.text; return;
    case JsonValue::Kind::Number:
      if (value.text.find_first_of(".eE") == std::string::npos) return setting.add_integer(value.as_int());
      return setting.add_real(value.as_number());
    case JsonValue::Kind::Array:
      for (const JsonValue& item : value.children) collect_setting(item, setting);
      return;
    case JsonValue::Kind::Object: break;
  }
  if (const JsonValue* special = value.find("VD")) {
    return setting.add_real(special->text == "NaN" ? NAN : special->text.starts_with('-') ? -INFINITY : INFINITY);
  }
  const JsonValue* data = value.find("D");
  if (data == nullptr) return;
  if (tag_of(value) == "1.a_dtype") return setting.add_integer(code_named(data->as_string()).value_or(kUnknownElement));
  collect_setting(*data, setting);
}

ForeignSettings pir_settings(const JsonValue& operation) {
  ForeignSettings settings;
  for (const JsonValue& attribute : members_of(operation, "A")) {
    collect_setting(attribute.at("AT"), settings[attribute.at("N").as_string()]);
  }
  return settings;
}

class PirReader {
 public:
  Program read(const JsonValue& root) {
    const int64_t version = root.at("base_code").at("version").as_int();
    program_.format = fmt::format("Paddle PIR, version {}", version);
    // Each release from 3.0 to 3.3 raised the version by one.
    program_.release = release_number(3, std::clamp<int64_t>(version, 1, 4) - 1);
    read_region(item_of(root.at("program").at("regions"), 0));
    std::ranges::sort(program_.parameters);
    for (const auto& [column, port] : fetches_) program_.outputs.push_back(port);
    return std::move(program_);
  }

 private:
  size_t read_region(const JsonValue& region) {
    const JsonValue& source = item_of(region.at("blocks"), 0);
    const size_t index = program_.blocks.size();
    program_.blocks.emplace_back();
    for (const JsonValue& argument : members_of(source, "args")) {
      values_[argument.at("#").as_int()] = {fmt::format("argument.{}", argument.at("#").as_int())};
    }
    ProgramBlock block;
    for (const JsonValue& operation : source.at("ops").as_array()) read_operation(operation, block);
    program_.blocks[index] = std::move(block);
    return index;
  }

  // Lists are no values of their own: an id stands for all the variables in one. Id 0 is an absent operand.
  const Variables& operand(const JsonValue& reference) const {
    const auto found = values_.find(reference.at("%").as_int());
    require(found != values_.end(), "{}: value {} is read before it is made", reference.where(),
            reference.at("%").text);
    return found->second;
  }

  Variables all_operands(const JsonValue& source) const {
    Variables all;
    for (const JsonValue& reference : members_of(source, "I")) {
      const Variables& variables = operand(reference);
      require(all.size() + variables.size() <= kLongestList, "a list has more than {} tensors", kLongestList);
      all.insert(all.end(), variables.begin(), variables.end());
    }
    return all;
  }

  const Variables& declare(const JsonValue& result, const std::string& name) {
    const JsonValue& type = result.at("TT");
    const bool is_list = tag_of(type) == "0.t_vec";
    Variables variables;
    for (const JsonValue& member : is_list ? members_of(type, "D") : std::span(&type, 1)) {
      variables.push_back(is_list ? fmt::format("{}.{}", name, variables.size()) : name);
      program_.variables[variables.back()] = pir_variable(member);
    }
    return define(result, std::move(variables));
  }

  const Variables& define(const JsonValue& result, Variables variables) {
    const int64_t id = result.at("%").as_int();
    return id == 0 ? values_[0] : values_[id] = std::move(variables);
  }

  static const JsonValue& only_result(const JsonValue& source) {
    require(members_of(source, "O").size() == 1, "{}: {} needs one result", source.where(), tag_of(source));
    return members_of(source, "O")[0];
  }

  void read_parameter(const JsonValue& source, const std::string& name) {
    require(!program_.variables.contains(name), "the parameter '{}' is declared twice", name);
    declare(only_result(source), name);
    program_.parameters.push_back(name);
  }

  // Says whether the operation only names values, or packs and unpacks lists.
  bool read_plumbing(const JsonValue& source, ForeignSettings& settings, ProgramBlock& block) {
    const std::string& tag = tag_of(source);
    const auto member = [&](const Variables& list, size_t index) {
      require(index < list.size(), "{}: {} reads item {} of a list of {}", source.where(), tag, index, list.size());
      return list[index];
    };
    const auto integer = [&](const char* name) {
      return settings[name].integers.empty() ? 0 : settings[name].integers[0];
    };
    if (tag == "0.parameter") {
      read_parameter(source, settings["parameter_name"].text);
    } else if (tag == "1.data" || tag == "1.feed") {
      declare(only_result(source), settings["name"].text);
      program_.inputs.push_back({settings["name"].text, settings["name"].text});
    } else if (tag == "1.fetch") {
      fetches_.emplace(integer("col"), Port{settings["name"].text, member(all_operands(source), 0)});
    } else if (tag == "0.combine") {
      define(only_result(source), all_operands(source));
    } else if (tag == "0.split") {
      const Variables list = all_operands(source);
      for (size_t i = 0; const JsonValue& result : members_of(source, "O")) define(result, {member(list, i++)});
    } else if (tag == "0.slice") {
      define(only_result(source), {member(all_operands(source), static_cast<size_t>(integer("index")))});
    } else if (tag == "2.yield") {
      block.results = all_operands(source);
    } else {
      return tag == "0.shadow_output" || tag == "0.set_parameter";
    }
    return true;
  }

  void read_operation(const JsonValue& source, ProgramBlock& block) {
    const std::string& tag = tag_of(source);
    if (tag == "p") {
      // One that is not persistent, such as a recurrent layer's dropout state, is in no file and serves only training.
      if (item_of(source.at("OA"), 0).as_int() != 0)
        return read_parameter(source, item_of(source.at("A"), 3).as_string());
      define(only_result(source), {});
      return;
    }
    Operation operation{.type = tag.starts_with("1.") ? tag.substr(2) : tag, .settings = pir_settings(source)};
    if (read_plumbing(source, operation.settings, block)) return;
    // A trailing underscore marks the variant that works in place.
    if (operation.type.ends_with('_')) operation.type.pop_back();
    operation.row = find_operator(operation.type, Dialect::Pir);

    const auto inputs = split_words(operation.row != nullptr ? operation.row->operands : "Cond");
    for (size_t i = 0; const JsonValue& reference : members_of(source, "I")) {
      const Variables& variables = operand(reference);
      if (i < inputs.size() && !variables.empty()) operation.inputs[std::string(inputs[i])] = variables;
      ++i;
    }
    for (const JsonValue& region : members_of(source, "regions")) {
      if (!region.at("blocks").as_array().empty()) operation.blocks.push_back(read_region(region));
    }
    const auto outputs = split_words(operation.row != nullptr ? operation.row->results : "");
    for (size_t i = 0; const JsonValue& result : members_of(source, "O")) {
      const std::string_view slot = outputs.empty() ? "Out" : i < outputs.size() ? outputs[i] : "Other";
      for (const std::string& name : declare(result, fmt::format("{}.{}", operation.type, result.at("%").as_int()))) {
        operation.outputs[std::string(slot)].push_back(name);
      }
      ++i;
    }
    block.operations.push_back(std::move(operation));
  }

  static constexpr size_t kLongestList = 1 << 16;

  Program program_;
  std::unordered_map<int64_t, Variables> values_{{0, {}}};
  std::multimap<int64_t, Port> fetches_;
};

}  // namespace

Program parse_pir(const MappedFile& file) { return PirReader().read(parse_json(file.text())); }

}  // namespace bitfold::paddle
