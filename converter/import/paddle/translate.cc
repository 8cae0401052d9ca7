#include "converter/import/paddle/translate.h"

#include <algorithm>

#include "converter/import/paddle/operators.h"
#include "graph/limits.h"

namespace bitfold::paddle {
namespace {

const std::vector<std::string>& slot_variables(const Slots& slots, std::string_view slot) {
  static const std::vector<std::string> kNone;
  const auto found = slots.find(slot);
  return found == slots.end() ? kNone : found->second;
}

class Translator {
 public:
  Translator(const Program& program, Builder builder)
      : program_(program), b_(std::move(builder)), entered_(program.blocks.size()) {}

  Graph run(const std::vector<Constant>& parameters) {
    require(!program_.outputs.empty(), "the program fetches no output; export the model for inference");
    for (const Port& input : program_.inputs) {
      const ForeignOperand type = in_context(input.name, [&] { return declared(input.variable); });
      b_.add_input(input.name, type.dtype, type.shape);
    }
    for (size_t i = 0; i < parameters.size(); ++i) b_.bind(program_.parameters[i], b_.constant(parameters[i]));
    add_block(0);
    for (const Port& output : program_.outputs) {
      b_.layer({output.name, "fetch"}, [&] { b_.add_output(output.name, b_.lookup(output.variable)); });
    }
    return b_.finish();
  }

 private:
  ForeignOperand declared(const std::string& name) const {
    const auto found = program_.variables.find(name);
    if (found == program_.variables.end()) return {};
    const std::optional<Shape>& shape = found->second.shape;
    require(!shape || shape->size() <= limits::kRank, "'{}' has more than {} axes", name, limits::kRank);
    return {.dtype = computed_dtype(found->second.element), .shape = shape};
  }

  void add_block(size_t index) {
    require(index < entered_.size() && !entered_[index], "block {} does not exist, or is used twice", index);
    entered_[index] = true;
    for (const Operation& operation : program_.blocks[index].operations) {
      if (operation.type == "feed" || operation.type == "fetch") continue;
      if (b_.layer({layer_name(operation), operation.type}, [&] { add_operation(operation); })) continue;
      for (const auto& [slot, names] : operation.outputs) {
        for (const std::string& name : names) b_.bind(name, b_.graph.add_value());
      }
    }
  }

  // Operations have no names, so a layer goes by its first result's.
  static std::string layer_name(const Operation& operation) {
    for (const std::string_view slot : split_words(operation.row != nullptr ? operation.row->results : "Out")) {
      if (operation.outputs.contains(slot)) return slot_variables(operation.outputs, slot)[0];
    }
    return operation.outputs.empty() ? operation.type : operation.outputs.begin()->second[0];
  }

  void add_operation(const Operation& operation) {
    if (operation.type == "conditional_block") return add_conditional_block(operation);
    if (operation.type == "select_input") return add_selection(operation);
    if (operation.type == "if") return add_if(operation);
    if (operation.type == "while") unsupported("loops cannot be run");
    if (operation.row == nullptr) unsupported("");

    ForeignLayer layer{.b = b_, .type = operation.type, .settings = operation.settings};
    (layer.settings[std::string(kReleaseSetting)] = {}).add_integer(program_.release);
    for (const auto& [slot, names] : operation.inputs) {
      for (const std::string& name : names) layer.operands[slot].emplace_back(declared(name)).id = b_.lookup(name);
    }
    // A slot that the operation lacks still has its place among the results.
    std::vector<std::string> results;
    for (const std::string_view slot : split_words(operation.row->results)) {
      const std::vector<std::string>& names = slot_variables(operation.outputs, slot);
      results.insert(results.end(), names.begin(), names.end());
      if (names.empty()) results.emplace_back();
    }
    for (const std::string& name : results) layer.results.push_back(declared(name));
    bind_all(results, operation.row->lower(layer).values);
  }

  void bind_all(const std::vector<std::string>& names, const std::vector<ValueId>& values) {
    for (size_t i = 0; i < std::min(names.size(), values.size()); ++i) {
      if (!names[i].empty() && values[i] != kNoValue) b_.bind(names[i], values[i]);
    }
  }

  ValueId only_input(const Operation& operation, std::string_view slot) {
    const std::vector<std::string>& names = slot_variables(operation.inputs, slot);
    require(names.size() == 1, "'{}' has {} variables, but needs one", slot, names.size());
    return b_.lookup(names[0]);
  }

  // The block assigns to outer variables. Where it is skipped they keep their values, and one that has none yet gets a
  // placeholder, which the select_input that follows passes over.
  void add_conditional_block(const Operation& operation) {
    require(operation.blocks.size() == 1, "the operation names no block");
    const auto scalar = operation.settings.find("is_scalar_condition");
    if (scalar == operation.settings.end() || scalar->second.integers != Builder::Ints{1}) {
      unsupported("a condition on whether a tensor is empty");
    }
    std::vector<std::string> assigned;
    Block taken = b_.block([&] {
      add_block(operation.blocks[0]);
      std::vector<ValueId> values;
      for (const std::string& name : slot_variables(operation.outputs, "Out")) {
        if (b_.find(name) == kNoValue) continue;
        assigned.push_back(name);
        values.push_back(b_.find(name));
      }
      return values;
    });
    if (assigned.empty()) return;
    Block skipped;
    for (const std::string& name : assigned) {
      const ForeignOperand type = declared(name);
      const ValueId earlier = b_.find(name);
      const Shape ones(type.shape ? type.shape->size() : 0, 1);
      skipped.outputs.push_back(earlier != kNoValue ? earlier : b_.constant(Tensor::zeros(type.dtype, ones)));
    }
    bind_all(assigned, b_.conditional(only_input(operation, "Cond"), std::move(taken), std::move(skipped)));
  }

  void add_selection(const Operation& operation) {
    const std::vector<std::string>& choices = slot_variables(operation.inputs, "X");
    if (choices.size() != 2) unsupported("{} choices", choices.size());
    const ValueId second = b_.cast(only_input(operation, "Mask"), DType::Bool);
    bind_all(slot_variables(operation.outputs, "Out"),
             b_.conditional(second, {.outputs = {b_.lookup(choices[1])}}, {.outputs = {b_.lookup(choices[0])}}));
  }

  void add_if(const Operation& operation) {
    if (!operation.outputs.contains("Out")) unsupported("branches that give no result");
    require(operation.blocks.size() == 2, "there are {} branches, and not two", operation.blocks.size());
    const auto branch = [&](size_t index) {
      return b_.block([&] {
        add_block(index);
        std::vector<ValueId> values;
        for (const std::string& name : program_.blocks[index].results) values.push_back(b_.lookup(name));
        return values;
      });
    };
    Block then_block = branch(operation.blocks[0]);
    Block else_block = branch(operation.blocks[1]);
    bind_all(slot_variables(operation.outputs, "Out"),
             b_.conditional(only_input(operation, "Cond"), std::move(then_block), std::move(else_block)));
  }

  const Program& program_;
  Builder b_;
  std::vector<bool> entered_;
};

}  // namespace

Graph translate(const Program& program, const std::vector<Constant>& parameters, Builder builder) {
  return Translator(program, std::move(builder)).run(parameters);
}

}  // namespace bitfold::paddle
