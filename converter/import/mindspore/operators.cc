#include "converter/import/mindspore/operators.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "converter/import/compose.h"

namespace bitfold::mindspore {
namespace {

using op::ActivationKind;
using op::BinaryKind;
using op::ReduceKind;
using op::UnaryKind;
using Ints = Builder::Ints;

// An enum is its name, in either case, or its position among `names`.
std::string choice(const ForeignLayer& l, std::string_view setting, std::string_view names, std::string_view fallback) {
  if (!l.has(setting)) return std::string(fallback);
  const std::vector<std::string_view> known = split_words(names);
  std::string text = l.text(setting);
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (text.empty()) {
    const auto index = static_cast<size_t>(l.integer(setting));
    text = index < known.size() ? std::string(known[index]) : std::to_string(index);
  }
  if (std::ranges::count(known, text) == 0) unsupported("{} '{}'", split_words(setting, '|')[0], text);
  return text;
}

bool has_channels_last(const ForeignLayer& l) {
  return choice(l, "format|data_format", "nchw nhwc ncdhw", "nchw") == "nhwc";
}

op::PadMode pad_mode_of(const ForeignLayer& l) {
  const std::string mode = choice(l, "pad_mode", "pad same valid", l.has("pads|padding") ? "pad" : "valid");
  return mode == "pad" ? op::PadMode::Explicit : mode == "same" ? op::PadMode::SameUpper : op::PadMode::Valid;
}

// One value for each spatial axis, from one for all, or from a list that has the batch and the channels too.
Ints spatial(const ForeignLayer& l, std::string_view names, size_t rank, int64_t fallback = 1) {
  const Ints values = l.integers(names, {fallback});
  if (values.size() == 1) return Ints(rank, values[0]);
  require(values.size() >= rank, "'{}' has {} values for {} axes", names, values.size(), rank);
  const auto last = values.end() - (values.size() == rank + 2 && has_channels_last(l) && l.type != "Conv2D" ? 1 : 0);
  return {last - static_cast<int64_t>(rank), last};
}

Ints explicit_padding(const ForeignLayer& l, size_t rank) {
  if (pad_mode_of(l) != op::PadMode::Explicit) return {};
  const Ints pads = l.integers("pad_list|pad|pads|padding");
  return pads.size() == 2 * rank ? starts_then_ends(pads) : spatial(l, "pad_list|pad|pads|padding", rank, 0);
}

op::ConvT window_settings(const ForeignLayer& l) {
  op::ConvT conv;
  conv.groups = l.count("group|groups", 1);
  conv.strides = spatial(l, "stride", 2);
  conv.dilations = spatial(l, "dilation", 2);
  conv.pad_mode = pad_mode_of(l);
  conv.pads = explicit_padding(l, 2);
  return conv;
}

Lowered conv2d(const ForeignLayer& l) {
  const ValueId weights = has_channels_last(l) ? l.b.transpose(l.input("W"), {0, 3, 1, 2}) : l.input("W");
  return with_channels_first(l.b, l.input("X"), 4, has_channels_last(l), [&](ValueId x) {
    return l.b.add(window_settings(l), {x, weights, l.optional_input("Bias")});
  });
}

// The gradient of a convolution whose input had the given shape.
Lowered conv2d_transpose(const ForeignLayer& l) {
  if (has_channels_last(l)) unsupported("format 'NHWC'");
  op::ConvT conv = window_settings(l);
  conv.form = op::ConvForm::Transposed;
  conv.output_size = spatial(l, "output_shape", 2);
  if (conv.pad_mode == op::PadMode::SameUpper) conv.pads = starts_then_ends(l.integers("pad_list"));
  conv.pad_mode = op::PadMode::Explicit;
  return l.b.add(conv, {l.input("X"), l.b.transposed_conv_weights(l.input("W"), conv.groups, 2)});
}

template <op::PoolKind Kind, size_t Rank>
Lowered pool(const ForeignLayer& l) {
  if (l.integer("divisor_override", 0) != 0) unsupported("'divisor_override'");
  op::PoolT window;
  window.kind = Kind;
  window.kernel = spatial(l, "kernel_size|ksize", Rank);
  window.strides = spatial(l, "strides", Rank);
  window.dilations = spatial(l, "dilation", Rank);
  window.pad_mode = pad_mode_of(l);
  window.pads = explicit_padding(l, Rank);
  window.ceil_mode = l.flag("ceil_mode");
  window.count_padding = l.flag("count_include_pad");
  return with_channels_first(l.b, l.input("X"), Rank + 2, has_channels_last(l),
                             [&](ValueId x) { return l.b.add(window, {x}); });
}

// How a file stores an output size of None, which keeps the input's.
constexpr int64_t kKeptSize = -1;

ValueId pool_to_size(Builder& b, op::PoolKind kind, ValueId x, const Ints& size) {
  if (size[0] == kKeptSize && size[1] == kKeptSize) return x;
  if (size[1] == kKeptSize) {
    const Ints swapped{0, 1, 3, 2};
    return b.transpose(pool_to_size(b, kind, b.transpose(x, swapped), {kKeptSize, size[0]}), swapped);
  }
  if (size[0] == kKeptSize) {
    // Each row is pooled as a channel of its own.
    const ValueId rows = b.reshape(x, b.concat({b.ints({0, -1, 1}), b.dims(x, 3, 4)}, 0));
    return b.reshape(pool_to_size(b, kind, rows, {1, size[1]}), b.concat({b.dims(x, 0, 3), b.ints({size[1]})}, 0));
  }
  if (size == Ints{1, 1}) return b.add(op::PoolT{.kind = kind, .extent = op::PoolExtent::Global}, {x});
  return b.add(op::PoolT{.kind = kind, .extent = op::PoolExtent::Adaptive, .kernel = size}, {x});
}

template <op::PoolKind Kind>
Lowered adaptive_pool(const ForeignLayer& l) {
  Ints size = spatial(l, "output_size", 2);
  const Shape shape = l.list("X")[0].shape.value_or(Shape());
  for (size_t axis = 0; axis < 2 && shape.size() >= 2; ++axis) {
    const int64_t declared = shape[shape.size() - 2 + axis];
    if (size[axis] == kKeptSize && declared != kFreeDim) size[axis] = declared;
  }
  if (shape.size() != 3) return pool_to_size(l.b, Kind, l.input("X"), size);
  // One image, with no batch axis.
  return l.b.squeeze(pool_to_size(l.b, Kind, l.b.unsqueeze(l.input("X"), {0}), size), {0});
}

Lowered bias_add(const ForeignLayer& l) {
  const bool is_last_axis = has_channels_last(l) || l.rank("X") <= 2;
  return l.b.plus(l.input("X"), is_last_axis ? l.input("Bias") : along_channels(l.b, l.input("Bias"), l.rank("X")));
}

Lowered batch_normalization(const ForeignLayer& l) {
  if (l.flag("is_training")) unsupported("training mode; call set_train(False) before exporting");
  return with_channels_first(l.b, l.input("X"), l.rank("X"), has_channels_last(l), [&](ValueId x) {
    return l.b.add(op::BatchNormT{.epsilon = l.real("epsilon", 1e-5F)},
                   {x, l.input("Scale"), l.input("Bias"), l.input("Mean"), l.input("Variance")});
  });
}

Lowered layer_normalization(const ForeignLayer& l) {
  return l.b.add(op::LayerNormT{.axis = l.integer("begin_norm_axis", 1), .epsilon = l.real("epsilon", 1e-7F)},
                 {l.input("X"), l.input("Scale"), l.input("Bias")});
}

Lowered dense(const ForeignLayer& l) {
  const ValueId product = l.b.matmul(l.input("X"), l.input("W"), false, l.rank("W") > 1);
  return l.has("Bias") ? l.b.plus(product, l.input("Bias")) : product;
}

// One flat operand holds both matrices, and then one bias.
Lowered lstm(const ForeignLayer& l) {
  if (l.integer("num_layers") != 1 || l.flag("bidirectional") || l.integer("proj_size", 0) != 0) {
    unsupported("several layers or directions in one operator, or a projection");
  }
  Builder& b = l.b;
  const int64_t hidden = l.count("hidden_size");
  const ValueId flat = b.reshape_to(l.input("W"), {-1});
  int64_t taken = 0;
  const auto take = [&](const Ints& shape) {
    const int64_t first = std::exchange(taken, taken + element_count(shape));
    return b.reshape_to(b.slice(flat, 0, first, taken), shape);
  };
  RecurrentLayer layer{
      .hidden = hidden, .first_h = b.squeeze(l.input("H"), {0}), .first_c = b.squeeze(l.input("C"), {0})};
  layer.input_weights = take({4 * hidden, l.count("input_size")});
  layer.hidden_weights = take({4 * hidden, hidden});
  if (l.flag("has_bias")) {
    layer.input_bias = take({4 * hidden});
    layer.hidden_bias = b.scalar(0);
  }
  return recurrent_stack(b, l.input("X"), {layer}, false, kNoValue);
}

template <op::Interpolation Kind>
Lowered resize(const ForeignLayer& l) {
  const bool corners = l.flag("align_corners");
  const bool centres = l.flag("half_pixel_centers");
  const op::ResizeT settings{.interpolation = Kind,
                             .coordinates = corners   ? op::Coordinates::AlignCorners
                                            : centres ? op::Coordinates::HalfPixel
                                                      : op::Coordinates::Asymmetric,
                             .rounding = corners || centres ? op::NearestRounding::HalfUp : op::NearestRounding::Floor};
  return l.b.add(settings, {l.input("X"), kNoValue, l.b.concat({l.b.dims(l.input("X"), 0, 2), l.vector("size")}, 0)});
}

// Pairs of start and end: for every axis in order, or for some axes from the last backward.
template <bool FromLastAxis>
Lowered pad(const ForeignLayer& l) {
  if (!l.flag("paddings_contiguous", true)) unsupported("paddings that are not in pairs");
  const std::string mode = choice(l, "mode", "constant reflect edge circular", "constant");
  const Ints pads = starts_then_ends(l.integers("paddings"));
  Ints axes(pads.size() / 2);
  for (int64_t i = 0; int64_t & axis : axes) axis = FromLastAxis ? -++i : i++;
  const op::PadFill fill = mode == "constant"  ? op::PadFill::Constant
                           : mode == "reflect" ? op::PadFill::Reflect
                           : mode == "edge"    ? op::PadFill::Edge
                                               : op::PadFill::Wrap;
  return l.b.add(op::PadT{.fill = fill},
                 {l.input("X"), l.b.ints(pads), l.scalar("value", l.dtype("X"), 0), l.b.ints(axes)});
}

// Each entry is a range, an index, a new axis or an ellipsis, as the bits of the masks say.
Lowered strided_slice(const ForeignLayer& l) {
  const Ints begin = l.integers("begin");
  const Ints end = l.integers("end");
  const Ints strides = l.integers("strides");
  require(begin.size() == end.size() && begin.size() == strides.size() && begin.size() < 32,
          "'begin', 'end' and 'strides' have {}, {} and {} entries", begin.size(), end.size(), strides.size());
  const auto marks = [&](std::string_view mask, size_t entry) { return (l.integer(mask, 0) >> entry & 1) != 0; };
  int64_t unnamed_axes = l.rank("X");
  for (size_t i = 0; i < begin.size(); ++i)
    unnamed_axes -= marks("new_axis_mask", i) || marks("ellipsis_mask", i) ? 0 : 1;

  Ints starts, ends, axes, steps, dropped, added;
  int64_t axis = 0;
  for (size_t i = 0; i < begin.size(); ++i) {
    if (marks("ellipsis_mask", i)) {
      axis += unnamed_axes;
    } else if (marks("new_axis_mask", i)) {
      added.push_back(axis - std::ssize(dropped) + std::ssize(added));
    } else if (marks("shrink_axis_mask", i)) {
      starts.push_back(begin[i]);
      ends.push_back(begin[i] == -1 || begin[i] == Builder::kEnd ? Builder::kEnd : begin[i] + 1);
      steps.push_back(1);
      dropped.push_back(axis);
      axes.push_back(axis++);
    } else {
      starts.push_back(!marks("begin_mask", i) ? begin[i] : strides[i] > 0 ? 0 : -1);
      ends.push_back(!marks("end_mask", i) ? end[i] : strides[i] > 0 ? Builder::kEnd : -Builder::kEnd);
      steps.push_back(strides[i]);
      axes.push_back(axis++);
    }
  }
  Builder& b = l.b;
  ValueId x = l.input("X");
  if (!axes.empty()) x = b.add(op::SliceT{}, {x, b.ints(starts), b.ints(ends), b.ints(axes), b.ints(steps)});
  if (!dropped.empty()) x = b.squeeze(x, dropped);
  return added.empty() ? x : b.unsqueeze(x, added);
}

template <BinaryKind Kind, bool Swapped = false>
Lowered binary(const ForeignLayer& l) {
  auto [x, y] = same_typed_operands(l);
  if (l.real("alpha", 1) != 1) y = l.b.times(y, l.scalar("alpha", l.dtype("X"), 1));
  return l.b.binary(Kind, Swapped ? y : x, Swapped ? x : y);
}

// Integers may give a real quotient.
Lowered quotient(const ForeignLayer& l) {
  const bool has_reals = l.dtype("X") == DType::F32 || l.dtype("Y") == DType::F32;
  const DType dtype = has_reals ? DType::F32 : l.results.empty() ? l.dtype("X") : l.results[0].dtype;
  const auto typed = [&](std::string_view slot) {
    return l.dtype(slot) == dtype ? l.input(slot) : l.b.cast(l.input(slot), dtype);
  };
  return l.b.divide(typed("X"), typed("Y"));
}

template <ReduceKind Kind>
Lowered reduce(const ForeignLayer& l) {
  if (l.flag("skip_mode") && !l.has("axis")) return l.input("X");
  ValueId x = l.input("X");
  if (l.type == "SumExt" && l.dtype("X") == DType::Bool) x = l.b.cast(x, DType::I64);
  if (l.type == "MeanExt" && l.dtype("X") != DType::F32) x = l.b.cast(x, DType::F32);
  return l.b.reduce(Kind, x, l.integers("axis"), l.flag("keep_dims"));
}

template <bool Log>
Lowered normalize_exponentials(const ForeignLayer& l) {
  if (l.integers("axis").size() > 1) unsupported("several axes");
  return l.b.add(op::SoftmaxT{.axis = l.integer("axis", -1), .log = Log}, {l.input("X")});
}

// Releases number their types differently, but every node declares its result.
ValueId as_declared(const ForeignLayer& l, ValueId x) {
  require(!l.results.empty(), "the result has no declared type");
  return l.b.cast(x, l.results[0].dtype);
}

Lowered repeat(const ForeignLayer& l) {
  Ints repeats = l.integers("multiples");
  const size_t rank = std::max(repeats.size(), l.shape("X").size());
  repeats.insert(repeats.begin(), rank - repeats.size(), 1);
  Ints added(rank - l.shape("X").size());
  std::iota(added.begin(), added.end(), 0);
  return l.b.add(op::TileT{}, {added.empty() ? l.input("X") : l.b.unsqueeze(l.input("X"), added), l.b.ints(repeats)});
}

constexpr OperatorRow kMindIrRows[] = {
    {"Conv2D", "X W", conv2d},
    {"Conv2DExt", "X W Bias stride padding dilation groups", conv2d},
    {"Conv2DTranspose Conv2DBackpropInput", "X W output_shape", conv2d_transpose},
    {"BiasAdd", "X Bias format", bias_add},
    {"MatMul BatchMatMul MatMulExt BatchMatMulExt", "X W transpose_a transpose_b",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.matmul(l.input("X"), l.input("W"), l.flag("transpose_a"), l.flag("transpose_b"));
     }},
    {"Dense", "X W Bias", dense},
    {"BatchNorm", "X Scale Bias Mean Variance is_training epsilon momentum format", batch_normalization},
    {"LayerNorm", "X Scale Bias begin_norm_axis begin_params_axis epsilon", layer_normalization},
    {"GroupNorm", "X groups Scale Bias epsilon", lower_group_norm},
    {"MaxPool MaxPoolWithArgmaxV2", "X", pool<op::PoolKind::Max, 2>},
    {"AvgPool", "X kernel_size strides pad_mode format", pool<op::PoolKind::Average, 2>},
    {"MaxPool3D MaxPool3DWithArgmax", "X", pool<op::PoolKind::Max, 3>},
    {"AvgPool3D", "X", pool<op::PoolKind::Average, 3>},
    {"AdaptiveAvgPool2D AdaptiveAvgPool2DExt", "X output_size", adaptive_pool<op::PoolKind::Average>},
    {"AdaptiveMaxPool2D", "X output_size", adaptive_pool<op::PoolKind::Max>},
    {"ResizeBilinear ResizeBilinearV2", "X size align_corners half_pixel_centers", resize<op::Interpolation::Linear>},
    {"ResizeNearestNeighbor ResizeNearestNeighborV2", "X size align_corners half_pixel_centers",
     resize<op::Interpolation::Nearest>},
    {"LSTM", "X H C W", lstm},

