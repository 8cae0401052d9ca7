#include "converter/export/paddle/node_writer.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "converter/export/lowering.h"
#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "converter/import/paddle/program.h"

namespace bitfold::paddle {
namespace {

using op::ActivationKind;
using op::BinaryKind;
using Ints = Builder::Ints;
using namespace std::string_literals;

// By our enums' values. An empty name has no counterpart.
constexpr std::array<std::string_view, 25> kUnaryTypes{
    "abs",  "",     "sign",     "floor", "ceil",  "round",       "sqrt",    "reciprocal", "exp",
    "log",  "erf",  "softplus", "sin",   "cos",   "tan",         "asin",    "acos",       "atan",
    "sinh", "cosh", "asinh",    "acosh", "atanh", "logical_not", "isnan_v2"};
constexpr std::array<std::string_view, 15> kBinaryTypes{"elementwise_add", "elementwise_sub", "elementwise_mul",
                                                        "elementwise_div", "elementwise_min", "elementwise_max",
                                                        "elementwise_pow", "elementwise_mod", "",
                                                        "equal",           "less_than",       "less_equal",
                                                        "logical_and",     "logical_or",      "logical_xor"};
constexpr std::array<std::string_view, 5> kReduceTypes{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min",
                                                       "reduce_prod"};

void write_scale(const NodeWriter& w, const Var& x, float factor, float shift) {
  w.program.apply("scale", x, w.out(), {{"scale", factor}, {"bias", shift}, {"bias_after_scale", true}});
}

void write_prelu(const NodeWriter& w) {
  const Var x = w.in(0);
  const Shape& slope = *w.value(1).shape;
  const int64_t count = w.value(1).constant ? element_count(slope) : 0;
  const size_t later_axes = x.shape.size() - 1;
  if (count == 1 ||
      (count > 1 && x.shape.size() >= 2 && slope.size() >= later_axes && slope[slope.size() - later_axes] == count)) {
    w.program.add("prelu", {{"X", {x}}, {"Alpha", {w.program.parameter(Constant(w.known(1).reshaped({count})))}}},
                  {{"Out", {w.out()}}}, {{"mode", count == 1 ? "all"s : "channel"s}, {"data_format", "NCHW"s}});
    return;
  }
  const Var positive = w.program.apply("relu", x, w.like_output());
  const Var negative = w.binary("elementwise_sub", x, positive, w.like_output());
  w.binary("elementwise_add", positive, w.binary("elementwise_mul", negative, w.in(1), w.like_output()), w.out());
}

void write_activation(const NodeWriter& w, const op::ActivateT& activate) {
  const auto apply = [&](std::string_view type, const AttributeList& attributes = {}) {
    w.program.apply(type, w.in(0), w.out(), attributes);
  };
  switch (activate.kind) {
    case ActivationKind::None: return apply("assign");
    case ActivationKind::Relu: return apply("relu");
    case ActivationKind::Clip:
      if (activate.alpha == 0 && activate.beta == 6) return apply("relu6", {{"threshold", 6.0F}});
      return apply("clip", {{"min", activate.alpha}, {"max", activate.beta}});
    case ActivationKind::LeakyRelu: return apply("leaky_relu", {{"alpha", activate.alpha}});
    case ActivationKind::PRelu: return write_prelu(w);
    case ActivationKind::Swish: return apply("swish", {{"beta", 1.0F}});
    case ActivationKind::HardSigmoid:
      return apply("hard_sigmoid", {{"slope", activate.alpha}, {"offset", activate.beta}});
    case ActivationKind::HardSwish:
      return apply("hard_swish", {{"threshold", 6.0F}, {"scale", 6.0F}, {"offset", 3.0F}});
    case ActivationKind::Sigmoid: return apply("sigmoid");
    case ActivationKind::Tanh: return apply("tanh");
    case ActivationKind::Gelu:
    case ActivationKind::GeluTanh: return apply("gelu", {{"approximate", activate.kind == ActivationKind::GeluTanh}});
  }
}

// Paddle takes ties away from zero before 3.1, and to the even neighbour since. Half of a tie is no tie in either.
void write_round(const NodeWriter& w) {
  const auto apply = [&](std::string_view type, const Var& x) { return w.program.apply(type, x, w.like_output()); };
  const auto scaled = [&](const Var& x, float factor) {
    return w.program.apply("scale", x, w.like_output(),
                           {{"scale", factor}, {"bias", 0.0F}, {"bias_after_scale", true}});
  };
  const Var nearest = apply("round", w.in(0));
  const Var even = scaled(apply("round", scaled(w.in(0), 0.5F)), 2);
  const Var distance = apply("abs", w.binary("elementwise_sub", w.in(0), nearest, w.like_output()));
  const Shape ones(w.out().shape.size(), 1);
  const Var half = w.program.parameter(Constant(Tensor::scalar(0.5F).reshaped(ones)), "half");
  const Var is_tie = w.binary("equal", distance, half, w.program.temporary(DType::Bool, w.out().shape));
  w.program.add("where", {{"Condition", {is_tie}}, {"X", {even}}, {"Y", {nearest}}}, {{"Out", {w.out()}}});
}

void write_unary(const NodeWriter& w, op::UnaryKind kind) {
  if (kind == op::UnaryKind::Neg) return write_scale(w, w.in(0), -1, 0);
  if (kind == op::UnaryKind::Round) return write_round(w);
  const AttributeList softplus{{"beta", 1.0F}, {"threshold", 20.0F}};
  w.program.apply(kUnaryTypes.at(static_cast<size_t>(kind)), w.in(0), w.out(),
                  kind == op::UnaryKind::Softplus ? softplus : AttributeList());
}

void write_binary(const NodeWriter& w, BinaryKind kind) {
  const std::string_view type = kBinaryTypes.at(static_cast<size_t>(kind));
  if (type.empty()) unsupported("a remainder with the dividend's sign");
  const Value& right = w.value(1);
  const bool by_one_number = right.constant && right.dtype == DType::F32 && right.constant->size() == 1 &&
                             w.value(0).shape->size() == w.out().shape.size();
  if (by_one_number && kind == BinaryKind::Mul) return write_scale(w, w.in(0), w.known(1).to_floats()[0], 0);
  if (by_one_number && kind == BinaryKind::Add) return write_scale(w, w.in(0), 1, w.known(1).to_floats()[0]);
  w.binary(type, w.in(0), w.cast(w.in(1), w.in(0).dtype), w.out());
}

// Paddle's `expand_v2` and `where` do not broadcast both ways, so zeros of the full shape are added.
void write_broadcast(const NodeWriter& w, const Var& x, const Var& zeros, const Var& out) {
  if (x.dtype != DType::Bool) {
    w.binary("elementwise_add", x, w.cast(zeros, x.dtype), out);
  } else {
    w.binary("logical_or", x, w.cast(zeros, x.dtype), out);
  }
}

void write_expand(const NodeWriter& w) {
  const Var shape = w.cast(w.in(1), DType::I32);
  if (shape.shape.size() != 1 || shape.shape[0] < 0) unsupported("a shape of unknown length");
  const Var zeros = w.program.temporary(DType::F32, Shape(static_cast<size_t>(shape.shape[0]), kFreeDim));
  w.program.add("fill_constant", {{"ShapeTensor", {shape}}}, {{"Out", {zeros}}},
                {{"dtype", int64_t{code_of(DType::F32)}}, {"value", 0.0F}, {"shape", Ints()}});
  write_broadcast(w, w.in(0), zeros, w.out());
}

void write_where(const NodeWriter& w) {
  std::optional<Var> zeros;
  for (size_t i = 0; i < 3; ++i) {
    const Var own = w.program.apply("fill_any_like", w.in(i), w.program.temporary(DType::F32, w.in(i).shape),
                                    {{"value", 0.0F}, {"dtype", int64_t{code_of(DType::F32)}}});
    const Shape shape(std::max(own.shape.size(), zeros ? zeros->shape.size() : 0), kFreeDim);
    zeros = zeros ? w.binary("elementwise_add", *zeros, own, w.program.temporary(DType::F32, shape)) : own;
  }
  const auto full = [&](size_t i) {
    Var result = w.program.temporary(w.in(i).dtype, w.out().shape);
    write_broadcast(w, w.in(i), *zeros, result);
    return result;
  };
  w.program.add("where", {{"Condition", {full(0)}}, {"X", {full(1)}}, {"Y", {full(2)}}}, {{"Out", {w.out()}}});
}

void write_reshape(const NodeWriter& w, const op::ReshapeT& reshape) {
  if (w.value(1).constant) {
    if (reshape.allow_zero && std::ranges::count(w.known_ints(1), 0) > 0) unsupported("a size of 0");
    w.program.apply("reshape2", w.in(0), w.out(), {{"shape", w.known_ints(1)}});
    return;
  }
  w.program.add(
      "reshape2", {{"X", {w.in(0)}}, {"Shape", {w.cast(w.in(1), DType::I32)}}},
      {{"Out", {w.out()}}, {"XShape", {w.program.temporary(w.out().dtype, Shape(w.in(0).shape.size() + 1, kFreeDim))}}},
      {{"shape", Ints(w.out().shape.size(), -1)}});
}

void write_flatten(const NodeWriter& w, int64_t axis) {
  const Var x = w.in(0);
  const Shape& to = w.out().shape;
  if (axis == 1 && x.shape.size() > 1) {
    w.program.apply("flatten_contiguous_range", x, w.out(), {{"start_axis", int64_t{1}}, {"stop_axis", int64_t{-1}}});
  } else if (to[0] != kFreeDim || to[1] != kFreeDim) {
    w.program.apply("reshape2", x, w.out(), {{"shape", to}});
  } else {
    unsupported("free sizes on both sides of axis {}", axis);
  }
}

// Ascending and not negative, which is how Paddle's axes, inserted in turn, mean the same as ours.
Ints ordered_axes(Ints axes, size_t rank) {
  for (int64_t& axis : axes) axis = static_cast<int64_t>(resolve_axis(axis, rank));
  std::ranges::sort(axes);
  return axes;
}

void write_split(const NodeWriter& w, const op::SplitT& split) {
  const size_t axis = resolve_axis(split.axis, w.in(0).shape.size());
  std::vector<Var> parts = w.outputs;
  Ints sections = w.has(1) ? w.known_ints(1) : Ints();
  const int64_t size = w.in(0).shape[axis];
  const int64_t count = std::ssize(parts);
  if (sections.empty() && size > 0 && size % count != 0) {
    sections.assign(parts.size(), ceil_div(size, count));
    sections.back() = size - sections[0] * (count - 1);
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].name.empty()) continue;
    Shape shape = w.in(0).shape;
    shape[axis] = kFreeDim;
    parts[i] = w.program.temporary(w.in(0).dtype, shape);
  }
  w.program.add("split", {{"X", {w.in(0)}}}, {{"Out", parts}},
                {{"axis", static_cast<int64_t>(axis)}, {"sections", sections}, {"num", sections.empty() ? count : 0}});
}

