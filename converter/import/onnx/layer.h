// What the function that imports one ONNX operator works with.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "converter/import/builder.h"
#include "converter/onnx_codes.h"

namespace bitfold {

namespace onnx {
class Attribute;
class Node;
}  // namespace onnx

// real = (code - zero point) * scale, per tensor, along an axis, or in blocks along an axis.
struct OnnxScaling {
  ValueId scale = kNoValue;
  ValueId zero_point = kNoValue;
  int64_t axis = 1;
  int64_t block = 0;
};

// What earlier nodes tell later ones about values.
struct OnnxFacts {
  struct Scaled {
    ValueId source = kNoValue;
    OnnxScaling scaling;
  };
  std::unordered_map<ValueId, const onnx::ElementType*> stored_types;  // of constants that we widened
  std::unordered_map<ValueId, Scaled> quantized;                       // codes: the real values behind them
  std::unordered_map<ValueId, Scaled> dequantized;                     // real weights: their constant codes
  std::unordered_map<ValueId, ValueId> rounded;                        // codes: our value with that quantization
  std::unordered_map<ValueId, ValueId> float_forms;                    // integers that we computed in float
  std::unordered_map<ValueId, std::vector<ValueId>> sequences;
  // By the weights, the axis that becomes their rows, and the groups of a transposed convolution.
  std::map<std::array<int64_t, 3>, ValueId> packed;
};

class OnnxGraphReader;

class OnnxLayer {
 public:
  using Ints = Builder::Ints;

  OnnxLayer(OnnxGraphReader& reader, const onnx::Node& node);

  Builder& build;
  OnnxFacts& facts;
  const int64_t opset;

  const std::vector<ValueId>& inputs() const { return inputs_; }
  // Fails if it is absent.
  ValueId input(size_t index = 0) const;
  ValueId optional(size_t index) const { return index < inputs_.size() ? inputs_[index] : kNoValue; }
  // An input that earlier opsets gave as a list attribute; kNoValue if there is neither.
  ValueId input_or_ints(size_t index, std::string_view attribute);

  DType dtype(ValueId id) const { return build.graph[id].dtype; }
  // A scalar constant of the same type as `like`.
  ValueId number_like(ValueId like, double number) const;
  // Negative if unknown. Where the hints on `id` do not say, `rank_like_output` tries the node's declared output.
  int64_t rank(ValueId id) const;
  int64_t rank_like_output(ValueId id) const;
  // For operators that are unsupported without it.
  size_t known_rank(ValueId id) const;

  size_t output_count() const { return outputs_.size(); }
  bool wants(size_t output) const;
  // The function returns its first output, and sets any others here.
  void set_output(size_t index, ValueId id);
  ValueId set_outputs(const std::vector<ValueId>& ids);

  // Attributes. One that is never asked for is reported as unsupported.
  bool has(std::string_view name) { return find(name) != nullptr; }
  void ignore(std::initializer_list<std::string_view> names);
  int64_t integer(std::string_view name);
  int64_t integer(std::string_view name, int64_t otherwise);
  bool flag(std::string_view name, bool otherwise = false) { return integer(name, otherwise ? 1 : 0) != 0; }
  float real(std::string_view name, float otherwise);
  std::string text(std::string_view name, std::string_view otherwise = {});
  Ints ints(std::string_view name);
  std::vector<float> reals(std::string_view name);
  std::vector<std::string> texts(std::string_view name);
  ValueId tensor(std::string_view name);
  Block block(std::string_view name);
  // These two report any other value as unsupported.
  void only(std::string_view name, int64_t value);
  void only(std::string_view name, std::string_view value);
  // The enumerator whose position in `names` the attribute's text has.
  template <class Enum>
  Enum choice(std::string_view name, std::span<const std::string_view> names, Enum otherwise = {}) {
    return static_cast<Enum>(position(name, names, static_cast<size_t>(otherwise)));
  }

  // Reports what was never asked for or never set, and gives the outputs.
  const std::vector<ValueId>& finish(ValueId first_output);

 private:
  const onnx::Attribute* find(std::string_view name);
  const onnx::Attribute* find(std::string_view name, onnx::AttributeKind kind);
  size_t position(std::string_view name, std::span<const std::string_view> names, size_t otherwise);

  OnnxGraphReader& reader_;
  const onnx::Node& node_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> outputs_;
  std::vector<bool> asked_;
};

struct OnnxOperator {
  std::string_view type;  // outside the default domain, "domain.Type"
  ValueId (*import)(OnnxLayer& layer);
};

// The table, in parts.
std::span<const OnnxOperator> onnx_math_operators();
std::span<const OnnxOperator> onnx_tensor_operators();
std::span<const OnnxOperator> onnx_network_operators();
std::span<const OnnxOperator> onnx_sequence_operators();
std::span<const OnnxOperator> onnx_quantized_operators();

// Shared between the parts. These keep quantized weights packed.
ValueId onnx_convolve(OnnxLayer& layer, op::ConvT conv, ValueId x, ValueId weights, ValueId bias);
ValueId onnx_multiply(OnnxLayer& layer, ValueId a, ValueId b, bool transpose_a = false, bool transpose_b = false);
// The packed form of dequantized weights, with `row_axis` first; kNoValue if they have none.
ValueId onnx_packed_weights(OnnxLayer& layer, ValueId weights, int64_t row_axis, int64_t transposed_groups = 0);
op::ConvT onnx_conv_attributes(OnnxLayer& layer);
ValueId onnx_einsum(OnnxLayer& layer);

}  // namespace bitfold
