// Operators of models that are quantized already. Each keeps its exact meaning, so that `compare` judges the file.
//
// Codes are computed by plain arithmetic nodes. Where all that reads them is a matching DequantizeLinear, that becomes
// an Identity with a quantized output instead, and pruning removes the arithmetic.
#include <algorithm>
#include <cmath>

#include "converter/dynamic_scaling.h"
#include "converter/import/onnx/file.h"
#include "converter/import/onnx/layer.h"
#include "converter/import/onnx/quantized_weights.h"

namespace bitfold {
namespace onnx_quantized {
namespace {

using Binary = op::BinaryKind;
using Ints = Builder::Ints;

bool is_fixed_scaling(const Builder& build, const OnnxScaling& scaling) {
  return build.graph[scaling.scale].constant &&
         (scaling.zero_point == kNoValue || build.graph[scaling.zero_point].constant);
}

// Scales or zero points as floats that broadcast against x.
ValueId spread(OnnxLayer& layer, ValueId parameter, ValueId x, const OnnxScaling& scaling) {
  Builder& build = layer.build;
  const std::optional<Shape> shape = build.graph[parameter].shape;
  parameter = build.cast(parameter, DType::F32);
  if (scaling.block > 0) {
    const ValueId positions = build.count_to(build.extent(x, scaling.axis));
    return build.gather(parameter, build.divide(positions, build.integer(scaling.block)), scaling.axis);
  }
  // With one scale the axis means nothing, and its default may lie outside x.
  const bool lacks_axis = layer.rank(x) >= 0 && scaling.axis >= layer.rank(x);
  if (shape == Shape{} || shape == Shape{1} || lacks_axis) return build.reshape_to(parameter, {});
  if (scaling.axis == -1) return parameter;
  Ints along_axis(layer.known_rank(x), 1);
  along_axis[resolve_axis(scaling.axis, along_axis.size())] = -1;
  return build.reshape_to(parameter, along_axis);
}

ValueId quantize(OnnxLayer& layer, ValueId x, const OnnxScaling& scaling, const onnx::ElementType& type) {
  Builder& build = layer.build;
  if (type.bits > 16 || (type.dtype != DType::U8 && type.dtype != DType::I8 && type.dtype != DType::I32)) {
    unsupported("codes of type {}", type.name);
  }
  ValueId codes = kNoValue;
  if (build.graph[x].constant && is_fixed_scaling(build, scaling)) {
    codes = onnx_quantized_weights(layer, x, scaling, type);
  } else {
    const ValueId real = layer.dtype(x) == DType::F32 ? x : build.cast(x, DType::F32);
    codes = build.unary(op::UnaryKind::Round, build.divide(real, spread(layer, scaling.scale, x, scaling)));
    if (scaling.zero_point != kNoValue) codes = build.plus(codes, spread(layer, scaling.zero_point, x, scaling));
    const Range range = onnx_code_range(type);
    codes = build.cast(build.activate(op::ActivationKind::Clip, codes, range.min, range.max), type.dtype);
    layer.facts.quantized[codes] = {real, scaling};
  }
  if (!type.is_native()) layer.facts.stored_types[codes] = &type;
  return codes;
}

// Nothing if our graphs have no such quantization.
std::optional<Quantization> as_quantization(OnnxLayer& layer, ValueId codes, const OnnxScaling& scaling) {
  const onnx::ElementType& type = onnx_stored_type(layer, codes);
  if (type.bits != 8 || scaling.block != 0 || !is_fixed_scaling(layer.build, scaling)) return std::nullopt;
  Quantization quantization{.scales = layer.build.constant_of(scaling.scale).to_floats()};
  const Tensor zero_points = layer.build.constant_of(scaling.zero_point);
  for (const int64_t zero_point : zero_points ? zero_points.to_ints() : Ints(quantization.scales.size())) {
    quantization.zero_points.push_back(static_cast<uint8_t>(zero_point + (type.is_signed ? 128 : 0)));
  }
  if (quantization.per_channel()) quantization.axis = scaling.axis;
  const bool usable = !quantization.scales.empty() && quantization.zero_points.size() == quantization.scales.size() &&
                      std::ranges::all_of(quantization.scales, [](float s) { return std::isnormal(s) && s > 0; });
  return usable ? std::optional(quantization) : std::nullopt;
}

// The value that a pair of QuantizeLinear and DequantizeLinear rounds; kNoValue if they are no such pair.
ValueId rounded_value(OnnxLayer& layer, ValueId codes, const OnnxScaling& scaling) {
  const auto made = layer.facts.quantized.find(codes);
  if (made == layer.facts.quantized.end()) return kNoValue;
  const std::optional<Quantization> quantization = as_quantization(layer, codes, scaling);
  if (!quantization || quantization != as_quantization(layer, codes, made->second.scaling)) return kNoValue;
  const auto [entry, added] = layer.facts.rounded.try_emplace(codes);
  if (added) {
    entry->second = layer.build.add(op::IdentityT{}, {made->second.source});
    layer.build.graph[entry->second].quantization = quantization;
  }
  return entry->second;
}

// With no scale, this only takes away the zero point.
ValueId dequantize(OnnxLayer& layer, ValueId codes, OnnxScaling scaling) {
  Builder& build = layer.build;
  const bool scaled = scaling.scale != kNoValue;
  if (!scaled) scaling.scale = build.scalar(1);
  if (build.graph[codes].constant && is_fixed_scaling(build, scaling)) {
    return onnx_dequantized_weights(layer, codes, scaling);
  }
  if (const ValueId rounded = rounded_value(layer, codes, scaling); rounded != kNoValue) return rounded;
  ValueId real = build.cast(codes, DType::F32);
  if (scaling.zero_point != kNoValue) real = build.minus(real, spread(layer, scaling.zero_point, codes, scaling));
  return scaled ? build.times(real, spread(layer, scaling.scale, codes, scaling)) : real;
}

OnnxScaling own_scaling(OnnxLayer& layer) {
  return {layer.input(1), layer.optional(2), layer.integer("axis", 1), layer.integer("block_size", 0)};
}

const onnx::ElementType& code_type(OnnxLayer& layer, ValueId zero_point) {
  const auto named = static_cast<int32_t>(layer.integer("output_dtype", 0));
  if (zero_point != kNoValue) return onnx_stored_type(layer, zero_point);
  constexpr int32_t kUint8 = 2;
  return onnx_element_type(named != 0 ? named : kUint8);
}

ValueId quantize_linear(OnnxLayer& layer) {
  layer.ignore({"saturate", "precision"});  // for 8-bit floats, and for dividing in less than float32
  return quantize(layer, layer.input(), own_scaling(layer), code_type(layer, layer.optional(2)));
}

ValueId dequantize_linear(OnnxLayer& layer) {
  layer.ignore({"output_dtype"});  // every float type is float32 here
  return dequantize(layer, layer.input(), own_scaling(layer));
}

ValueId dynamic_quantize_linear(OnnxLayer& layer) {
  Builder& build = layer.build;
  const auto [scale, real_zero_point] = dynamic_uint8_scaling(build, layer.input());
  const ValueId zero_point = build.cast(real_zero_point, DType::U8);
  build.graph[scale].shape = build.graph[zero_point].shape = Shape{};
  layer.set_outputs({kNoValue, scale, zero_point});
  return quantize(layer, layer.input(), {scale, zero_point}, onnx_stored_type(layer, zero_point));
}

// Sums in float are exact up to 2^24, and beyond that as near as the float that every model casts them to.
ValueId as_integers(OnnxLayer& layer, ValueId sums) {
  const ValueId integers = layer.build.cast(sums, DType::I32);
  layer.facts.float_forms[integers] = sums;
  return integers;
}

ValueId matmul_integer(OnnxLayer& layer) {
  const ValueId a = dequantize(layer, layer.input(0), {kNoValue, layer.optional(2), -2});
  return as_integers(layer,
                     onnx_multiply(layer, a, dequantize(layer, layer.input(1), {kNoValue, layer.optional(3), -1})));
}

ValueId conv_integer(OnnxLayer& layer) {
  const ValueId x = dequantize(layer, layer.input(0), {kNoValue, layer.optional(2)});
  const ValueId weights = dequantize(layer, layer.input(1), {kNoValue, layer.optional(3), 0});
  return as_integers(layer, onnx_convolve(layer, onnx_conv_attributes(layer), x, weights, kNoValue));
}

// The operand whose codes, scale and zero point are the three inputs from `first`.
ValueId real_operand(OnnxLayer& layer, size_t first, int64_t axis) {
  return dequantize(layer, layer.input(first), {layer.input(first + 1), layer.optional(first + 2), axis});
}

// `y` as codes, by the scale and zero point that are the two inputs from `first`.
ValueId coded_result(OnnxLayer& layer, ValueId y, size_t first) {
  const ValueId zero_point = layer.optional(first + 1);
  return quantize(layer, y, {layer.input(first), zero_point},
                  onnx_stored_type(layer, zero_point != kNoValue ? zero_point : layer.input()));
}

ValueId qlinear_matmul(OnnxLayer& layer) {
  const ValueId a = real_operand(layer, 0, -2);
  return coded_result(layer, onnx_multiply(layer, a, real_operand(layer, 3, -1)), 6);
}

ValueId qlinear_conv(OnnxLayer& layer) {
  Builder& build = layer.build;
  const ValueId x = real_operand(layer, 0, 1);
  const ValueId weights = real_operand(layer, 3, 0);
  ValueId bias = layer.optional(8);
  if (bias != kNoValue) {
    const ValueId scale = build.times(layer.input(1), layer.input(4));
    bias = build.times(build.cast(bias, DType::F32), scale);
  }
  return coded_result(layer, onnx_convolve(layer, onnx_conv_attributes(layer), x, weights, bias), 6);
}

template <Binary kKind>
ValueId qlinear_binary(OnnxLayer& layer) {
  const ValueId a = real_operand(layer, 0, 1);
  return coded_result(layer, layer.build.binary(kKind, a, real_operand(layer, 3, 1)), 6);
}

ValueId qlinear_global_average_pool(OnnxLayer& layer) {
  layer.only("channels_last", 0);
  const op::PoolT pool{.kind = op::PoolKind::Average, .extent = op::PoolExtent::Global};
  return coded_result(layer, layer.build.add(pool, {real_operand(layer, 0, 1)}), 3);
}

// A [rows, columns] constant of unsigned n-bit codes, from bytes in which each row is padded to `stride` codes.
ValueId padded_codes(OnnxLayer& layer, size_t input, int bits, int64_t rows, int64_t columns, int64_t stride) {
  const std::optional<Constant> bytes = layer.build.graph[layer.input(input)].constant;
  if (!bytes || bytes->dtype() != DType::U8) unsupported("weights or zero points that are not constant bytes");
  const int64_t needed = element_count(Shape{rows, stride}) * bits / 8;
  require(bytes->size() == needed, "input {} has {} bytes, but its attributes need {}", input, bytes->size(), needed);
  const ValueId id = layer.build.constant(bytes->then(DType::U8, {rows, columns}, [=](const Tensor& stored) {
    const Tensor padded = unpack_narrow_integers(stored, {rows, stride}, bits, false);
    Tensor codes(DType::U8, {rows, columns});
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(padded.data<uint8_t>() + row * stride, columns, codes.data<uint8_t>() + row * columns);
    }
    return codes;
  }));
  layer.facts.stored_types[id] = &*std::ranges::find_if(
      onnx::kElementTypes, [&](const onnx::ElementType& type) { return type.bits == bits && type.dtype == DType::U8; });
  return id;
}

ValueId matmul_n_bits(OnnxLayer& layer) {
  Builder& build = layer.build;
  layer.ignore({"accuracy_level"});  // it allows a runtime to round the input, and does not ask for that
  const int64_t rows = layer.integer("N");
  const int64_t columns = layer.integer("K");
  const int64_t block = layer.integer("block_size");
  const int64_t width = layer.integer("bits", 4);
  if (width != 2 && width != 4 && width != 8) unsupported("bits = {}", width);
  if (layer.optional(4) != kNoValue) unsupported("group indices");
  require(element_count(Shape{rows, columns}) > 0 && block > 0 && block % 4 == 0 && block <= INT32_MAX,
          "N, K and block_size are {}, {} and {}, which describe no weights", rows, columns, block);
  const auto bits = static_cast<int>(width);
  const int64_t blocks = ceil_div(columns, block);

  OnnxScaling scaling{layer.input(2), layer.optional(3), 1, block};
  if (scaling.zero_point == kNoValue) {
    scaling.zero_point = build.scalar(static_cast<float>(1 << (bits - 1)));
  } else if (layer.dtype(scaling.zero_point) == DType::U8) {
    scaling.zero_point = padded_codes(layer, 3, bits, rows, blocks, round_up(blocks, 8 / bits));
  }
  if (!is_fixed_scaling(build, scaling)) unsupported("scales that are not constant");
  const ValueId weights =
      onnx_dequantized_weights(layer, padded_codes(layer, 1, bits, rows, columns, blocks * block), scaling);
  const ValueId y = onnx_multiply(layer, layer.input(), weights, false, true);
  return layer.optional(5) != kNoValue ? build.plus(y, layer.input(5)) : y;
}

constexpr OnnxOperator kRows[] = {
    {"ConvInteger", conv_integer},
    {"DequantizeLinear", dequantize_linear},
    {"DynamicQuantizeLinear", dynamic_quantize_linear},
    {"MatMulInteger", matmul_integer},
    {"QLinearConv", qlinear_conv},
    {"QLinearMatMul", qlinear_matmul},
    {"QuantizeLinear", quantize_linear},
    {"com.microsoft.DequantizeLinear", dequantize_linear},
    {"com.microsoft.MatMulNBits", matmul_n_bits},
    {"com.microsoft.QLinearAdd", qlinear_binary<Binary::Add>},
    {"com.microsoft.QLinearGlobalAveragePool", qlinear_global_average_pool},
    {"com.microsoft.QLinearMul", qlinear_binary<Binary::Mul>},
    {"com.microsoft.QuantizeLinear", quantize_linear},
};

}  // namespace
}  // namespace onnx_quantized

std::span<const OnnxOperator> onnx_quantized_operators() { return onnx_quantized::kRows; }

}  // namespace bitfold