void write_cast(const NodeWriter& w, const Var& x, const Var& y) {
  w.program.apply("cast", x, y, {{"in_dtype", int64_t{code_of(x.dtype)}}, {"out_dtype", int64_t{code_of(y.dtype)}}});
}

void write_shape(const NodeWriter& w, const Var& x, const Var& y) {
  const Var narrow = w.program.temporary(DType::I32, y.shape);
  w.program.add("shape", {{"Input", {x}}}, {{"Out", {narrow}}});
  write_cast(w, narrow, y);
}

// A slice's starts or ends: an attribute where they are known, and otherwise an operand.
struct SliceBounds {
  Ints known;
  std::optional<Var> computed;
};

SliceBounds slice_bounds(const NodeWriter& w, size_t input) {
  return w.value(input).constant ? SliceBounds{.known = w.known_ints(input)} : SliceBounds{.computed = w.in(input)};
}

Var bounds_constant(const NodeWriter& w, const Ints& values) {
  return w.program.parameter(Constant(Tensor::of(values)), "bounds");
}

Var combine_bounds(const NodeWriter& w, std::string_view type, const Var& x, const Var& y) {
  return w.binary(type, w.cast(x, DType::I64), y, w.program.temporary(DType::I64, y.shape));
}

// A backward slice that starts before its axis takes the first element. Mirrored, it would start past the last.
void clamp_backward_starts(const NodeWriter& w, const Ints& axes, const Ints& steps, SliceBounds& starts) {
  const Var x = w.in(0);
  bool needs_sizes = starts.computed.has_value();
  for (size_t i = 0; i < starts.known.size(); ++i) {
    if (steps.at(i) > 0 || starts.known[i] >= -1) continue;
    const int64_t size = x.shape.at(static_cast<size_t>(axes.at(i)));
    needs_sizes |= size == kFreeDim;
    if (size != kFreeDim) starts.known[i] = std::max(starts.known[i], -size);
  }
  if (!needs_sizes) return;
  const Var shape = w.program.temporary(DType::I64, {std::ssize(x.shape)});
  write_shape(w, x, shape);
  const Var sizes = w.program.temporary(DType::I64, {std::ssize(axes)});
  w.program.add("gather", {{"X", {shape}}, {"Index", {bounds_constant(w, axes)}}}, {{"Out", {sizes}}},
                {{"axis", int64_t{0}}});
  const Var firsts = combine_bounds(w, "elementwise_mul", sizes, bounds_constant(w, Ints(axes.size(), -1)));
  const Var given = starts.computed ? *starts.computed : bounds_constant(w, starts.known);
  starts = {.computed = combine_bounds(w, "elementwise_max", given, firsts)};
}

