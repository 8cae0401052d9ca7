// Elementwise operators, activations, reductions and matrix products.
#include <cmath>
#include <limits>

#include "converter/import/compose.h"
#include "converter/import/onnx/layer.h"

namespace bitfold {
namespace onnx_math {
namespace {

using Activation = op::ActivationKind;
using Binary = op::BinaryKind;
using Reduce = op::ReduceKind;
using Unary = op::UnaryKind;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <Unary kKind>
ValueId unary(OnnxLayer& layer) {
  return layer.build.unary(kKind, layer.input());
}

template <Binary kKind>
ValueId binary(OnnxLayer& layer) {
  return layer.build.binary(kKind, layer.input(0), layer.input(1));
}

template <Binary kKind>
ValueId swapped(OnnxLayer& layer) {
  return layer.build.binary(kKind, layer.input(1), layer.input(0));
}

template <Binary kKind>
ValueId variadic(OnnxLayer& layer) {
  ValueId result = layer.input();
  for (size_t index = 1; index < layer.inputs().size(); ++index) {
    result = layer.build.binary(kKind, result, layer.input(index));
  }
  return result;
}

template <Activation kKind>
ValueId activation(OnnxLayer& layer) {
  return layer.build.activate(kKind, layer.input());
}

ValueId mean(OnnxLayer& layer) {
  return layer.build.divide(variadic<Binary::Add>(layer),
                            layer.build.scalar(static_cast<float>(layer.inputs().size())));
}

ValueId mod(OnnxLayer& layer) { return layer.flag("fmod") ? binary<Binary::Fmod>(layer) : binary<Binary::Mod>(layer); }

ValueId power(OnnxLayer& layer) {
  Builder& build = layer.build;
  const DType base = layer.dtype(layer.input(0));
  const DType exponent = layer.dtype(layer.input(1));
  if (base == exponent) return binary<Binary::Pow>(layer);
  if (exponent != DType::F32) return build.binary(Binary::Pow, layer.input(0), build.cast(layer.input(1), base));
  return build.cast(build.binary(Binary::Pow, build.cast(layer.input(0), DType::F32), layer.input(1)), base);
}

ValueId is_inf(OnnxLayer& layer) {
  const auto equals = [&](bool wanted, float infinity) {
    return layer.build.binary(Binary::Equal, layer.input(), layer.build.scalar(wanted ? infinity : NAN));
  };
  const ValueId negative = equals(layer.flag("detect_negative", true), -kInfinity);
  return layer.build.binary(Binary::Or, negative, equals(layer.flag("detect_positive", true), kInfinity));
}

ValueId where(OnnxLayer& layer) { return layer.build.where(layer.input(0), layer.input(1), layer.input(2)); }

ValueId relu(OnnxLayer& layer) {
  if (layer.dtype(layer.input()) == DType::F32) return activation<Activation::Relu>(layer);
  return layer.build.binary(Binary::Max, layer.input(), layer.number_like(layer.input(), 0));
}

ValueId clip(OnnxLayer& layer) {
  Builder& build = layer.build;
  const auto fixed_bound = [&](size_t index, std::string_view name, float otherwise) -> std::optional<float> {
    if (layer.optional(index) == kNoValue) return layer.real(name, otherwise);
    const Tensor bound = build.constant_of(layer.input(index));
    return bound && bound.size() == 1 ? std::optional(bound.to_floats()[0]) : std::nullopt;
  };
  const std::optional<float> low = fixed_bound(1, "min", std::numeric_limits<float>::lowest());
  const std::optional<float> high = fixed_bound(2, "max", std::numeric_limits<float>::max());
  ValueId x = layer.input();
  if (low && high && layer.dtype(x) == DType::F32) return build.activate(Activation::Clip, x, *low, *high);
  if (layer.optional(1) != kNoValue) x = build.binary(Binary::Max, x, layer.input(1));
  return layer.optional(2) != kNoValue ? build.binary(Binary::Min, x, layer.input(2)) : x;
}

ValueId leaky_relu(OnnxLayer& layer) {
  return layer.build.activate(Activation::LeakyRelu, layer.input(), layer.real("alpha", 0.01F));
}

ValueId prelu(OnnxLayer& layer) {
  if (layer.opset < 7) unsupported("opsets before 7");
  return layer.build.add(op::ActivateT{.kind = Activation::PRelu}, {layer.input(0), layer.input(1)});
}

ValueId hard_sigmoid(OnnxLayer& layer) {
  return layer.build.activate(Activation::HardSigmoid, layer.input(), layer.real("alpha", 0.2F),
                              layer.real("beta", 0.5F));
}

ValueId hard_swish(OnnxLayer& layer) {
  return layer.build.activate(Activation::HardSwish, layer.input(), 1.0F / 6, 0.5F);
}

ValueId swish(OnnxLayer& layer) {
  return layer.build.activate(Activation::Swish, layer.input(), layer.real("alpha", 1));
}

ValueId quick_gelu(OnnxLayer& layer) {
  return layer.build.activate(Activation::Swish, layer.input(), layer.real("alpha", 1.702F));
}

ValueId gelu(OnnxLayer& layer) {
  static constexpr std::array<std::string_view, 2> kForms = {"none", "tanh"};
  const bool approximate = layer.choice<bool>("approximate", kForms);
  return layer.build.activate(approximate ? Activation::GeluTanh : Activation::Gelu, layer.input());
}

template <Activation kKind>
ValueId biased_activation(OnnxLayer& layer) {
  return layer.build.activate(kKind, layer.optional(1) != kNoValue ? binary<Binary::Add>(layer) : layer.input());
}

ValueId elu(OnnxLayer& layer) { return exponential_unit(layer.build, layer.input(), layer.real("alpha", 1), 1); }

ValueId celu(OnnxLayer& layer) {
  const float alpha = layer.real("alpha", 1);
  return exponential_unit(layer.build, layer.input(), alpha, 1 / alpha);
}

ValueId selu(OnnxLayer& layer) {
  return layer.build.affine(exponential_unit(layer.build, layer.input(), layer.real("alpha", 1.67326319F), 1),
                            layer.real("gamma", 1.05070102F));
}

ValueId softsign(OnnxLayer& layer) {
  return layer.build.divide(layer.input(), layer.build.affine(unary<Unary::Abs>(layer), 1, 1));
}

ValueId mish(OnnxLayer& layer) {
  return layer.build.times(layer.input(), layer.build.activate(Activation::Tanh, unary<Unary::Softplus>(layer)));
}

ValueId thresholded_relu(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId passes = build.binary(Binary::Less, build.scalar(layer.real("alpha", 1)), layer.input());
  return build.where(passes, layer.input(), build.scalar(0));
}

ValueId shrink(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId x = layer.input();
  const float bias = layer.real("bias", 0);
  const float bound = layer.real("lambd", 0.5F);
  const ValueId above =
      build.where(build.binary(Binary::Less, build.scalar(bound), x), build.affine(x, 1, -bias), build.scalar(0));
  return build.where(build.binary(Binary::Less, x, build.scalar(-bound)), build.affine(x, 1, bias), above);
}

// Before opset 13 these operators work on `axis` and all later axes together.
ValueId along_class_axis(OnnxLayer& layer, ValueId (*apply)(Builder&, ValueId x, int64_t axis)) {
  Builder& build = layer.build;
  const ValueId x = layer.input();
  const int64_t axis = layer.integer("axis", layer.opset < 13 ? 1 : -1);
  if (layer.opset >= 13 || axis == -1 || (axis >= 0 && axis == layer.rank_like_output(x) - 1)) {
    return apply(build, x, axis);
  }
  const ValueId rows = apply(build, build.add(op::FlattenT{.axis = axis}, {x}), 1);
  return build.reshape(rows, build.shape_of(x));
}

template <bool kLog>
ValueId softmax(OnnxLayer& layer) {
  return along_class_axis(layer, [](Builder& build, ValueId x, int64_t axis) {
    return build.add(op::SoftmaxT{.axis = axis, .log = kLog}, {x});
  });
}

ValueId hardmax(OnnxLayer& layer) {
  return along_class_axis(layer, [](Builder& build, ValueId x, int64_t axis) {
    const ValueId first = build.add(op::ArgExtremeT{.axis = axis, .keep_dims = true}, {x});
    const auto filled = [&](float value, ValueId like) {
      return build.expand(build.scalar(value), build.shape_of(like));
    };
    return build.add(op::ScatterElementsT{.axis = axis}, {filled(0, x), first, filled(1, first)});
  });
}

ValueId reduce_value(OnnxLayer& layer, Reduce kind, ValueId x, bool force_keep_dims = false) {
  ValueId axes = layer.input_or_ints(1, "axes");
  const bool keep_dims = layer.flag("keepdims", true) || force_keep_dims;
  const std::optional<Shape> shape = axes != kNoValue ? layer.build.graph[axes].shape : Shape{0};
  if (shape == Shape{0}) axes = kNoValue;
  if (layer.flag("noop_with_empty_axes")) {
    if (axes == kNoValue) return x;
    if (!shape || !is_fixed(*shape)) unsupported("noop_with_empty_axes with axes of unknown length");
  }
  return layer.build.add(op::ReduceT{.kind = kind, .keep_dims = keep_dims}, {x, axes});
}

template <Reduce kKind>
ValueId reduce(OnnxLayer& layer) {
  return reduce_value(layer, kKind, layer.input());
}

ValueId reduce_l1(OnnxLayer& layer) { return reduce_value(layer, Reduce::Sum, unary<Unary::Abs>(layer)); }

ValueId reduce_sum_square(OnnxLayer& layer) {
  return reduce_value(layer, Reduce::Sum, layer.build.times(layer.input(), layer.input()));
}

ValueId reduce_l2(OnnxLayer& layer) { return layer.build.unary(Unary::Sqrt, reduce_sum_square(layer)); }

ValueId reduce_log_sum(OnnxLayer& layer) { return layer.build.unary(Unary::Log, reduce<Reduce::Sum>(layer)); }

ValueId reduce_log_sum_exp(OnnxLayer& layer) {
  Builder& build = layer.build;
  // The largest element is taken out first, so that exp cannot overflow; an infinite one would give NaN.
  const auto largest = [&](bool keep_dims) {
    return build.activate(Activation::Clip, reduce_value(layer, Reduce::Max, layer.input(), keep_dims),
                          std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max());
  };
  const ValueId terms = build.unary(Unary::Exp, build.minus(layer.input(), largest(true)));
  const ValueId log_sum = build.unary(Unary::Log, reduce_value(layer, Reduce::Sum, terms));
  return build.plus(log_sum, largest(false));
}

template <bool kSmallest>
ValueId arg_extreme(OnnxLayer& layer) {
  return layer.build.add(op::ArgExtremeT{.axis = layer.integer("axis", 0),
                                         .smallest = kSmallest,
                                         .keep_dims = layer.flag("keepdims", true),
                                         .last_index = layer.flag("select_last_index")},
                         {layer.input()});
}

ValueId top_k(OnnxLayer& layer) {
  layer.ignore({"sorted"});
  const ValueId k = layer.has("k") ? layer.build.ints({layer.integer("k")}) : layer.input(1);
  const op::TopKT top{.axis = layer.integer("axis", -1), .smallest = !layer.flag("largest", true)};
  return layer.set_outputs(layer.build.add(top, {layer.input(), k}, 2));
}

ValueId cum_sum(OnnxLayer& layer) {
  return layer.build.add(op::CumSumT{.exclusive = layer.flag("exclusive"), .reverse = layer.flag("reverse")},
                         {layer.input(0), layer.input(1)});
}

ValueId matmul(OnnxLayer& layer) { return onnx_multiply(layer, layer.input(0), layer.input(1)); }

ValueId scaled_matmul(OnnxLayer& layer) {
  const ValueId product =
      onnx_multiply(layer, layer.input(0), layer.input(1), layer.flag("transA"), layer.flag("transB"));
  return layer.build.affine(product, layer.real("alpha", 1));
}

ValueId fused_matmul(OnnxLayer& layer) {
  layer.only("transBatchA", 0);
  layer.only("transBatchB", 0);
  return scaled_matmul(layer);
}

ValueId gemm(OnnxLayer& layer) {
  if (layer.opset < 7) layer.ignore({"broadcast"});
  const ValueId product = scaled_matmul(layer);
  const float beta = layer.real("beta", 1);
  if (layer.optional(2) == kNoValue || beta == 0) return product;
  return layer.build.plus(product, layer.build.affine(layer.input(2), beta));
}

constexpr OnnxOperator kRows[] = {
    {"Abs", unary<Unary::Abs>},
    {"Acos", unary<Unary::Acos>},
    {"Acosh", unary<Unary::Acosh>},
    {"Add", binary<Binary::Add>},
    {"And", binary<Binary::And>},
    {"ArgMax", arg_extreme<false>},
    {"ArgMin", arg_extreme<true>},
    {"Asin", unary<Unary::Asin>},
    {"Asinh", unary<Unary::Asinh>},
    {"Atan", unary<Unary::Atan>},
    {"Atanh", unary<Unary::Atanh>},
    {"Ceil", unary<Unary::Ceil>},
    {"Celu", celu},
    {"Clip", clip},
    {"Cos", unary<Unary::Cos>},
    {"Cosh", unary<Unary::Cosh>},
    {"CumSum", cum_sum},
    {"Div", binary<Binary::Div>},
    {"Einsum", onnx_einsum},
    {"Elu", elu},
    {"Equal", binary<Binary::Equal>},
    {"Erf", unary<Unary::Erf>},
    {"Exp", unary<Unary::Exp>},
    {"Floor", unary<Unary::Floor>},
    {"Gelu", gelu},
    {"Gemm", gemm},
    {"Greater", swapped<Binary::Less>},
    {"GreaterOrEqual", swapped<Binary::LessOrEqual>},
    {"HardSigmoid", hard_sigmoid},
    {"HardSwish", hard_swish},
    {"Hardmax", hardmax},
    {"IsInf", is_inf},
    {"IsNaN", unary<Unary::IsNan>},
    {"LeakyRelu", leaky_relu},
    {"Less", binary<Binary::Less>},
    {"LessOrEqual", binary<Binary::LessOrEqual>},
    {"Log", unary<Unary::Log>},
    {"LogSoftmax", softmax<true>},
    {"MatMul", matmul},
    {"Max", variadic<Binary::Max>},
    {"Mean", mean},
    {"Min", variadic<Binary::Min>},
    {"Mish", mish},
    {"Mod", mod},
    {"Mul", binary<Binary::Mul>},
    {"Neg", unary<Unary::Neg>},
    {"Not", unary<Unary::Not>},
    {"Or", binary<Binary::Or>},
    {"PRelu", prelu},
    {"Pow", power},
    {"Reciprocal", unary<Unary::Reciprocal>},
    {"ReduceL1", reduce_l1},
    {"ReduceL2", reduce_l2},
    {"ReduceLogSum", reduce_log_sum},
    {"ReduceLogSumExp", reduce_log_sum_exp},
    {"ReduceMax", reduce<Reduce::Max>},
    {"ReduceMean", reduce<Reduce::Mean>},
    {"ReduceMin", reduce<Reduce::Min>},
    {"ReduceProd", reduce<Reduce::Prod>},
    {"ReduceSum", reduce<Reduce::Sum>},
    {"ReduceSumSquare", reduce_sum_square},
    {"Relu", relu},
    {"Round", unary<Unary::Round>},
    {"Selu", selu},
    {"Shrink", shrink},
    {"Sigmoid", activation<Activation::Sigmoid>},
    {"Sign", unary<Unary::Sign>},
    {"Sin", unary<Unary::Sin>},
    {"Sinh", unary<Unary::Sinh>},
    {"Softmax", softmax<false>},
    {"Softplus", unary<Unary::Softplus>},
    {"Softsign", softsign},
    {"Sqrt", unary<Unary::Sqrt>},
    {"Sub", binary<Binary::Sub>},
    {"Sum", variadic<Binary::Add>},
    {"Swish", swish},
    {"Tan", unary<Unary::Tan>},
    {"Tanh", activation<Activation::Tanh>},
    {"ThresholdedRelu", thresholded_relu},
    {"TopK", top_k},
    {"Where", where},
    {"Xor", binary<Binary::Xor>},
    {"com.microsoft.BiasGelu", biased_activation<Activation::Gelu>},
    {"com.microsoft.FastGelu", biased_activation<Activation::GeluTanh>},
    {"com.microsoft.FusedMatMul", fused_matmul},
    {"com.microsoft.Gelu", activation<Activation::Gelu>},
    {"com.microsoft.QuickGelu", quick_gelu},
};

}  // namespace
}  // namespace onnx_math

std::span<const OnnxOperator> onnx_math_operators() { return onnx_math::kRows; }

}  // namespace bitfold
