// Sums that say how two versions of a tensor differ. Each is taken on one sample and added to a total.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "evaluation/labels.h"
#include "evaluation/report.h"
#include "graph/tensor.h"

namespace bitfold {

// SQNR is kept within this many dB of zero, so that equal tensors have a figure that JSON can hold.
constexpr double kSqnrLimit = 200;

double sqnr_of(double signal, double noise);

struct Moments {
  double sum = 0;
  double squares = 0;
  float min = std::numeric_limits<float>::infinity();
  float max = -std::numeric_limits<float>::infinity();

  void add(float value) {
    sum += value;
    squares += double{value} * value;
    min = std::min(min, value);
    max = std::max(max, value);
  }
  void add(const Moments& other);
  double variance(int64_t count) const;
  double peak() const { return std::max(-min, max); }
};

struct ErrorSums {
  int64_t count = 0;
  int64_t differing = 0;
  int64_t broken = 0;  // places where only one of the two is finite
  Moments reference;
  Moments candidate;
  double fourth_powers = 0;  // of the reference
  double noise = 0;

  void add(float expected, float actual);
  void add(const ErrorSums& other);
  double sqnr() const;
  double cosine() const;
  // How many of the reference's elements carry its energy: a few peaks give a few.
  double active_count() const;
};

struct ClassSums {
  struct Hits {
    int64_t reference = 0;
    int64_t lost = 0;
    int64_t gained = 0;
  };
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t agreeing = 0;
  double kl = 0;
  bool probabilities = true;
  int64_t labelled = 0;
  int64_t largest_label = kNoLabel;
  Hits top1;
  Hits top5;
  int64_t predicted_tokens = 0;
  FigurePair surprise;  // the sum of -log p over the next tokens

  void add(const ClassSums& other);
};

// How the graph makes an output. Positions mean nothing in a selection, whose rows are chosen and ordered by score.
enum class OutputKind : uint8_t { Dense, Selection, Detections };

struct OutputContext {
  OutputKind kind = OutputKind::Dense;
  int64_t label = kNoLabel;
  std::span<const int64_t> next_tokens;  // for each row of a language model's logits; kNoLabel where there is none
  bool needs_classes = false;
};

class OutputStatistics {
 public:
  OutputStatistics() = default;
  // Of one sample.
  OutputStatistics(const Tensor& reference, const Tensor& candidate, const OutputContext& context = {});

  void add(const OutputStatistics& other);

  const ErrorSums& errors() const { return errors_; }
  const ClassSums& classes() const { return classes_; }
  bool is_class_scores() const { return is_class_scores_; }
  // Of one sample: how its class changed, or nothing.
  const std::string& change() const { return change_; }

  OutputMetrics metrics(std::string name) const;
  // What shows that the candidate is useless, or nothing.
  std::string collapse() const;

 private:
  // The channels along one axis; none if their number varies.
  struct Channels {
    size_t axis = 0;
    std::vector<ErrorSums> sums;
  };

  void measure_dense(const Tensor& reference, const Tensor& candidate, const OutputContext& context);
  void measure_classes(const Tensor& reference, const Tensor& candidate, const OutputContext& context);
  void measure_integers(const Tensor& reference, const Tensor& candidate);
  void measure_detections(const Tensor& reference, const Tensor& candidate);
  std::string class_collapse() const;
  std::string channel_collapse() const;

  size_t samples_ = 0;
  OutputKind kind_ = OutputKind::Dense;
  bool is_float_ = true;
  bool is_class_scores_ = false;
  ErrorSums errors_;
  ClassSums classes_;
  std::vector<Channels> channels_;
  int64_t items_ = 0;  // integers or boxes
  int64_t items_kept_ = 0;
  std::string change_;
};

// The index of the first largest score.
int64_t best_class(std::span<const float> scores);

}  // namespace bitfold
