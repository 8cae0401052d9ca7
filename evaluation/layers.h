// What each layer of a model is, and what it does to accuracy.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "evaluation/report.h"
#include "evaluation/samples.h"
#include "runtime_min/session.h"

namespace bitfold {

// The name, precision and size of a node. Shared weights count for each node that reads them.
LayerReport describe_layer(const Graph& graph, const Node& node);

// The nodes that have weights, or a note. Shared weights count their bytes once.
std::vector<LayerReport> describe_layers(const Graph& graph);

// As "52 layers static, 8 bits; 1 layer float".
std::string summarize_precision(const std::vector<LayerReport>& layers);

// Measures the candidate's layers against the reference's on a few of the samples, holding about `memory_limit` bytes,
// and fills in the report's `layers` and `worst_layers`. Layers pair up by their tensors' names and their origins.
void analyze_layers(const Session& reference, const Session& candidate, const SampleSource& samples,
                    uint64_t memory_limit, CandidateReport& report);

}  // namespace bitfold
