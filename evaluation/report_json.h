#pragma once

#include "evaluation/json_writer.h"
#include "evaluation/report.h"

namespace bitfold {

// As in a report's "layers".
JsonValue layer_to_json(const LayerReport& layer);

}  // namespace bitfold
