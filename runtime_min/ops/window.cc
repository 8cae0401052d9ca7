#include "runtime_min/ops/window.h"

#include <algorithm>

#include "graph/error.h"

namespace bitfold {
namespace {

// Far above any real model, and low enough that products of attributes cannot overflow.
constexpr int64_t kLargestWindowAttribute = 1 << 20;

int64_t window_entry(const std::vector<int64_t>& values, size_t index, std::string_view what, int64_t least) {
  if (values.empty()) return least;
  require(values[index] >= least && values[index] <= kLargestWindowAttribute, "found {} in {}; {} to {} is accepted",
          values[index], what, least, kLargestWindowAttribute);
  return values[index];
}

void check_entry_count(const std::vector<int64_t>& values, size_t axes, std::string_view what) {
  require(values.empty() || values.size() == axes, "found {} {} for {} spatial axes", values.size(), what, axes);
}

// Everything but the output size and SAME padding.
std::vector<WindowAxis> read_axes(const WindowAttributes& attributes, const Shape& input) {
  const size_t count = attributes.kernel.size();
  if (input.size() != count + 2) {
    fail("the input has shape {}, but a window over {} axes needs rank {}", to_string(input), count, count + 2);
  }
  require(attributes.pad_mode <= op::PadMode::MAX, "the padding mode is unknown to this version of bitfold");
  check_entry_count(attributes.strides, count, "strides");
  check_entry_count(attributes.dilations, count, "dilations");
  const bool pads_differ = attributes.pads.size() == 2 * count;
  if (!pads_differ) check_entry_count(attributes.pads, count, "pads");
  std::vector<WindowAxis> axes(count);
  for (size_t i = 0; i < count; ++i) {
    axes[i] = {.input = input[i + 2],
               .kernel = window_entry(attributes.kernel, i, "the kernel size", 1),
               .stride = window_entry(attributes.strides, i, "the strides", 1),
               .dilation = window_entry(attributes.dilations, i, "the dilations", 1)};
    if (attributes.pad_mode == op::PadMode::Explicit) {
      axes[i].pad_before = window_entry(attributes.pads, i, "the pads", 0);
      axes[i].pad_after = window_entry(attributes.pads, pads_differ ? count + i : i, "the pads", 0);
    }
  }
  return axes;
}

bool is_same_mode(op::PadMode mode) { return mode == op::PadMode::SameUpper || mode == op::PadMode::SameLower; }

void share_padding(WindowAxis& axis, int64_t total, op::PadMode mode) {
  axis.pad_before = mode == op::PadMode::SameUpper ? total / 2 : total - total / 2;
  axis.pad_after = total - axis.pad_before;
}

}  // namespace

std::vector<WindowAxis> resolve_window(const WindowAttributes& attributes, const Shape& input) {
  std::vector<WindowAxis> axes = read_axes(attributes, input);
  for (WindowAxis& axis : axes) {
    if (is_same_mode(attributes.pad_mode)) {
      const int64_t reach = (ceil_div(axis.input, axis.stride) - 1) * axis.stride + axis.extent();
      share_padding(axis, std::max<int64_t>(reach - axis.input, 0), attributes.pad_mode);
    }
    const int64_t room = axis.pad_before + axis.input + axis.pad_after - axis.extent();
    const int64_t rounded_room =
        attributes.ceil_mode || (attributes.may_overhang && room < 0) ? room + axis.stride - 1 : room;
    if (rounded_room < 0 || axis.input == 0) {
      fail("the input, of shape {}, is smaller than a window of {}", to_string(input), axis.extent());
    }
    axis.output = rounded_room / axis.stride + 1;
    // Rounding up adds no window that would start past the input.
    if (attributes.ceil_mode && (axis.output - 1) * axis.stride >= axis.pad_before + axis.input) --axis.output;
  }
  return axes;
}

std::vector<WindowAxis> resolve_transposed_window(const WindowAttributes& attributes, const Shape& input,
                                                  const std::vector<int64_t>& output_padding,
                                                  const std::vector<int64_t>& output_size) {
  std::vector<WindowAxis> axes = read_axes(attributes, input);
  check_entry_count(output_padding, axes.size(), "output paddings");
  check_entry_count(output_size, axes.size(), "output sizes");
  for (size_t i = 0; i < axes.size(); ++i) {
    WindowAxis& axis = axes[i];
    const int64_t full =
        (axis.input - 1) * axis.stride + axis.extent() + window_entry(output_padding, i, "the output padding", 0);
    const int64_t wanted = window_entry(output_size, i, "the output size", 1);
    if (is_same_mode(attributes.pad_mode)) {
      axis.output = output_size.empty() ? axis.input * axis.stride : wanted;
      share_padding(axis, std::max<int64_t>(full - axis.output, 0), attributes.pad_mode);
    } else {
      axis.output = output_size.empty() ? full - axis.pad_before - axis.pad_after : wanted;
    }
    axis.pad_after = full - axis.pad_before - axis.output;
    if (axis.output < 1 || axis.input == 0) fail("an input of shape {} leaves no output", to_string(input));
  }
  return axes;
}

}  // namespace bitfold
