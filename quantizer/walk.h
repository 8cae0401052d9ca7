// Takes the samples through a float graph in order, quantizing each node as they reach it.
#pragma once

#include "quantizer/quantizer.h"

namespace bitfold::quantizer {

enum class Coupling : uint8_t {
  Sequential,   // each layer makes up for the errors of those before it
  Independent,  // each is fitted to the float model's inputs, so that it can be tried alone
};

// Values keep their ids. Only `layers` is left empty.
Quantized walk(const Graph& graph, const SampleSource* calibration, const Settings& settings, const Target& target,
               Coupling coupling, const QuantizeProgress& progress);

}  // namespace bitfold::quantizer
