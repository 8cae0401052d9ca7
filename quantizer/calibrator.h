// Gives activations their scales: from the user, from the model's training, or by measurement.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "quantizer/placement.h"
#include "quantizer/statistics.h"

namespace bitfold::quantizer {

// Either a quantization, or how the layers that read the tensor should do without.
struct Calibrated {
  std::optional<Quantization> quantization;
  TensorFacts facts;
  Mode fallback = Mode::Hybrid;
  std::string note;
};

class Calibrator {
 public:
  // All of these must outlive it. `graph` is the float one.
  Calibrator(const Graph& graph, const std::vector<LayerPlan>& plans, const std::vector<Demand>& demands,
             const Settings& settings, const Target& target);

  // Where a tensor has one scale, what a Concat joins should share it. That takes a run of the model in advance.
  void share_ranges(const Batch& batch);

  // `floats` holds the value, unless there are no samples.
  Calibrated calibrate(ValueId id, const Activations& floats) const;

  // Why a Hybrid layer should compute in float instead, or nothing.
  std::string hybrid_objection(const Node& layer, const Activations& floats) const;

 private:
  const Demand& demand(ValueId id) const { return demands_[static_cast<size_t>(id)]; }
  const Precision& precision(ValueId id) const;
  bool per_channel(ValueId id) const;
  Quantization quantization(ValueId id, const std::vector<Range>& ranges) const;
  Calibrated refused(Mode fallback, std::string note) const;
  std::vector<Range> given_ranges(ValueId id) const;
  Statistics measure(ValueId id, const Activations& floats) const;
  Range whole_range(ValueId id, Statistics& statistics) const;
  Calibrated judged(ValueId id, const Statistics& statistics, Calibrated choice) const;

  const Graph& graph_;
  const std::vector<LayerPlan>& plans_;
  const std::vector<Demand>& demands_;
  const Settings& settings_;
  const Target& target_;
  Topology topology_;
  std::vector<std::string> names_;
  std::unordered_map<ValueId, Range> shared_ranges_;
};

}  // namespace bitfold::quantizer
