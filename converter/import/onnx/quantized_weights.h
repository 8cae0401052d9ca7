// Constant weights that a file holds as integer codes.
#pragma once

#include "converter/import/onnx/layer.h"

namespace bitfold {

// The real values of constant codes, as a lazy constant that `onnx_packed_weights` can pack. The scaling is constant.
ValueId onnx_dequantized_weights(OnnxLayer& layer, ValueId codes, const OnnxScaling& scaling);

// The codes of constant real values, as a lazy constant of the given type.
ValueId onnx_quantized_weights(OnnxLayer& layer, ValueId real, const OnnxScaling& scaling,
                               const onnx::ElementType& type);

// The element type that a value has in the file.
const onnx::ElementType& onnx_stored_type(const OnnxLayer& layer, ValueId id);

// The lowest and highest values of an integer type.
Range onnx_code_range(const onnx::ElementType& type);

}  // namespace bitfold
