#include "quantizer/patches.h"

#include <algorithm>

#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

BITFOLD_SIMD void decode_channels(const uint8_t* codes, const float* scales, const float* zero_points, int64_t count,
                                  float* __restrict out) {
  for (int64_t i = 0; i < count; ++i) out[i] = (static_cast<float>(codes[i]) - zero_points[i]) * scales[i];
}

}  // namespace

ChannelReader::ChannelReader(const std::optional<Quantization>& quantization, int64_t channels) : channels_(channels) {
  if (!quantization || (quantization->per_channel() && std::ssize(quantization->scales) != channels)) return;
  for (int64_t channel = 0; channel < channels; ++channel) {
    scales_.push_back(quantization->scale(channel));
    zero_points_.push_back(quantization->zero_point(channel));
  }
}

void ChannelReader::read(const Tensor& tensor, int64_t position, int64_t first_channel, int64_t count,
                         float* out) const {
  const int64_t start = position * channels_ + first_channel;
  if (tensor.dtype() == DType::F32) {
    std::copy_n(tensor.data<float>() + start, count, out);
  } else {
    decode_channels(tensor.data<uint8_t>() + start, scales_.data() + first_channel, zero_points_.data() + first_channel,
                    count, out);
  }
}

PatchGeometry::PatchGeometry(const op::ConvT& conv, const Shape& weights, const Shape& input)
    : output_{input[0], weights[0]}, positions_(input[0]), transposed_(conv.form == op::ConvForm::Transposed) {
  if (conv.form == op::ConvForm::Dense) return;
  const WindowAttributes window{
      {weights.begin() + 2, weights.end()}, conv.strides, conv.dilations, conv.pad_mode, conv.pads};
  axes_ = transposed_ ? resolve_transposed_window(window, input, conv.output_padding, conv.output_size)
                      : resolve_window(window, input);
  for (const WindowAxis& axis : axes_) {
    output_.push_back(axis.output);
    positions_ *= axis.output;
  }
}

int64_t PatchGeometry::input_coordinate(const WindowAxis& axis, int64_t output, int64_t tap) const {
  int64_t coordinate = output * axis.stride + tap * axis.dilation - axis.pad_before;
  if (transposed_) {
    const int64_t spread = output + axis.pad_before - tap * axis.dilation;
    coordinate = spread % axis.stride == 0 ? spread / axis.stride : kPadding;
  }
  return coordinate >= 0 && coordinate < axis.input ? coordinate : kPadding;
}

void PatchGeometry::locate(int64_t output_position, std::vector<int64_t>& taps) const {
  // From the innermost axis outwards, the taps so far are repeated for each tap of the next axis.
  taps.assign(1, 0);
  int64_t stride = 1;
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
    const int64_t output = output_position % axis->output;
    output_position /= axis->output;
    const size_t inner = taps.size();
    taps.resize(inner * static_cast<size_t>(axis->kernel));
    for (int64_t tap = axis->kernel - 1; tap >= 0; --tap) {
      const int64_t coordinate = input_coordinate(*axis, output, tap);
      for (size_t i = 0; i < inner; ++i) {
        const bool outside = coordinate == kPadding || taps[i] == kPadding;
        taps[static_cast<size_t>(tap) * inner + i] = outside ? kPadding : taps[i] + coordinate * stride;
      }
    }
    stride *= axis->input;
  }
  for (int64_t& tap : taps) tap = tap == kPadding ? kPadding : tap + output_position * stride;
}

}  // namespace bitfold::quantizer
