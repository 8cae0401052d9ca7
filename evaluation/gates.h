// Limits that a candidate must meet.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "evaluation/report.h"

namespace bitfold {

// Each counts the worst output that has the figure.
struct Gates {
  std::optional<double> max_top1_drop;  // points
  std::optional<double> min_agreement;
  std::optional<double> min_cosine;
  std::optional<double> min_sqnr;
  std::optional<double> max_kl;
  std::optional<double> max_perplexity_rise;  // percent
  std::optional<double> min_mask_iou;
  std::optional<double> max_cer;
  std::optional<double> min_metric;
  std::optional<double> max_metric;
  std::optional<uint64_t> max_size;

  bool on_accuracy() const;
};

// One check per accuracy gate or, if there is none, the check for collapse. Fails on a gate that no output has a
// figure for.
std::vector<Check> check_accuracy(const Comparison& comparison, const Gates& gates);

Check check_size(uint64_t bytes, uint64_t limit);

// Passes while the size, and each measure of error that both have, is at most (1 + tolerance) times the baseline's.
Check check_baseline(const CandidateReport& candidate, const CandidateReport& baseline, const Gates& gates,
                     double tolerance);

}  // namespace bitfold