// Position p of a flipped axis is -1 - p.
void mirror_backward_bounds(const NodeWriter& w, const Ints& steps, SliceBounds& bounds) {
  for (size_t i = 0; i < bounds.known.size(); ++i) {
    if (steps.at(i) < 0) bounds.known[i] = -1 - bounds.known[i];
  }
  if (!bounds.computed) return;
  Ints signs;
  Ints shifts;
  for (const int64_t step : steps) {
    signs.push_back(step < 0 ? -1 : 1);
    shifts.push_back(step < 0 ? -1 : 0);
  }
  // The lowest integer, which often stands for an open end, has no negative.
  Var x = combine_bounds(w, "elementwise_max", *bounds.computed, bounds_constant(w, Ints(steps.size(), -INT32_MAX)));
  x = combine_bounds(w, "elementwise_mul", x, bounds_constant(w, signs));
  bounds.computed = combine_bounds(w, "elementwise_add", x, bounds_constant(w, shifts));
}

void write_slice(const NodeWriter& w) {
  const Shape& count = *w.value(1).shape;
  if (count.size() != 1 || count[0] < 0) unsupported("bounds of unknown length");
  Ints axes(static_cast<size_t>(count[0]));
  std::iota(axes.begin(), axes.end(), 0);
  if (w.has(3)) axes = w.known_ints(3);
  for (int64_t& axis : axes) axis = static_cast<int64_t>(resolve_axis(axis, w.out().shape.size()));
  Var x = w.in(0);
  SliceBounds starts = slice_bounds(w, 1);
  SliceBounds ends = slice_bounds(w, 2);
  Ints steps = w.has(4) ? w.known_ints(4) : Ints(axes.size(), 1);
  // Paddle 2 and 3 differ on where a backward slice ends, so it becomes a forward slice of the flipped tensor.
  Ints flipped;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (steps.at(i) < 0) flipped.push_back(axes[i]);
  }
  if (!flipped.empty()) {
    clamp_backward_starts(w, axes, steps, starts);
    mirror_backward_bounds(w, steps, starts);
    mirror_backward_bounds(w, steps, ends);
    for (int64_t& step : steps) step = std::abs(std::max(step, -Builder::kEnd));
    x = w.program.apply("flip", x, w.program.temporary(x.dtype, x.shape), {{"axis", flipped}});
  }

  SlotList inputs{{"Input", {x}}};
  if (starts.computed) inputs.push_back({"StartsTensor", {*starts.computed}});
  if (ends.computed) inputs.push_back({"EndsTensor", {*ends.computed}});
  AttributeList attributes{{"axes", axes},
                           {"decrease_axis", Ints()},
                           {"infer_flags", Ints(axes.size(), starts.computed || ends.computed ? -1 : 1)},
                           {"starts", starts.known},
                           {"ends", ends.known}};
  const bool is_strided = steps != Ints(axes.size(), 1);
  if (is_strided) attributes.emplace_back("strides", steps);
  w.program.add(is_strided ? "strided_slice" : "slice", inputs, {{"Out", {w.out()}}}, attributes);
}

