// Runs a manifest of jobs, skipping those whose results are still good. docs/batch.md describes the manifest.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "converter/json_file.h"
#include "pipeline/jobs.h"

namespace bitfold {

struct BatchJob {
  std::string name;
  Job job;
  std::string error;          // what is wrong with its options; such a job fails alone
  std::string settings;       // its options with the defaults filled in, as text that changes only when they do
  std::vector<size_t> needs;  // the earlier jobs that write its inputs
  size_t group = 0;           // jobs linked by `needs` share a group, and so a shard
};

struct Manifest {
  std::filesystem::path folder;
  std::vector<BatchJob> jobs;
  size_t groups = 0;
  std::vector<std::filesystem::path> reports;
  std::vector<std::filesystem::path> files;  // itself, and every path that its jobs name
};

Manifest read_manifest(const std::filesystem::path& path);

// The worst figures over one model's outputs.
struct BatchModel {
  std::string path;
  uint64_t bytes = 0;
  std::optional<double> sqnr;
  std::optional<double> kl;
  std::optional<double> top1_change;
};

struct BatchOutcome {
  // Each value is its exit code.
  enum class Status : uint8_t { Passed, MissedGate, BadInput, Fault };

  std::string name;
  Status status = Status::Passed;
  bool unchanged = false;  // an earlier run's result
  std::string message;
  std::vector<BatchModel> models;
};

struct BatchOptions {
  std::filesystem::path manifest;
  std::vector<std::filesystem::path> reports;  // in place of the manifest's
  std::filesystem::path state;                 // where results are remembered; empty for .bitfold beside the manifest
  size_t shard = 1;                            // from 1 to `shards`
  size_t shards = 1;
  bool force = false;    // run unchanged jobs too
  bool collect = false;  // run nothing, and sum up what earlier runs remembered
  // Gives each job a process of its own, so that a crash or a lack of memory ends only that job.
  // The caller must not have started any thread.
  bool isolate = false;
  int threads = 0;
  Listener listener;
};

// Writes the summaries too. Throws only for a fault of the manifest as a whole.
std::vector<BatchOutcome> run_batch(const BatchOptions& options);

// That of the worst outcome.
int batch_exit_code(const std::vector<BatchOutcome>& outcomes);

std::string batch_summary(const std::vector<BatchOutcome>& outcomes);
// In the format that the extension names.
std::string render_batch_report(const std::vector<BatchOutcome>& outcomes, const std::filesystem::path& path);

JsonValue batch_outcome_to_json(const BatchOutcome& outcome);
BatchOutcome batch_outcome_from_json(const JsonValue& object);

}  // namespace bitfold
