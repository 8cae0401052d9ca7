// A Conv node with its weights packed, ready for input of many sizes.
#pragma once

#include <functional>
#include <vector>

#include "runtime_min/conv/sweep.h"
#include "runtime_min/ops/window.h"

namespace bitfold {

// Every layer is run as a 2-D one over channels-last images.
struct LayerGeometry {
  int64_t samples = 1;
  WindowAxis y;
  WindowAxis x;
  int winograd_side = 0;  // a Layer serves all sizes that have the same
};

using SweepRun = std::function<void(const SweepInput&, const ColumnTerms&, const LayerTensors&)>;

class Layer {
 public:
  // `weights` needs only its data set. `input` is the quantization of a Static layer's input.
  Layer(const op::ConvT& conv, const LayerGeometry& geometry, WeightSource weights, const Quantization* input,
        const Epilogue::Settings& epilogue);

  // Whether it quantizes float input itself, and so needs a byte of scratch memory per element.
  bool quantizes_input() const { return dynamic_; }

  // The work for one input size. It refers to this layer.
  using Run = std::function<void(const void* input, uint8_t* scratch, const LayerTensors& tensors)>;
  Run plan(const LayerGeometry& geometry) const;

 private:
  // The taps of one axis that reach the outputs whose position, before trimming, is `residue` modulo the stride.
  struct AxisPhase {
    int64_t residue = 0;
    std::vector<int64_t> taps;  // in the order in which they meet the input
  };
  struct Phase {
    AxisPhase y;
    AxisPhase x;
    Panels panels;
    ColumnTerms terms;
  };
  struct PlannedPhase {
    const Phase* phase = nullptr;
    SweepRun run;
  };

  std::vector<AxisPhase> phases_of(const WindowAxis& axis) const;
  SweepAxis sweep_of(const WindowAxis& axis, const AxisPhase& phase) const;
  void run_by_sample(const std::vector<PlannedPhase>& phases, const LayerGeometry& geometry, const float* input,
                     uint8_t* codes, const LayerTensors& tensors) const;
  void run_by_row(const PlannedPhase& phase, int64_t rows, const float* input, uint8_t* codes,
                  LayerTensors tensors) const;

  op::ConvForm form_;
  int64_t input_channels_;
  int64_t output_channels_;
  bool depthwise_;
  bool dynamic_;
  Epilogue epilogue_;
  Tensor padding_;
  std::vector<Phase> phases_;
};

}  // namespace bitfold