void write_pad(const NodeWriter& w, op::PadFill fill) {
  const size_t rank = w.out().shape.size();
  const Ints pads = w.known_ints(1);
  Ints pairs(2 * rank);
  for (size_t i = 0; i < pads.size() / 2; ++i) {
    const size_t axis = w.has(3) ? resolve_axis(w.known_ints(3)[i], rank) : i;
    pairs[2 * axis] = pads[i];
    pairs[2 * axis + 1] = pads[pads.size() / 2 + i];
  }
  if (std::ranges::any_of(pairs, [](int64_t pad) { return pad < 0; })) unsupported("negative pads");
  const float value = w.has(2) ? w.known(2).to_floats().at(0) : 0;
  if (rank == 4 && std::count(pairs.begin(), pairs.begin() + 4, 0) == 4) {
    const std::string mode = std::array{"constant", "reflect", "replicate", "circular"}.at(static_cast<size_t>(fill));
    w.with_extra_axis(w.in(0), 2, [&](const Var& x, const Var& y) {
      w.program.apply("pad3d", x, y,
                      {{"paddings", Ints{pairs[6], pairs[7], pairs[4], pairs[5], 0, 0}},
                       {"mode", mode},
                       {"value", value},
                       {"data_format", "NCDHW"s}});
    });
  } else if (fill == op::PadFill::Constant) {
    w.program.apply("pad", w.in(0), w.out(), {{"paddings", pairs}, {"pad_value", value}});
  } else {
    unsupported("this fill on other axes than height and width");
  }
}

