// The one graph that every format is read into, and that passes, the quantizer and the runtime share.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/constant.h"
#include "graph/quantization.h"
#include "graph/tensor.h"
#include "schemas/operators_generated.h"

namespace bitfold {

using ValueId = int32_t;
constexpr ValueId kNoValue = -1;

// A graph input, a constant, or the output of one node.
struct Value {
  std::string name;  // the user's; empty for values that we made
  // Always right for graph inputs and constants. For others they are hints, which passes/ can fill in.
  DType dtype = DType::F32;
  std::optional<Shape> shape;
  std::vector<std::string> dim_names;  // empty, or one per axis: free dimensions with one name are equal

  std::optional<Constant> constant;
  std::shared_ptr<const PackedWeights> packed;  // an F32 constant in quantized form, in place of `constant`

  // An F32 value that is stored as bytes, so that every reader sees it rounded.
  std::optional<Quantization> quantization;
  // Ranges that came with the model (one, or one per row of weights), and spare it calibration.
  std::vector<Range> trained_ranges;

  bool is_constant() const { return constant.has_value() || packed != nullptr; }
};

// A layer of the user's model, by the name and operator type that it has there.
struct Origin {
  std::string name;
  std::string type;
};

struct Node;

// The body of a conditional. It shares the values of the graph around it.
struct Block {
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;
};

struct Node {
  op::OpUnion op;
  std::vector<ValueId> inputs;  // kNoValue for an absent one
  std::vector<ValueId> outputs;
  std::vector<Origin> origins;  // the layer that this node stands for, then those fused into it
  std::string note;             // why the quantizer left it in float, or wider than asked
  std::vector<Block> blocks;

  template <class Attributes>
  static Node of(Attributes attributes, std::vector<ValueId> inputs, std::vector<ValueId> outputs) {
    Node node{.inputs = std::move(inputs), .outputs = std::move(outputs)};
    node.op.Set(std::move(attributes));
    return node;
  }

  // The attributes, if this node is of that operator: `if (const auto* conv = node.as<op::ConvT>())`.
  template <class Attributes>
  const Attributes* as() const {
    return op.type == op::OpUnionTraits<Attributes>::enum_value ? static_cast<const Attributes*>(op.value) : nullptr;
  }
  template <class Attributes>
  Attributes* as() {
    return op.type == op::OpUnionTraits<Attributes>::enum_value ? static_cast<Attributes*>(op.value) : nullptr;
  }

  ValueId input(size_t index) const { return index < inputs.size() ? inputs[index] : kNoValue; }
  void set_input(size_t index, ValueId value);
  std::string_view type() const { return op::EnumNameOp(op.type); }
  std::string_view name() const { return origins.empty() ? type() : origins.front().name; }
  // For messages: "node 'conv1' (Conv)".
  std::string describe() const;
};

// Positions of a Conv's inputs.
enum ConvInput : size_t { kConvData, kConvWeights, kConvBias, kConvResidual, kConvSlope };

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // each after the nodes that it reads from
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;

  // Adding a value invalidates references to the others.
  Value& operator[](ValueId id) { return values[static_cast<size_t>(id)]; }
  const Value& operator[](ValueId id) const { return values[static_cast<size_t>(id)]; }

  ValueId add_value(std::string name = {});
  ValueId add_input(std::string name, DType dtype, std::optional<Shape> shape);
  ValueId add_constant(Constant constant, std::string name = {});
  ValueId add_constant(const Tensor& tensor, std::string name = {});

  // Appends a node with one new output, and returns that.
  template <class Attributes>
  ValueId add_node(Attributes attributes, std::vector<ValueId> node_inputs, std::string output_name = {}) {
    const ValueId output = add_value(std::move(output_name));
    nodes.push_back(Node::of(std::move(attributes), std::move(node_inputs), {output}));
    return output;
  }

  // Replace whatever data the value had, keeping its type and shape in step.
  void set_constant(ValueId id, Constant constant);
  void set_packed(ValueId id, std::shared_ptr<const PackedWeights> packed);

  // kNoValue if there is none. Takes time in proportion to the graph.
  ValueId find(std::string_view name) const;
};

}  // namespace bitfold
