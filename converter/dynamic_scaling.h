#pragma once

#include <utility>

#include "converter/import/builder.h"

namespace bitfold {

// The scale and zero point, both float scalars, that ONNX's DynamicQuantizeLinear gives x.
inline std::pair<ValueId, ValueId> dynamic_uint8_scaling(Builder& build, ValueId x) {
  const ValueId zero = build.scalar(0);
  const ValueId low = build.binary(op::BinaryKind::Min, build.reduce(op::ReduceKind::Min, x, {}, false), zero);
  const ValueId high = build.binary(op::BinaryKind::Max, build.reduce(op::ReduceKind::Max, x, {}, false), zero);
  const ValueId step = build.divide(build.minus(high, low), build.scalar(255));
  const ValueId scale = build.where(build.binary(op::BinaryKind::Equal, step, zero), build.scalar(1), step);
  return {scale, build.unary(op::UnaryKind::Round, build.divide(build.minus(zero, low), scale))};
}

}  // namespace bitfold
