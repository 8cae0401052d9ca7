// Paddle's elementwise operators, activations, products and reductions.
#include <numeric>

#include "converter/import/compose.h"
#include "converter/import/paddle/operators.h"
#include "converter/import/paddle/program.h"

namespace bitfold::paddle {
namespace {

using op::ActivationKind;
using op::BinaryKind;
using op::ReduceKind;
using op::UnaryKind;

// `axis` says where the first dimension of the operand of lower rank lands in the other.
std::pair<ValueId, ValueId> aligned_operands(const ForeignLayer& l) {
  auto [x, y] = same_typed_operands(l);
  const int64_t axis = l.integer("axis", -1);
  if (axis < 0) return {x, y};
  const int64_t lower_rank = std::min(l.rank("X"), l.rank("Y"));
  const int64_t trailing = std::abs(l.rank("X") - l.rank("Y")) - axis;
  if (trailing > 0) {
    Builder::Ints axes(static_cast<size_t>(trailing));
    std::iota(axes.begin(), axes.end(), lower_rank);
    ValueId& smaller = l.rank("X") < l.rank("Y") ? x : y;
    smaller = l.b.unsqueeze(smaller, axes);
  }
  return {x, y};
}

template <BinaryKind Kind, bool Swapped = false>
Lowered elementwise(const ForeignLayer& l) {
  const auto [x, y] = aligned_operands(l);
  return l.b.binary(Kind, Swapped ? y : x, Swapped ? x : y);
}

Lowered not_equal(const ForeignLayer& l) {
  return l.b.unary(UnaryKind::Not, elementwise<BinaryKind::Equal>(l).values[0]);
}

Lowered floor_divide(const ForeignLayer& l) {
  const auto [x, y] = aligned_operands(l);
  if (l.dtype("X") == DType::F32) return l.b.unary(UnaryKind::Floor, l.b.divide(x, y));
  return l.b.divide(l.b.minus(x, l.b.binary(BinaryKind::Mod, x, y)), y);
}

Lowered sum_of_list(const ForeignLayer& l) {
  const std::vector<ValueId> terms = l.inputs("X");
  return std::accumulate(terms.begin() + 1, terms.end(), terms[0],
                         [&](ValueId a, ValueId b) { return l.b.plus(a, b); });
}

Lowered scale_and_bias(const ForeignLayer& l) {
  constexpr std::string_view kScale = "ScaleTensor|scale";
  const DType dtype = l.dtype("X");
  const float bias = l.real("bias", 0);
  const bool bias_last = l.flag("bias_after_scale", true);
  ValueId x = l.input("X");
  if (bias != 0 && !bias_last) x = l.b.plus(x, l.literal(bias, dtype));
  if (!l.is_constant(kScale) || l.real(kScale, 1) != 1) x = l.b.times(x, l.scalar(kScale, dtype, 1));
  return bias != 0 && bias_last ? l.b.plus(x, l.literal(bias, dtype)) : x;
}

Lowered dropout(const ForeignLayer& l) {
  if (l.text("dropout_implementation|mode") == "upscale_in_train") return l.input("X");
  return l.b.affine(l.input("X"), 1 - l.real("dropout_prob|p", 0.5F));
}

Lowered hard_swish(const ForeignLayer& l) {
  const float threshold = l.real("threshold", 6);
  const ValueId y =
      l.b.activate(ActivationKind::HardSwish, l.input("X"), 1 / threshold, l.real("offset", 3) / threshold);
  return l.b.affine(y, threshold / l.real("scale", 6));
}

Lowered softplus(const ForeignLayer& l) {
  const float beta = l.real("beta", 1);
  const ValueId scaled = l.b.affine(l.input("X"), beta);
  const ValueId is_linear = l.b.binary(BinaryKind::Less, l.b.scalar(l.real("threshold", 20)), scaled);
  return l.b.where(is_linear, l.input("X"), l.b.affine(l.b.unary(UnaryKind::Softplus, scaled), 1 / beta));
}

Lowered prelu(const ForeignLayer& l) {
  const std::string mode = l.text("mode", "all");
  ValueId slope = l.input("Alpha");
  if (mode == "all" || (mode == "channel" && l.text("data_format").ends_with('C'))) {
    slope = l.b.reshape_to(slope, {-1});
  } else if (mode == "channel") {
    slope = along_channels(l.b, slope, l.rank("X"));
  } else if (mode != "element") {
    unsupported("mode '{}'", mode);
  }
  return l.b.add(op::ActivateT{.kind = ActivationKind::PRelu}, {l.input("X"), slope});
}

Lowered round_to_integer(const ForeignLayer& l) {
  if (l.integer("decimals", 0) != 0) unsupported("'decimals'");
  Builder& b = l.b;
  const ValueId x = l.input("X");
  if (l.dtype("X") != DType::F32) return x;
  const ValueId nearest = b.unary(UnaryKind::Round, x);
  if (written_since(l, 3, 1)) return nearest;
  // Earlier releases take ties away from zero. Adding a half and flooring would also move the float just below a half.
  const ValueId is_tie = b.binary(BinaryKind::Equal, b.unary(UnaryKind::Abs, b.minus(x, nearest)), b.scalar(0.5F));
  const ValueId outward = b.times(b.unary(UnaryKind::Sign, x), b.unary(UnaryKind::Ceil, b.unary(UnaryKind::Abs, x)));
  return b.where(is_tie, outward, nearest);
}

Lowered matrix_product(const ForeignLayer& l) {
  const bool transpose_x = l.flag("trans_x|transpose_X|transpose_x") && l.rank("X") > 1;
  const bool transpose_y = l.flag("trans_y|transpose_Y|transpose_y") && l.rank("Y") > 1;
  const ValueId y = real_weights(l, "Y", 1);
  return l.b.affine(weighted_product(l.b, l.input("X"), y, transpose_x, transpose_y), l.real("alpha", 1));
}

// The product of x and weights that are first flattened, each at an axis of its own.
Lowered flattening_product(const ForeignLayer& l) {
  if (l.rank("Y") != 2 || l.integer("y_num_col_dims", 1) != 1) unsupported("weights that are not a matrix");
  const size_t kept = resolve_axis(l.integer("x_num_col_dims", 1), l.shape("X").size());
  ValueId x = l.input("X");
  if (kept + 1 < l.shape("X").size()) {
    Builder::Ints shape(kept + 1, 0);
    shape.back() = -1;
    x = kept == 1 ? l.b.add(op::FlattenT{.axis = 1}, {x}) : l.b.reshape_to(x, shape);
  }
  return weighted_product(l.b, x, real_weights(l, "Y", 1), false, false);
}

ValueId reduced(const ForeignLayer& l, ReduceKind kind, ValueId x) {
  const Builder::Ints axes = l.flag("reduce_all") ? Builder::Ints{} : l.integers("dim|axis");
  return l.b.reduce(kind, x, l.rank("X") == 0 ? Builder::Ints{} : axes, l.flag("keep_dim|keepdim"));
}

template <ReduceKind Kind>
Lowered reduction(const ForeignLayer& l) {
  const DType dtype = l.results.empty() ? l.dtype("X") : l.results[0].dtype;
  return reduced(l, Kind, dtype == l.dtype("X") ? l.input("X") : l.b.cast(l.input("X"), dtype));
}

// The maximum of no integers is negative, which a cast would take for true.
template <ReduceKind Kind>
Lowered logical_reduction(const ForeignLayer& l) {
  const ValueId extreme = reduced(l, Kind, l.b.cast(l.b.cast(l.input("X"), DType::Bool), DType::I32));
  return l.b.binary(BinaryKind::Less, l.literal(0, DType::I32), extreme);
}

Lowered p_norm(const ForeignLayer& l) {
  const float order = l.real("porder", 2);
  if (order != 1 && order != 2) unsupported("order {}", order);
  const ValueId x = l.input("X");
  const ValueId terms = order == 1 ? l.b.unary(UnaryKind::Abs, x) : l.b.times(x, x);
  const Builder::Ints axes = l.flag("asvector") ? Builder::Ints{} : Builder::Ints{l.integer("axis", -1)};
  const ValueId sum = l.b.reduce(ReduceKind::Sum, terms, axes, l.flag("keepdim"));
  return order == 1 ? sum : l.b.unary(UnaryKind::Sqrt, sum);
}

Lowered l2_normalize(const ForeignLayer& l) {
  const ValueId x = l.input("X");
  const ValueId sum = l.b.reduce(ReduceKind::Sum, l.b.times(x, x), {l.integer("axis")}, true);
  return l.b.divide(x, l.b.unary(UnaryKind::Sqrt, l.b.affine(sum, 1, l.real("epsilon", 1e-10F))));
}

template <bool Smallest>
Lowered arg_extreme(const ForeignLayer& l) {
  const bool flat = l.flag("flatten");
  const op::ArgExtremeT extreme{
      .axis = flat ? 0 : l.integer("axis"), .smallest = Smallest, .keep_dims = !flat && l.flag("keepdims")};
  ValueId index = l.b.add(extreme, {flat ? l.b.reshape_to(l.input("X"), {-1}) : l.input("X")});
  if (flat && l.flag("keepdims")) index = l.b.reshape_to(index, Builder::Ints(l.shape("X").size(), 1));
  return l.integer("dtype", -1) == code_of(DType::I32) ? l.b.cast(index, DType::I32) : index;
}

Lowered top_k(const ForeignLayer& l) {
  const op::TopKT top{.axis = l.integer("axis", -1), .smallest = !l.flag("largest", true)};
  return l.b.add(top, {l.input("X"), l.vector("K|k")}, 2);
}

Lowered argsort(const ForeignLayer& l) {
  const int64_t axis = l.integer("axis", -1);
  const ValueId all = l.b.gather(l.b.shape_of(l.input("X")), l.b.ints({axis}), 0);
  return l.b.add(op::TopKT{.axis = axis, .smallest = !l.flag("descending")}, {l.input("X"), all}, 2);
}

Lowered cumulative_sum(const ForeignLayer& l) {
  const ValueId x = l.flag("flatten") ? l.b.reshape_to(l.input("X"), {-1}) : l.input("X");
  return l.b.add(op::CumSumT{.exclusive = l.flag("exclusive"), .reverse = l.flag("reverse")},
                 {x, l.b.integer(l.flag("flatten") ? 0 : l.integer("axis", -1))});
}

template <bool Log>
Lowered softmax(const ForeignLayer& l) {
  return l.b.add(op::SoftmaxT{.axis = l.integer("axis", -1), .log = Log}, {l.input("X")});
}

constexpr OperatorRow kArithmeticRows[] = {
    {"elementwise_add", "add", "X Y", "Out", elementwise<BinaryKind::Add>},
    {"elementwise_sub", "subtract", "X Y", "Out", elementwise<BinaryKind::Sub>},
    {"elementwise_mul", "multiply", "X Y", "Out", elementwise<BinaryKind::Mul>},
    {"elementwise_div", "divide", "X Y", "Out", elementwise<BinaryKind::Div>},
    {"elementwise_min", "minimum", "X Y", "Out", elementwise<BinaryKind::Min>},
    {"elementwise_max", "maximum", "X Y", "Out", elementwise<BinaryKind::Max>},
    {"elementwise_pow", "elementwise_pow", "X Y", "Out", elementwise<BinaryKind::Pow>},
    {"elementwise_mod", "remainder", "X Y", "Out", elementwise<BinaryKind::Mod>},
    {"elementwise_floordiv", "floor_divide", "X Y", "Out", floor_divide},
    {"equal", "equal", "X Y", "Out", elementwise<BinaryKind::Equal>},
    {"not_equal", "not_equal", "X Y", "Out", not_equal},
    {"less_than", "less_than", "X Y", "Out", elementwise<BinaryKind::Less>},
    {"less_equal", "less_equal", "X Y", "Out", elementwise<BinaryKind::LessOrEqual>},
    {"greater_than", "greater_than", "X Y", "Out", elementwise<BinaryKind::Less, true>},
    {"greater_equal", "greater_equal", "X Y", "Out", elementwise<BinaryKind::LessOrEqual, true>},
    {"logical_and", "logical_and", "X Y", "Out", elementwise<BinaryKind::And>},
    {"logical_or", "logical_or", "X Y", "Out", elementwise<BinaryKind::Or>},
    {"logical_xor", "logical_xor", "X Y", "Out", elementwise<BinaryKind::Xor>},
    {"logical_not", "logical_not", "X", "Out", lower_unary<UnaryKind::Not>},
    {"where", "where", "Condition X Y", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.where(l.input("Condition"), l.input("X"), l.input("Y")); }},
    {"sum", "add_n", "X", "Out", sum_of_list},
    {"scale", "scale", "X scale", "Out", scale_and_bias},
    {"dropout", "dropout", "X Seed p", "Out", dropout},
    {"clip", "clip", "X min max", "Out", lower_clip},

