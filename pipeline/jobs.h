// Each job as a plain function. pipeline/options.h builds a Job from text or JSON.
// Bad input throws InputError; a missed gate does not throw.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "evaluation/compare.h"
#include "evaluation/gates.h"

namespace bitfold {

enum class Command : uint8_t { Convert, Quantize, Compare, Run, Bench, Inspect };

// Given every sample's outputs from each model.
using MetricFunction =
    std::function<double(const std::vector<NamedSample>& reference, const std::vector<NamedSample>& candidate)>;

// Either may be empty, and may be called from any thread, but from one at a time.
struct Listener {
  std::function<void(const std::string& line)> message;
  std::function<void(std::string_view stage, size_t done, size_t total)> progress;
};

// Everything that a command can be told. Each command reads the fields that options.cc gives it.
struct Job {
  Command command = Command::Quantize;

  std::filesystem::path model;      // the reference, for Compare
  std::filesystem::path candidate;  // Compare only
  std::filesystem::path checkpoint;
  std::filesystem::path name_map;
  std::vector<std::pair<std::string, Shape>> input_shapes;
  std::vector<std::string> cut_inputs;
  std::vector<std::string> cut_outputs;

  std::vector<std::filesystem::path> outputs;
  std::vector<std::string> targets;
  std::vector<std::filesystem::path> reports;
  bool full_report = false;  // measure layers and latency, and hash the inputs, even with no report file

  Data calibration;
  Data data;  // --eval or --data
  ImageOptions images;
  std::filesystem::path labels;
  std::vector<int64_t> label_values;  // in place of a file: one per sample
  int64_t label_offset = 0;

  // The recipe's keys and values, which overrule the file's.
  std::vector<std::pair<std::string, std::string>> settings;
  std::filesystem::path recipe;
  std::string recipe_json;  // in place of a file
  std::filesystem::path save_recipe;
  std::filesystem::path ranges;
  std::filesystem::path save_ranges;
  uint64_t memory_limit = uint64_t{2} << 30;

  Gates gates;
  TaskOptions task;
  std::string metric_command;
  std::filesystem::path metric_folder;  // where the command runs; empty for the current one
  MetricFunction metric_function;       // in place of a command; called on the thread that runs the job
  std::filesystem::path baseline;
  double baseline_tolerance = 0.1;

  bool json = false;
  bool profile = false;
  double seconds = 1;
  int64_t runs = 0;  // 0 means as many as fit in `seconds`
  int threads = 0;   // 0 leaves the process's cap as it is
  bool quiet = false;

  std::vector<std::pair<std::string, std::string>> given;  // the options as they were written, for reports
  Listener listener;
};

struct JobResult {
  bool passed = true;
  std::string text;  // for standard output
  Report report;     // of Convert, Quantize and Compare; `to_json` gives it as text
};

// Checks the job, sets the thread cap and calls the command's function.
JobResult run_job(const Job& job);

JobResult convert_job(const Job& job);
JobResult quantize_job(const Job& job);
JobResult compare_job(const Job& job);
JobResult run_model_job(const Job& job);
JobResult bench_job(const Job& job);
JobResult inspect_job(const Job& job);

// The job's model, read, cut, shaped and optimized for our runtime: `Session(load_model(job))` runs it.
Graph load_model(const Job& job);

// Every file that the job reads, and the paths that it was asked to write.
std::vector<std::filesystem::path> job_inputs(const Job& job);
std::vector<std::filesystem::path> job_outputs(const Job& job);

std::string_view bitfold_version();

}  // namespace bitfold
