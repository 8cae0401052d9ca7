// Samples do not enter a conditional's blocks, so their layers are quantized from the weights alone.
#pragma once

#include "quantizer/quantizer.h"

namespace bitfold::quantizer {

// `node` is on its way from `source`, the float graph, to `quantized`, which shares its value ids.
void quantize_blocks(const Graph& source, Node& node, Graph& quantized, const Settings& settings, Mode mode,
                     const Target& target);

}  // namespace bitfold::quantizer
