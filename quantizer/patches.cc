#include "quantizer/patches.h"

#include <algorithm>

#include "quantizer/simd.h"

namespace bitfold {
namespace {

BITFOLD_SIMD void decode_channels(const uint8_t* codes, const float* scales, const float* zero_points, int64_t count,
                                  float* __restrict out) {
  for (int64_t i = 0; i < count; ++i) out[i] = (static_cast<float>(codes[i]) - zero_points[i]) * scales[i];
}

int64_t entry_or(const std::vector<int64_t>& list, size_t index, int64_t otherwise) {
  return index < list.size() ? list[index] : otherwise;
}

}  // namespace

ChannelReader::ChannelReader(const Quantization* quantization, int64_t channels) : channels_(channels) {
  if (quantization == nullptr || (quantization->per_channel() && std::ssize(quantization->scales) != channels)) return;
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

PatchGeometry::PatchGeometry(const op::ConvT& conv, const Shape& weights, const Shape& input, const Shape& output)
    : positions_(input[0]), transposed_(conv.form == op::ConvForm::Transposed) {
  for (size_t i = 0; i + 2 < weights.size(); ++i) {
    Axis axis{
        input[i + 2], output[i + 2], weights[i + 2], entry_or(conv.strides, i, 1), entry_or(conv.dilations, i, 1), 0};
    const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
    const int64_t total =
        transposed_ ? (axis.input - 1) * axis.stride + span + entry_or(conv.output_padding, i, 0) - axis.output
                    : (axis.output - 1) * axis.stride + span - axis.input;
    if (conv.pad_mode == op::PadMode::Explicit) axis.pad = entry_or(conv.pads, i, 0);
    if (conv.pad_mode == op::PadMode::SameUpper) axis.pad = std::max<int64_t>(total, 0) / 2;
    if (conv.pad_mode == op::PadMode::SameLower) axis.pad = ceil_div(std::max<int64_t>(total, 0), 2);
    axes_.push_back(axis);
    positions_ *= axis.output;
  }
}

int64_t PatchGeometry::input_coordinate(const Axis& axis, int64_t output, int64_t tap) const {
  int64_t coordinate = output * axis.stride + tap * axis.dilation - axis.pad;
  if (transposed_) {
    const int64_t spread = output + axis.pad - tap * axis.dilation;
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

}  // namespace bitfold
