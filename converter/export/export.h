// Writes a graph in the format that the output's extension names, for one of that format's targets.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "graph/target.h"

namespace bitfold {

class OutputFiles;

// What the quantizer is about to be asked for. The default is a float model.
struct ExportPlan {
  bool quantized = false;
  op::Arithmetic arithmetic = op::Arithmetic::Float;  // Float, when quantized, is weight-only
  int bits = 8;
  int64_t block = 0;
  bool asymmetric = false;
};

// An empty name, or that of another format's target, gives the format's default: one run may write several formats.
// Fails on an unknown extension or name.
const Target& target_for(const std::filesystem::path& out, std::string_view target_name = {});

// Every format's targets, each format's default first.
std::vector<const Target*> all_targets();

// Fails, quickly, if the target cannot hold this optimized float graph's operators, or the planned quantization.
void check_exportable(const Graph& graph, const Target& target, const ExportPlan& plan = {});

// Adds `out`, and any side files, to `files`. The caller commits them.
void write_model(const Graph& graph, const std::filesystem::path& out, const Target& target, OutputFiles& files);

// The graph that computes what the written file will, where that is not `graph` itself: measure that one. ONNX rounds
// a Hybrid layer's input more coarsely than we do. Values keep their ids, and nodes their origins.
std::optional<Graph> as_written(const Graph& graph, const Target& target);

// One format's row in export.cc.
struct Exporter {
  std::string_view extension;
  std::vector<const Target*> targets;  // the default first
  // May be null. Gets the arguments of check_exportable.
  void (*check)(const Graph& graph, const Target& target, const ExportPlan& plan);
  void (*write)(const Graph& graph, const std::filesystem::path& out, const Target& target, OutputFiles& files);
  // May be null.
  std::optional<Graph> (*as_written)(const Graph& graph, const Target& target);
};

}  // namespace bitfold
