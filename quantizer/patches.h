// Unfolds the inputs that a layer multiplies at chosen output positions.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "runtime_min/ops/window.h"

namespace bitfold::quantizer {

// Reads runs of channels as real values, from a tensor with channels innermost.
class ChannelReader {
 public:
  ChannelReader(const std::optional<Quantization>& quantization, int64_t channels);

  void read(const Tensor& tensor, int64_t position, int64_t first_channel, int64_t count, float* out) const;

 private:
  int64_t channels_;
  std::vector<float> scales_;
  std::vector<float> zero_points_;
};

// Where each kernel tap falls, for one input shape. Positions count through the batch and the spatial axes.
class PatchGeometry {
 public:
  static constexpr int64_t kPadding = -1;

  PatchGeometry(const op::ConvT& conv, const Shape& weights, const Shape& input);

  const Shape& output_shape() const { return output_; }
  int64_t output_positions() const { return positions_; }
  // Fills in the input position of each tap.
  void locate(int64_t output_position, std::vector<int64_t>& taps) const;

 private:
  int64_t input_coordinate(const WindowAxis& axis, int64_t output, int64_t tap) const;

  std::vector<WindowAxis> axes_;
  Shape output_;
  int64_t positions_;
  bool transposed_;
};

}  // namespace bitfold::quantizer