    {"ReLU", "X", lower_activation<ActivationKind::Relu>},
    {"Sigmoid", "X", lower_activation<ActivationKind::Sigmoid>},
    {"Tanh", "X", lower_activation<ActivationKind::Tanh>},
    {"GeLU Gelu", "X", lower_activation<ActivationKind::GeluTanh>},
    {"ReLU6", "X", [](const ForeignLayer& l) { return activated(l, ActivationKind::Clip, 0, 6); }},
    {"SiLU", "X", [](const ForeignLayer& l) { return activated(l, ActivationKind::Swish, 1); }},
    {"HSigmoid", "X", [](const ForeignLayer& l) { return activated(l, ActivationKind::HardSigmoid, 1.0F / 6, 0.5F); }},
    {"HSwish", "X", [](const ForeignLayer& l) { return activated(l, ActivationKind::HardSwish, 1.0F / 6, 0.5F); }},
    {"LeakyReLUExt", "X slope",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::LeakyRelu, l.real("slope")); }},
    {"PReLU", "X W",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::ActivateT{.kind = ActivationKind::PRelu},
                      {l.input("X"), along_channels(l.b, l.input("W"), l.rank("X"))});
     }},
    {"Elu EluExt", "X alpha",
     [](const ForeignLayer& l) -> Lowered { return exponential_unit(l.b, l.input("X"), l.real("alpha", 1), 1); }},
    {"Mish MishExt", "X", lower_mish},
    {"ClampScalar ClipByValue", "X min max", lower_clip},
    {"Softmax", "X axis", normalize_exponentials<false>},
    {"LogSoftmax", "X axis", normalize_exponentials<true>},

    {"Add TensorAdd AddExt AddScalar", "X Y alpha", binary<BinaryKind::Add>},
    {"Sub SubExt SubScalar", "X Y alpha", binary<BinaryKind::Sub>},
    {"Mul Muls", "X Y", binary<BinaryKind::Mul>},
    {"Div Divs RealDiv", "X Y", quotient},
    {"Pow", "X Y", binary<BinaryKind::Pow>},
    {"Maximum", "X Y", binary<BinaryKind::Max>},
    {"Minimum", "X Y", binary<BinaryKind::Min>},
    {"Equal", "X Y", binary<BinaryKind::Equal>},
    {"Less", "X Y", binary<BinaryKind::Less>},
    {"LessEqual", "X Y", binary<BinaryKind::LessOrEqual>},
    {"Greater", "X Y", binary<BinaryKind::Less, true>},
    {"GreaterEqual", "X Y", binary<BinaryKind::LessOrEqual, true>},
    {"Select", "Condition X Y",
     [](const ForeignLayer& l) -> Lowered { return l.b.where(l.input("Condition"), l.input("X"), l.input("Y")); }},
    {"Abs", "X", lower_unary<UnaryKind::Abs>},
    {"Neg", "X", lower_unary<UnaryKind::Neg>},
    {"Exp", "X", lower_unary<UnaryKind::Exp>},
    {"Log", "X", lower_unary<UnaryKind::Log>},
    {"Erf", "X", lower_unary<UnaryKind::Erf>},
    {"Sqrt", "X", lower_unary<UnaryKind::Sqrt>},
    {"Floor", "X", lower_unary<UnaryKind::Floor>},
    {"Softplus", "X", lower_unary<UnaryKind::Softplus>},
    {"Reciprocal", "X", lower_unary<UnaryKind::Reciprocal>},
    {"Square", "X", [](const ForeignLayer& l) -> Lowered { return l.b.times(l.input("X"), l.input("X")); }},
    {"ReduceSum", "X axis keep_dims skip_mode", reduce<ReduceKind::Sum>},
    {"SumExt", "X axis keep_dims dtype", reduce<ReduceKind::Sum>},
    {"ReduceMean MeanExt", "X axis keep_dims dtype", reduce<ReduceKind::Mean>},
    {"ReduceMax", "X axis keep_dims", reduce<ReduceKind::Max>},
    {"ReduceMin", "X axis keep_dims", reduce<ReduceKind::Min>},
    {"Argmax", "X axis output_type",
     [](const ForeignLayer& l) -> Lowered {
       return as_declared(l, l.b.add(op::ArgExtremeT{.axis = l.integer("axis", -1)}, {l.input("X")}));
     }},

    {"Identity StopGradient Contiguous", "X", lower_copy},
    {"Cast", "X dtype", [](const ForeignLayer& l) -> Lowered { return as_declared(l, l.input("X")); }},
    {"Shape TensorShape", "X", [](const ForeignLayer& l) -> Lowered { return l.b.shape_of(l.input("X")); }},
    {"Reshape", "X target",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.reshape(l.input("X"), l.has("target") ? l.vector("target") : l.b.ints({}));
     }},
    {"Flatten", "X", [](const ForeignLayer& l) -> Lowered { return l.b.add(op::FlattenT{.axis = 1}, {l.input("X")}); }},
    {"Squeeze", "X axis",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::SqueezeT{}, {l.input("X"), l.optional_vector("axis")});
     }},
    {"ExpandDims", "X axis",
     [](const ForeignLayer& l) -> Lowered { return l.b.unsqueeze(l.input("X"), {l.integer("axis")}); }},
    {"Transpose", "X perm",
     [](const ForeignLayer& l) -> Lowered { return l.b.transpose(l.input("X"), l.integers("perm")); }},
    {"Concat", "X axis",
     [](const ForeignLayer& l) -> Lowered { return l.b.concat(l.inputs("X"), l.integer("axis", 0)); }},
    {"Stack StackExt", "X axis",
     [](const ForeignLayer& l) -> Lowered { return stack(l.b, l.inputs("X"), l.integer("axis", 0)); }},
    {"Split", "X axis output_num",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::SplitT{.axis = l.integer("axis", 0)}, {l.input("X")},
                      static_cast<size_t>(l.count("output_num")));
     }},
    {"StridedSlice", "X begin end strides begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask",
     strided_slice},
    {"Gather GatherV2", "X Indices axis batch_dims",
     [](const ForeignLayer& l) -> Lowered {
       if (l.integer("batch_dims", 0) != 0) unsupported("'batch_dims'");
       return l.b.gather(l.input("X"), l.input("Indices"), l.integer("axis"));
     }},
    {"Tile", "X multiples", repeat},
    {"BroadcastTo", "X shape",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.expand(l.input("X"), l.b.unary(UnaryKind::Abs, l.vector("shape")));
     }},
    {"ReverseV2", "X axis", lower_flip},
    {"Pad", "X", pad<false>},
    {"PadV3", "X paddings value", pad<true>},
};

}  // namespace

std::span<const OperatorRow> operator_rows() { return kMindIrRows; }

}  // namespace bitfold::mindspore
