// From a panel's sums to the layer's output: scales, bias, residual, activation and rounding.
#pragma once

#include <vector>

#include "runtime_min/conv/panels.h"
#include "runtime_min/kernels/finish.h"
#include "runtime_min/kernels/staging.h"

namespace bitfold {

// The most rows in one call of the multiply kernel.
constexpr int64_t kMostJobRows = 256;

// What turns sums into real values, or straight into codes, by panel.
struct ColumnTerms {
  std::vector<float> scales;  // empty if the panels' own serve
  std::vector<float> addends;
  float offset_scale = 1;  // for the sums of input codes that meet the weights' offsets
  bool gives_codes = false;
};

// The tensors of one run.
struct LayerTensors {
  void* output = nullptr;
  const void* residual = nullptr;
  bool residual_is_codes = false;
  const float* element_slopes = nullptr;
  // For input that was quantized row by row.
  const float* row_scales = nullptr;
  const float* row_zero_points = nullptr;
};

class Epilogue {
 public:
  struct Settings {
    int64_t channels = 0;
    std::vector<float> bias;            // empty for none
    std::vector<float> channel_slopes;  // empty unless PRelu has one slope per channel, or one in all
    const Quantization* output = nullptr;
    bool has_residual = false;
    const Quantization* residual = nullptr;
  };
  Epilogue(const op::ConvT& conv, const Settings& settings);

  // For input whose codes mean (code - zero point) * scale, where the zero point is `grid.zero_point` times the one
  // that the panels were packed with. Float input has a scale of 1 and no zero point.
  ColumnTerms terms(const Panels& panels, DynamicGrid grid) const;
  // For input with a grid per row.
  static ColumnTerms terms_by_row(const Panels& panels);

  // Runs a job whose input side is set, on one panel. `first_row` finds its row scales. `code_sums`, [rows][blocks],
  // are the input's, and needed if the panels have offsets.
  void run(const Panels& panels, int64_t panel, const ColumnTerms& terms, TileJob job, const LayerTensors& tensors,
           int64_t first_row = 0, const float* code_sums = nullptr) const;

  // What is left to do once a panel's sums are ready.
  FinishJob finish_job(const Panels& panels, int64_t panel, const ColumnTerms& terms, const LayerTensors& tensors,
                       int64_t first_row = 0) const;

 private:
  bool scaling_gives_codes(const Panels& panels, const ColumnTerms& terms) const;

  Activation activation_;
  bool late_residual_ = false;
  bool output_is_codes_ = false;
  bool rescales_ = false;
  bool only_clamps_ = false;
  Range clamp_ = kUnbounded;
  // By output channel, with slack for a whole panel.
  std::vector<float> bias_;
  std::vector<float> slopes_;
  std::vector<float> factors_;
  std::vector<float> shifts_;
  std::vector<float> late_factors_;
  std::vector<float> residual_scales_;
  std::vector<float> residual_shifts_;
};

}  // namespace bitfold
