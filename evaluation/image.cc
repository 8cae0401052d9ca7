#include "evaluation/image.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/limits.h"

namespace bitfold {
namespace {

// Weights are in fixed point, and each pass rounds to bytes, as in the library that most models were trained with.
constexpr int kResizeBits = 22;
constexpr int32_t kResizeHalf = 1 << (kResizeBits - 1);

// The source pixels that make one resized pixel.
struct ResizeTaps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

std::vector<ResizeTaps> resize_taps(int64_t from, int64_t to) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const double reach = std::max(step, 1.0);
  std::vector<ResizeTaps> all(static_cast<size_t>(to));
  std::vector<double> tent;
  for (size_t i = 0; i < all.size(); ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    all[i].first = std::max<int64_t>(0, std::llround(centre - reach));
    tent.clear();
    for (int64_t at = all[i].first; at < std::min<int64_t>(from, std::llround(centre + reach)); ++at) {
      tent.push_back(std::max(0.0, 1 - std::abs((static_cast<double>(at) - centre + 0.5) / reach)));
    }
    const double total = std::accumulate(tent.begin(), tent.end(), 0.0);
    for (const double weight : tent) {
      all[i].weights.push_back(static_cast<int32_t>(std::lround(weight / total * (1 << kResizeBits))));
    }
  }
  return all;
}

Image blank_image(int64_t width, int64_t height, int64_t channels, uint8_t fill = 0) {
  require(width * height <= limits::kImagePixels, "resizing it to {}x{} passes the limit of {} pixels", width, height,
          limits::kImagePixels);
  return {width, height, channels, std::vector<uint8_t>(static_cast<size_t>(width * height * channels), fill)};
}

// Makes `kCount` neighbouring bytes from those that are `stride` apart in the source.
template <size_t kCount>
void blend_pixels(const uint8_t* source, int64_t stride, const ResizeTaps& taps, uint8_t* result) {
  std::array<int32_t, kCount> sums;
  sums.fill(kResizeHalf);
  source += taps.first * stride;
  for (const int32_t weight : taps.weights) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) sums[i] += source[i] * weight;
    source += stride;
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < kCount; ++i) result[i] = static_cast<uint8_t>(std::min(sums[i] >> kResizeBits, 255));
}

template <size_t kChannels>
Image resize_width(const Image& image, int64_t width) {
  Image result = blank_image(width, image.height, kChannels);
  const std::vector<ResizeTaps> columns = resize_taps(image.width, width);
  uint8_t* to = result.pixels.data();
  for (int64_t y = 0; y < image.height; ++y) {
    for (const ResizeTaps& taps : columns) {
      blend_pixels<kChannels>(image.pixels.data() + y * image.width * image.channels, kChannels, taps, to);
      to += kChannels;
    }
  }
  return result;
}

Image resize_height(const Image& image, int64_t height) {
  constexpr int64_t kRun = 32;
  Image result = blank_image(image.width, height, image.channels);
  const int64_t row = image.width * image.channels;
  uint8_t* to = result.pixels.data();
  for (const ResizeTaps& taps : resize_taps(image.height, height)) {
    int64_t x = 0;
    for (; x + kRun <= row; x += kRun) blend_pixels<kRun>(image.pixels.data() + x, row, taps, to + x);
    for (; x < row; ++x) blend_pixels<1>(image.pixels.data() + x, row, taps, to + x);
    to += row;
  }
  return result;
}

// Crops or pads each side equally.
Image centre_image(const Image& image, int64_t width, int64_t height, int fill) {
  const auto margin = [](int64_t have, int64_t want) {
    return have < want ? -((want - have) / 2) : std::llrint(static_cast<double>(have - want) / 2);
  };
  Image result = blank_image(width, height, image.channels, static_cast<uint8_t>(fill));
  const int64_t left = margin(image.width, width);
  const int64_t top = margin(image.height, height);
  for (int64_t y = std::max<int64_t>(0, -top); y < std::min(height, image.height - top); ++y) {
    std::copy_n(image.pixels.data() + ((y + top) * image.width + std::max<int64_t>(left, 0)) * image.channels,
                std::min(width, image.width) * image.channels,
                result.pixels.data() + (y * width + std::max<int64_t>(-left, 0)) * image.channels);
  }
  return result;
}

int64_t scale_side(int64_t side, double scale) {
  return std::max<int64_t>(1, std::llround(static_cast<double>(side) * scale));
}

double side_ratio(int64_t to, int64_t from) { return static_cast<double>(to) / static_cast<double>(from); }

// `width` or `height` or both are free.
Image fit_free_size(const Image& image, int64_t width, int64_t height, const ImageOptions& options) {
  if (height == kFreeDim && options.height > 0) height = options.height;
  double scale = height != kFreeDim       ? side_ratio(height, image.height)
                 : width != kFreeDim      ? side_ratio(width, image.width)
                 : options.short_side > 0 ? side_ratio(options.short_side, std::min(image.width, image.height))
                                          : 1;
  const int64_t longest = options.max_side > 0 ? options.max_side : limits::kImagePixels;
  if (width == kFreeDim && height == kFreeDim) {
    scale = std::min(scale, side_ratio(longest, std::max(image.width, image.height)));
  }
  const int64_t step = options.multiple_of;
  const auto free_side = [&](int64_t side) {
    return std::max<int64_t>(1, std::min((scale_side(side, scale) + step / 2) / step, longest / step)) * step;
  };
  return resize_image(image, width == kFreeDim ? free_side(image.width) : width,
                      height == kFreeDim ? free_side(image.height) : height);
}

}  // namespace

