#include "converter/import/onnx/file.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>

#include "converter/import/builder.h"
#include "converter/import/unreadable.h"
#include "graph/limits.h"

namespace bitfold {
namespace {

using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

// Protobuf would copy every weight. This descends into long fields itself, on the way to a tensor's data, and leaves
// the rest to protobuf.
class OnnxSkimmer {
 public:
  explicit OnnxSkimmer(std::string_view file) : file_(file) {}

  template <class Message>
  void parse(std::string_view bytes, Message& message) const {
    CodedInputStream input = stream_of(bytes);
    size_t parsed = 0;
    for (size_t start = 0; start < bytes.size(); start = position_of(input)) {
      const uint32_t tag = input.ReadTag();
      if (Wire::GetTagWireType(tag) != Wire::WIRETYPE_LENGTH_DELIMITED) {
        check(Wire::SkipField(&input, tag));
        continue;
      }
      int length = 0;
      check(input.ReadVarintSizeAsInt(&length));
      const std::string_view field = bytes.substr(position_of(input), static_cast<size_t>(length));
      require(input.Skip(length), "the file is cut off or damaged: a part of {} bytes has only {}; get it again",
              length, field.size());
      if (field.size() < kLongField) continue;
      merge(bytes.substr(parsed, start - parsed), message);
      parsed = take(Wire::GetTagFieldNumber(tag), field, message) ? position_of(input) : start;
    }
    merge(bytes.substr(parsed), message);
  }

 private:
  static constexpr size_t kLongField = 4096;

  static void check(bool parsed) {
    require(parsed, "the file is cut off or damaged, or nests graphs past the limit of {}: it is no valid ONNX model",
            limits::kBlockNesting);
  }
  static size_t position_of(const CodedInputStream& input) { return static_cast<size_t>(input.CurrentPosition()); }
  static CodedInputStream stream_of(std::string_view bytes) {
    return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
  }
  static void merge(std::string_view bytes, google::protobuf::MessageLite& message) {
    CodedInputStream input = stream_of(bytes);
    check(message.MergeFromCodedStream(&input) && input.ConsumedEntireMessage());
  }

  template <class Message>
  bool descend(std::string_view field, Message* child) const {
    parse(field, *child);
    return true;
  }
  bool take(int number, std::string_view field, onnx::Model& model) const {
    return number == onnx::Model::kGraphFieldNumber && descend(field, model.mutable_graph());
  }
  bool take(int number, std::string_view field, onnx::Graph& graph) const {
    if (number == onnx::Graph::kNodesFieldNumber) return descend(field, graph.add_nodes());
    return number == onnx::Graph::kInitializersFieldNumber && descend(field, graph.add_initializers());
  }
  bool take(int number, std::string_view field, onnx::Node& node) const {
    return number == onnx::Node::kAttributesFieldNumber && descend(field, node.add_attributes());
  }
  bool take(int number, std::string_view field, onnx::Attribute& attribute) const {
    return number == onnx::Attribute::kTensorFieldNumber && descend(field, attribute.mutable_tensor());
  }
  // A packed list of floats has the same bytes as raw data.
  bool take(int number, std::string_view field, onnx::Tensor& tensor) const {
    if (number != onnx::Tensor::kRawFieldNumber && number != onnx::Tensor::kFloatsFieldNumber) return false;
    tensor.set_mapped_offset(static_cast<uint64_t>(field.data() - file_.data()));
    tensor.set_mapped_length(field.size());
    return true;
  }

  std::string_view file_;
};

const std::string* external_entry(const onnx::Tensor& tensor, std::string_view key) {
  for (const onnx::Entry& entry : tensor.external()) {
    if (entry.key() == key) return &entry.value();
  }
  return nullptr;
}

uint64_t external_number(const onnx::Tensor& tensor, std::string_view key, uint64_t number) {
  const std::string* text = external_entry(tensor, key);
  if (text == nullptr) return number;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), number);
  require(error == std::errc() && end == text->data() + text->size(), "its {} '{}' is no number", key, *text);
  return number;
}

void check_data_length(uint64_t found, DType dtype, const Shape& shape) {
  const uint64_t needed = static_cast<uint64_t>(element_count(shape)) * size_of(dtype);
  require(found == needed, "it has {} bytes of data, but its type and shape take {}", found, needed);
}

// The low `width` bytes of each number.
template <class Number>
std::string low_bytes(const google::protobuf::RepeatedField<Number>& numbers, size_t width) {
  width = std::min(width, sizeof(Number));
  std::string bytes;
  for (const Number& number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
  return bytes;
}

std::string listed_bytes(const onnx::Tensor& tensor, const onnx::ElementType& type) {
  const size_t width = static_cast<size_t>(ceil_div(type.bits, 8));
  if (type.dtype == DType::F32) return low_bytes(tensor.floats(), width);
  if (type.dtype == DType::F64) return low_bytes(tensor.doubles(), width);
  if (type.dtype != DType::I64) return low_bytes(tensor.int32s(), width);
  return type.is_signed ? low_bytes(tensor.int64s(), width) : low_bytes(tensor.uint64s(), width);
}

Tensor widen_integers(const Tensor& bytes, const Shape& shape, const onnx::ElementType& type) {
  if (type.bits < 8) return unpack_narrow_integers(bytes, shape, type.bits, type.is_signed);
  Tensor wide(DType::I64, shape);
  const auto width = static_cast<size_t>(type.bits / 8);
  const std::byte* next = bytes.data<std::byte>();
  for (int64_t& value : wide.values<int64_t>()) {
    value = 0;
    std::memcpy(&value, std::exchange(next, next + width), width);
    if (type.is_signed && value >> (type.bits - 1) != 0) value -= int64_t{1} << type.bits;
  }
  return wide.cast(type.dtype);
}

}  // namespace

