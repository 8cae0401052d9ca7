// Holds candidates to a job's gates, and completes its report.
#pragma once

#include <optional>
#include <vector>

#include "converter/output_files.h"
#include "pipeline/jobs.h"

namespace bitfold {

class Judge {
 public:
  // Fails at once on a gate that the job gives no means to test. Measures on the given indices of `samples`, which may
  // be null. The job and the samples must outlive this.
  Judge(const Job& job, const SampleSource* samples, const std::vector<size_t>& indices);

  bool measures() const { return samples_.has_value(); }
  // Needed before anything is measured.
  void set_reference(Graph reference);
  const Session& reference() const { return *reference_; }

  Comparison compare(const Session& candidate) const;
  // Measures the candidate, and fills in all of `report` but its path, size and target.
  void examine(const Graph& candidate, CandidateReport& report) const;
  // Adds the reference's latency, warnings, settings and hashes.
  void complete(Report& report) const;

 private:
  void confirm_collapse(const Session& candidate, Comparison& comparison) const;
  bool wants_details() const;
  std::optional<double> latency(const Session& session, const std::vector<Tensor>& inputs) const;
  const CandidateReport& baseline_for(const CandidateReport& report) const;

  const Job& job_;
  const SampleSource* source_;
  std::optional<SampleSubset> samples_;
  CompareOptions options_;
  std::vector<CandidateReport> baselines_;
  std::optional<Session> reference_;
};

// Writes the job's reports, and gives its result.
JobResult publish_report(const Job& job, Report report, OutputFiles& files);

}  // namespace bitfold
