#include "pipeline/batch.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>

#include "converter/converter.h"
#include "converter/output_files.h"
#include "evaluation/hash.h"
#include "evaluation/json_writer.h"
#include "evaluation/text.h"
#include "graph/error.h"

namespace bitfold {
namespace {

using BatchStatus = BatchOutcome::Status;

// What is remembered of a job's last run: its outcome, and hashes of all that the outcome depends on.
struct JobRecord {
  BatchOutcome outcome;
  std::string settings;
  std::string inputs;
  std::string outputs;
};

std::optional<JobRecord> read_job_record(const std::filesystem::path& path) {
  try {
    const JsonValue record = read_json_file(path);
    return JobRecord{batch_outcome_from_json(record.at("outcome")), record.at("settings").as_string(),
                     record.at("inputs").as_string(), record.at("outputs").as_string()};
  } catch (const InputError&) {
    return std::nullopt;  // A missing or damaged record only means that the job runs again.
  }
}

void write_job_record(const JobRecord& record, const std::filesystem::path& path) {
  JsonObject json;
  json.add("version", 1).add("settings", record.settings).add("inputs", record.inputs).add("outputs", record.outputs);
  OutputFiles files;
  files.write(path, format_json(json.add("outcome", batch_outcome_to_json(record.outcome)).take()));
  files.commit();
}

void keep_lowest(std::optional<double>& lowest, std::optional<double> value) {
  if (value && (!lowest || *value < *lowest)) lowest = value;
}

BatchModel worst_figures(const CandidateReport& candidate, std::string path) {
  BatchModel model{.path = std::move(path), .bytes = candidate.bytes};
  if (!candidate.comparison) return model;
  for (const OutputMetrics& output : candidate.comparison->outputs) {
    keep_lowest(model.sqnr, output.sqnr);
    if (output.top1) keep_lowest(model.top1_change, output.top1->candidate - output.top1->reference);
    model.kl = std::max(model.kl, output.kl);
  }
  return model;
}

class BatchRunner {
 public:
  BatchRunner(const Manifest& manifest, const BatchOptions& options)
      : manifest_(manifest),
        options_(options),
        state_((options.state.empty() ? manifest.folder / ".bitfold" : options.state) / options.manifest.filename()) {}

  std::vector<BatchOutcome> run() const {
    if (!options_.collect) {
      in_context("cannot remember results (--state names another folder)", [&] { check_destination(state_ / "any"); });
    }
    std::vector<BatchOutcome> outcomes;
    std::vector<bool> passed(manifest_.jobs.size());
    for (size_t i = 0; i < manifest_.jobs.size(); ++i) {
      const BatchJob& job = manifest_.jobs[i];
      if (job.group % options_.shards + 1 != options_.shard) continue;
      if (!options_.collect) {
        if (options_.listener.message) {
          options_.listener.message(fmt::format("[{}/{}] {}", i + 1, passed.size(), printable(job.name)));
        }
        settle(job, passed);
      }
      outcomes.push_back(remembered_outcome(job));
      passed[i] = outcomes.back().status == BatchStatus::Passed;
    }
    return outcomes;
  }

 private:
  std::filesystem::path record_path(const BatchJob& job) const {
    return state_ / (sha256_of_text(job.name).substr(0, 24) + ".json");
  }

  static std::string settings_hash(const BatchJob& job) {
    return sha256_of_text(fmt::format("{} {} {}", bitfold_version(), job.settings, job.error));
  }

  // Paths are taken from the manifest's folder, so that the folder can move, or be mounted elsewhere on a worker.
  std::string relative_name(const std::filesystem::path& path) const {
    return std::filesystem::absolute(path)
        .lexically_normal()
        .lexically_proximate(std::filesystem::absolute(manifest_.folder / ".").lexically_normal())
        .string();
  }

  // Names count as well as contents: they order the samples and give their labels.
  std::string files_hash(const std::vector<std::filesystem::path>& files) const {
    std::string listing;
    for (const auto& file : files) {
      listing += fmt::format("{} {}\n", sha256_of_files({file}), json_quote(relative_name(file)));
    }
    return sha256_of_text(listing);
  }

  std::string inputs_hash(const Job& job) const {
    std::vector<std::filesystem::path> files = job_inputs(job);
    for (const std::string& word : split_text(job.metric_command, " \t\"'=;")) {
      std::error_code ignored;
      if (std::filesystem::is_regular_file(job.metric_folder / word, ignored))
        files.push_back(job.metric_folder / word);
    }
    return files_hash(files);
  }

  // Empty if an output is missing or unreadable.
  std::string outputs_hash(const Job& job) const {
    try {
      std::vector<std::filesystem::path> files;
      for (const auto& path : job_outputs(job)) {
        const bool may_have_parts = extension_of(path) == ".onnx" || extension_of(path) == ".pdmodel";
        for (const auto& part : may_have_parts ? model_files(path) : std::vector{path}) files.push_back(part);
        const std::filesystem::path mnn_weights = path.string() + ".weight";
        if (extension_of(path) == ".mnn" && std::filesystem::exists(mnn_weights)) files.push_back(mnn_weights);
      }
      return files_hash(files);
    } catch (const InputError&) {
      return {};
    }
  }

