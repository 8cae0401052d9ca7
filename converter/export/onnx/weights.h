// Packed weights in the forms that ONNX has for them.
#pragma once

#include "converter/export/onnx/translator.h"

namespace bitfold {

// Swapped has the first two axes exchanged, as MatMul and an ungrouped ConvTranspose want them.
enum class WeightOrder : uint8_t { Ours, Swapped };

// Whether there is one scale per row and no offsets, which is all that integer kernels take.
bool is_plain_grid(const WeightGrid& grid);

// The codes, as int8.
std::string onnx_weight_codes(OnnxTranslator& to, ValueId weights, WeightOrder order);

// The real values, by DequantizeLinear. `for_integer_kernel` keeps narrow codes in int8.
std::string onnx_real_weights(OnnxTranslator& to, ValueId weights, WeightOrder order = WeightOrder::Ours,
                              bool for_integer_kernel = false);

// The real values of some rows of a matrix, or of all, by plain arithmetic on int8 codes.
std::string onnx_table_rows(OnnxTranslator& to, ValueId table, const std::string& indices = {});

// Whether MatMulNBits can hold the grid.
bool fits_matmul_n_bits(const WeightGrid& grid);
// x times the weights. `round_input` lets the runtime quantize x to int8 on the fly.
std::string onnx_matmul_n_bits(OnnxTranslator& to, const std::string& x, ValueId weights, bool round_input);

}  // namespace bitfold
