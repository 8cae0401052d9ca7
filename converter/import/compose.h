// Layers that several formats have, composed from our operators.
#pragma once

#include <functional>

#include "converter/import/foreign_layer.h"

namespace bitfold {

// Runs `work` on x with channels at axis 1. If they come last in x, they come last in the result too.
ValueId with_channels_first(Builder& b, ValueId x, int64_t rank, bool channels_last,
                            const std::function<ValueId(ValueId)>& work);

// A vector, shaped to broadcast along axis 1 of a tensor of that rank.
ValueId along_channels(Builder& b, ValueId vector, int64_t rank);

// From (start, end) for each axis in turn, to every start followed by every end.
Builder::Ints starts_then_ends(const Builder::Ints& pairs);

ValueId stack(Builder& b, std::vector<ValueId> parts, int64_t axis);

// One direction of one layer, on [steps, batch, features]. Weights are [gates * hidden, features], with the gates in
// cuDNN's order: input, forget, cell, output for Lstm; reset, update, candidate for Gru.
struct RecurrentLayer {
  op::Cell cell = op::Cell::Lstm;
  bool reverse = false;
  int64_t hidden = 0;
  ValueId input_weights = kNoValue;
  ValueId hidden_weights = kNoValue;
  ValueId input_bias = kNoValue;
  ValueId hidden_bias = kNoValue;
  ValueId first_h = kNoValue;
  ValueId first_c = kNoValue;
};

// Layers in order, each with one or two directions. Gives the last layer's outputs, then the last h of every
// direction of every layer, stacked, then the same of c if there is one.
std::vector<ValueId> recurrent_stack(Builder& b, ValueId x, const std::vector<RecurrentLayer>& directions,
                                     bool bidirectional, ValueId lengths);

// x where it is positive, and alpha * (exp(x * rate) - 1) elsewhere.
ValueId exponential_unit(Builder& b, ValueId x, float alpha, float rate);

// Moves channels into squares of `block` by `block` cells. With `channels_outermost`, neighbouring channels share one.
ValueId spread_channels(Builder& b, ValueId x, int64_t block, bool channels_outermost);

// The rest is for layers whose operands are in the slots X, Y, Scale and Bias.

// `with_channels_first` on the operand in `slot`, for the layout that the layer names.
ValueId in_layer_layout(const ForeignLayer& l, std::string_view slot, int64_t rank,
                        const std::function<ValueId(ValueId)>& work);
// X and Y, one of them cast if their types differ.
std::pair<ValueId, ValueId> same_typed_operands(const ForeignLayer& l);
// x * Scale + Bias, per channel. Either may be absent.
ValueId scale_channels(const ForeignLayer& l, ValueId x);

Lowered lower_clip(const ForeignLayer& l);
Lowered lower_mish(const ForeignLayer& l);
// Without `groups`, each channel is one.
Lowered lower_group_norm(const ForeignLayer& l);
Lowered lower_flip(const ForeignLayer& l);

template <op::UnaryKind Kind>
Lowered lower_unary(const ForeignLayer& layer) {
  return layer.b.unary(Kind, layer.input("X"));
}

inline Lowered activated(const ForeignLayer& layer, op::ActivationKind kind, float alpha = 0, float beta = 0) {
  return layer.b.activate(kind, layer.input("X"), alpha, beta);
}

template <op::ActivationKind Kind>
Lowered lower_activation(const ForeignLayer& layer) {
  return activated(layer, Kind);
}

inline Lowered lower_copy(const ForeignLayer& layer) { return layer.input("X"); }

}  // namespace bitfold
