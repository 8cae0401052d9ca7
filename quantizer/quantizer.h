// Turns a float graph into a quantized one. docs/methods.md explains how.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/target.h"

namespace bitfold {

class SampleSource;

enum class Mode : uint8_t { Static, Hybrid, WeightOnly, Float };
enum class CalibrationMethod : uint8_t { LeastSquares, MinMax, Percentile, Kl };
enum class Effort : uint8_t { Fast, Default, Max };

// How to quantize a model, or some of its layers. The quantizer chooses whatever is left empty.
struct Precision {
  std::optional<Mode> mode;      // by default Static if there are samples or ranges, and otherwise Hybrid
  std::optional<int> bits;       // of the weights, 2 to 8
  std::optional<int64_t> block;  // input channels per scale; 0 means one scale per output channel
  std::optional<bool> symmetric;
  std::optional<bool> half_scales;
  std::optional<CalibrationMethod> calibration;  // for the layer's input
  std::optional<double> percentile;              // above 50, and at most 100
};

// Applies to each node with an origin that matches both fields. Mode::Float also suits nodes without weights, whose
// inputs and outputs then stay unrounded.
struct LayerRule {
  std::string name;  // a layer's exact name, or a pattern with * and ?; empty matches any
  std::string type;  // an operator type of the user's model, in any letter case; empty matches any
  Precision precision;
};

struct Settings {
  // First layers, depthwise layers and embedding tables take `bits` only from a rule.
  Precision precision;
  std::vector<LayerRule> rules;  // later ones override earlier ones, field by field

  Effort effort = Effort::Default;
  // The baseline: abs-max or min/max scales and nearest codes, with no refit or bias correction.
  bool round_to_nearest = false;
  size_t max_samples = 0;                     // 0 leaves it to the effort
  uint64_t memory_limit = uint64_t{2} << 30;  // bytes, beyond the model

  // Used in place of calibration, by TensorFacts::name: one range, or one per channel.
  std::map<std::string, std::vector<Range>> ranges;
};

// A node with weights.
struct LayerFacts {
  size_t node = 0;  // index in the quantized graph, whose `note` says why it differs from what was asked
  std::string name;
  std::string type;
  Mode mode = Mode::Float;
  int bits = 32;
  int64_t block = 0;
  int64_t weights = 0;
  uint64_t bytes = 0;  // codes, scales and offsets; 0 if an earlier layer has the same weights
};

// An activation that is rounded to bytes with scales of its own.
struct TensorFacts {
  std::string name;
  ValueId value = kNoValue;   // in the quantized graph
  std::vector<Range> ranges;  // what the codes cover: one, or one per channel
  Range observed;
  std::vector<float> histogram;  // shares of equal bins across `observed`; empty if it was not measured
};

struct Quantized {
  Graph graph;
  Mode mode = Mode::Float;  // the model's, as given or chosen
  std::vector<LayerFacts> layers;
  std::vector<TensorFacts> tensors;
  // Indices of the samples that were used, ascending. That may be all: to hold some out for sure, pass a subset.
  std::vector<size_t> fitted_samples;
};

// Called from the calling thread, as work is done.
using QuantizeProgress = std::function<void(size_t done, size_t total)>;

// The model's mode: the one asked for, or the default.
Mode resolve_mode(const Graph& graph, const Settings& settings, bool has_samples);

// Fails on a value out of range, a rule that matches nothing, or a range for a tensor that the graph lacks.
void check_settings(const Graph& graph, const Settings& settings);

// `graph` has been optimized for `target`; `calibration` may be null. The bytes do not depend on the thread count.
// Values keep their names and nodes their origins, but both are numbered afresh.
Quantized quantize(const Graph& graph, const SampleSource* calibration, const Settings& settings, const Target& target,
                   const QuantizeProgress& progress = {});

}  // namespace bitfold
