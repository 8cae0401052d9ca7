#pragma once

#include <cstdint>
#include <vector>

#include "graph/tensor.h"

namespace bitfold::test {

// Uniform in [low, high), and the same for the same seed.
Tensor random_tensor(const Shape& shape, uint32_t seed, float low = -1, float high = 1);

// Signal to noise in dB: infinite for equal tensors, and minus infinity if the shapes differ or either holds NaN.
double sqnr(const Tensor& expected, const Tensor& actual);

}  // namespace bitfold::test