void write_gather(const NodeWriter& w, const op::GatherT& gather) {
  const Var x = w.in(0);
  const size_t axis = resolve_axis(gather.axis, x.shape.size());
  const size_t index_rank = w.value(1).shape->size();
  if (index_rank > 1) {
    if (axis != 0 || x.shape.size() != 2 || x.dtype != DType::F32) unsupported("indices of rank {}", index_rank);
    w.program.add("lookup_table_v2", {{"W", {x}}, {"Ids", {w.cast(w.in(1), DType::I64)}}}, {{"Out", {w.out()}}},
                  {{"padding_idx", int64_t{-1}}});
    return;
  }
  std::optional<Var> indices;
  if (w.value(1).constant) {
    Ints values = w.known_ints(1);
    for (int64_t& index : values) {
      if (index < 0 && x.shape[axis] == kFreeDim) unsupported("an index from the end of a free axis");
      if (index < 0) index += x.shape[axis];
    }
    indices = w.program.parameter(Constant(Tensor::of(values).cast(DType::I32)), "indices");
  } else {
    indices = index_rank == 1 ? w.in(1) : w.unsqueezed(w.in(1), 0);
  }
  Shape kept = x.shape;
  kept[axis] = 1;
  const Var taken = index_rank == 1 ? w.out() : w.program.temporary(x.dtype, kept);
  w.program.add("gather", {{"X", {x}}, {"Index", {*indices}}}, {{"Out", {taken}}},
                {{"axis", static_cast<int64_t>(axis)}});
  if (index_rank == 0) w.program.apply("squeeze2", taken, w.out(), {{"axes", Ints{static_cast<int64_t>(axis)}}});
}

