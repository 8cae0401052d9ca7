// Turns image files into a model's input.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

struct ImageOptions {
  // In the model's channel order.
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> deviation{1, 1, 1};
  bool bgr = false;

  // For a fixed input size; with neither, the image is stretched.
  int64_t short_side = 0;  // resize to this, then crop the centre
  bool letterbox = false;
  int letterbox_fill = 114;

  // For free sizes.
  int64_t max_side = 0;
  int64_t height = 0;
  int64_t multiple_of = 1;
};

// Rows of interleaved bytes, grey or RGB.
struct Image {
  int64_t width = 0;
  int64_t height = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;
};

// JPEG, PNG, WebP, BMP, GIF or PNM, upright, with `channels` channels (1 or 3). Alpha is dropped, as in training.
Image decode_image(std::span<const std::byte> bytes, int64_t channels);

// Bilinear, widening the filter when it shrinks. The bytes are those that Pillow gives.
Image resize_image(const Image& image, int64_t width, int64_t height);

// How a model's input holds an image.
class ImageInput {
 public:
  // Fails unless `input` is NCHW, NHWC or the like, with 1 or 3 channels, and the options suit it.
  ImageInput(const Value& input, const ImageOptions& options);

  Tensor load(std::span<const std::byte> file) const;

 private:
  Image fit(const Image& image) const;

  ImageOptions options_;
  DType dtype_;
  Shape shape_;
  int64_t channels_ = 3;
  size_t height_axis_ = 2;  // the width's follows it
  bool channels_last_ = false;
};

}  // namespace bitfold