  BatchOutcome remembered_outcome(const BatchJob& job) const {
    const std::optional<JobRecord> record = read_job_record(record_path(job));
    if (record && record->settings == settings_hash(job)) return record->outcome;
    return {.name = job.name, .status = BatchStatus::Fault, .message = "has not been run to its end"};
  }

  void record_failure(const BatchJob& job, BatchStatus status, std::string message) const {
    write_job_record({{.name = job.name, .status = status, .message = std::move(message)}, settings_hash(job)},
                     record_path(job));
  }

  // Leaves the job's outcome in its record.
  void settle(const BatchJob& job, const std::vector<bool>& passed) const {
    const auto unmet = std::ranges::find_if(job.needs, [&](size_t needed) { return !passed[needed]; });
    if (!job.error.empty()) {
      record_failure(job, BatchStatus::BadInput, fmt::format("{}: {}", options_.manifest.string(), job.error));
    } else if (unmet != job.needs.end()) {
      const BatchJob& needed = manifest_.jobs[*unmet];
      record_failure(job, remembered_outcome(needed).status, fmt::format("needs '{}', which failed", needed.name));
    } else if (options_.isolate) {
      attempt_in_child(job);
    } else {
      attempt(job);
    }
  }

  void attempt(const BatchJob& job) const {
    try {
      write_job_record(reuse_or_run(job), record_path(job));
    } catch (const InputError& error) {
      record_failure(job, BatchStatus::BadInput, error.what());
    } catch (const std::exception& error) {
      record_failure(job, BatchStatus::Fault, error.what());
    }
  }

  void attempt_in_child(const BatchJob& job) const {
    const pid_t parent = getpid(), child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      try {
        if (getppid() == parent) attempt(job);
      } catch (const std::exception&) {
        _exit(1);
      }
      _exit(0);
    }
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (WIFSIGNALED(status)) {
      const char* cause = WTERMSIG(status) == SIGKILL ? ", perhaps for lack of memory" : "";
      record_failure(job, BatchStatus::Fault,
                     fmt::format("ended by a signal: {}{}", strsignal(WTERMSIG(status)), cause));
    } else if (status != 0) {
      record_failure(job, BatchStatus::Fault, "its result could not be remembered");
    }
  }

  JobRecord reuse_or_run(const BatchJob& entry) const {
    JobRecord record{{.name = entry.name}, settings_hash(entry), inputs_hash(entry.job)};
    std::optional<JobRecord> earlier = options_.force ? std::nullopt : read_job_record(record_path(entry));
    if (earlier && earlier->outcome.status == BatchStatus::Passed && earlier->settings == record.settings &&
        earlier->inputs == record.inputs && !earlier->outputs.empty() && earlier->outputs == outputs_hash(entry.job)) {
      earlier->outcome.unchanged = true;
      return *earlier;
    }
    std::filesystem::remove(record_path(entry));  // If this run is killed, the old result must not stand for it.

    Job job = entry.job;
    job.listener = options_.listener;
    if (options_.threads > 0) job.threads = options_.threads;
    const JobResult result = run_job(job);
    BatchOutcome& outcome = record.outcome;
    outcome.status = result.passed ? BatchStatus::Passed : BatchStatus::MissedGate;
    for (const CandidateReport& candidate : result.report.candidates) {
      outcome.models.push_back(worst_figures(candidate, relative_name(candidate.path)));
      for (const Check& check : candidate.checks) {
        if (!check.passed) outcome.message += (outcome.message.empty() ? "" : "; ") + check.message;
      }
    }
    if (result.passed) record.outputs = outputs_hash(job);
    return record;
  }

  const Manifest& manifest_;
  const BatchOptions& options_;
  std::filesystem::path state_;
};

}  // namespace

std::vector<BatchOutcome> run_batch(const BatchOptions& options) {
  require(options.shard >= 1 && options.shard <= options.shards, "there is no shard {}/{}: they count from 1",
          options.shard, options.shards);
  const Manifest manifest = read_manifest(options.manifest);
  // One shard's results must not pass for the whole manifest's summary.
  std::vector<std::filesystem::path> reports = options.reports;
  if (reports.empty() && options.shards == 1) reports = manifest.reports;
  for (const auto& path : reports) {
    check_report_path(path);
    check_destination(path, manifest.files);
    const auto is_same = [&](const auto& file) {
      return std::filesystem::weakly_canonical(file) ==
             std::filesystem::weakly_canonical(std::filesystem::absolute(path));
    };
    require(std::ranges::none_of(manifest.files, is_same), "{}: a job uses this file, so it cannot hold the summary",
            path.string());
  }

  std::vector<BatchOutcome> outcomes = BatchRunner(manifest, options).run();
  OutputFiles files(manifest.files);
  for (const auto& path : reports) files.write(path, render_batch_report(outcomes, path));
  files.commit();
  return outcomes;
}

int batch_exit_code(const std::vector<BatchOutcome>& outcomes) {
  int code = 0;
  for (const BatchOutcome& outcome : outcomes) code = std::max(code, static_cast<int>(outcome.status));
  return code;
}

}  // namespace bitfold