void write_reduce(const NodeWriter& w, const op::ReduceT& reduce) {
  const Ints axes = w.has(1) ? w.known_ints(1) : Ints();
  w.program.apply(kReduceTypes.at(static_cast<size_t>(reduce.kind)), w.in(0), w.out(),
                  {{"dim", axes}, {"keep_dim", reduce.keep_dims}, {"reduce_all", axes.empty()}});
}

void write_softmax(const NodeWriter& w, const op::SoftmaxT& softmax) {
  w.program.apply(softmax.log ? "log_softmax" : "softmax", w.in(0), w.out(), {{"axis", softmax.axis}});
}

void write_arg_extreme(const NodeWriter& w, const op::ArgExtremeT& extreme) {
  if (extreme.last_index) unsupported("the last index among equals");
  w.program.apply(extreme.smallest ? "arg_min" : "arg_max", w.in(0), w.out(),
                  {{"axis", extreme.axis},
                   {"keepdims", extreme.keep_dims},
                   {"flatten", false},
                   {"dtype", int64_t{code_of(DType::I64)}}});
}

void write_transpose(const NodeWriter& w, Ints perm) {
  if (perm.empty()) {
    perm.resize(w.out().shape.size());
    std::iota(perm.rbegin(), perm.rend(), 0);
  }
  w.program.apply("transpose2", w.in(0), w.out(), {{"axis", perm}});
}

void write_concat(const NodeWriter& w, int64_t axis) {
  std::vector<Var> parts;
  while (parts.size() < w.node.inputs.size()) parts.push_back(w.in(parts.size()));
  w.program.add("concat", {{"X", parts}}, {{"Out", {w.out()}}}, {{"axis", axis}});
}

}  // namespace

Var NodeWriter::in(size_t input) const {
  std::optional<Var>& variable = variables[static_cast<size_t>(node.input(input))];
  if (!variable) variable = program.parameter(unpacked_weights(value(input)), "b");
  return *variable;
}

Tensor NodeWriter::known(size_t input) const {
  if (!value(input).constant) unsupported("a computed input {}", input + 1);
  return value(input).constant->load();
}

Var NodeWriter::cast(const Var& x, DType to) const {
  if (x.dtype == to) return x;
  Var result = program.temporary(to, x.shape);
  write_cast(*this, x, result);
  return result;
}

Var NodeWriter::binary(std::string_view type, const Var& x, const Var& y, const Var& result, int64_t axis) const {
  program.add(type, {{"X", {x}}, {"Y", {y}}}, {{"Out", {result}}}, {{"axis", axis}});
  return result;
}

Var NodeWriter::unsqueezed(const Var& x, size_t axis) const {
  Shape shape = x.shape;
  shape.insert(shape.begin() + static_cast<int64_t>(axis), 1);
  return program.apply("unsqueeze2", x, program.temporary(x.dtype, shape),
                       {{"axes", Ints{static_cast<int64_t>(axis)}}});
}

void NodeWriter::with_extra_axis(const Var& x, size_t axis,
                                 const std::function<void(const Var&, const Var&)>& work) const {
  Shape shape = out().shape;
  shape.insert(shape.begin() + static_cast<int64_t>(axis), 1);
  const Var result = program.temporary(out().dtype, shape);
  work(unsqueezed(x, axis), result);
  program.apply("squeeze2", result, out(), {{"axes", Ints{static_cast<int64_t>(axis)}}});
}

bool has_paddle_form(const Graph& graph, const Node& node) {
  if (node.as<op::ConvT>() != nullptr) return is_bare_conv(node);
  // Current releases ignore the attributes of swish and hard_swish.
  if (const auto* activate = node.as<op::ActivateT>()) {
    if (activate->kind == ActivationKind::Swish) return activate->alpha == 1;
    return activate->kind != ActivationKind::HardSwish ||
           (std::abs(activate->alpha * 6 - 1) < 1e-6F && activate->beta == 0.5F);
  }
  if (const auto* norm = node.as<op::LayerNormT>()) {
    const std::optional<Shape>& shape = graph[node.input(0)].shape;
    const auto is_plain = [&](ValueId id) { return id == kNoValue || graph[id].shape == Shape{shape->back()}; };
    return !norm->rms && shape && shape->size() > 1 && resolve_axis(norm->axis, shape->size()) + 1 == shape->size() &&
           is_plain(node.input(1)) && is_plain(node.input(2));
  }
  return node.as<op::AttentionT>() == nullptr && node.as<op::RotaryT>() == nullptr;
}

