// How activations and weights are represented in integers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "graph/tensor.h"

namespace bitfold {

struct Range {
  float min = 0;
  float max = 0;
};

// An activation stored as bytes: real = (code - zero point) * scale, with codes in 0..255. A signed, symmetric int8
// tensor is the same thing with a zero point of 128.
//
// There is one scale and zero point, or one of each per index of `axis`. A Static layer cannot take per-channel scales
// out of its sums, so its packed weights then hold weight * scale of the input channel.
struct Quantization {
  std::vector<float> scales;
  std::vector<uint8_t> zero_points;
  int64_t axis = 1;

  bool operator==(const Quantization&) const = default;
  bool per_channel() const { return scales.size() > 1; }
  float scale(int64_t channel = 0) const { return scales[per_channel() ? static_cast<size_t>(channel) : 0]; }
  uint8_t zero_point(int64_t channel = 0) const {
    return zero_points[per_channel() ? static_cast<size_t>(channel) : 0];
  }
};

// The rounding that every kernel reproduces exactly: one fused multiply-add, then to nearest even, saturating.
inline uint8_t quantize_value(float real, float scale, uint8_t zero_point) {
  const float code = std::fma(real, 1 / scale, static_cast<float>(zero_point));
  return static_cast<uint8_t>(std::nearbyint(code > 0 ? std::min(code, 255.0F) : 0.0F));
}

// What the codes of a weight tensor [rows, channels, kernel...] mean: weight = code * scale + offset.
// A block is a run of channels with all their kernel taps; each row's last block may be short.
struct WeightGrid {
  Shape shape;
  int bits = 8;                // codes lie in [-2^(bits-1), 2^(bits-1) - 1]
  int64_t block = 0;           // channels per block; 0 means the whole row
  std::vector<float> scales;   // [rows, blocks]
  std::vector<float> offsets;  // [rows, blocks]; empty when symmetric
  bool half_scales = false;    // scales and offsets are exact in fp16, and files store them so

  int64_t rows() const { return shape[0]; }
  int64_t channels() const { return shape[1]; }
  int64_t taps() const { return dim_product(shape, 2, shape.size()); }
  int64_t row_size() const { return channels() * taps(); }
  int64_t block_channels() const { return block > 0 ? std::min(block, channels()) : channels(); }
  int64_t blocks() const { return ceil_div(channels(), block_channels()); }
  bool symmetric() const { return offsets.empty(); }
};

// Quantized weights as graphs and files hold them. encoder/ makes and reads the stream.
struct PackedWeights : WeightGrid {
  Tensor stream;  // IDST bytes
  bool sparse = false;
};

}  // namespace bitfold
