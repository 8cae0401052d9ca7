// Sees BatchNorm, and arithmetic with a constant, as y = x * scale + shift.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace bitfold {

struct Affine {
  ValueId input = kNoValue;
  std::vector<double> scales;  // one, or one per index of `axis`
  std::vector<double> shifts;  // as many
  int64_t axis = -1;
  size_t least_rank = 0;  // an input of lower rank would be broadcast

  double scale(int64_t channel) const { return scales[scales.size() == 1 ? 0 : channel]; }
  double shift(int64_t channel) const { return shifts[shifts.size() == 1 ? 0 : channel]; }
  bool scales_input() const;
  bool shifts_input() const;
  // Whether it treats each channel of such a tensor alike throughout, and keeps the tensor's shape.
  bool fits(size_t rank, size_t channel_axis, int64_t channels) const;
};

// Empty if a coefficient is not finite.
std::optional<Affine> affine_of(const Rewriter& rewriter, const Node& node);

struct ScalarAffine {
  ValueId input = kNoValue;
  double scale = 1;
  double shift = 0;
};

// Empty too unless the node treats every element alike and keeps its input's shape.
std::optional<ScalarAffine> scalar_affine_of(const Rewriter& rewriter, const Node& node);

// Extends `outer` back over the few scalar steps before it that nothing else reads.
ScalarAffine peel(Rewriter& rewriter, ScalarAffine outer);

}  // namespace bitfold