void write_operations(const NodeWriter& w) {
  const Node& node = w.node;
  const auto apply = [&](std::string_view type, const AttributeList& attributes = {}) {
    w.program.apply(type, w.in(0), w.out(), attributes);
  };
  switch (node.op.type) {
    case op::Op::Conv: return write_conv(w, *node.as<op::ConvT>());
    case op::Op::Pool: return write_pool(w, *node.as<op::PoolT>());
    case op::Op::Resize: return write_resize(w, *node.as<op::ResizeT>());
    case op::Op::BatchNorm: return write_batch_norm(w, *node.as<op::BatchNormT>());
    case op::Op::LayerNorm: return write_layer_norm(w, *node.as<op::LayerNormT>());
    case op::Op::Recurrent: return write_recurrent(w, *node.as<op::RecurrentT>());
    case op::Op::MulticlassNms: return write_nms(w, *node.as<op::MulticlassNmsT>());
    case op::Op::Identity: return apply("assign");
    case op::Op::Activate: return write_activation(w, *node.as<op::ActivateT>());
    case op::Op::Unary: return write_unary(w, node.as<op::UnaryT>()->kind);
    case op::Op::Binary: return write_binary(w, node.as<op::BinaryT>()->kind);
    case op::Op::Where: return write_where(w);
    case op::Op::Cast: return write_cast(w, w.in(0), w.out());
    case op::Op::MatMul:
      return w.program.add(
          "matmul_v2", {{"X", {w.in(0)}}, {"Y", {w.in(1)}}}, {{"Out", {w.out()}}},
          {{"trans_x", node.as<op::MatMulT>()->transpose_a}, {"trans_y", node.as<op::MatMulT>()->transpose_b}});
    case op::Op::Softmax: return write_softmax(w, *node.as<op::SoftmaxT>());
    case op::Op::Reduce: return write_reduce(w, *node.as<op::ReduceT>());
    case op::Op::ArgExtreme: return write_arg_extreme(w, *node.as<op::ArgExtremeT>());
    case op::Op::Reshape: return write_reshape(w, *node.as<op::ReshapeT>());
    case op::Op::Flatten: return write_flatten(w, node.as<op::FlattenT>()->axis);
    case op::Op::Squeeze:
      return apply("squeeze2", {{"axes", w.has(1) ? ordered_axes(w.known_ints(1), w.in(0).shape.size()) : Ints()}});
    case op::Op::Unsqueeze: return apply("unsqueeze2", {{"axes", ordered_axes(w.known_ints(1), w.out().shape.size())}});
    case op::Op::Transpose: return write_transpose(w, node.as<op::TransposeT>()->perm);
    case op::Op::Concat: return write_concat(w, node.as<op::ConcatT>()->axis);
    case op::Op::Split: return write_split(w, *node.as<op::SplitT>());
    case op::Op::Slice: return write_slice(w);
    case op::Op::Expand: return write_expand(w);
    case op::Op::Tile: return apply("tile", {{"repeat_times", w.known_ints(1)}});
    case op::Op::Pad: return write_pad(w, node.as<op::PadT>()->fill);
    case op::Op::ShapeOf: return write_shape(w, w.in(0), w.out());
    case op::Op::Range:
      return w.program.add("range", {{"Start", {w.in(0)}}, {"End", {w.in(1)}}, {"Step", {w.in(2)}}},
                           {{"Out", {w.out()}}});
    case op::Op::Gather: return write_gather(w, *node.as<op::GatherT>());
    default: unsupported("");
  }
}

}  // namespace bitfold::paddle
