#include "graph/graph.h"

#include <algorithm>

namespace bitfold {

void Node::set_input(size_t index, ValueId value) {
  if (index >= inputs.size()) inputs.resize(index + 1, kNoValue);
  inputs[index] = value;
}

std::string Node::describe() const {
  if (origins.empty()) return fmt::format("a {} node", type());
  return fmt::format("node '{}' ({})", origins.front().name, origins.front().type);
}

ValueId Graph::add_value(std::string name) {
  values.push_back({.name = std::move(name)});
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::add_input(std::string name, DType dtype, std::optional<Shape> shape) {
  const ValueId id = add_value(std::move(name));
  (*this)[id].dtype = dtype;
  (*this)[id].shape = std::move(shape);
  inputs.push_back(id);
  return id;
}

ValueId Graph::add_constant(Constant constant, std::string name) {
  const ValueId id = add_value(std::move(name));
  set_constant(id, std::move(constant));
  return id;
}

ValueId Graph::add_constant(const Tensor& tensor, std::string name) {
  return add_constant(Constant(tensor), std::move(name));
}

void Graph::set_constant(ValueId id, Constant constant) {
  Value& value = (*this)[id];
  value.dtype = constant.dtype();
  value.shape = constant.shape();
  value.constant = std::move(constant);
  value.packed = nullptr;
}

void Graph::set_packed(ValueId id, std::shared_ptr<const PackedWeights> packed) {
  Value& value = (*this)[id];
  value.dtype = DType::F32;
  value.shape = packed->shape;
  value.constant.reset();
  value.packed = std::move(packed);
}

ValueId Graph::find(std::string_view name) const {
  const auto found = std::ranges::find(values, name, &Value::name);
  return name.empty() || found == values.end() ? kNoValue : static_cast<ValueId>(found - values.begin());
}

}  // namespace bitfold
