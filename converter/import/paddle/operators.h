// The table of Paddle operators, which serves ProgramDesc and JSON programs alike.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "converter/import/foreign_layer.h"

namespace bitfold::paddle {

// Lists are separated by spaces.
struct OperatorRow {
  std::string_view types;      // in a ProgramDesc
  std::string_view pir_types;  // in JSON
  // JSON gives operands by position. These are their ProgramDesc slots, or the attributes that they replace.
  std::string_view operands;
  std::string_view results;  // the output slots that `lower` fills, in JSON's order
  LayerLowering lower;
};

enum class Dialect : uint8_t { ProgramDesc, Pir };

// Null if there is none.
const OperatorRow* find_operator(std::string_view type, Dialect dialect);
std::vector<std::string> operator_types(Dialect dialect);

// Some operators changed their results between releases, so each layer is given its program's as this setting.
constexpr std::string_view kReleaseSetting = "@release";
// Whether that release of Paddle, or a later one, wrote the layer.
bool written_since(const ForeignLayer& layer, int64_t major, int64_t minor);

std::span<const OperatorRow> arithmetic_rows();
std::span<const OperatorRow> layer_rows();
std::span<const OperatorRow> tensor_rows();
std::span<const OperatorRow> detection_rows();
std::span<const OperatorRow> quantization_rows();

// The weights in a slot as real numbers: PaddleSlim's weight-only models keep the scales on the layer.
// `axis` counts the layer's outputs.
ValueId real_weights(const ForeignLayer& layer, std::string_view slot, int64_t axis);

// For quantized [in, out, ...] weights with a range per output: the same as [out, in, ...]. Otherwise kNoValue.
ValueId outputs_first(const Builder& b, ValueId weights);

// a * b, where b may be quantized weights whose ranges are per column.
ValueId weighted_product(Builder& b, ValueId a, ValueId weights, bool transpose_a, bool transpose_b);

}  // namespace bitfold::paddle
