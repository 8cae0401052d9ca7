// Paddle's protobuf files: programs up to release 2, and the parameter files of every release.
#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "converter/import/paddle/operators.h"
#include "converter/import/paddle/program.h"
#include "converter/import/unreadable.h"
#include "graph/limits.h"
#include "schemas/paddle.pb.h"

namespace bitfold::paddle {
namespace {

struct ElementType {
  int code;
  std::string_view name;
  std::optional<DType> dtype;
};

constexpr std::array<ElementType, 12> kElementTypes{{{0, "bool", DType::Bool},
                                                     {1, "int16", {}},
                                                     {2, "int32", DType::I32},
                                                     {3, "int64", DType::I64},
                                                     {4, "float16", DType::F16},
                                                     {5, "float32", DType::F32},
                                                     {6, "float64", DType::F64},
                                                     {20, "uint8", DType::U8},
                                                     {21, "int8", DType::I8},
                                                     {22, "bfloat16", DType::BF16},
                                                     {23, "complex64", {}},
                                                     {24, "complex128", {}}}};

void add_scalar(const wire::Scalar& scalar, ForeignSetting& setting) {
  if (scalar.has_f64()) return setting.add_real(scalar.f64());
  setting.add_integer(scalar.has_flag() ? int64_t{scalar.flag()} : scalar.i64());
}

void add_attribute(const wire::Attribute& attribute, Operation& operation) {
  if (attribute.has_block()) operation.blocks.push_back(static_cast<size_t>(attribute.block()));
  for (const int block : attribute.blocks()) operation.blocks.push_back(static_cast<size_t>(block));
  // An attribute that names variables is an operand in all but name.
  if (attribute.has_variable()) operation.inputs[attribute.name()].push_back(attribute.variable());
  for (const std::string& variable : attribute.variables()) operation.inputs[attribute.name()].push_back(variable);

  ForeignSetting& setting = operation.settings[attribute.name()];
  setting.text = attribute.text();
  if (attribute.has_i32()) setting.add_integer(attribute.i32());
  if (attribute.has_i64()) setting.add_integer(attribute.i64());
  if (attribute.has_flag()) setting.add_integer(int64_t{attribute.flag()});
  if (attribute.has_f32()) setting.add_real(attribute.f32());
  if (attribute.has_f64()) setting.add_real(attribute.f64());
  if (attribute.has_scalar()) add_scalar(attribute.scalar(), setting);
  for (const int64_t value : attribute.i32s()) setting.add_integer(value);
  for (const int64_t value : attribute.i64s()) setting.add_integer(value);
  for (const bool value : attribute.flags()) setting.add_integer(int64_t{value});
  for (const double value : attribute.f32s()) setting.add_real(value);
  for (const double value : attribute.f64s()) setting.add_real(value);
  for (const wire::Scalar& value : attribute.scalars()) add_scalar(value, setting);
}

Slots slots_of(const google::protobuf::RepeatedPtrField<wire::Slot>& slots) {
  Slots result;
  for (const wire::Slot& slot : slots) {
    if (!slot.variables().empty()) result[slot.name()].assign(slot.variables().begin(), slot.variables().end());
  }
  return result;
}

Operation operation_of(const wire::Operation& source) {
  Operation operation{.type = source.type(),
                      .row = find_operator(source.type(), Dialect::ProgramDesc),
                      .inputs = slots_of(source.inputs()),
                      .outputs = slots_of(source.outputs())};
  for (const wire::Attribute& attribute : source.attributes()) add_attribute(attribute, operation);
  return operation;
}

void add_variable(const wire::Variable& source, bool in_main_block, Program& program) {
  const wire::Storage& storage = source.storage();
  Variable variable;
  if (storage.has_dense()) {
    const wire::TensorType& type = storage.dense().type();
    variable = {type.element(), Shape(type.dims().begin(), type.dims().end())};
    for (int64_t& dim : *variable.shape) dim = std::max(dim, kFreeDim);
  }
  const bool is_new = program.variables.emplace(source.name(), std::move(variable)).second;
  const bool is_plumbing =
      storage.kind() == kFeedList || storage.kind() == kFetchList || storage.kind() == kRawVariable;
  if (is_new && in_main_block && source.persistent() && !is_plumbing) program.parameters.push_back(source.name());
}

// Feeds and fetches are listed in any order, and numbered by `col`.
std::vector<Port> ports_of(const ProgramBlock& block, std::string_view type) {
  std::multimap<int64_t, std::string> by_column;
  for (const Operation& operation : block.operations) {
    if (operation.type != type) continue;
    const Slots& slots = type == "feed" ? operation.outputs : operation.inputs;
    const auto slot = slots.find(type == "feed" ? "Out" : "X");
    const auto column = operation.settings.find("col");
    require(slot != slots.end() && column != operation.settings.end() && !column->second.integers.empty(),
            "a {} operation lacks its variable or its column", type);
    by_column.emplace(column->second.integers[0], slot->second[0]);
  }
  std::vector<Port> ports;
  for (const auto& [column, name] : by_column) ports.push_back({name, name});
  return ports;
}

class RecordReader {
 public:
  explicit RecordReader(const MappedFile& file) : file_(file) {}

