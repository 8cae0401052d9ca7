// `--bits auto`: the smallest model that meets the accuracy gates or, with none, the most accurate within a size.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "evaluation/gates.h"
#include "quantizer/quantizer.h"

namespace bitfold {

struct SearchProblem {
  const Graph& graph;  // optimized for the target
  const SampleSource* calibration;
  const Settings& settings;
  const Target& target;
  const Gates& gates;
  std::function<uint64_t(const Graph&)> file_size;
  std::function<Comparison(const Graph&)> compare;
  std::function<void(std::string_view stage, size_t done, size_t total)> progress;
};

struct SearchResult {
  Quantized model;    // if no model meets the gates, the one that comes closest
  Settings settings;  // gives that model again, with a rule for each layer
  std::vector<SearchPoint> points;
};

SearchResult search_precision(const SearchProblem& problem);

}  // namespace bitfold
