#include "converter/import/mindspore/mindir.h"

#include <algorithm>
#include <climits>

#include "converter/import/mindspore/operators.h"
#include "graph/limits.h"
#include "schemas/mindspore.pb.h"

namespace bitfold {
namespace mindspore {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kReference = "REF::";
constexpr std::string_view kPlumbing = "Constant Load Depend UpdateState MakeTuple make_tuple MakeList TupleGetItem";
constexpr size_t kLongestTuple = 1 << 16;

enum AttributeKind : int { kTuple = 20, kList = 21 };

std::optional<DType> stored_dtype(int element) {
  switch (element) {
    case 1: return DType::F32;
    case 2: return DType::U8;
    case 3: return DType::I8;
    case 6: return DType::I32;
    case 7: return DType::I64;
    case 9: return DType::Bool;
    case 10: return DType::F16;
    case 11:
    case 17: return DType::F64;
    case 16: return DType::BF16;
    default: return {};
  }
}

// A dimension of -2 stands for an unknown rank.
std::optional<Shape> declared_shape(const wire::Tensor& tensor) {
  require(static_cast<size_t>(tensor.dims_size()) <= limits::kRank, "a tensor has more than {} axes", limits::kRank);
  if (std::ranges::any_of(tensor.dims(), [](int64_t dim) { return dim < kFreeDim; })) return {};
  return Shape(tensor.dims().begin(), tensor.dims().end());
}

ForeignOperand declared_type(const wire::Tensor& tensor) {
  return {.dtype = computed_dtype(stored_dtype(tensor.element()).value_or(DType::F32)),
          .shape = declared_shape(tensor)};
}

// Numbers and text, however deep in tuples.
void collect_members(const wire::Attribute& attribute, ForeignSetting& setting, bool& is_real) {
  is_real = is_real || attribute.has_f32() || attribute.has_f64() || attribute.f32s_size() + attribute.f64s_size() > 0;
  if (attribute.has_text()) setting.text = attribute.text();
  if (attribute.has_i64()) setting.add_integer(attribute.i64());
  if (attribute.has_f32()) setting.add_real(attribute.f32());
  if (attribute.has_f64()) setting.add_real(attribute.f64());
  for (const int64_t value : attribute.i64s()) setting.add_integer(value);
  for (const double value : attribute.f32s()) setting.add_real(value);
  for (const double value : attribute.f64s()) setting.add_real(value);
  for (const wire::Attribute& member : attribute.members()) collect_members(member, setting, is_real);
}

void collect_types(const wire::Attribute& attribute, std::vector<ForeignOperand>& types) {
  for (const wire::Tensor& tensor : attribute.tensors()) types.push_back(declared_type(tensor));
  for (const wire::Attribute& member : attribute.members()) collect_types(member, types);
}

// The file's message, with what its nodes refer to by name.
class Model {
 public:
  explicit Model(const ModelFile& file) : path_(file.path) {
    require(file.contents.size() <= INT_MAX &&
                message_.ParseFromArray(file.contents.bytes().data(), static_cast<int>(file.contents.size())) &&
                !graph().outputs().empty(),
            "this is not a whole MindIR model; the file may be cut off or damaged");
    require(message_.little_endian(), "the model was exported on a big-endian machine; only little-endian is read");
    for (const wire::Primitive& primitive : message_.primitives()) primitives_[primitive.name()] = &primitive;
  }

  const wire::Graph& graph() const { return message_.graph(); }
  std::string format() const { return fmt::format("MindIR, release {}", message_.release()); }

  // Every name begins with the graph's, which changes from one export to the next.
  std::string short_name(const std::string& name) const {
    return name.starts_with(graph().name() + ':') ? name.substr(graph().name().size() + 1) : name;
  }

  const wire::Primitive* primitive_of(const wire::Node& node) const {
    if (!node.type().starts_with(kReference)) return nullptr;
    const auto found = primitives_.find(node.type().substr(kReference.size()));
    return found == primitives_.end() ? nullptr : found->second;
  }

  std::string type_of(const wire::Node& node) const {
    if (const wire::Primitive* primitive = primitive_of(node)) return primitive->type();
    return node.type().starts_with(kReference) ? "a call to another graph, as in a loop or a branch" : node.type();
  }

