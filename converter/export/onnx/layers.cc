// Layers with weights: float, weight-only, dynamically quantized, or between QuantizeLinear and DequantizeLinear.
#include "converter/export/onnx/layers.h"

#include <cmath>

#include "converter/export/lowering.h"
#include "converter/export/onnx/weights.h"
#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "encoder/idst.h"

namespace bitfold {
namespace {

// Runtimes have a kernel of its own for this, which sums in 32 bits.
bool has_one_filter_per_channel(const op::ConvT& conv, const WeightGrid& grid) {
  return conv.groups > 1 && grid.channels() == 1 && grid.rows() == conv.groups;
}

class OnnxLayerTranslator {
 public:
  OnnxLayerTranslator(OnnxTranslator& to, const Node& node)
      : to_(to),
        writer_(to.writer),
        node_(node),
        conv_(*node.as<op::ConvT>()),
        x_(node.input(kConvData)),
        weights_(node.input(kConvWeights)),
        bias_(node.input(kConvBias)),
        packed_(to.graph[weights_].packed.get()) {}

  std::string translate() { return activated(product()); }

 private:
  std::string product() {
    if (conv_.arithmetic == op::Arithmetic::Float || packed_ == nullptr) return float_product();
    if (conv_.arithmetic == op::Arithmetic::Static) return static_product();
    if (!to_.dialect.onnxruntime || !uses_dynamic_quantize_linear(to_.graph, node_)) return float_product();
    check_code_limit();
    return dynamic_product();
  }

  // Without VNNI, x86 sums pairs of products in 16 bits.
  void check_code_limit() const {
    const int limit = to_.target.dense_code_limit;
    if (limit >= INT8_MAX || packed_->bits < 8 || has_one_filter_per_channel(conv_, *packed_)) return;
    if (conv_.form == op::ConvForm::Transposed && to_.dialect.onnxruntime) return;  // it runs in float
    const Tensor codes = unpacked_codes(*packed_);
    require(std::ranges::all_of(codes.values<int8_t>(), [&](int code) { return std::abs(code) <= limit; }),
            "its weights have codes beyond ±{}, which would saturate on x86 without VNNI; quantize the float model "
            "straight to this output, or use --target onnxruntime-vnni",
            limit);
  }

  std::string float_product() {
    const std::string x = to_.read_for_float(x_);
    if (packed_ == nullptr || conv_.form != op::ConvForm::Dense || !to_.dialect.onnxruntime) return multiply(x, false);
    // On x86, 8-bit MatMulNBits with float arithmetic expands all its weights on every run.
    const bool rounds_input = conv_.arithmetic == op::Arithmetic::Hybrid;
    if (fits_matmul_n_bits(*packed_) && !to_.is_table(weights_) && (rounds_input || packed_->bits <= 4)) {
      return plus_bias(onnx_matmul_n_bits(to_, x, weights_, rounds_input));
    }
    if (packed_->bits <= 4 && packed_->blocks() > 1 && !to_.is_table(weights_)) return multiply(x, false);
    // ONNX Runtime folds this at load. After DequantizeLinear it would choose a kernel that rounds x.
    return plus_bias(writer_.add("MatMul", {x, writer_.add("Transpose", {onnx_table_rows(to_, weights_)})}));
  }

  std::string static_product() {
    const std::optional<Quantization>& input = to_.graph[x_].quantization;
    require(input && !input->per_channel(),
            "it was quantized for another target; quantize the float model straight to this output");
    if (!is_plain_grid(*packed_)) return multiply(to_.read_for_float(x_), false);
    check_code_limit();
    return multiply(to_.read(x_), true);
  }

  std::string dynamic_product() {
    const OnnxWriter::Names input = writer_.add("DynamicQuantizeLinear", {to_.read(x_)}, {}, 3);
    const std::string codes = onnx_weight_codes(to_, weights_, WeightOrder::Swapped);
    const std::string sums = writer_.add("MatMulInteger", {input[0], codes, input[2]});
    const std::string scales = writer_.constant(Tensor::of(packed_->scales), "scales");
    const std::string floats = writer_.cast(sums, DType::F32);
    return plus_bias(writer_.add("Mul", {floats, writer_.add("Mul", {input[1], scales})}));
  }

  std::string plus_bias(const std::string& y) {
    return bias_ == kNoValue ? y : writer_.add("Add", {y, to_.read(bias_)});
  }

  OnnxWriter::Attributes conv_attributes() const {
    OnnxWriter::Attributes attributes = onnx_window_attributes(conv_);
    attributes.push_back({"group", conv_.groups});
    const std::optional<Shape>& shape = to_.graph[weights_].shape;
    if (shape && shape->size() > 2 && is_fixed(*shape)) {
      attributes.push_back({"kernel_shape", OnnxWriter::Ints(shape->begin() + 2, shape->end())});
    }
    if (conv_.form == op::ConvForm::Transposed) attributes.push_back({"output_padding", conv_.output_padding});
    return attributes;
  }

