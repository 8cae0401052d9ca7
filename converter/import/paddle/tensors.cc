// Paddle's operators that make, reshape and index tensors.
#include <algorithm>
#include <charconv>
#include <numeric>

#include "converter/import/compose.h"
#include "converter/import/paddle/operators.h"
#include "converter/import/paddle/program.h"

namespace bitfold::paddle {
namespace {

// `str_value` holds integers that the float `value` cannot.
ValueId fill_value(const ForeignLayer& l, DType dtype) {
  const std::string text = l.text("str_value");
  double value = 0;
  if (!l.has("ValueTensor") && std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc()) {
    return l.literal(value, dtype);
  }
  return l.scalar("ValueTensor|value", dtype, 0);
}

Lowered fill_constant(const ForeignLayer& l) {
  constexpr std::string_view kShape = "ShapeTensor|ShapeTensorList|shape";
  const ValueId value = fill_value(l, computed_dtype(l.integer("dtype", code_of(DType::F32))));
  // Single numbers stay constants, since other operators take their settings from them.
  const Tensor known = l.b.constant_of(value);
  if (known && l.is_constant(kShape) && element_count(l.integers(kShape)) == 1) {
    return l.b.constant(known.reshaped(l.integers(kShape)));
  }
  return l.has(kShape) ? l.b.expand(value, l.vector(kShape)) : value;
}

Lowered fill_like(const ForeignLayer& l) {
  const int64_t code = l.integer("dtype", -1);
  return l.b.expand(fill_value(l, code < 0 ? l.dtype("X") : computed_dtype(code)), l.b.shape_of(l.input("X")));
}

Lowered fill_batch_size_like(const ForeignLayer& l) {
  const Builder::Ints shape = l.integers("shape");
  const auto batch = shape.begin() + static_cast<int64_t>(resolve_axis(l.integer("output_dim_idx", 0), shape.size()));
  const ValueId size = l.b.gather(l.b.shape_of(l.input("Input")), l.b.ints({l.integer("input_dim_idx", 0)}), 0);
  std::vector<ValueId> parts{size};
  if (batch != shape.begin()) parts.insert(parts.begin(), l.b.ints({shape.begin(), batch}));
  if (batch + 1 != shape.end()) parts.push_back(l.b.ints({batch + 1, shape.end()}));
  return l.b.expand(fill_value(l, computed_dtype(l.integer("dtype"))), l.b.concat(parts, 0));
}

Lowered assign_value(const ForeignLayer& l) {
  constexpr std::string_view kValues = "values|fp32_values|fp64_values|int32_values|int64_values|bool_values|value";
  const DType dtype = computed_dtype(l.integer("dtype"));
  const Tensor values = dtype == DType::F32 ? Tensor::of(l.reals(kValues)) : Tensor::of(l.integers(kValues));
  const Shape shape = l.type == "full_int_array" ? values.shape() : l.integers("shape");
  require(element_count(shape) == values.size(), "{} values do not fill the shape {}", values.size(), to_string(shape));
  return l.b.constant(values.cast(dtype).reshaped(shape));
}

Lowered number_range(const ForeignLayer& l) {
  const DType dtype = l.has("dtype") ? computed_dtype(l.integer("dtype")) : l.dtype("Start");
  return l.b.add(op::RangeT{}, {l.scalar("Start", dtype, 0), l.scalar("End", dtype, 0), l.scalar("Step", dtype, 1)});
}

Lowered linspace(const ForeignLayer& l) {
  Builder& b = l.b;
  const ValueId start = l.scalar("Start", DType::F32, 0);
  const ValueId count = l.scalar("Num", DType::F32, 0);
  const ValueId gaps = b.binary(op::BinaryKind::Max, b.affine(count, 1, -1), b.scalar(1));
  const ValueId step = b.divide(b.minus(l.scalar("Stop", DType::F32, 0), start), gaps);
  const ValueId points = b.plus(b.times(b.add(op::RangeT{}, {b.scalar(0), count, b.scalar(1)}), step), start);
  return b.cast(points, computed_dtype(l.integer("dtype")));
}

Lowered change_type(const ForeignLayer& l) {
  const DType dtype = computed_dtype(l.integer("out_dtype|dtype"));
  if (dtype == l.dtype("X")) return l.input("X");
  return l.is_constant("X") ? l.b.constant(l.b.constant_of(l.input("X")).cast(dtype)) : l.b.cast(l.input("X"), dtype);
}

Lowered reshape(const ForeignLayer& l) {
  const ValueId shape = l.optional_vector("ShapeTensor|Shape|shape");
  return l.b.reshape(l.input("X"), shape == kNoValue ? l.b.ints({}) : shape);
}

Lowered flatten_range(const ForeignLayer& l) {
  const size_t rank = l.shape("X").size();
  if (rank == 0) return l.b.reshape_to(l.input("X"), {1});
  const size_t start = resolve_axis(l.integer("start_axis", 1), rank);
  const size_t stop = resolve_axis(l.integer("stop_axis", 1), rank);
  if (start == 1 && stop == rank - 1) return l.b.add(op::FlattenT{.axis = 1}, {l.input("X")});
  Builder::Ints leading(start + 1, 0);
  leading.back() = -1;
  if (stop == rank - 1) return l.b.reshape_to(l.input("X"), leading);
  const ValueId trailing = l.b.dims(l.input("X"), static_cast<int64_t>(stop) + 1, Builder::kEnd);
  return l.b.reshape(l.input("X"), l.b.concat({l.b.ints(leading), trailing}, 0));
}

// Paddle passes over an axis whose size is not 1.
Lowered squeeze(const ForeignLayer& l) {
  Builder::Ints axes = l.integers("axes");
  if (axes.empty()) return l.b.add(op::SqueezeT{}, {l.input("X")});
  const Shape& shape = l.shape("X");
  const bool keeps_rank = !l.results.empty() && l.results[0].shape && l.results[0].shape->size() == shape.size();
  if (keeps_rank) return l.input("X");
  std::erase_if(axes, [&](int64_t axis) { return shape[resolve_axis(axis, shape.size())] > 1; });
  return axes.empty() ? l.input("X") : l.b.squeeze(l.input("X"), axes);
}

// Each axis counts in the result of inserting those before it.
Lowered unsqueeze(const ForeignLayer& l) {
  ValueId x = l.input("X");
  for (const int64_t axis : l.integers("AxesTensorList|AxesTensor|axes")) x = l.b.unsqueeze(x, {axis});
  return x;
}

Lowered split(const ForeignLayer& l) {
  constexpr std::string_view kSections = "SectionsTensorList|sections";
  const int64_t axis = l.integer("AxisTensor|axis", 0);
  ValueId sizes = l.integer("num", 0) > 0 ? kNoValue : l.optional_vector(kSections);
  if (sizes != kNoValue && (!l.is_constant(kSections) || std::ranges::count(l.integers(kSections), -1) > 0)) {
    // The size -1 takes what the others leave.
    const ValueId total = l.b.gather(l.b.shape_of(l.input("X")), l.b.ints({axis}), 0);
    const ValueId excess = l.b.minus(total, l.b.reduce(op::ReduceKind::Sum, sizes, {}, true));
    sizes = l.b.where(l.b.binary(op::BinaryKind::Less, sizes, l.b.integer(0)), l.b.plus(sizes, excess), sizes);
  }
  return l.b.add(op::SplitT{.axis = axis}, {l.input("X"), sizes}, l.results.size());
}

Lowered unstack(const ForeignLayer& l) {
  std::vector<ValueId> parts;
  while (parts.size() < l.results.size()) {
    parts.push_back(l.b.gather(l.input("X"), l.b.integer(std::ssize(parts)), l.integer("axis", 0)));
  }
  return parts;
}

constexpr std::string_view kSliceStarts = "StartsTensor|StartsTensorList|starts";
constexpr std::string_view kSliceEnds = "EndsTensor|EndsTensorList|ends";
constexpr std::string_view kSliceSteps = "StridesTensor|StridesTensorList|strides";

bool may_hold_less_than(const ForeignLayer& l, std::string_view names, int64_t limit) {
  return !l.is_constant(names) || std::ranges::any_of(l.integers(names), [&](int64_t value) { return value < limit; });
}

// A constant where the program declares them, so that constant bounds stay constant.
ValueId sliced_sizes(const ForeignLayer& l) {
  const Shape& shape = l.shape("Input");
  Shape sizes;
  for (const int64_t axis : l.integers("axes")) sizes.push_back(shape[resolve_axis(axis, shape.size())]);
  return is_fixed(sizes) ? l.b.ints(sizes) : l.b.gather(l.b.shape_of(l.input("Input")), l.vector("axes"), 0);
}

// The ends that make our backward slices take what Paddle's do. An end of 0 stops short of the first element, which
// Paddle 3 leaves out if the start lies before the axis, and Paddle 2, from 2.3.1, if the end does.
ValueId slice_ends(const ForeignLayer& l, ValueId steps) {
  Builder& b = l.b;
  ValueId ends = l.vector(kSliceEnds);
  if (!may_hold_less_than(l, kSliceSteps, 0)) return ends;
  const ValueId is_backward = b.binary(op::BinaryKind::Less, steps, b.integer(0));
  const auto end_at = [&](int64_t end, ValueId condition) {
    ends = b.where(b.binary(op::BinaryKind::And, is_backward, condition), b.integer(end), ends);
  };
  const bool is_paddle_3 = written_since(l, 3, 0);
  const std::string_view bound = is_paddle_3 ? kSliceStarts : kSliceEnds;
  if (l.integer(kReleaseSetting) > release_number(2, 3) && may_hold_less_than(l, bound, -1)) {
    end_at(0, b.binary(op::BinaryKind::Less, l.vector(bound), b.minus(b.integer(0), sliced_sizes(l))));
  }
  // Paddle 2 runs through the first element only for the end -1.
  if (!is_paddle_3) end_at(-Builder::kEnd, b.binary(op::BinaryKind::Equal, ends, b.integer(-1)));
  return ends;
}

Lowered slice(const ForeignLayer& l) {
  const ValueId steps = l.optional_vector(kSliceSteps);
  const ValueId part =
      l.b.add(op::SliceT{}, {l.input("Input"), l.vector(kSliceStarts), slice_ends(l, steps), l.vector("axes"), steps});
  Builder::Ints dropped = l.integers("decrease_axis");
  // Before Paddle had scalars, one axis always stayed.
  const bool keeps_one = !l.results.empty() && l.results[0].shape && !l.results[0].shape->empty();
  if (keeps_one && !dropped.empty() && std::ssize(dropped) == l.rank("Input")) dropped.pop_back();
  return dropped.empty() ? part : l.b.squeeze(part, dropped);
}

// A size of -1 keeps the input's.
Lowered expand(const ForeignLayer& l) {
  constexpr std::string_view kShape = "Shape|expand_shapes_tensor|shape";
  return l.b.expand(l.input("X"), l.b.unary(op::UnaryKind::Abs, l.vector(kShape)));
}

Lowered expand_as(const ForeignLayer& l) {
  return l.b.expand(l.input("X"), l.has("Y") ? l.b.shape_of(l.input("Y")) : l.vector("target_shape"));
}

// The input and the repeats are both padded with leading ones, to the rank of the result.
Lowered tile(const ForeignLayer& l) {
  require(!l.results.empty() && l.results[0].shape, "the result has no declared shape");
  const auto rank = std::ssize(*l.results[0].shape);
  const ValueId ones = l.b.ints(Builder::Ints(l.results[0].shape->size(), 1));
  const ValueId given =
      l.vector("RepeatTimes|repeat_times_tensor|repeat_times|ExpandTimes|expand_times_tensor|expand_times");
  const ValueId repeats = l.b.slice(l.b.concat({ones, given}, 0), 0, -rank, Builder::kEnd);
  return l.b.add(op::TileT{}, {l.rank("X") < rank ? l.b.expand(l.input("X"), ones) : l.input("X"), repeats});
}

Lowered meshgrid(const ForeignLayer& l) {
  std::vector<ValueId> grids = l.inputs("X");
  std::vector<ValueId> sizes;
  for (const ValueId axis : grids) sizes.push_back(l.b.shape_of(axis));
  const ValueId shape = l.b.concat(sizes, 0);
  for (size_t i = 0; i < grids.size(); ++i) {
    grids[i] = l.b.expand(along_channels(l.b, grids[i], static_cast<int64_t>(grids.size() - i) + 1), shape);
  }
  return grids;
}

Lowered roll(const ForeignLayer& l) {
  Builder& b = l.b;
  const Builder::Ints axes = l.integers("axis");
  if (axes.empty()) unsupported("no 'axis'");
  const ValueId sizes = b.gather(b.shape_of(l.input("X")), b.ints(axes), 0);
  const ValueId cuts =
      b.binary(op::BinaryKind::Mod, b.unary(op::UnaryKind::Neg, l.vector("ShiftsTensor|shifts")), sizes);
  ValueId x = l.input("X");
  for (int64_t i = 0; const int64_t axis : axes) {
    const ValueId cut = b.slice(cuts, 0, i, i + 1);
    x = b.concat({b.add(op::SliceT{}, {x, cut, b.ints({Builder::kEnd}), b.ints({axis})}),
                  b.add(op::SliceT{}, {x, b.ints({0}), cut, b.ints({axis})})},
                 axis);
    ++i;
  }
  return x;
}

// `order` says where each start, and then each end, is among the layer's paddings.
Lowered padded(const ForeignLayer& l, const Builder::Ints& order, const Builder::Ints& axes) {
  const std::string mode = l.text("mode", "constant");
  const op::PadFill fill = mode == "constant"   ? op::PadFill::Constant
                           : mode == "reflect"  ? op::PadFill::Reflect
                           : mode == "circular" ? op::PadFill::Wrap
                                                : op::PadFill::Edge;
  const ValueId pads = l.b.gather(l.vector("Paddings|paddings"), l.b.ints(order), 0);
  return l.b.add(op::PadT{.fill = fill}, {l.input("X"), pads, l.scalar("pad_value|value", l.dtype("X"), 0),
                                          axes.empty() ? kNoValue : l.b.ints(axes)});
}

Lowered pad_all_axes(const ForeignLayer& l) {
  Builder::Ints pairs(2 * l.shape("X").size());
  std::iota(pairs.begin(), pairs.end(), 0);
  return padded(l, starts_then_ends(pairs), {});
}

Lowered pad2d(const ForeignLayer& l) {
  return padded(l, {0, 2, 1, 3}, l.text("data_format").ends_with('C') ? Builder::Ints{1, 2} : Builder::Ints{2, 3});
}

// The innermost axis comes first.
Lowered pad3d(const ForeignLayer& l) {
  return padded(l, {4, 2, 0, 5, 3, 1},
                l.text("data_format").ends_with('C') ? Builder::Ints{1, 2, 3} : Builder::Ints{2, 3, 4});
}

// A column of indices counts as a vector.
Lowered gather(const ForeignLayer& l) {
  const ValueId indices = l.rank("Index") == 2 ? l.b.reshape_to(l.input("Index"), {-1}) : l.input("Index");
  return l.b.gather(l.input("X"), indices, l.integer("Axis|axis|dim", 0));
}

Lowered embedding(const ForeignLayer& l) {
  Builder& b = l.b;
  const ValueId ids = l.type == "lookup_table" ? b.squeeze(l.input("Ids"), {-1}) : l.input("Ids");
  const ValueId rows = b.gather(l.input("W"), ids, 0);
  const int64_t padding = l.integer("padding_idx", -1);
  if (padding < 0) return rows;
  const ValueId is_padding =
      b.binary(op::BinaryKind::Equal, b.unsqueeze(ids, {-1}), b.cast(b.integer(padding), l.dtype("Ids")));
  return b.where(is_padding, b.scalar(0), rows);
}

Lowered one_hot(const ForeignLayer& l) {
  Builder& b = l.b;
  const ValueId classes = b.count_to(l.scalar("depth_tensor|depth", DType::I64, 0));
  const ValueId ids = b.unsqueeze(b.cast(l.input("X"), DType::I64), {-1});
  return b.cast(b.binary(op::BinaryKind::Equal, ids, classes), DType::F32);
}

constexpr OperatorRow kTensorRows[] = {
    {"fill_constant", "full full_with_tensor", "value shape", "Out", fill_constant},
    {"fill_any_like fill_zeros_like", "full_like", "X value", "Out", fill_like},
    {"fill_constant_batch_size_like", "full_batch_size_like", "Input", "Out", fill_batch_size_like},
    {"assign_value", "assign_value full_int_array", "Overwritten", "Out", assign_value},
    {"range", "arange", "Start End Step", "Out", number_range},
    {"linspace", "linspace", "Start Stop Num", "Out", linspace},
    {"assign share_data", "assign share_data", "X", "Out", lower_copy},
    {"cast", "cast", "X", "Out", change_type},
    {"shape", "shape", "Input", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.cast(l.b.shape_of(l.input("Input")), DType::I32); }},
    {"shape64", "shape64", "Input", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.shape_of(l.input("Input")); }},
    {"size", "numel", "Input", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.reduce(op::ReduceKind::Prod, l.b.shape_of(l.input("Input")), {}, false);
     }},

    {"reshape reshape2", "reshape", "X shape", "Out", reshape},
    {"flatten flatten2", "", "", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::FlattenT{.axis = l.integer("axis", 1)}, {l.input("X")});
     }},
    {"flatten_contiguous_range", "flatten", "X", "Out", flatten_range},
    {"squeeze squeeze2", "squeeze", "X axes", "Out", squeeze},
    {"unsqueeze unsqueeze2", "unsqueeze", "X axes", "Out", unsqueeze},
    {"transpose transpose2", "transpose", "X", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.transpose(l.input("X"), l.integers("axis|perm")); }},
    {"concat", "concat", "X axis", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.concat(l.inputs("X"), l.integer("AxisTensor|axis", 0)); }},
    {"stack", "stack", "X", "Y",
     [](const ForeignLayer& l) -> Lowered { return stack(l.b, l.inputs("X"), l.integer("axis", 0)); }},
    {"split", "split", "X sections axis", "Out", split},
    {"", "split_with_num", "X axis", "Out", split},
    {"unstack", "unstack", "X", "Y", unstack},
    {"unbind", "unbind", "X", "Out", unstack},
    {"slice strided_slice", "slice strided_slice", "Input starts ends strides", "Out", slice},
    {"expand_v2", "expand", "X shape", "Out", expand},
    {"expand_as_v2", "expand_as", "X Y", "Out", expand_as},
    {"tile expand", "tile", "X repeat_times", "Out", tile},
    {"meshgrid", "meshgrid", "X", "Out", meshgrid},
    {"flip", "flip", "X", "Out", lower_flip},
    {"roll", "roll", "X shifts", "Out", roll},
    {"pad", "pad", "X pad_value", "Out", pad_all_axes},
    {"pad2d", "", "", "Out", pad2d},
    {"pad3d", "pad3d", "X paddings", "Out", pad3d},

    {"gather index_select", "gather index_select", "X Index axis", "Out", gather},
    {"gather_nd", "gather_nd", "X Index", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::GatherNdT{}, {l.input("X"), l.input("Index")});
     }},
    {"take_along_axis index_sample", "take_along_axis index_sample", "X Index", "Result Out",
     [](const ForeignLayer& l) -> Lowered {
       const ValueId taken =
           l.b.add(op::GatherElementsT{.axis = l.integer("Axis|axis", 1)}, {l.input("Input|X"), l.input("Index")});
       return std::vector{taken, taken};
     }},
    {"lookup_table lookup_table_v2", "embedding", "Ids W", "Out", embedding},
    {"one_hot_v2", "one_hot", "X depth", "Out", one_hot},
    {"where_index", "nonzero", "Condition", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.transpose(l.b.add(op::NonZeroT{}, {l.input("Condition")}), {1, 0});
     }},
};

}  // namespace

std::span<const OperatorRow> tensor_rows() { return kTensorRows; }

}  // namespace bitfold::paddle
