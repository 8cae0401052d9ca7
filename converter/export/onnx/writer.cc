#include "converter/export/onnx/writer.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <ostream>

#include "converter/output_files.h"
#include "schemas/onnx.pb.h"

namespace bitfold {
namespace {

// Shape inference reads small tensors, and does not look in side files.
constexpr uint64_t kLeastExternalBytes = 1024;
// Lets runtimes map the data, on Windows too.
constexpr int64_t kExternalAlignment = 1 << 16;

void fill_attribute(onnx::Attribute& to, const OnnxWriter::Attribute& from) {
  to.set_name(std::string(from.name));
  if (const auto* integer = std::get_if<int64_t>(&from.value)) {
    to.set_kind(onnx::kInteger);
    to.set_integer(*integer);
  } else if (const auto* real = std::get_if<float>(&from.value)) {
    to.set_kind(onnx::kReal);
    to.set_real(*real);
  } else if (const auto* text = std::get_if<std::string_view>(&from.value)) {
    to.set_kind(onnx::kText);
    to.set_text(std::string(*text));
  } else {
    to.set_kind(onnx::kIntegers);
    for (const int64_t entry : std::get<OnnxWriter::Ints>(from.value)) to.add_integers(entry);
  }
}

void fill_declaration(onnx::Declaration& declaration, const std::string& name, const Value& value) {
  declaration.set_name(name);
  auto& tensor = *declaration.mutable_type()->mutable_tensor();
  tensor.set_element_type(onnx_type_of(value.dtype).code);
  if (!value.shape) return;
  auto& shape = *tensor.mutable_shape();
  for (size_t axis = 0; axis < value.shape->size(); ++axis) {
    auto& dim = *shape.add_dims();
    if ((*value.shape)[axis] != kFreeDim) {
      dim.set_size((*value.shape)[axis]);
    } else if (axis < value.dim_names.size() && !value.dim_names[axis].empty()) {
      dim.set_name(value.dim_names[axis]);
    }
  }
}

// What comes before `length` bytes of a message's field.
std::string field_header(int number, uint64_t length) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end =
      CodedOutputStream::WriteTagToArray(static_cast<uint32_t>(number) << 3 | kLengthDelimited, bytes.data());
  return {bytes.data(), CodedOutputStream::WriteVarint64ToArray(length, end)};
}

void add_external_entry(onnx::Tensor& tensor, const std::string& key, const std::string& value) {
  onnx::Entry& entry = *tensor.add_external();
  entry.set_key(key);
  entry.set_value(value);
}

}  // namespace

const onnx::ElementType& onnx_type_of(DType dtype, int bits) {
  return *std::ranges::find_if(onnx::kElementTypes, [&](const onnx::ElementType& type) {
    return type.dtype == dtype && (bits == 0 ? type.is_native() : type.bits == bits);
  });
}

Tensor pack_narrow_integers(const Tensor& codes, int bits) {
  if (bits == 8) return codes;
  Tensor bytes = Tensor::zeros(DType::U8, {ceil_div(codes.size() * bits, 8)});
  const uint8_t* from = codes.data<uint8_t>();
  uint8_t* to = bytes.data<uint8_t>();
  for (int64_t index = 0, count = codes.size(); index < count; ++index) {
    to[index * bits >> 3] |= static_cast<uint8_t>((from[index] & ((1 << bits) - 1)) << (index * bits & 7));
  }
  return bytes;
}

OnnxWriter::OnnxWriter() : model_(std::make_unique<onnx::Model>()), graph_(model_->mutable_graph()) {
  model_->set_ir_version(8);
  model_->set_producer_name("bitfold");
  model_->add_opsets()->set_version(18);
  model_->mutable_opsets(0)->set_domain("");
  graph_->set_name("model");
}

OnnxWriter::~OnnxWriter() = default;

void OnnxWriter::need_opset_21() {
  model_->set_ir_version(10);
  model_->mutable_opsets(0)->set_version(21);
}

void OnnxWriter::declare_input(const std::string& name, const Value& value) {
  fill_declaration(*graph_->add_inputs(), name, value);
}

void OnnxWriter::declare_output(const std::string& name, const Value& value) {
  fill_declaration(*graph_->add_outputs(), name, value);
}

void OnnxWriter::start_layer(std::string_view name) {
  layer_ = name;
  results_.clear();
}

onnx::Node& OnnxWriter::add_node(std::string_view type, const Names& inputs, size_t outputs) {
  onnx::Node& node = *graph_->add_nodes();
  if (type.starts_with(onnx::kMicrosoftDomain)) {
    type.remove_prefix(onnx::kMicrosoftDomain.size() + 1);
    node.set_domain(std::string(onnx::kMicrosoftDomain));
    if (model_->opsets_size() == 1) model_->add_opsets()->set_domain(node.domain());
    model_->mutable_opsets(1)->set_version(1);
  }
  node.set_type(std::string(type));
  node.set_name(node_names_.take(fmt::format("{}/{}", layer_, type)));
  for (const std::string& input : inputs) node.add_inputs(input);
  while (node.inputs_size() > 0 && node.inputs().rbegin()->empty()) node.mutable_inputs()->RemoveLast();
  for (size_t index = 0; index < outputs; ++index) {
    std::string* output = node.add_outputs();
    *output = names.take(node.name());
    results_[*output] = output;
  }
  return node;
}