  fs::path data_file(const wire::Tensor& tensor) const { return confined_path(path_, tensor.elsewhere().file()); }

  Constant values_of(const wire::Tensor& tensor) {
    const std::optional<DType> dtype = stored_dtype(tensor.element());
    if (!dtype) unsupported("elements of type {}", tensor.element());
    if (tensor.compression() != 0) unsupported("compressed weights");
    const Shape shape(tensor.dims().begin(), tensor.dims().end());
    if (tensor.has_elsewhere()) {
      const std::string& name = tensor.elsewhere().file();
      return in_context(name, [&] {
        if (!data_files_.contains(name)) data_files_.emplace(name, MappedFile(data_file(tensor)));
        return data_files_.at(name).constant(static_cast<uint64_t>(tensor.elsewhere().offset()), *dtype, shape);
      });
    }
    if (!tensor.has_data() && element_count(shape) > 0) return Constant::missing(*dtype, shape);
    require(static_cast<size_t>(element_count(shape)) * size_of(*dtype) == tensor.data().size(),
            "{} bytes do not fill the shape {}", tensor.data().size(), to_string(shape));
    return Constant(Tensor::copy_of(*dtype, shape, std::as_bytes(std::span(tensor.data()))));
  }

 private:
  fs::path path_;
  wire::Model message_;
  std::unordered_map<std::string, const wire::Primitive*> primitives_;
  std::map<std::string, MappedFile> data_files_;
};

// What a name stands for: a tensor, a tuple of them, a text, or nothing that we need (a monad, a type, None).
struct Item {
  std::vector<ForeignOperand> operands;  // kNoValue for a tuple's member that we do not compute
  std::string text;
  bool is_tuple = false;
  bool is_nested = false;
};

const OperatorRow* find_row(std::string_view type) {
  static const std::map<std::string_view, const OperatorRow*> rows = [] {
    std::map<std::string_view, const OperatorRow*> all;
    for (const OperatorRow& row : operator_rows()) {
      for (const std::string_view name : split_words(row.types)) all[name] = &row;
    }
    return all;
  }();
  const auto found = rows.find(type);
  return found == rows.end() ? nullptr : found->second;
}

class GraphReader {
 public:
  GraphReader(const ModelFile& file, const ReadOptions& options) : model_(file), b_(options.on_parameter) {}

  Graph read() {
    for (const wire::Port& input : model_.graph().inputs()) {
      require(input.types_size() == 1, "the input '{}' is not one tensor", input.name());
      ForeignOperand operand = declared_type(input.types(0));
      operand.id = b_.add_input(model_.short_name(input.name()), operand.dtype, operand.shape);
      items_[input.name()] = {{operand}};
    }
    for (const wire::Tensor& parameter : model_.graph().parameters()) parameters_[parameter.name()] = &parameter;
    for (const wire::Node& node : model_.graph().nodes()) {
      require(node.outputs_size() == 1, "a {} node has {} outputs, and not one", node.type(), node.outputs_size());
      const Origin origin{node.scope().empty() ? model_.short_name(node.outputs(0)) : node.scope(),
                          model_.type_of(node)};
      Item result{{{.id = kNoValue}}};
      if (!b_.layer(origin, [&] { result = read_node(node, origin.type); }))
        result.operands[0].id = b_.graph.add_value();
      items_[node.outputs(0)] = std::move(result);
    }
    for (const wire::Port& output : model_.graph().outputs()) {
      b_.layer({output.name(), "the output"}, [&] { add_outputs(output.name()); });
    }
    return b_.finish();
  }

 private:
  void add_outputs(const std::string& name) {
    const std::vector<ForeignOperand> operands = computed(item(name));
    require(!operands.empty(), "it is no tensor");
    for (size_t i = 0; i < operands.size(); ++i) {
      b_.add_output(model_.short_name(name) + (operands.size() > 1 ? fmt::format("_{}", i) : ""), operands[i].id);
    }
  }

  const Item& item(const std::string& name) {
    if (const auto found = items_.find(name); found != items_.end()) return found->second;
    const auto parameter = parameters_.find(name);
    require(parameter != parameters_.end(), "'{}' is read, but it is no input, parameter or earlier node", name);
    const std::string own_name = model_.short_name(name);
    b_.bind(own_name, b_.constant(model_.values_of(*parameter->second)));
    return items_[name] = constant_item(b_.lookup(own_name));
  }

