// How a sliding window meets one axis of its input: the geometry that convolution and pooling share.
#pragma once

#include <vector>

#include "graph/shape.h"
#include "schemas/operators_generated.h"

namespace bitfold {

struct WindowAxis {
  int64_t input = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;  // as the model states it: with `ceil_mode` the last window may reach further
  int64_t output = 1;

  int64_t extent() const { return (kernel - 1) * dilation + 1; }
};

struct WindowAttributes {
  std::vector<int64_t> kernel;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  op::PadMode pad_mode = op::PadMode::Explicit;
  std::vector<int64_t> pads;
  bool ceil_mode = false;
  // Paddle and ONNX Runtime give a pool one window even if that overhangs the input, by less than a stride.
  bool may_overhang = false;
};

// One entry per spatial axis of `input`, which is [N, C, spatial...]. Fails on attributes that do not fit it.
std::vector<WindowAxis> resolve_window(const WindowAttributes& attributes, const Shape& input);

// The same for a transposed convolution, whose pads trim its output and may be negative.
std::vector<WindowAxis> resolve_transposed_window(const WindowAttributes& attributes, const Shape& input,
                                                  const std::vector<int64_t>& output_padding,
                                                  const std::vector<int64_t>& output_size);

}  // namespace bitfold