OnnxWriter::Names OnnxWriter::add(std::string_view type, const Names& inputs, const Attributes& attributes,
                                  size_t outputs) {
  onnx::Node& node = add_node(type, inputs, outputs);
  for (const Attribute& attribute : attributes) {
    const auto* list = std::get_if<Ints>(&attribute.value);
    if (list == nullptr || !list->empty()) fill_attribute(*node.add_attributes(), attribute);
  }
  return {node.outputs().begin(), node.outputs().end()};
}

std::string OnnxWriter::add(std::string_view type, const Names& inputs, const Attributes& attributes) {
  return add(type, inputs, attributes, 1)[0];
}

OnnxWriter::Names OnnxWriter::add_if(const std::string& condition, size_t outputs,
                                     const std::function<void(size_t)>& branch) {
  onnx::Node& node = add_node("If", {condition}, outputs);
  onnx::Graph* const outer_graph = graph_;
  auto outer_results = results_;
  for (size_t index = 0; index < 2; ++index) {
    onnx::Attribute& attribute = *node.add_attributes();
    attribute.set_name(index == 0 ? "then_branch" : "else_branch");
    attribute.set_kind(onnx::kGraph);
    graph_ = attribute.mutable_graph();
    graph_->set_name(attribute.name());
    branch(index);
  }
  graph_ = outer_graph;
  results_ = std::move(outer_results);
  return {node.outputs().begin(), node.outputs().end()};
}

void OnnxWriter::rename(const std::string& result, const std::string& name) {
  const auto found = results_.find(result);
  *(found != results_.end() ? found->second : results_.at(add("Identity", {result}))) = name;
}

void OnnxWriter::define(const std::string& name, const Constant& constant, int bits) {
  if (bits > 0 && bits < 8) need_opset_21();
  initializers_.push_back({name, &onnx_type_of(constant.dtype(), bits), constant});
}

std::string OnnxWriter::constant(const Constant& constant, std::string_view role, int bits) {
  std::string name = names.take(fmt::format("{}/{}", layer_, role));
  define(name, constant, bits);
  return name;
}

void OnnxWriter::Initializer::write_data(std::ostream& out) const {
  const Tensor data = type->bits < 8 ? pack_narrow_integers(constant.load(), type->bits) : constant.load();
  out.write(data.data<char>(), std::ssize(data.bytes()));
}

// Protobuf would need every weight in memory at once. A message is only its fields one after another, so each
// initializer's data is written straight after the bytes that lead up to it.
void OnnxWriter::write(const std::filesystem::path& out, OutputFiles& files, uint64_t inline_limit) {
  const std::string graph = std::unique_ptr<onnx::Graph>(model_->release_graph())->SerializeAsString();
  uint64_t total = graph.size();
  for (const Initializer& entry : initializers_) total += entry.length() + entry.name.size() + 128;

  std::ostream& file = files.open(out);
  const std::string side_name = out.filename().string() + ".data";
  std::ostream* side_file = total > inline_limit ? &files.open(out.parent_path() / side_name) : nullptr;
  const auto is_inline = [&](const Initializer& entry) {
    return side_file == nullptr || entry.length() < kLeastExternalBytes;
  };

  std::vector<std::string> leads;
  uint64_t graph_length = graph.size();
  int64_t side_length = 0;
  for (const Initializer& entry : initializers_) {
    onnx::Tensor tensor;
    tensor.set_name(entry.name);
    tensor.set_element_type(entry.type->code);
    for (const int64_t dim : entry.constant.shape()) tensor.add_dims(dim);
    if (!is_inline(entry)) {
      const auto length = static_cast<int64_t>(entry.length());
      const int64_t offset = round_up(side_length, length > 16 * kExternalAlignment ? kExternalAlignment : 64);
      *side_file << std::string(static_cast<size_t>(offset - side_length), '\0');
      entry.write_data(*side_file);
      side_length = offset + length;
      tensor.set_location(onnx::kExternalLocation);
      add_external_entry(tensor, "location", side_name);
      add_external_entry(tensor, "offset", std::to_string(offset));
      add_external_entry(tensor, "length", std::to_string(length));
    }
    const uint64_t data_length = is_inline(entry) ? entry.length() : 0;
    std::string lead = tensor.SerializeAsString();
    if (is_inline(entry)) lead += field_header(onnx::Tensor::kRawFieldNumber, data_length);
    leads.push_back(field_header(onnx::Graph::kInitializersFieldNumber, lead.size() + data_length) + lead);
    graph_length += leads.back().size() + data_length;
  }

  file << model_->SerializeAsString() << field_header(onnx::Model::kGraphFieldNumber, graph_length) << graph;
  for (size_t index = 0; index < leads.size(); ++index) {
    file << leads[index];
    if (is_inline(initializers_[index])) initializers_[index].write_data(file);
  }
}

}  // namespace bitfold