    {"abs", "abs", "X", "Out", lower_unary<UnaryKind::Abs>},
    {"sign", "sign", "X", "Out", lower_unary<UnaryKind::Sign>},
    {"floor", "floor", "X", "Out", lower_unary<UnaryKind::Floor>},
    {"ceil", "ceil", "X", "Out", lower_unary<UnaryKind::Ceil>},
    {"round", "round", "X", "Out", round_to_integer},
    {"sqrt", "sqrt", "X", "Out", lower_unary<UnaryKind::Sqrt>},
    {"reciprocal", "reciprocal", "X", "Out", lower_unary<UnaryKind::Reciprocal>},
    {"exp", "exp", "X", "Out", lower_unary<UnaryKind::Exp>},
    {"log", "log", "X", "Out", lower_unary<UnaryKind::Log>},
    {"erf", "erf", "X", "Out", lower_unary<UnaryKind::Erf>},
    {"sin", "sin", "X", "Out", lower_unary<UnaryKind::Sin>},
    {"cos", "cos", "X", "Out", lower_unary<UnaryKind::Cos>},
    {"tan", "tan", "X", "Out", lower_unary<UnaryKind::Tan>},
    {"atan", "atan", "X", "Out", lower_unary<UnaryKind::Atan>},
    {"isnan_v2", "isnan", "X", "Out", lower_unary<UnaryKind::IsNan>},
    {"rsqrt", "rsqrt", "X", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.unary(UnaryKind::Reciprocal, l.b.unary(UnaryKind::Sqrt, l.input("X")));
     }},
    {"square", "square", "X", "Out",
     [](const ForeignLayer& l) -> Lowered { return l.b.times(l.input("X"), l.input("X")); }},
    {"pow", "pow", "X", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.binary(BinaryKind::Pow, l.input("X"), l.scalar("FactorTensor|factor|y", l.dtype("X"), 1));
     }},

    {"relu", "relu", "X", "Out", lower_activation<ActivationKind::Relu>},
    {"sigmoid", "sigmoid", "X", "Out", lower_activation<ActivationKind::Sigmoid>},
    {"tanh", "tanh", "X", "Out", lower_activation<ActivationKind::Tanh>},
    {"relu6", "relu6", "X", "Out",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::Clip, 0, l.real("threshold", 6)); }},
    {"brelu", "hardtanh", "X", "Out",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::Clip, l.real("t_min", 0), l.real("t_max", 24)); }},
    {"leaky_relu", "leaky_relu", "X", "Out",
     [](const ForeignLayer& l) {
       return activated(l, ActivationKind::LeakyRelu, l.real("alpha|negative_slope", 0.02F));
     }},
    {"swish silu", "swish silu", "X", "Out",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::Swish, l.real("beta", 1)); }},
    {"hard_sigmoid", "hardsigmoid", "X", "Out",
     [](const ForeignLayer& l) {
       return activated(l, ActivationKind::HardSigmoid, l.real("slope", 0.2F), l.real("offset", 0.5F));
     }},
    {"gelu", "gelu", "X", "Out",
     [](const ForeignLayer& l) {
       return activated(l, l.flag("approximate") ? ActivationKind::GeluTanh : ActivationKind::Gelu);
     }},
    {"hard_swish", "hardswish", "X", "Out", hard_swish},
    {"prelu", "prelu", "X Alpha", "Out", prelu},
    {"softplus", "softplus", "X", "Out", softplus},
    {"mish", "mish", "X", "Out", lower_mish},
    {"elu", "elu", "X", "Out",
     [](const ForeignLayer& l) -> Lowered { return exponential_unit(l.b, l.input("X"), l.real("alpha", 1), 1); }},
    {"celu", "celu", "X", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return exponential_unit(l.b, l.input("X"), l.real("alpha", 1), 1 / l.real("alpha", 1));
     }},
    {"selu", "selu", "X", "Out",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.affine(exponential_unit(l.b, l.input("X"), l.real("alpha"), 1), l.real("scale"));
     }},
    {"softmax", "softmax", "X", "Out", softmax<false>},
    {"log_softmax", "log_softmax", "X", "Out", softmax<true>},

    {"matmul matmul_v2 bmm", "matmul bmm", "X Y", "Out", matrix_product},
    {"mul", "", "", "Out", flattening_product},

    {"reduce_sum", "sum", "X axis", "Out", reduction<ReduceKind::Sum>},
    {"reduce_mean mean", "mean mean_all", "X axis", "Out", reduction<ReduceKind::Mean>},
    {"reduce_max", "max", "X axis", "Out", reduction<ReduceKind::Max>},
    {"reduce_min", "min", "X axis", "Out", reduction<ReduceKind::Min>},
    {"reduce_prod", "prod", "X axis", "Out", reduction<ReduceKind::Prod>},
    {"reduce_any", "any", "X", "Out", logical_reduction<ReduceKind::Max>},
    {"reduce_all", "all", "X", "Out", logical_reduction<ReduceKind::Min>},
    {"p_norm", "p_norm", "X", "Out", p_norm},
    {"norm", "norm", "X", "Out", l2_normalize},
    {"arg_max", "argmax", "X axis", "Out", arg_extreme<false>},
    {"arg_min", "argmin", "X axis", "Out", arg_extreme<true>},
    {"top_k top_k_v2", "topk", "X k", "Out Indices", top_k},
    {"argsort", "argsort", "X", "Out Indices", argsort},
    {"cumsum", "cumsum", "X axis", "Out", cumulative_sum},
};

}  // namespace

std::span<const OperatorRow> arithmetic_rows() { return kArithmeticRows; }

}  // namespace bitfold::paddle
