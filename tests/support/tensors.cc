#include "tests/support/tensors.h"

#include <cmath>
#include <limits>
#include <random>

namespace bitfold::test {

Tensor random_tensor(const Shape& shape, uint32_t seed, float low, float high) {
  Tensor tensor(DType::F32, shape);
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(low, high);
  for (float& value : tensor.values<float>()) value = uniform(generator);
  return tensor;
}

double sqnr(const Tensor& expected, const Tensor& actual) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (expected.shape() != actual.shape()) return -kInfinity;
  const std::vector<float> a = expected.to_floats();
  const std::vector<float> b = actual.to_floats();
  double signal = 0;
  double noise = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double error = a[i] == b[i] ? 0 : double{a[i]} - b[i];
    signal += std::isinf(a[i]) ? 0 : double{a[i]} * a[i];
    noise += error * error;
  }
  if (std::isnan(noise)) return -kInfinity;
  return noise == 0 ? kInfinity : 10 * std::log10(signal / noise);
}

}  // namespace bitfold::test