  Item constant_item(ValueId id) const { return {{{id, b_.graph[id].dtype, b_.graph[id].shape}}}; }

  static const std::vector<ForeignOperand>& computed(const Item& item) {
    if (std::ranges::count(item.operands, kNoValue, &ForeignOperand::id) > 0)
      unsupported("a result that only training uses");
    return item.operands;
  }

  const Item& operand(const wire::Node& node, int index) {
    require(index < node.inputs_size(), "there are only {} inputs", node.inputs_size());
    return item(node.inputs(index));
  }

  Item read_node(const wire::Node& node, const std::string& type) {
    if (type == "Constant") return node.attributes().empty() ? Item() : read_literal(node.attributes(0));
    if (type == "UpdateState") return {};
    if (type == "Load" || type == "Depend") return operand(node, 0);
    if (type == "MakeTuple" || type == "make_tuple" || type == "MakeList") return make_tuple(node);
    if (type == "TupleGetItem") return member_of(operand(node, 0), operand(node, 1));
    return read_operator(node, type);
  }

  Item read_literal(const wire::Attribute& value) {
    // A tensor without data stands for its element type.
    if (value.tensors_size() == 1 && value.kind() != kTuple && value.kind() != kList) {
      const wire::Tensor& tensor = value.tensors(0);
      return tensor.has_data() || tensor.has_elsewhere() ? constant_item(b_.constant(model_.values_of(tensor)))
                                                         : Item();
    }
    if (std::ranges::any_of(value.members(), [](const wire::Attribute& member) { return member.tensors_size() > 0; })) {
      Item tuple{.is_tuple = true};
      for (const wire::Attribute& member : value.members()) append_member(read_literal(member), tuple);
      return tuple;
    }
    ForeignSetting setting;
    bool is_real = false;
    collect_members(value, setting, is_real);
    if (setting.reals.empty()) return {.text = setting.text};
    const Tensor numbers = is_real ? Tensor::of(setting.reals).cast(DType::F32) : Tensor::of(setting.integers);
    const bool is_scalar = numbers.size() == 1 && (value.has_i64() || value.has_f32() || value.has_f64());
    return constant_item(b_.constant(is_scalar ? numbers.reshaped({}) : numbers));
  }

  static void append_member(const Item& member, Item& tuple) {
    require(tuple.operands.size() + member.operands.size() <= kLongestTuple, "a tuple has over {} members",
            kLongestTuple);
    tuple.is_nested = tuple.is_nested || member.is_tuple;
    tuple.operands.insert(tuple.operands.end(), member.operands.begin(), member.operands.end());
    if (member.operands.empty()) tuple.operands.emplace_back();
  }

  Item make_tuple(const wire::Node& node) {
    Item tuple{.is_tuple = true};
    for (const std::string& name : node.inputs()) append_member(item(name), tuple);
    return tuple;
  }

  Item member_of(const Item& tuple, const Item& position) {
    const Tensor known = position.operands.size() == 1 ? b_.constant_of(position.operands[0].id) : Tensor();
    if (!known || known.size() != 1 || tuple.is_nested) unsupported("a computed index, or a tuple of tuples");
    const int64_t index = known.to_ints()[0];
    // A tuple of numbers, such as a shape, is one vector to us.
    if (!tuple.is_tuple && tuple.operands.size() == 1) {
      const ForeignOperand& numbers = computed(tuple)[0];
      return {{{b_.gather(numbers.id, b_.integer(index), 0), numbers.dtype, Shape()}}};
    }
    return {{tuple.operands[resolve_axis(index, tuple.operands.size())]}};
  }

  static void add_settings(const google::protobuf::RepeatedPtrField<wire::Attribute>& attributes, ForeignLayer& layer) {
    for (const wire::Attribute& attribute : attributes) {
      bool is_real = false;
      collect_members(attribute, layer.settings[attribute.name()], is_real);
    }
  }

