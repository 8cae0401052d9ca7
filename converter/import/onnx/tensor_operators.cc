// Operators that make, cast, move or pick elements.
#include "converter/import/compose.h"
#include "converter/import/onnx/file.h"
#include "converter/import/onnx/layer.h"

namespace bitfold {
namespace onnx_tensor {
namespace {

using Binary = op::BinaryKind;
using Ints = Builder::Ints;

// An operator whose inputs are ours too, the first `kRequired` of them always present.
template <class Attributes, size_t kRequired>
ValueId direct(OnnxLayer& layer) {
  for (size_t index = 0; index < kRequired; ++index) layer.input(index);
  return layer.build.add(Attributes{}, layer.inputs());
}

// A constant stays one, so that its readers see that.
ValueId identity(OnnxLayer& layer) {
  const ValueId x = layer.input();
  return layer.build.graph[x].is_constant() ? x : layer.build.add(op::IdentityT{}, {x});
}

ValueId dropout(OnnxLayer& layer) {
  layer.ignore({"ratio", "seed", "is_test"});
  if (layer.optional(2) != kNoValue) {
    const Tensor training = layer.build.constant_of(layer.input(2));
    if (!training || training.to_ints() != Ints{0}) unsupported("training mode");
  }
  const DType mask = layer.opset < 10 ? DType::F32 : DType::Bool;
  layer.set_output(1, layer.build.expand(layer.build.constant(Tensor::scalar(1.0F).cast(mask)),
                                         layer.build.shape_of(layer.input())));
  return identity(layer);
}

ValueId constant(OnnxLayer& layer) {
  Builder& build = layer.build;
  if (layer.has("value")) return layer.tensor("value");
  if (layer.has("value_float")) return build.scalar(layer.real("value_float", 0));
  if (layer.has("value_floats")) return build.floats(layer.reals("value_floats"));
  if (layer.has("value_int")) return build.integer(layer.integer("value_int"));
  if (layer.has("value_ints")) return build.ints(layer.ints("value_ints"));
  unsupported("strings and sparse values");
}

ValueId constant_of_shape(OnnxLayer& layer) {
  const Tensor value = layer.has("value") ? layer.build.constant_of(layer.tensor("value")) : Tensor::scalar(0.0F);
  return layer.build.expand(layer.build.constant(value.reshaped({})), layer.input());
}

ValueId convert(OnnxLayer& layer, DType to) {
  layer.ignore({"saturate", "round_mode"});  // they concern 8-bit floats only
  const ValueId x = layer.input();
  if (const auto exact = layer.facts.float_forms.find(x); exact != layer.facts.float_forms.end() && to == DType::F32) {
    return exact->second;
  }
  if (layer.facts.stored_types.contains(x) || layer.dtype(x) != to) return layer.build.cast(x, to);
  return identity(layer);
}

ValueId cast(OnnxLayer& layer) { return convert(layer, onnx_computed_type(static_cast<int32_t>(layer.integer("to")))); }

ValueId cast_like(OnnxLayer& layer) {
  if (layer.facts.stored_types.contains(layer.input(1))) unsupported("a 2-, 4- or 16-bit integer type");
  return convert(layer, layer.dtype(layer.input(1)));
}

ValueId shape(OnnxLayer& layer) {
  if (!layer.has("start") && !layer.has("end")) return layer.build.shape_of(layer.input());
  return layer.build.dims(layer.input(), layer.integer("start", 0), layer.integer("end", Builder::kEnd));
}

ValueId size(OnnxLayer& layer) {
  return layer.build.reduce(op::ReduceKind::Prod, layer.build.shape_of(layer.input()), {}, false);
}

ValueId range(OnnxLayer& layer) {
  layer.ignore({"stash_type"});
  return direct<op::RangeT, 3>(layer);
}

ValueId reshape(OnnxLayer& layer) {
  return layer.build.add(op::ReshapeT{.allow_zero = layer.flag("allowzero")}, {layer.input(0), layer.input(1)});
}

ValueId flatten(OnnxLayer& layer) {
  return layer.build.add(op::FlattenT{.axis = layer.integer("axis", 1)}, {layer.input()});
}

template <class Attributes>
ValueId with_axes(OnnxLayer& layer) {
  return layer.build.add(Attributes{}, {layer.input(), layer.input_or_ints(1, "axes")});
}

ValueId transpose(OnnxLayer& layer) { return layer.build.transpose(layer.input(), layer.ints("perm")); }

ValueId concat(OnnxLayer& layer) {
  for (size_t index = 0; index == 0 || index < layer.inputs().size(); ++index) layer.input(index);
  return layer.build.concat(layer.inputs(), layer.integer("axis"));
}

ValueId split(OnnxLayer& layer) {
  layer.only("num_outputs", static_cast<int64_t>(layer.output_count()));
  return layer.set_outputs(layer.build.add(op::SplitT{.axis = layer.integer("axis", 0)},
                                           {layer.input(), layer.input_or_ints(1, "split")}, layer.output_count()));
}

ValueId slice(OnnxLayer& layer) {
  return layer.build.add(op::SliceT{}, {layer.input(), layer.input_or_ints(1, "starts"), layer.input_or_ints(2, "ends"),
                                        layer.input_or_ints(3, "axes"), layer.optional(4)});
}

ValueId pad(OnnxLayer& layer) {
  const ValueId value = layer.has("value") ? layer.build.scalar(layer.real("value", 0)) : layer.optional(2);
  return layer.build.add(op::PadT{.fill = layer.choice<op::PadFill>("mode", onnx::kPadFills)},
                         {layer.input(), layer.input_or_ints(1, "pads"), value, layer.optional(3)});
}

ValueId gather(OnnxLayer& layer) {
  const int64_t axis = layer.integer("axis", 0);
  const bool is_table = axis == 0 && layer.rank(layer.input()) == 2;
  const ValueId packed = is_table ? onnx_packed_weights(layer, layer.input(), 0) : kNoValue;
  return layer.build.gather(packed != kNoValue ? packed : layer.input(), layer.input(1), axis);
}

ValueId gather_elements(OnnxLayer& layer) {
  return layer.build.add(op::GatherElementsT{.axis = layer.integer("axis", 0)}, {layer.input(0), layer.input(1)});
}

ValueId gather_nd(OnnxLayer& layer) {
  return layer.build.add(op::GatherNdT{.batch_dims = layer.integer("batch_dims", 0)}, {layer.input(0), layer.input(1)});
}

ValueId scatter_elements(OnnxLayer& layer) {
  layer.only("reduction", "none");
  return layer.build.add(op::ScatterElementsT{.axis = layer.integer("axis", 0)},
                         {layer.input(0), layer.input(1), layer.input(2)});
}

ValueId scatter_nd(OnnxLayer& layer) {
  layer.only("reduction", "none");
  return direct<op::ScatterNdT, 3>(layer);
}

ValueId compress(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId kept = build.squeeze(build.add(op::NonZeroT{}, {layer.input(1)}), {0});
  const ValueId x = layer.has("axis") ? layer.input() : build.reshape_to(layer.input(), {-1});
  return build.gather(x, kept, layer.integer("axis", 0));
}

// Column minus row, for each element of x's last two axes.
ValueId diagonal_numbers(Builder& build, ValueId x) {
  const ValueId columns = build.count_to(build.extent(x, -1));
  return build.minus(columns, build.unsqueeze(build.count_to(build.extent(x, -2)), {1}));
}

ValueId trilu(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId diagonals = diagonal_numbers(build, layer.input());
  const ValueId k = layer.optional(1) != kNoValue ? layer.input(1) : build.integer(0);
  const ValueId kept = layer.flag("upper", true) ? build.binary(Binary::LessOrEqual, k, diagonals)
                                                 : build.binary(Binary::LessOrEqual, diagonals, k);
  return build.where(kept, layer.input(), layer.number_like(layer.input(), 0));
}

ValueId eye_like(OnnxLayer& layer) {
  Builder& build = layer.build;
  const DType dtype = layer.has("dtype") ? onnx_computed_type(static_cast<int32_t>(layer.integer("dtype")))
                                         : layer.dtype(layer.input());
  const ValueId k = build.integer(layer.integer("k", 0));
  return build.cast(build.binary(Binary::Equal, diagonal_numbers(build, layer.input()), k), dtype);
}

ValueId one_hot(OnnxLayer& layer) {
  Builder& build = layer.build;
  const int64_t axis = layer.integer("axis", -1);
  const int64_t rank = axis == -1 ? 1 : static_cast<int64_t>(layer.known_rank(layer.input())) + 1;
  Ints class_shape(static_cast<size_t>(rank), 1);
  class_shape[resolve_axis(axis, class_shape.size())] = -1;
  const ValueId depth = build.reshape_to(build.cast(layer.input(1), DType::I64), {});
  const ValueId classes = build.reshape_to(build.count_to(depth), class_shape);
  const ValueId indices = build.unsqueeze(build.cast(layer.input(), DType::I64), {axis});
  const ValueId from_start = build.binary(Binary::Equal, indices, classes);
  const ValueId hot =
      build.binary(Binary::Or, from_start, build.binary(Binary::Equal, indices, build.minus(classes, depth)));
  const ValueId on = build.gather(layer.input(2), build.integer(1), 0);
  return build.where(hot, on, build.gather(layer.input(2), build.integer(0), 0));
}

int64_t block_size(OnnxLayer& layer) {
  const int64_t size = layer.integer("blocksize");
  require(size > 0 && size <= INT16_MAX, "blocksize is {}; it must be from 1 to {}", size, INT16_MAX);
  return size;
}

bool channels_outermost(OnnxLayer& layer) {
  static constexpr std::array<std::string_view, 2> kOrders = {"DCR", "CRD"};
  return layer.choice<bool>("mode", kOrders);
}

ValueId depth_to_space(OnnxLayer& layer) {
  const int64_t block = block_size(layer);
  return spread_channels(layer.build, layer.input(), block, channels_outermost(layer));
}

ValueId space_to_depth(OnnxLayer& layer) {
  Builder& build = layer.build;
  const int64_t block = block_size(layer);
  const ValueId area = build.divide(build.dims(layer.input(), 2, 4), build.integer(block));
  const ValueId side = build.ints({block});
  const ValueId split = build.concat({build.ints({0, 0}), build.slice(area, 0, 0, 1), side, build.ints({-1}), side}, 0);
  const ValueId cells = build.transpose(build.reshape(layer.input(), split),
                                        channels_outermost(layer) ? Ints{0, 1, 3, 5, 2, 4} : Ints{0, 3, 5, 1, 2, 4});
  return build.reshape(cells, build.concat({build.ints({0, -1}), area}, 0));
}

ValueId conditional(OnnxLayer& layer) {
  Block then_block = layer.block("then_branch");
  Block else_block = layer.block("else_branch");
  require(then_block.outputs.size() == layer.output_count(), "it has {} outputs, and its branches {}",
          layer.output_count(), then_block.outputs.size());
  return layer.set_outputs(layer.build.conditional(layer.input(), std::move(then_block), std::move(else_block)));
}

constexpr OnnxOperator kRows[] = {
    {"Cast", cast},
    {"CastLike", cast_like},
    {"Compress", compress},
    {"Concat", concat},
    {"Constant", constant},
    {"ConstantOfShape", constant_of_shape},
    {"DepthToSpace", depth_to_space},
    {"Dropout", dropout},
    {"Expand", direct<op::ExpandT, 2>},
    {"EyeLike", eye_like},
    {"Flatten", flatten},
    {"Gather", gather},
    {"GatherElements", gather_elements},
    {"GatherND", gather_nd},
    {"Identity", identity},
    {"If", conditional},
    {"NonZero", direct<op::NonZeroT, 1>},
    {"OneHot", one_hot},
    {"Pad", pad},
    {"Range", range},
    {"Reshape", reshape},
    {"Scatter", scatter_elements},
    {"ScatterElements", scatter_elements},
    {"ScatterND", scatter_nd},
    {"Shape", shape},
    {"Size", size},
    {"Slice", slice},
    {"SpaceToDepth", space_to_depth},
    {"Split", split},
    {"Squeeze", with_axes<op::SqueezeT>},
    {"Tile", direct<op::TileT, 2>},
    {"Transpose", transpose},
    {"Trilu", trilu},
    {"Unsqueeze", with_axes<op::UnsqueezeT>},
};

}  // namespace
}  // namespace onnx_tensor

std::span<const OnnxOperator> onnx_tensor_operators() { return onnx_tensor::kRows; }

}  // namespace bitfold
