// The HTML report's drawings, as inline SVG. Each is empty when there is nothing to draw.
#pragma once

#include <string>

#include "evaluation/report.h"

namespace bitfold {

// Each layer's own and accumulated SQNR, in graph order.
std::string error_chart(const CandidateReport& candidate);
// The float values at a layer's output, over the range that its codes cover.
std::string histogram_chart(const LayerReport& layer);
// Size against error for the models that the precision search measured.
std::string search_chart(const std::vector<SearchPoint>& points);

}  // namespace bitfold
