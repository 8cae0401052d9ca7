// Runs two models on the same samples, and measures how their outputs differ.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "evaluation/data.h"
#include "evaluation/report.h"
#include "evaluation/statistics.h"
#include "runtime_min/session.h"

namespace bitfold {

// A user's own measure. It is shown every sample in order, then asked once for its figure.
class UserMetric {
 public:
  virtual ~UserMetric() = default;
  virtual void add(const NamedSample& reference, const NamedSample& candidate) = 0;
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
  std::vector<int64_t> labels;       // empty, or one per sample; kNoLabel for a sample without
  bool labels_are_optional = false;  // leave out labels that suit no output, rather than fail
  TaskOptions task;
  bool needs_classes = false;  // give KL and agreement even if no output looks like class scores
  std::function<std::unique_ptr<UserMetric>()> make_user_metric;  // may be empty
  std::function<void(size_t done)> progress;                      // may be empty
};

// Samples suit the reference's inputs. Inputs and outputs are paired by name or, failing that, by position.
// Memory does not grow with the number of samples, and the result does not depend on the number of threads.
Comparison compare_models(const Session& reference, const Session& candidate, const SampleSource& samples,
                          const CompareOptions& options = {});

// Where the candidate has each of the reference's inputs and outputs.
class ModelPairing {
 public:
  ModelPairing(const Graph& reference, const Graph& candidate);

  size_t candidate_input(size_t index) const { return inputs_[index]; }
  // The reference's inputs in the candidate's order, and the candidate's outputs in the reference's.
  std::vector<Tensor> candidate_inputs(const std::vector<Tensor>& inputs) const;
  std::vector<Tensor> reference_order(const std::vector<Tensor>& outputs) const;

 private:
  std::vector<size_t> inputs_;
  std::vector<size_t> outputs_;
  std::vector<DType> input_types_;
};

std::vector<OutputKind> output_kinds(const Graph& graph);

NamedSample name_outputs(const Graph& graph, const std::vector<Tensor>& outputs);

// Calls `work` for each index on any thread, and then the function that it returned, in order, on this one.
void for_each_in_order(size_t count, const std::function<std::function<void()>(size_t)>& work);

}  // namespace bitfold
