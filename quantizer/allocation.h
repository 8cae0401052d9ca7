// Chooses each layer's width, so that a given number of bytes loses the least accuracy.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quantizer/quantizer.h"

namespace bitfold {

struct WidthCost {
  int bits = 32;  // 32 is float
  uint64_t bytes = 0;
  double error = 0;  // what it adds to the model's: KL for class scores, and otherwise noise over signal
};

// Of layers that must get one width, because they share their weights or their name.
struct LayerCosts {
  std::vector<std::string> names;
  std::vector<WidthCost> widths;  // narrowest first
};

// Quantizes each layer alone, and measures the model's outputs on other samples. Layers whose width a rule has fixed
// are left out.
std::vector<LayerCosts> measure_layer_costs(const Graph& graph, const SampleSource& calibration,
                                            const Settings& settings, const Target& target,
                                            const QuantizeProgress& progress = {});

struct Allocation {
  std::vector<LayerRule> rules;  // one for each layer
  uint64_t bytes = 0;
  double error = 0;
};

// The least total error within `bytes`, or the smallest allocation if there is none within it.
Allocation allocate_bits(const std::vector<LayerCosts>& costs, uint64_t bytes);

}  // namespace bitfold
