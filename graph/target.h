// What a runtime fuses, where it rounds and what it can store. Passes and the quantizer read this before fitting, so
// that the model they measure is the model that gets written.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "schemas/operators_generated.h"

namespace bitfold {

struct Target {
  std::string name;

  // What runs inside a Conv, before its output is rounded.
  std::vector<op::ActivationKind> fused_activations;
  bool fuses_residual = false;
  bool fuses_post_affine = false;
  // Whether it has LayerNorm's RMS form, Attention and Rotary, and runs channel shuffles best as Gather.
  bool native_operators = false;

  bool per_channel_activations = false;
  bool symmetric_activations = false;  // zero point 128 only
  bool float_layer_outputs = false;    // a Static Conv may give float
  bool float_dense_outputs = false;    // a Dense one may, at least
  // Operators that run in integers when their inputs and output are all rounded, with free scales. Those that only
  // move data (and max pooling, and Resize) need no entry: they get their input's scale.
  std::vector<op::Op> integer_operators;

  // The largest magnitude of a Static or Hybrid layer's codes, depthwise layers apart.
  int dense_code_limit = 127;
  // Whether such layers run faster with codes that respect `lane_of`.
  bool prefers_lane_budget = false;
  bool asymmetric_static_weights = false;
  bool blocked_static_weights = false;
  bool blocked_weights = true;  // in the other modes
  // A Static layer's bias is stored as an int32 multiple of input scale * weight scale.
  bool integer_bias = false;
  // Each offset is -zero point * scale, for a zero point among the codes.
  bool integer_zero_points = false;
  // Whether a Static layer that measures badly may become a Hybrid one. If not, it becomes weight-only.
  bool hybrid_fallback = false;
  // Whether convolutions gain from Hybrid arithmetic, as Dense layers do. If not, they are weight-only.
  bool hybrid_convolutions = true;
  // Whether Gather reads packed tables.
  bool packed_tables = false;

  bool operator==(const Target&) const = default;
};

// bitfold's own runtime.
const Target& native_target();

// x86 without VNNI sums products of bytes in 16-bit lanes: 2 input channels of one kernel tap at a time, or 4 where
// that cannot overflow. It cannot while the positive codes in a lane total at most kLaneBudget, and so do the negative
// ones. Results are exact for any codes; a layer in which every lane keeps the budget only runs faster.
constexpr int kLaneBudget = 128;
constexpr int64_t lane_of(int64_t channel, int channels_per_lane) {
  return channel / (2 * int64_t{channels_per_lane}) * 2 + channel / 2 % 2;
}

}  // namespace bitfold