Image resize_image(const Image& image, int64_t width, int64_t height) {
  if (width == image.width) return height == image.height ? image : resize_height(image, height);
  // Pillow's choice of which pass goes first, since each one rounds.
  if (image.height - height > std::max<int64_t>(0, 2 * (image.width - width))) {
    return resize_image(resize_height(image, height), width, height);
  }
  Image result = image.channels == 3 ? resize_width<3>(image, width) : resize_width<1>(image, width);
  return height == image.height ? std::move(result) : resize_height(result, height);
}

ImageInput::ImageInput(const Value& input, const ImageOptions& options)
    : options_(options), dtype_(input.dtype), shape_(input.shape.value_or(Shape{1, 3, kFreeDim, kFreeDim})) {
  const auto holds_channels = [](int64_t dim) { return dim == 1 || dim == 3; };
  const size_t rank = shape_.size();
  const bool has_rank = rank == 3 || rank == 4;
  channels_last_ = has_rank && !holds_channels(shape_[rank - 3]) && holds_channels(shape_.back());
  const int64_t channels = !has_rank ? 0 : channels_last_ ? shape_.back() : shape_[rank - 3];
  require(holds_channels(channels) || channels == kFreeDim,
          "input '{}' has shape {}, and images need 1 or 3 channels beside a height and a width; use .npy or .npz data",
          input.name, to_string(shape_));
  // The free first axis of three is a batch of grey images.
  channels_ = channels != kFreeDim ? channels : rank == 4 ? 3 : 1;
  height_axis_ = rank - (channels_last_ ? 3 : 2);
  if (!channels_last_) shape_[rank - 3] = channels_;
  if (rank == 4 && shape_[0] == kFreeDim) shape_[0] = 1;

  const auto uniform = [](const std::array<float, 3>& values) { return std::ranges::count(values, values[0]) == 3; };
  require(channels_ == 3 || (uniform(options.mean) && uniform(options.deviation)),
          "input '{}' has one channel, so --mean and --std take one value each", input.name);
  const int64_t shorter = std::min(shape_[height_axis_], shape_[height_axis_ + 1]);
  require(shorter != 0, "input '{}' has the empty shape {}", input.name, to_string(shape_));
  require(!options.letterbox || shorter != kFreeDim,
          "--letterbox needs a fixed size, and input '{}' has shape {}; fix it with --input-shape", input.name,
          to_string(shape_));
  require(options.short_side == 0 || options.short_side >= shorter,
          "--resize {} is smaller than input '{}', which has shape {}", options.short_side, input.name,
          to_string(shape_));
}

Image ImageInput::fit(const Image& image) const {
  const int64_t height = shape_[height_axis_];
  const int64_t width = shape_[height_axis_ + 1];
  if (height == kFreeDim || width == kFreeDim) return fit_free_size(image, width, height, options_);
  if (options_.letterbox) {
    const double scale = std::min(side_ratio(width, image.width), side_ratio(height, image.height));
    return centre_image(resize_image(image, scale_side(image.width, scale), scale_side(image.height, scale)), width,
                        height, options_.letterbox_fill);
  }
  if (options_.short_side == 0) return resize_image(image, width, height);
  const int64_t shorter = std::min(image.width, image.height);
  return centre_image(
      resize_image(image, options_.short_side * image.width / shorter, options_.short_side * image.height / shorter),
      width, height, 0);
}

Tensor ImageInput::load(std::span<const std::byte> file) const {
  const Image image = fit(decode_image(file, channels_));
  Shape shape = shape_;
  shape[height_axis_] = image.height;
  shape[height_axis_ + 1] = image.width;
  const Tensor tensor(DType::F32, shape);
  const int64_t area = image.width * image.height;
  const int64_t step = channels_last_ ? channels_ : 1;
  for (int64_t channel = 0; channel < channels_; ++channel) {
    std::array<float, 256> levels{};
    const auto index = static_cast<size_t>(channel);
    for (size_t i = 0; i < levels.size(); ++i) {
      levels[i] = (static_cast<float>(i) - options_.mean[index]) / options_.deviation[index];
    }
    const uint8_t* from = image.pixels.data() + (options_.bgr ? channels_ - 1 - channel : channel);
    float* to = tensor.data<float>() + (channels_last_ ? channel : channel * area);
    for (int64_t i = 0; i < area; ++i) to[i * step] = levels[from[i * channels_]];
  }
  // A model with a fixed batch gets the image in every place.
  for (int64_t at = area * channels_; at < tensor.size(); at += area * channels_) {
    std::copy_n(tensor.data<float>(), area * channels_, tensor.data<float>() + at);
  }
  return tensor.cast(dtype_);
}

}  // namespace bitfold