  std::string multiply(const std::string& x, bool in_integers) {
    if (conv_.form == op::ConvForm::Transposed) {
      return writer_.add("ConvTranspose", {x, transposed_weights(in_integers), to_.read(bias_)}, conv_attributes());
    }
    if (conv_.form == op::ConvForm::Dense && to_.rank(x_) != 2) {
      return plus_bias(writer_.add("MatMul", {x, swapped_weights(1, in_integers)}));
    }
    const std::string weights =
        packed_ != nullptr ? onnx_real_weights(to_, weights_, WeightOrder::Ours, in_integers) : to_.read(weights_);
    const std::string bias = in_integers && to_.target.integer_bias ? integer_bias() : to_.read(bias_);
    if (conv_.form == op::ConvForm::Dense) return writer_.add("Gemm", {x, weights, bias}, {{"transB", int64_t{1}}});
    return writer_.add("Conv", {x, weights, bias}, conv_attributes());
  }

  // Fused kernels take the bias's scale to be this product, whatever the file says.
  std::string integer_bias() {
    if (bias_ == kNoValue || !to_.graph[bias_].constant) return to_.read(bias_);
    const std::vector<float> bias = to_.graph[bias_].constant->load().to_floats();
    require(bias.size() == packed_->scales.size(), "its bias has {} entries for {} channels", bias.size(),
            packed_->rows());
    std::vector<float> scales;
    std::vector<int32_t> codes;
    for (size_t row = 0; row < bias.size(); ++row) {
      scales.push_back(to_.graph[x_].quantization->scale() * packed_->scales[row]);
      const double code = bias[row] == 0 ? 0 : std::nearbyint(double{bias[row]} / scales.back());
      require(std::abs(code) <= INT32_MAX,
              "its bias does not fit in 32 bits at these scales; quantize the float model "
              "straight to this output");
      codes.push_back(static_cast<int32_t>(code));
    }
    return writer_.add(
        "DequantizeLinear",
        {writer_.constant(Tensor::of(codes), "bias"), writer_.constant(Tensor::of(scales), "bias_scales")},
        {{"axis", int64_t{0}}});
  }

  std::string swapped_weights(int64_t groups, bool in_integers) {
    if (packed_ != nullptr) return onnx_real_weights(to_, weights_, WeightOrder::Swapped, in_integers);
    const std::optional<Constant>& stored = to_.graph[weights_].constant;
    if (!stored || to_.is_table(weights_)) return writer_.add("Transpose", {to_.read(weights_)});
    return to_.derived(weights_, fmt::format("swapped_{}", groups),
                       [&] { return swap_conv_channels(*stored, groups); });
  }

  std::string transposed_weights(bool in_integers) {
    if (to_.graph[weights_].constant || (packed_ != nullptr && conv_.groups == 1)) {
      return swapped_weights(conv_.groups, in_integers);
    }
    // With groups, no axis of ONNX's layout lists the output channels, so the scales cannot follow the codes there.
    const std::optional<Shape>& shape = to_.graph[weights_].shape;
    if (!shape || !is_fixed(*shape)) unsupported("weights of unknown shape");
    const Shape swapped = swapped_conv_shape(*shape, conv_.groups);
    const std::string grouped =
        writer_.add("Reshape", {to_.read(weights_), writer_.ints({conv_.groups, swapped[1], (*shape)[1], -1})});
    const std::string turned = writer_.add("Transpose", {grouped}, {{"perm", OnnxWriter::Ints{0, 2, 1, 3}}});
    return writer_.add("Reshape", {turned, writer_.ints(swapped)});
  }

  // Only a Relu or Clip before a rounded output is left in a Conv by now. ONNX Runtime needs the rounding to come
  // first, and since both steps keep order, rounding before and after gives what rounding after does.
  std::string activated(const std::string& y) {
    if (conv_.activation == op::ActivationKind::None) return y;
    const Quantization& output = *to_.graph[node_.outputs[0]].quantization;
    if (saturation_clips(conv_.activation, conv_.alpha, conv_.beta, output)) return y;
    return translate_onnx_activation(to_, {.kind = conv_.activation, .alpha = conv_.alpha, .beta = conv_.beta},
                                     to_.round(y, output), kNoValue);
  }

  OnnxTranslator& to_;
  OnnxWriter& writer_;
  const Node& node_;
  const op::ConvT& conv_;
  ValueId x_;
  ValueId weights_;
  ValueId bias_;
  const PackedWeights* packed_;
};

}  // namespace

bool uses_dynamic_quantize_linear(const Graph& graph, const Node& node) {
  const auto* conv = node.as<op::ConvT>();
  if (conv == nullptr || conv->arithmetic != op::Arithmetic::Hybrid) return false;
  const PackedWeights* packed = graph[node.input(kConvWeights)].packed.get();
  return packed != nullptr && packed->bits > 4 && is_plain_grid(*packed) && conv->form == op::ConvForm::Dense;
}

std::string translate_onnx_conv(OnnxTranslator& to, const Node& node) {
  return OnnxLayerTranslator(to, node).translate();
}

}  // namespace bitfold
