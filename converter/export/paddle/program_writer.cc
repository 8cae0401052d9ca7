#include "converter/export/paddle/program_writer.h"

#include <algorithm>

#include "converter/import/paddle/program.h"
#include "schemas/paddle.pb.h"

namespace bitfold::paddle {
namespace {

// The first release with tensors of rank 0.
constexpr int64_t kWrittenRelease = 2'005'000;

enum AttributeCode : int { kInt = 0, kFloat = 1, kText = 2, kInts = 3, kFloats = 4, kFlag = 6, kLong = 9, kLongs = 11 };

int32_t saturated_int(int64_t value) { return static_cast<int32_t>(std::clamp<int64_t>(value, -INT32_MAX, INT32_MAX)); }

// Paddle insists on each attribute's own width, and few are 64 bits wide.
bool is_wide_attribute(std::string_view type, std::string_view name) {
  return (type.starts_with("arg_") && name == "axis") || name == "padding_idx" ||
         (type == "fill_constant" && name == "shape");
}

void set_attribute(wire::Attribute& attribute, const AttributeValue& value, bool wide) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    attribute.set_kind(kFlag);
    attribute.set_flag(*flag);
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    attribute.set_kind(wide ? kLong : kInt);
    wide ? attribute.set_i64(*integer) : attribute.set_i32(saturated_int(*integer));
  } else if (const auto* real = std::get_if<float>(&value)) {
    attribute.set_kind(kFloat);
    attribute.set_f32(*real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    attribute.set_kind(kText);
    attribute.set_text(*text);
  } else if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
    attribute.set_kind(kFloats);
    attribute.mutable_f32s()->Add(reals->begin(), reals->end());
  } else {
    attribute.set_kind(wide ? kLongs : kInts);
    for (const int64_t item : std::get<std::vector<int64_t>>(value)) {
      wide ? attribute.add_i64s(item) : attribute.add_i32s(saturated_int(item));
    }
  }
}

void set_slots(const SlotList& slots, google::protobuf::RepeatedPtrField<wire::Slot>& target) {
  for (const auto& [name, variables] : slots) {
    wire::Slot& slot = *target.Add();
    slot.set_name(name);
    for (const Var& variable : variables) slot.add_variables(variable.name);
  }
}

wire::TensorType tensor_type(DType dtype, const Shape& shape) {
  wire::TensorType type;
  type.set_element(code_of(dtype));
  type.mutable_dims()->Add(shape.begin(), shape.end());
  return type;
}

template <class T>
void write_number(std::ostream& stream, T value) {
  stream.write(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace

ProgramWriter::ProgramWriter() : program_(std::make_unique<wire::Program>()) {
  program_->mutable_release()->set_number(kWrittenRelease);
  wire::Block& block = *program_->add_blocks();
  block.set_index(0);
  block.set_parent(-1);
  for (const VariableKind kind : {kFeedList, kFetchList}) {
    wire::Variable& list = *block.add_variables();
    list.set_name(names.take(kind == kFeedList ? "feed" : "fetch"));
    list.mutable_storage()->set_kind(kind);
    list.set_persistent(true);
  }
}

ProgramWriter::~ProgramWriter() = default;

Var ProgramWriter::declare(const Var& variable) {
  wire::Variable& declared = *program_->mutable_blocks(0)->add_variables();
  declared.set_name(variable.name);
  declared.mutable_storage()->set_kind(kDenseTensor);
  *declared.mutable_storage()->mutable_dense()->mutable_type() = tensor_type(variable.dtype, variable.shape);
  declared.set_persistent(parameters_.contains(variable.name));
  return variable;
}

Var ProgramWriter::parameter(const Constant& values, std::string_view role) {
  const std::string name = names.take(fmt::format("{}.{}", stem, role));
  parameters_.emplace(name, values);
  return declare({name, values.dtype(), values.shape()});
}

void ProgramWriter::feed(const Var& variable) {
  add("feed", {{"X", {{"feed"}}}}, {{"Out", {variable}}}, {{"col", feeds_++}});
}

void ProgramWriter::fetch(const Var& variable) { apply("fetch", variable, {"fetch"}, {{"col", fetches_++}}); }

void ProgramWriter::add(std::string_view type, const SlotList& inputs, const SlotList& outputs,
                        const AttributeList& attributes) {
  wire::Operation& operation = *program_->mutable_blocks(0)->add_operations();
  operation.set_type(std::string(type));
  set_slots(inputs, *operation.mutable_inputs());
  set_slots(outputs, *operation.mutable_outputs());
  for (const auto& [name, value] : attributes) {
    wire::Attribute& attribute = *operation.add_attributes();
    attribute.set_name(name);
    set_attribute(attribute, value, is_wide_attribute(type, name));
  }
}

Var ProgramWriter::apply(std::string_view type, const Var& x, const Var& out, const AttributeList& attributes) {
  SlotList outputs{{"Out", {out}}};
  // The second versions of these operators also keep their input's shape, for training.
  if (type == "reshape2" || type == "transpose2" || type.ends_with("squeeze2") || type.starts_with("flatten")) {
    Shape kept = x.shape;
    kept.insert(kept.begin(), 0);
    outputs.push_back({"XShape", {temporary(x.dtype, kept)}});
  }
  add(type, {{"X", {x}}}, outputs, attributes);
  return out;
}

void ProgramWriter::write_program(std::ostream& stream) const { stream << program_->SerializeAsString(); }

void ProgramWriter::write_parameters(std::ostream& stream) const {
  for (const auto& [name, values] : parameters_) {
    const std::string header = tensor_type(values.dtype(), values.shape()).SerializeAsString();
    write_number<uint32_t>(stream, 0);  // the record's version
    write_number<uint64_t>(stream, 0);  // levels of sequence offsets
    write_number<uint32_t>(stream, 0);  // the tensor's version
    write_number(stream, static_cast<uint32_t>(header.size()));
    stream << header;
    const Tensor tensor = values.load();
    stream.write(tensor.data<char>(), std::ssize(tensor.bytes()));
  }
}

}  // namespace bitfold::paddle
