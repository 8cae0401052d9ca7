// Measures of what a model is for, with the reference's answer as the truth.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/tensor.h"

namespace bitfold {

// Pooled over samples. One channel is a mask where it passes the threshold; several give the mean over classes.
class MaskOverlap {
 public:
  MaskOverlap() = default;
  MaskOverlap(const Tensor& reference, const Tensor& candidate, double threshold);

  void add(const MaskOverlap& other);
  double iou() const;

 private:
  struct Counts {
    int64_t both = 0;
    int64_t either = 0;
  };
  std::vector<Counts> classes_;
};

// Edits between greedy CTC readings of scores [..., steps, classes], per character of the reference's.
class CharacterErrors {
 public:
  CharacterErrors() = default;
  CharacterErrors(const Tensor& reference, const Tensor& candidate, int64_t blank);

  void add(const CharacterErrors& other);
  double rate() const;

 private:
  int64_t edits_ = 0;
  int64_t characters_ = 0;
};

}  // namespace bitfold
