#include "converter/import/compose.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "graph/limits.h"

namespace bitfold {
namespace {

// Where each of our gate rows is in cuDNN's order.
ValueId gate_rows(Builder& b, const RecurrentLayer& layer) {
  require(layer.hidden * layer.hidden <= limits::kTensorElements, "a hidden size of {} is past the limit on tensors",
          layer.hidden);
  const Builder::Ints gates = layer.cell == op::Cell::Lstm  ? Builder::Ints{0, 3, 1, 2}
                              : layer.cell == op::Cell::Gru ? Builder::Ints{1, 0, 2}
                                                            : Builder::Ints{0};
  Builder::Ints rows;
  for (const int64_t gate : gates) {
    for (int64_t row = 0; row < layer.hidden; ++row) rows.push_back(gate * layer.hidden + row);
  }
  return b.ints(rows);
}

std::vector<ValueId> recurrent_direction(Builder& b, ValueId x, const RecurrentLayer& layer, ValueId lengths) {
  const ValueId rows = gate_rows(b, layer);
  const auto ordered = [&](ValueId id) { return b.gather(id, rows, 0); };
  const bool is_gru = layer.cell == op::Cell::Gru;

  ValueId gates = b.matmul(x, ordered(layer.input_weights), false, true);
  ValueId hidden_bias = kNoValue;
  if (layer.input_bias != kNoValue) {
    // A GRU scales its candidate's recurrent bias by the reset gate, so the two biases cannot be summed.
    gates = b.plus(gates, ordered(is_gru ? layer.input_bias : b.plus(layer.input_bias, layer.hidden_bias)));
    if (is_gru) hidden_bias = ordered(layer.hidden_bias);
  }
  return b.add(op::RecurrentT{.cell = layer.cell, .reverse = layer.reverse, .linear_before_reset = is_gru},
               {gates, ordered(layer.hidden_weights), layer.first_h, layer.first_c, lengths, hidden_bias},
               layer.cell == op::Cell::Lstm ? 3 : 2);
}

}  // namespace

ValueId with_channels_first(Builder& b, ValueId x, int64_t rank, bool channels_last,
                            const std::function<ValueId(ValueId)>& work) {
  if (!channels_last || rank <= 2) return work(x);
  require(rank <= int64_t{limits::kRank}, "the rank is {}; the limit is {}", rank, limits::kRank);
  Builder::Ints forward(static_cast<size_t>(rank));
  std::iota(forward.begin(), forward.end(), 0);
  Builder::Ints back = forward;
  std::rotate(forward.begin() + 1, forward.end() - 1, forward.end());
  std::rotate(back.begin() + 1, back.begin() + 2, back.end());
  return b.transpose(work(b.transpose(x, forward)), back);
}

ValueId along_channels(Builder& b, ValueId vector, int64_t rank) {
  Builder::Ints shape(static_cast<size_t>(std::max<int64_t>(rank - 1, 1)), 1);
  shape[0] = -1;
  return b.reshape_to(vector, shape);
}

Builder::Ints starts_then_ends(const Builder::Ints& pairs) {
  require(pairs.size() % 2 == 0, "there are {} paddings; each axis needs a start and an end", pairs.size());
  Builder::Ints pads(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) pads[i % 2 * (pairs.size() / 2) + i / 2] = pairs[i];
  return pads;
}

ValueId stack(Builder& b, std::vector<ValueId> parts, int64_t axis) {
  for (ValueId& part : parts) part = b.unsqueeze(part, {axis});
  return b.concat(std::move(parts), axis);
}

std::vector<ValueId> recurrent_stack(Builder& b, ValueId x, const std::vector<RecurrentLayer>& directions,
                                     bool bidirectional, ValueId lengths) {
  std::vector<ValueId> sequences;
  std::array<std::vector<ValueId>, 2> states;
  for (const RecurrentLayer& direction : directions) {
    const std::vector<ValueId> outputs = recurrent_direction(b, x, direction, lengths);
    sequences.push_back(outputs[0]);
    for (size_t i = 1; i < outputs.size(); ++i) states[i - 1].push_back(outputs[i]);
    if (bidirectional && sequences.size() < 2) continue;
    x = bidirectional ? b.concat(sequences, 2) : sequences[0];
    sequences.clear();
  }
  std::vector<ValueId> results{x};
  for (const std::vector<ValueId>& state : states) {
    if (!state.empty()) results.push_back(stack(b, state, 0));
  }
  return results;
}

std::pair<ValueId, ValueId> same_typed_operands(const ForeignLayer& l) {
  if (l.dtype("X") == l.dtype("Y")) return {l.input("X"), l.input("Y")};
  if (l.dtype("Y") == DType::F32 || l.dtype("X") == DType::Bool)
    return {l.b.cast(l.input("X"), l.dtype("Y")), l.input("Y")};
  return {l.input("X"), l.b.cast(l.input("Y"), l.dtype("X"))};
}

ValueId in_layer_layout(const ForeignLayer& l, std::string_view slot, int64_t rank,
                        const std::function<ValueId(ValueId)>& work) {
  return with_channels_first(l.b, l.input(slot), rank, l.text("data_format|data_layout|format").ends_with('C'), work);
}

ValueId scale_channels(const ForeignLayer& l, ValueId x) {
  if (l.has("Scale")) x = l.b.times(x, along_channels(l.b, l.input("Scale"), l.rank("X")));
  return l.has("Bias") ? l.b.plus(x, along_channels(l.b, l.input("Bias"), l.rank("X"))) : x;
}

ValueId exponential_unit(Builder& b, ValueId x, float alpha, float rate) {
  const ValueId negative = b.affine(b.binary(op::BinaryKind::Min, x, b.scalar(0)), rate);
  return b.plus(b.activate(op::ActivationKind::Relu, x),
                b.affine(b.unary(op::UnaryKind::Exp, negative), alpha, -alpha));
}

ValueId spread_channels(Builder& b, ValueId x, int64_t block, bool channels_outermost) {
  using Ints = Builder::Ints;
  const ValueId area = b.dims(x, 2, 4);
  const ValueId lead = b.ints(channels_outermost ? Ints{0, -1, block, block} : Ints{0, block, block, -1});
  const ValueId cells = b.transpose(b.reshape(x, b.concat({lead, area}, 0)),
                                    channels_outermost ? Ints{0, 1, 4, 2, 5, 3} : Ints{0, 3, 4, 1, 5, 2});
  return b.reshape(cells, b.concat({b.ints({0, 0}), b.times(area, b.integer(block))}, 0));
}

Lowered lower_clip(const ForeignLayer& l) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  const DType dtype = l.dtype("X");
  if (dtype == DType::F32 && l.is_constant("Min|min") && l.is_constant("Max|max")) {
    return l.b.activate(op::ActivationKind::Clip, l.input("X"), l.real("Min|min", -kLargest),
                        l.real("Max|max", kLargest));
  }
  const ValueId floored = l.b.binary(op::BinaryKind::Max, l.input("X"), l.scalar("Min|min", dtype, -kLargest));
  return l.b.binary(op::BinaryKind::Min, floored, l.scalar("Max|max", dtype, kLargest));
}

Lowered lower_mish(const ForeignLayer& l) {
  return l.b.times(l.input("X"),
                   l.b.activate(op::ActivationKind::Tanh, l.b.unary(op::UnaryKind::Softplus, l.input("X"))));
}

Lowered lower_group_norm(const ForeignLayer& l) {
  return in_layer_layout(l, "X", l.rank("X"), [&](ValueId x) {
    const ValueId groups = l.b.reshape_to(x, {0, l.has("groups") ? l.count("groups") : 0, -1});
    const ValueId normal = l.b.add(op::LayerNormT{.axis = -1, .epsilon = l.real("epsilon", 1e-5F)}, {groups});
    return scale_channels(l, l.b.reshape(normal, l.b.shape_of(x)));
  });
}

Lowered lower_flip(const ForeignLayer& l) {
  const Builder::Ints axes = l.integers("axis");
  const ValueId backward = l.b.ints(Builder::Ints(axes.size(), -1));
  const ValueId ends = l.b.ints(Builder::Ints(axes.size(), -Builder::kEnd));
  return l.b.add(op::SliceT{}, {l.input("X"), backward, ends, l.b.ints(axes), backward});
}

}  // namespace bitfold
