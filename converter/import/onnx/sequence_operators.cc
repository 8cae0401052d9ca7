// Recurrent layers, attention, and lists of tensors whose length is fixed.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "converter/import/compose.h"
#include "converter/import/onnx/layer.h"

namespace bitfold {
namespace onnx_sequence {
namespace {

using Binary = op::BinaryKind;
using Ints = Builder::Ints;

void check_gate_activations(OnnxLayer& layer, op::Cell cell) {
  std::vector<std::string> usual = {"Tanh"};
  if (cell != op::Cell::Tanh) usual.insert(usual.begin(), "Sigmoid");
  if (cell == op::Cell::Lstm) usual.emplace_back("Tanh");
  const std::vector<std::string> found = layer.texts("activations");
  for (size_t index = 0; index < found.size(); ++index) {
    if (found[index] != usual[index % usual.size()]) unsupported("activations {}", fmt::join(found, ", "));
  }
}

// One direction's every h, last h and last c.
std::vector<ValueId> recur(OnnxLayer& layer, const op::RecurrentT& recurrent, ValueId x, int64_t direction) {
  Builder& build = layer.build;
  const auto part = [&](size_t input, int64_t axis) {
    return layer.optional(input) == kNoValue ? kNoValue
                                             : build.gather(layer.input(input), build.integer(direction), axis);
  };
  layer.input(1);
  layer.input(2);
  ValueId gates = build.matmul(x, part(1, 0), false, true);
  ValueId recurrent_bias = kNoValue;
  if (layer.optional(3) != kNoValue) {
    const std::vector<ValueId> biases = build.add(op::SplitT{}, {part(3, 0)}, 2);
    if (recurrent.cell == op::Cell::Gru) recurrent_bias = biases[1];
    gates = build.plus(gates, recurrent_bias != kNoValue ? biases[0] : build.plus(biases[0], biases[1]));
  }
  const int64_t state_axis = layer.flag("layout") ? 1 : 0;
  return build.add(recurrent,
                   {gates, part(2, 0), part(5, state_axis), part(6, state_axis), layer.optional(4), recurrent_bias},
                   recurrent.cell == op::Cell::Lstm ? 3 : 2);
}

template <op::Cell kCell>
ValueId recurrent(OnnxLayer& layer) {
  Builder& build = layer.build;
  enum Direction : uint8_t { kForward, kReverse, kBoth };
  static constexpr std::array<std::string_view, 3> kDirections = {"forward", "reverse", "bidirectional"};
  const auto direction = layer.choice<Direction>("direction", kDirections);
  layer.ignore({"hidden_size"});  // the weights' shape says the same
  layer.only("input_forget", 0);
  check_gate_activations(layer, kCell);
  if (layer.optional(7) != kNoValue) unsupported("peepholes");

  const bool batch_first = layer.flag("layout");
  const ValueId x = batch_first ? build.transpose(layer.input(), {1, 0, 2}) : layer.input();
  op::RecurrentT cell{
      .cell = kCell, .reverse = direction == kReverse, .linear_before_reset = layer.flag("linear_before_reset")};
  std::vector<ValueId> outputs = recur(layer, cell, x, 0);
  cell.reverse = true;
  const std::vector<ValueId> backward = direction == kBoth ? recur(layer, cell, x, 1) : std::vector<ValueId>();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const int64_t axis = index == 0 ? 1 : 0;
    ValueId& output = outputs[index];
    output = build.unsqueeze(output, {axis});
    if (direction == kBoth) output = build.concat({output, build.unsqueeze(backward[index], {axis})}, axis);
    if (batch_first) output = build.transpose(output, index == 0 ? Ints{2, 0, 1, 3} : Ints{1, 0, 2});
  }
  return layer.set_outputs(outputs);
}

// [batch, tokens, heads * size] as [batch, heads, tokens, size], and back.
ValueId split_heads(Builder& build, ValueId x, int64_t heads) {
  require(heads > 0, "inputs of rank 3 need a positive number of heads");
  return build.transpose(build.reshape_to(x, {0, 0, heads, -1}), {0, 2, 1, 3});
}
ValueId merge_heads(Builder& build, ValueId x) {
  return build.reshape_to(build.transpose(x, {0, 2, 1, 3}), {0, 0, -1});
}

ValueId additive_mask(Builder& build, ValueId allowed) {
  return build.where(allowed, build.scalar(0), build.scalar(-std::numeric_limits<float>::infinity()));
}

ValueId attention_mask(OnnxLayer& layer, ValueId q, ValueId k) {
  Builder& build = layer.build;
  ValueId mask = layer.optional(3);
  if (mask != kNoValue && layer.dtype(mask) == DType::Bool) mask = additive_mask(build, mask);
  if (!layer.flag("is_causal")) return mask;
  const auto positions = [&](ValueId x) { return build.count_to(build.extent(x, 2)); };
  ValueId queries = build.unsqueeze(positions(q), {1});
  if (layer.optional(4) != kNoValue) queries = build.plus(queries, build.extent(layer.input(4), 2));
  const ValueId causal = additive_mask(build, build.binary(Binary::LessOrEqual, positions(k), queries));
  return mask != kNoValue ? build.plus(mask, causal) : causal;
}

ValueId attention(OnnxLayer& layer) {
  Builder& build = layer.build;
  layer.ignore({"qk_matmul_output_mode", "softmax_precision", "q_num_heads", "kv_num_heads"});
  layer.only("left_window_size", -1);
  layer.only("right_window_size", -1);
  if (layer.real("softcap", 0) != 0) unsupported("softcap");
  if (layer.optional(6) != kNoValue) unsupported("nonpad_kv_seqlen");
  const bool merged = layer.known_rank(layer.input()) == 3;
  std::array<ValueId, 3> qkv{};
  for (size_t index = 0; index < qkv.size(); ++index) {
    ValueId x = layer.input(index);
    if (merged) x = split_heads(build, x, layer.integer(index == 0 ? "q_num_heads" : "kv_num_heads"));
    if (index > 0 && layer.optional(3 + index) != kNoValue) x = build.concat({layer.input(3 + index), x}, 2);
    if (index > 0) layer.set_output(index, x);
    qkv[index] = x;
  }
  if (!layer.has("scale")) {
    qkv[0] = build.divide(qkv[0], build.unary(op::UnaryKind::Sqrt, build.cast(build.extent(qkv[0], 3), DType::F32)));
  }
  const ValueId mask = attention_mask(layer, qkv[0], qkv[1]);
  const ValueId y = build.add(op::AttentionT{.scale = layer.real("scale", 1)}, {qkv[0], qkv[1], qkv[2], mask});
  return merged ? merge_heads(build, y) : y;
}

ValueId rotary_embedding(OnnxLayer& layer) {
  Builder& build = layer.build;
  layer.only("interleaved", 0);
  const int64_t heads = layer.integer("num_heads", 0);
  const int64_t width = layer.integer("rotary_embedding_dim", 0);
  const bool merged = layer.known_rank(layer.input()) == 3;
  const ValueId x = merged ? split_heads(build, layer.input(), heads) : layer.input();
  const auto table = [&](size_t index) {
    ValueId half = layer.input(index);
    if (layer.optional(3) != kNoValue) half = build.gather(half, layer.input(3), 0);
    if (width > 0) half = build.slice(half, -1, 0, width / 2);
    return build.unsqueeze(build.concat({half, half}, -1), {1});
  };
  ValueId y = build.add(op::RotaryT{}, {width > 0 ? build.slice(x, -1, 0, width) : x, table(1), table(2)});
  if (width > 0) y = build.concat({y, build.slice(x, -1, width, Builder::kEnd)}, -1);
  return merged ? merge_heads(build, y) : y;
}

// A list exists only while we import: its value is a key, which no node reads.
ValueId new_sequence(OnnxLayer& layer, std::vector<ValueId> items) {
  require(std::ranges::count(items, kNoValue) == 0, "an input is missing");
  const ValueId key = layer.build.graph.add_value();
  layer.facts.sequences[key] = std::move(items);
  return key;
}

const std::vector<ValueId>& sequence_items(OnnxLayer& layer) {
  const auto found = layer.facts.sequences.find(layer.input());
  if (found == layer.facts.sequences.end()) unsupported("a sequence whose length is not fixed");
  return found->second;
}

ValueId sequence_construct(OnnxLayer& layer) { return new_sequence(layer, layer.inputs()); }

ValueId split_to_sequence(OnnxLayer& layer) {
  layer.ignore({"keepdims"});  // it has no effect when sizes are given
  const ValueId sizes = layer.optional(1);
  const std::optional<Shape> shape = sizes != kNoValue ? layer.build.graph[sizes].shape : std::nullopt;
  if (!shape || shape->size() != 1 || shape->front() < 1) unsupported("a sequence whose length is not fixed");
  return new_sequence(layer, layer.build.add(op::SplitT{.axis = layer.integer("axis", 0)}, {layer.input(), sizes},
                                             static_cast<size_t>(shape->front())));
}

ValueId sequence_at(OnnxLayer& layer) {
  const std::vector<ValueId>& items = sequence_items(layer);
  const Tensor position = layer.build.constant_of(layer.input(1));
  if (!position || position.size() != 1) unsupported("a position that is not a constant");
  return layer.build.add(op::IdentityT{}, {items[resolve_axis(position.to_ints()[0], items.size())]});
}

ValueId concat_from_sequence(OnnxLayer& layer) {
  const std::vector<ValueId>& items = sequence_items(layer);
  const int64_t axis = layer.integer("axis");
  return layer.flag("new_axis") ? stack(layer.build, items, axis) : layer.build.concat(items, axis);
}

constexpr OnnxOperator kRows[] = {
    {"Attention", attention},
    {"ConcatFromSequence", concat_from_sequence},
    {"GRU", recurrent<op::Cell::Gru>},
    {"LSTM", recurrent<op::Cell::Lstm>},
    {"RNN", recurrent<op::Cell::Tanh>},
    {"RotaryEmbedding", rotary_embedding},
    {"SequenceAt", sequence_at},
    {"SequenceConstruct", sequence_construct},
    {"SplitToSequence", split_to_sequence},
};

}  // namespace
}  // namespace onnx_sequence

std::span<const OnnxOperator> onnx_sequence_operators() { return onnx_sequence::kRows; }

}  // namespace bitfold