  bool at_end() const { return offset_ == file_.size(); }

  Constant next() {
    require(number<uint32_t>() == 0, "this is not a Paddle parameter record");
    for (auto levels = number<uint64_t>(); levels > 0; --levels) take(number<uint64_t>());
    require(number<uint32_t>() == 0, "this is not a Paddle parameter record");
    const std::string_view header = take(number<uint32_t>());
    wire::TensorType type;
    require(header.size() <= INT_MAX && type.ParseFromArray(header.data(), static_cast<int>(header.size())) &&
                type.has_element(),
            "the header is damaged");
    const std::optional<DType> dtype = dtype_of_code(type.element());
    if (!dtype) unsupported("elements of type {} are not supported", element_name(type.element()));
    Constant tensor = file_.constant(offset_, *dtype, Shape(type.dims().begin(), type.dims().end()));
    take(static_cast<size_t>(tensor.size()) * size_of(*dtype));
    return tensor;
  }

 private:
  std::string_view take(uint64_t length) {
    require(length <= file_.size() - offset_, "the file ends after {} bytes; it may be cut off", file_.size());
    offset_ += length;
    return file_.text().substr(offset_ - length, length);
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  const MappedFile& file_;
  size_t offset_ = 0;
};

}  // namespace

std::optional<DType> dtype_of_code(int64_t code) {
  const auto* type = std::ranges::find(kElementTypes, code, &ElementType::code);
  return type == kElementTypes.end() ? std::nullopt : type->dtype;
}

int code_of(DType dtype) { return std::ranges::find(kElementTypes, dtype, &ElementType::dtype)->code; }

std::string element_name(int64_t code) {
  const auto* type = std::ranges::find(kElementTypes, code, &ElementType::code);
  return type == kElementTypes.end() ? fmt::format("code {}", code) : std::string(type->name);
}

std::optional<int> code_named(std::string_view name) {
  const auto* type = std::ranges::find(kElementTypes, name, &ElementType::name);
  return type == kElementTypes.end() ? std::nullopt : std::optional(type->code);
}

DType computed_dtype(int64_t code) {
  const std::optional<DType> dtype = dtype_of_code(code);
  if (!dtype) unsupported("elements of type {}", element_name(code));
  return bitfold::computed_dtype(*dtype);
}

Program parse_program_desc(const MappedFile& file) {
  wire::Program source;
  require(file.size() <= INT_MAX && source.ParseFromArray(file.bytes().data(), static_cast<int>(file.size())) &&
              !source.blocks().empty(),
          "this is not a whole Paddle program; the file may be cut off or damaged");

  Program program{.format = "Paddle ProgramDesc", .release = source.release().number()};
  if (const int64_t release = program.release; release > 0) {
    program.format += fmt::format(", release {}.{}.{}", release / 1'000'000, release / 1000 % 1000, release % 1000);
  }
  size_t operation_count = 0;
  for (const wire::Block& block : source.blocks()) {
    operation_count += static_cast<size_t>(block.operations_size());
    require(operation_count <= limits::kNodes, "the program has more than {} operations", limits::kNodes);
    for (const wire::Variable& variable : block.variables()) add_variable(variable, program.blocks.empty(), program);
    std::vector<Operation>& operations = program.blocks.emplace_back().operations;
    for (const wire::Operation& operation : block.operations()) operations.push_back(operation_of(operation));
  }
  std::ranges::sort(program.parameters);
  program.inputs = ports_of(program.blocks[0], "feed");
  program.outputs = ports_of(program.blocks[0], "fetch");
  return program;
}

std::vector<Constant> parse_records(const MappedFile& file) {
  refuse_placeholder(file);
  std::vector<Constant> tensors;
  for (RecordReader reader(file); !reader.at_end();) {
    tensors.push_back(in_model_context(fmt::format("tensor {}", tensors.size() + 1), [&] { return reader.next(); }));
  }
  return tensors;
}

}  // namespace bitfold::paddle
