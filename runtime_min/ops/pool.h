#pragma once

#include "runtime_min/call.h"

namespace bitfold {

// Pools each channel of input 0 into one element of output 0, which has the given shape.
void pool_globally(Call& call, op::PoolKind kind, const Shape& shape);

}  // namespace bitfold
