// Packed weights as plain tensors, for formats that store them so.
#pragma once

#include "encoder/idst.h"
#include "graph/graph.h"

namespace bitfold {

// One int8 for each weight.
inline Tensor unpacked_codes(const PackedWeights& weights) {
  Tensor codes(DType::I8, weights.shape);
  unpack_codes(weights, 0, codes.values<int8_t>());
  return codes;
}

// A constant as it is, or lazily the floats that a packed one stands for.
inline Constant unpacked_weights(const Value& value) {
  if (value.constant) return *value.constant;
  return {DType::F32, value.packed->shape, [packed = value.packed] { return unpack(*packed); }};
}

}  // namespace bitfold