std::string onnx_type_name(int32_t code) {
  const auto found = std::ranges::find(onnx::kElementTypes, code, &onnx::ElementType::code);
  if (found != onnx::kElementTypes.end()) return std::string(found->name);
  static const std::map<int32_t, std::string> kOthers = {{8, "string"},  {13, "uint64"}, {14, "complex64"},
                                                         {17, "float8"}, {18, "float8"}, {15, "complex128"},
                                                         {19, "float8"}, {20, "float8"}, {23, "float4"}};
  return kOthers.contains(code) ? kOthers.at(code) : fmt::format("number {}", code);
}

const onnx::ElementType& onnx_element_type(int32_t code) {
  const auto found = std::ranges::find(onnx::kElementTypes, code, &onnx::ElementType::code);
  if (found == onnx::kElementTypes.end()) unsupported("element type {}", onnx_type_name(code));
  return *found;
}

DType onnx_computed_type(int32_t code) {
  const onnx::ElementType& type = onnx_element_type(code);
  if (!type.is_native()) unsupported("element type {}", type.name);
  return computed_dtype(type.dtype);
}

std::optional<Shape> onnx_declared_shape(const onnx::Declaration& declaration) {
  if (!declaration.type().tensor().has_shape()) return std::nullopt;
  Shape shape;
  for (const auto& dim : declaration.type().tensor().shape().dims()) {
    shape.push_back(dim.has_size() && dim.size() >= 0 ? dim.size() : kFreeDim);
  }
  return shape;
}

Tensor unpack_narrow_integers(const Tensor& bytes, const Shape& shape, int bits, bool is_signed) {
  Tensor result(is_signed ? DType::I8 : DType::U8, shape);
  const unsigned sign = is_signed ? 1U << (bits - 1) : 0;
  for (int64_t index = 0; index < result.size(); ++index) {
    const unsigned field = (bytes.data<uint8_t>()[index * bits / 8] >> (index * bits % 8)) & ((1U << bits) - 1);
    result.data<uint8_t>()[index] = static_cast<uint8_t>((field ^ sign) - sign);
  }
  return result;
}

OnnxFile::OnnxFile(const ModelFile& file) : file_(file) {
  require(file.contents.size() <= INT_MAX,
          "the file has {} bytes, but an ONNX file ends at 2 GiB; save the model with external data",
          file.contents.size());
  OnnxSkimmer(file.contents.text()).parse(file.contents.text(), model_);
  require(model_.has_graph() && model_.opsets_size() > 0, "the ONNX model has no {}; the file may be cut off",
          model_.has_graph() ? "opset" : "graph");
}

std::optional<std::filesystem::path> OnnxFile::side_file(const onnx::Tensor& tensor) const {
  if (tensor.location() != onnx::kExternalLocation) return std::nullopt;
  const std::string* name = external_entry(tensor, "location");
  require(name != nullptr, "its data is external, but it names no file");
  return confined_path(file_.path, *name);
}

Constant OnnxFile::external(const onnx::Tensor& tensor, DType dtype, const Shape& shape) {
  const std::string* name = external_entry(tensor, "location");
  auto mapped = name != nullptr ? side_files_.find(*name) : side_files_.end();
  if (mapped == side_files_.end()) {
    const std::filesystem::path path = *side_file(tensor);
    in_context(fmt::format("its data file '{}'", path.string()), [&] {
      mapped = side_files_.emplace(*name, MappedFile(path)).first;
      refuse_placeholder(mapped->second);
    });
  }
  if (external_entry(tensor, "length") != nullptr)
    check_data_length(external_number(tensor, "length", 0), dtype, shape);
  const uint64_t offset = external_number(tensor, "offset", 0);
  return in_context(*name, [&] { return mapped->second.constant(offset, dtype, shape); });
}

Constant OnnxFile::stored(const onnx::Tensor& tensor, const onnx::ElementType& type, DType dtype, const Shape& shape) {
  if (tensor.location() == onnx::kExternalLocation) return external(tensor, dtype, shape);
  if (tensor.has_mapped_offset()) {
    check_data_length(tensor.mapped_length(), dtype, shape);
    return file_.contents.constant(tensor.mapped_offset(), dtype, shape);
  }
  const std::string bytes = tensor.has_raw() ? tensor.raw() : listed_bytes(tensor, type);
  return Constant(Tensor::copy_of(dtype, shape, std::as_bytes(std::span(bytes))));
}

Constant OnnxFile::constant(const onnx::Tensor& tensor) {
  const onnx::ElementType& type = onnx_element_type(tensor.element_type());
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  return in_context(fmt::format("tensor '{}'", tensor.name()), [&] {
    if (type.dtype == DType::Bool) {
      return stored(tensor, type, DType::U8, shape).then(DType::Bool, shape, [](const Tensor& bytes) {
        return bytes.cast(DType::Bool);
      });
    }
    if (type.is_native()) return stored(tensor, type, type.dtype, shape);
    return stored(tensor, type, DType::U8, {ceil_div(element_count(shape) * type.bits, 8)})
        .then(type.dtype, shape, [shape, type](const Tensor& bytes) { return widen_integers(bytes, shape, type); });
  });
}

}  // namespace bitfold
