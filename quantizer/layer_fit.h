// Quantizes one layer's weights: from the weights alone, or to give the float model's output on measured inputs.
#pragma once

#include <memory>
#include <vector>

#include "graph/quantization.h"
#include "quantizer/grid.h"
#include "quantizer/moments.h"

namespace bitfold::quantizer {

// How hard to look. The defaults give plain round-to-nearest.
struct Search {
  int clipping_tries = 0;
  int grids = 1;  // spans to round on, of which each channel keeps the best
  int sweeps = 0;
};

struct LayerProblem {
  Tensor weights;
  int64_t groups = 1;
  WeightFormat format;
  Search search;
  std::vector<Moments> moments;  // one per group, or none
  // Per input channel of the whole layer, or empty: the codes then stand for weight * input scale.
  std::vector<float> input_scales;
  // Per output channel, or empty.
  std::vector<float> least_scales;
  std::vector<Range> trained_ranges;
};

struct FittedLayer {
  std::shared_ptr<const PackedWeights> weights;
  std::vector<float> bias_change;  // empty without moments
};

FittedLayer fit_layer(LayerProblem problem);

}  // namespace bitfold::quantizer
