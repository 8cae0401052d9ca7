// Runs two models on the same samples, and measures how their outputs differ.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "evaluation/data.h"
#include "evaluation/report.h"
#include "runtime_min/session.h"

namespace bitfold {

// A user's own measure. It is shown every sample in order, then asked once for its figure.
class UserMetric {
 public:
  virtual ~UserMetric() = default;
  virtual void add(const std::string& sample, const NamedSample& reference, const NamedSample& candidate) = 0;
  virtual double finish() = 0;
};

struct TaskOptions {
  bool mask_iou = false;
  double mask_threshold = 0.5;
  bool character_error_rate = false;
  int64_t ctc_blank = 0;  // negative counts from the end
  std::string output;     // the one that labels, masks and text are read from; empty means the first that suits
};

struct CompareOptions {
  std::vector<int64_t> labels;  // empty, or one per sample; kNoLabel for a sample without
  TaskOptions task;
  bool needs_classes = false;  // give KL and agreement even if no output looks like class scores
  std::function<std::unique_ptr<UserMetric>()> make_user_metric;  // may be empty
  std::function<void(size_t done)> progress;                      // may be empty
};

constexpr int64_t kNoLabel = -1;

// Samples suit the reference's inputs. Inputs and outputs are paired by name or, failing that, by position.
// Memory does not grow with the number of samples, and the result does not depend on the number of threads.
Comparison compare_models(const Session& reference, const Session& candidate, const SampleSource& samples,
                          const CompareOptions& options = {});

// For each of `wanted`, the position of its partner in `offered`. `kind` is "input" or "output".
std::vector<size_t> pair_values(const Graph& wanting, const std::vector<ValueId>& wanted, const Graph& offering,
                                const std::vector<ValueId>& offered, std::string_view kind);

// Calls `work` for each index on any thread, and then the function that it returned, in order, on this one.
void for_each_in_order(size_t count, const std::function<std::function<void()>(size_t)>& work);

}  // namespace bitfold
