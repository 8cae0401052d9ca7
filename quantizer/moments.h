// What a layer's inputs look like: second moments of its patches, and of how the quantized model's differ from the
// float model's.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"
#include "quantizer/matrix.h"

namespace bitfold::quantizer {

// One value of one model, for every sample, as Activations::channel_rows gives it.
struct Observed {
  std::vector<Tensor> tensors;
  std::optional<Quantization> quantization;
};

struct LayerData {
  Observed reference;  // the float model's input to the layer
  Observed actual;     // the quantized model's
  // The same for the residual, where the layer can make up for its error. Otherwise empty.
  Observed reference_residual;
  Observed actual_residual;
};

// Of one group. With x the actual patch, and d the float model's sum less that of the same weights on x:
struct Moments {
  int64_t count = 0;  // patches seen
  // Patches are in [kernel tap, channel] order.
  Matrix covariance;  // cov(x, x), on and below the diagonal; empty if there were too few patches
  Matrix cross;       // cov(x, d); empty if not asked for
  std::vector<float> input_mean;
  std::vector<float> error_mean;
  std::vector<float> error_variance;  // zero without `cross`
};

struct MomentOptions {
  int64_t rows = 0;
  int64_t least_rows = 0;  // with fewer, only the means are taken
  bool with_cross = false;
};

// Looks at about `options.rows` patches, spread over the samples. Empty if there are none, if they are not finite, or
// if the two models' shapes differ, as when rounding changes how many boxes a detector keeps.
std::vector<Moments> measure_moments(const op::ConvT& conv, const Tensor& weights, const LayerData& data,
                                     const MomentOptions& options);

// Mixes in the moments of inputs that are alike but for their size, and of which there are more.
void borrow_moments(Moments& moments, const Moments& alike, float share);

}  // namespace bitfold::quantizer
