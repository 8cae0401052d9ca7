#include "converter/import/onnx/layer.h"

#include <algorithm>

#include "converter/import/onnx/graph_reader.h"

namespace bitfold {

OnnxLayer::OnnxLayer(OnnxGraphReader& reader, const onnx::Node& node)
    : build(reader.build),
      facts(reader.facts),
      opset(reader.opset()),
      reader_(reader),
      node_(node),
      outputs_(static_cast<size_t>(node.outputs_size()), kNoValue),
      asked_(static_cast<size_t>(node.attributes_size())) {
  require(!outputs_.empty(), "it has no outputs");
  for (const std::string& name : node.inputs()) {
    inputs_.push_back(reader.optional_input(name));
    if (facts.sequences.contains(inputs_.back()) && node.type().find("Sequence") == std::string::npos) {
      unsupported("a sequence as input");
    }
  }
}

ValueId OnnxLayer::input(size_t index) const {
  require(optional(index) != kNoValue, "input {} is missing", index);
  return inputs_[index];
}

ValueId OnnxLayer::input_or_ints(size_t index, std::string_view attribute) {
  return has(attribute) ? build.ints(ints(attribute)) : optional(index);
}

ValueId OnnxLayer::number_like(ValueId like, double number) const {
  return build.constant(Tensor::scalar(number).cast(dtype(like)));
}

int64_t OnnxLayer::rank(ValueId id) const { return build.graph[id].shape ? std::ssize(*build.graph[id].shape) : -1; }

int64_t OnnxLayer::rank_like_output(ValueId id) const {
  return rank(id) >= 0 ? rank(id) : reader_.declared_rank(node_.outputs(0));
}

size_t OnnxLayer::known_rank(ValueId id) const {
  int64_t found = rank(id);
  for (int index = 0; found < 0 && index < node_.inputs_size(); ++index) {
    if (inputs_[static_cast<size_t>(index)] == id) found = reader_.declared_rank(node_.inputs(index));
  }
  if (found < 0) unsupported("an input of unknown rank (run ONNX's shape inference on the model)");
  return static_cast<size_t>(found);
}

bool OnnxLayer::wants(size_t output) const {
  return output < outputs_.size() && !node_.outputs(static_cast<int>(output)).empty();
}

void OnnxLayer::set_output(size_t index, ValueId id) {
  if (index < outputs_.size()) outputs_[index] = id;
}

ValueId OnnxLayer::set_outputs(const std::vector<ValueId>& ids) {
  for (size_t index = 0; index < ids.size(); ++index) set_output(index, ids[index]);
  return outputs_[0];
}

const onnx::Attribute* OnnxLayer::find(std::string_view name) {
  for (int index = 0; index < node_.attributes_size(); ++index) {
    if (node_.attributes(index).name() != name) continue;
    asked_[static_cast<size_t>(index)] = true;
    return reader_.resolve(node_.attributes(index));
  }
  return nullptr;
}

const onnx::Attribute* OnnxLayer::find(std::string_view name, onnx::AttributeKind kind) {
  const onnx::Attribute* attribute = find(name);
  require(attribute == nullptr || !attribute->has_kind() || attribute->kind() == kind,
          "attribute '{}' has the wrong type", name);
  return attribute;
}

void OnnxLayer::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) find(name);
}

int64_t OnnxLayer::integer(std::string_view name) {
  require(has(name), "attribute '{}' is missing", name);
  return integer(name, 0);
}

int64_t OnnxLayer::integer(std::string_view name, int64_t otherwise) {
  const onnx::Attribute* attribute = find(name, onnx::kInteger);
  return attribute != nullptr ? attribute->integer() : otherwise;
}

float OnnxLayer::real(std::string_view name, float otherwise) {
  const onnx::Attribute* attribute = find(name, onnx::kReal);
  return attribute != nullptr ? attribute->real() : otherwise;
}

std::string OnnxLayer::text(std::string_view name, std::string_view otherwise) {
  const onnx::Attribute* attribute = find(name, onnx::kText);
  return attribute != nullptr && !attribute->text().empty() ? attribute->text() : std::string(otherwise);
}

OnnxLayer::Ints OnnxLayer::ints(std::string_view name) {
  const onnx::Attribute* attribute = find(name, onnx::kIntegers);
  if (attribute == nullptr) return {};
  return {attribute->integers().begin(), attribute->integers().end()};
}

std::vector<float> OnnxLayer::reals(std::string_view name) {
  const onnx::Attribute* attribute = find(name, onnx::kReals);
  if (attribute == nullptr) return {};
  return {attribute->reals().begin(), attribute->reals().end()};
}

std::vector<std::string> OnnxLayer::texts(std::string_view name) {
  const onnx::Attribute* attribute = find(name, onnx::kTexts);
  if (attribute == nullptr) return {};
  return {attribute->texts().begin(), attribute->texts().end()};
}

ValueId OnnxLayer::tensor(std::string_view name) {
  const onnx::Attribute* attribute = find(name, onnx::kTensor);
  return attribute != nullptr ? reader_.constant(attribute->tensor()) : kNoValue;
}

Block OnnxLayer::block(std::string_view name) {
  require(has(name), "attribute '{}' is missing", name);
  return reader_.block(find(name, onnx::kGraph)->graph());
}

void OnnxLayer::only(std::string_view name, int64_t value) {
  if (const int64_t found = integer(name, value); found != value) {
    build.note_unsupported(fmt::format("{} = {}", name, found));
  }
}

void OnnxLayer::only(std::string_view name, std::string_view value) { position(name, {&value, 1}, 0); }

size_t OnnxLayer::position(std::string_view name, std::span<const std::string_view> names, size_t otherwise) {
  const std::string found = text(name, names[otherwise]);
  const auto match = std::ranges::find(names, found);
  if (match != names.end()) return static_cast<size_t>(match - names.begin());
  build.note_unsupported(fmt::format("{} = '{}'", name, found));
  return otherwise;
}

const std::vector<ValueId>& OnnxLayer::finish(ValueId first_output) {
  outputs_[0] = first_output;
  for (size_t index = 0; index < asked_.size(); ++index) {
    if (asked_[index]) continue;
    build.note_unsupported(fmt::format("attribute '{}'", node_.attributes(static_cast<int>(index)).name()));
  }
  for (size_t index = 0; index < outputs_.size(); ++index) {
    if (wants(index) && outputs_[index] == kNoValue) build.note_unsupported(fmt::format("output {}", index + 1));
  }
  return outputs_;
}

}  // namespace bitfold