  Item read_operator(const wire::Node& node, const std::string& type) {
    const OperatorRow* row = find_row(type);
    if (row == nullptr) unsupported("");
    ForeignLayer layer{.b = b_, .type = type};
    const wire::Primitive* primitive = model_.primitive_of(node);
    add_settings(primitive != nullptr ? primitive->attributes() : node.attributes(), layer);
    for (const wire::Attribute& attribute : node.attributes()) {
      const bool declares_results =
          primitive != nullptr ? attribute.name() == "shape" : attribute.form().starts_with("shape:");
      if (declares_results) collect_types(attribute, layer.results);
    }
    const std::vector<std::string_view> slots = split_words(row->operands);
    if (node.inputs_size() > std::ssize(slots)) unsupported("{} inputs", node.inputs_size());
    for (size_t i = 0; const std::string& name : node.inputs()) {
      const Item& input = item(name);
      const std::string slot(slots[i++]);
      if (!input.operands.empty()) layer.operands[slot] = computed(input);
      if (!input.text.empty()) layer.settings[slot].text = input.text;
    }

    const std::vector<ValueId> values = row->lower(layer).values;
    Item result{.operands = layer.results, .is_tuple = layer.results.size() > 1 || type == "Split"};
    if (type.ends_with("Shape")) result = {};
    result.operands.resize(std::max(values.size(), result.operands.size()));
    for (size_t i = 0; i < values.size(); ++i) {
      result.operands[i].id = values[i];
      // The declared type leaves out promotions: the product of truth values and reals is declared as truth values.
      result.operands[i].dtype = b_.graph[values[i]].dtype;
    }
    if (!node.scope().empty()) b_.bind(node.scope(), values[0]);
    return result;
  }

  Model model_;
  Builder b_;
  std::unordered_map<std::string, const wire::Tensor*> parameters_;
  std::unordered_map<std::string, Item> items_;
};

ListedTensor listed_tensor(const std::string& name, const wire::Tensor& tensor) {
  const std::optional<DType> dtype = stored_dtype(tensor.element());
  return {name, dtype ? std::string(to_string(*dtype)) : fmt::format("code {}", tensor.element()),
          declared_shape(tensor)};
}

ModelListing list_mindir(const ModelFile& file) {
  const Model model(file);
  const auto listed = [&](const wire::Port& port) {
    const std::string name = model.short_name(port.name());
    return port.types_size() == 1 ? listed_tensor(name, port.types(0)) : ListedTensor{name, "tuple"};
  };
  ModelListing listing{.format = model.format()};
  for (const wire::Port& port : model.graph().inputs()) listing.inputs.push_back(listed(port));
  for (const wire::Port& port : model.graph().outputs()) listing.outputs.push_back(listed(port));
  for (const wire::Tensor& parameter : model.graph().parameters()) {
    listing.parameters.push_back(listed_tensor(model.short_name(parameter.name()), parameter));
  }
  for (const wire::Node& node : model.graph().nodes()) ++listing.operators[model.type_of(node)];
  return listing;
}

std::vector<fs::path> mindir_data_files(const ModelFile& file) {
  const Model model(file);
  std::vector<fs::path> paths;
  for (const wire::Tensor& parameter : model.graph().parameters()) {
    if (parameter.has_elsewhere()) paths.push_back(model.data_file(parameter));
  }
  std::ranges::sort(paths);
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  return paths;
}

std::vector<std::string> mindir_operators() {
  std::vector<std::string> types;
  for (const std::string_view type : split_words(kPlumbing)) types.emplace_back(type);
  for (const OperatorRow& row : operator_rows()) {
    for (const std::string_view type : split_words(row.types)) types.emplace_back(type);
  }
  return types;
}

// The format's version comes first, as text: "0.1.1" or "1.1".
bool is_mindir(const ModelFile& file) {
  const std::string_view text = file.contents.text();
  return text.size() > 4 && text[0] == '\n' && text[1] >= 3 && text[1] <= 8 && text[2] >= '0' && text[2] <= '9' &&
         text[3] == '.';
}

}  // namespace
}  // namespace mindspore

const Importer& mindir_importer() {
  static const Importer importer{
      .format = "MindIR",
      .is_main_file = [](const std::filesystem::path& path) { return extension_of(path) == ".mindir"; },
      .recognizes = mindspore::is_mindir,
      .read = [](const ModelFile& file,
                 const ReadOptions& options) { return mindspore::GraphReader(file, options).read(); },
      .list = mindspore::list_mindir,
      .side_files = mindspore::mindir_data_files,
      .operators = mindspore::mindir_operators};
  return importer;
}

}  // namespace bitfold
