// Operators that sample a tensor between its elements.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "graph/limits.h"
#include "runtime_min/kernels/rows.h"
#include "runtime_min/ops/coded.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// The neighbours of a position, which are consecutive and may lie outside the axis.
struct Neighbours {
  int64_t first = 0;
  int64_t count = 1;
  std::array<float, 4> weights{1};
};

Neighbours neighbours_of(float position, op::Interpolation interpolation, float cubic_a) {
  const float floor = std::floor(position);
  const float t = position - floor;
  const auto index = static_cast<int64_t>(floor);
  if (interpolation == op::Interpolation::Linear) return {index, 2, {1 - t, t}};
  const auto near = [&](float d) { return ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1; };
  const auto far = [&](float d) { return ((cubic_a * d - 5 * cubic_a) * d + 8 * cubic_a) * d - 4 * cubic_a; };
  return {index - 1, 4, {far(t + 1), near(t), near(1 - t), far(2 - t)}};
}

struct ResizedAxis {
  size_t axis = 0;
  int64_t from = 0;
  int64_t to = 0;
  float scale = 1;

  // In float, like ONNX Runtime, so that ties between two neighbours fall the same way.
  float source(int64_t index, op::Coordinates coordinates) const {
    const auto i = static_cast<float>(index);
    switch (coordinates) {
      case op::Coordinates::Asymmetric: return i / scale;
      case op::Coordinates::AlignCorners:
        return to > 1 ? i * static_cast<float>(from - 1) / static_cast<float>(to - 1) : 0;
      case op::Coordinates::PytorchHalfPixel: return to > 1 ? (i + 0.5F) / scale - 0.5F : 0;
      default: return (i + 0.5F) / scale - 0.5F;
    }
  }
};

// The axes that change, last first.
std::vector<ResizedAxis> resized_axes(Call& call, const Shape& shape) {
  const std::vector<int64_t> sizes = optional_ints(call, 2);
  const std::vector<float> scales = sizes.empty() ? call.value(1).to_floats() : std::vector<float>{};
  require(sizes.size() + scales.size() == shape.size(), "{} scales or sizes are given for an input of rank {}",
          sizes.size() + scales.size(), shape.size());
  std::vector<ResizedAxis> axes;
  for (size_t axis = shape.size(); axis-- > 0;) {
    ResizedAxis resized{axis, shape[axis]};
    if (sizes.empty()) {
      resized.scale = scales[axis];
      const float size = resized.scale * static_cast<float>(resized.from);
      require(resized.scale > 0 && size <= static_cast<float>(limits::kTensorElements), "a scale of {} is out of range",
              resized.scale);
      resized.to = static_cast<int64_t>(size);
    } else {
      resized.to = sizes[axis];
      require(resized.from > 0 || resized.to == 0, "axis {} is empty, and cannot grow to {}", axis, resized.to);
      if (resized.from > 0) resized.scale = static_cast<float>(resized.to) / static_cast<float>(resized.from);
    }
    if (resized.scale != 1) axes.push_back(resized);
  }
  return axes;
}

float round_position(float position, op::NearestRounding rounding) {
  switch (rounding) {
    case op::NearestRounding::HalfDown: return std::ceil(position - 0.5F);
    case op::NearestRounding::HalfUp: return std::floor(position + 0.5F);
    case op::NearestRounding::Floor: return std::floor(position);
    default: return std::ceil(position);
  }
}

void resize_to_nearest(Call& call, const op::ResizeT& attributes, const std::vector<ResizedAxis>& axes,
                       const Shape& shape) {
  const Operand x = movable_input(call, std::ranges::count(axes, 1, &ResizedAxis::axis) == 0);
  const Operand y = moved_output(call, 0, x, shape);
  if (call.types_only() || y.size() == 0) return;
  std::vector<std::vector<int64_t>> indices(shape.size());
  for (const ResizedAxis& resized : axes) {
    for (int64_t i = 0; i < resized.to; ++i) {
      const auto index =
          static_cast<int64_t>(round_position(resized.source(i, attributes.coordinates), attributes.rounding));
      indices[resized.axis].push_back(std::clamp<int64_t>(index, 0, resized.from - 1));
    }
  }
  remap_axes(call, x, std::move(indices), y);
}

struct BlendTable {
  std::vector<int64_t> sources;
  std::vector<float> weights;
};

BlendTable blend_table(const op::ResizeT& attributes, const ResizedAxis& resized) {
  BlendTable table;
  for (int64_t i = 0; i < resized.to; ++i) {
    const Neighbours around =
        neighbours_of(resized.source(i, attributes.coordinates), attributes.interpolation, attributes.cubic_a);
    float total = 0;
    for (int64_t tap = 0; tap < around.count; ++tap) {
      table.sources.push_back(std::clamp<int64_t>(around.first + tap, 0, resized.from - 1));
      const bool excluded = attributes.exclude_outside && table.sources.back() != around.first + tap;
      table.weights.push_back(excluded ? 0 : around.weights[static_cast<size_t>(tap)]);
      total += table.weights.back();
    }
    if (!attributes.exclude_outside) continue;
    std::for_each(table.weights.end() - around.count, table.weights.end(), [&](float& weight) { weight /= total; });
  }
  return table;
}

void blend_step(Call& call, const op::ResizeT& attributes, const ResizedAxis& resized, const Operand& x,
                const Operand& y) {
  const AxisSplit split = split_at(x, resized.axis);
  const CodedOperand result = CodedOperand::writing(y);
  const int64_t columns = result.per_channel() ? y.memory_shape().back() : split.inner;
  call.step([=, table = blend_table(attributes, resized), to = resized.to] {
    const int64_t taps = std::ssize(table.sources) / to;
    parallel_ranges(split.outer * to, split.inner * taps, [&](int64_t first, int64_t last) {
      while (first < last) {
        const int64_t position = first % to;
        const int64_t count = std::min(to - position, last - first);
        blend_rows({taps, table.sources.data() + position * taps, table.weights.data() + position * taps, split.inner},
                   x.data<float>() + first / to * split.size * split.inner, count,
                   result.rows(first * split.inner, columns));
        first += count;
      }
    });
  });
}

// One axis at a time. Those that shrink go first, so that no intermediate is larger than both input and output.
void resize_by_blending(Call& call, const op::ResizeT& attributes, std::vector<ResizedAxis> axes, const Shape& shape) {
  std::stable_partition(axes.begin(), axes.end(), [](const ResizedAxis& resized) { return resized.to < resized.from; });
  Operand x = call.input(0, DType::F32, call.layout(0));
  const bool ends_on_rows = x.memory_axis(axes.back().axis) + 1 < x.rank();
  const Operand y = ends_on_rows ? coded_output(call, 0, shape, x.layout) : call.output(0, DType::F32, shape, x.layout);
  if (call.types_only() || y.size() == 0) return;
  for (const ResizedAxis& resized : axes) {
    Shape next = x.shape;
    next[resized.axis] = resized.to;
    const Operand result = &resized == &axes.back() ? y : call.scratch(DType::F32, next, x.layout);
    blend_step(call, attributes, resized, x, result);
    x = result;
  }
}

void plan_resize(const op::ResizeT& attributes, Call& call) {
  require_known(attributes.interpolation, attributes.coordinates, attributes.rounding);
  Shape shape = call.shape(0);
  const std::vector<ResizedAxis> axes = resized_axes(call, shape);
  if (axes.empty()) return call.alias(0, movable_input(call, true));
  for (const ResizedAxis& resized : axes) shape[resized.axis] = resized.to;
  if (attributes.interpolation == op::Interpolation::Nearest) return resize_to_nearest(call, attributes, axes, shape);
  resize_by_blending(call, attributes, axes, shape);
}

// Finds what each point of a grid reads: offsets within one channel's plane, and their weights.
class GridSampler {
 public:
  struct Tap {
    int64_t offset = 0;
    float weight = 1;
  };

  GridSampler(const op::GridSampleT& attributes, Shape plane) : attributes_(attributes), plane_(std::move(plane)) {}

  // A point gives its coordinates last axis first.
  const std::vector<Tap>& taps(const float* point) {
    taps_.assign(1, Tap{});
    for (size_t axis = 0; axis < plane_.size(); ++axis) {
      const int64_t size = plane_[axis];
      const Neighbours around = neighbours(point[plane_.size() - 1 - axis], size);
      previous_.swap(taps_);
      taps_.clear();
      for (int64_t i = 0; i < around.count; ++i) {
        const int64_t index = inside(around.first + i, size);
        if (index < 0 || index >= size) continue;
        for (const Tap& tap : previous_)
          taps_.push_back({tap.offset * size + index, tap.weight * around.weights[static_cast<size_t>(i)]});
      }
    }
    return taps_;
  }

 private:
  Neighbours neighbours(float coordinate, int64_t size) const {
    constexpr float kFarOutside = 1e12F;
    constexpr float kCubicA = -0.75F;
    const auto extent = static_cast<float>(size);
    float position =
        attributes_.align_corners ? (coordinate + 1) / 2 * (extent - 1) : ((coordinate + 1) * extent - 1) / 2;
    position = std::isnan(position) ? kFarOutside : std::clamp(position, -kFarOutside, kFarOutside);
    if (attributes_.interpolation == op::Interpolation::Nearest)
      return {static_cast<int64_t>(std::nearbyint(position))};
    return neighbours_of(position, attributes_.interpolation, kCubicA);
  }

  int64_t inside(int64_t index, int64_t size) const {
    if (attributes_.fill == op::PadFill::Constant || size == 0) return index;
    if (attributes_.fill != op::PadFill::Reflect || attributes_.align_corners)
      return padded_source(attributes_.fill, index, size);
    // The mirrors stand at the outer edges of the end cells, so those cells appear twice.
    const int64_t phase = padded_source(op::PadFill::Wrap, index, 2 * size);
    return std::min(phase, 2 * size - 1 - phase);
  }

  op::GridSampleT attributes_;
  Shape plane_;
  std::vector<Tap> taps_;
  std::vector<Tap> previous_;
};

void plan_grid_sample(const op::GridSampleT& attributes, Call& call) {
  require_known(attributes.interpolation, attributes.fill);
  const Operand x = call.input(0, DType::F32, Layout::ChannelsLast);
  const Operand grid = call.input(1, DType::F32);
  if (x.rank() < 3 || grid.rank() != x.rank() || grid.shape[0] != x.shape[0] ||
      grid.shape.back() != std::ssize(x.shape) - 2) {
    fail("a grid of shape {} cannot sample shape {}", to_string(grid.shape), to_string(x.shape));
  }
  const Shape plane(x.shape.begin() + 2, x.shape.end());
  Shape shape{x.shape[0], x.shape[1]};
  shape.insert(shape.end(), grid.shape.begin() + 1, grid.shape.end() - 1);
  const Operand y = call.output(0, DType::F32, shape, Layout::ChannelsLast);
  if (y.size() == 0) return;
  call.step([=, channels = shape[1], points = dim_product(shape, 2, shape.size()), image_size = x.size() / shape[0]] {
    parallel_ranges(shape[0] * points, 4 * channels, [&](int64_t first, int64_t last) {
      GridSampler sampler(attributes, plane);
      for (int64_t point = first; point < last; ++point) {
        const float* image = x.data<float>() + point / points * image_size;
        float* pixel = y.data<float>() + point * channels;
        std::fill_n(pixel, channels, 0.0F);
        for (const GridSampler::Tap& tap : sampler.taps(grid.data<float>() + point * std::ssize(plane))) {
          sum_weighted_rows(image + tap.offset * channels, 1, 0, channels, &tap.weight, pixel, pixel);
        }
      }
    });
  });
}

// The cells along one axis that each bin of a box averages, with their weights.
std::vector<std::map<int64_t, float>> roi_bins(const op::RoiAlignT& roi, float from, float to, int64_t count,
                                               int64_t size) {
  constexpr float kMostSamples = 4096;
  const float start = from * roi.scale - (roi.half_pixel ? 0.5F : 0);
  const float length = (to - from) * roi.scale;
  const float step = (roi.half_pixel ? length : std::max(length, 1.0F)) / static_cast<float>(count);
  const float samples = roi.samples > 0 ? static_cast<float>(roi.samples) : std::ceil(step);
  require(samples <= kMostSamples, "a box from {} to {} takes {} samples across each bin; the limit is {}", from, to,
          samples, kMostSamples);
  std::vector<std::map<int64_t, float>> bins(static_cast<size_t>(count));
  const auto last = static_cast<float>(size - 1);
  for (size_t bin = 0; bin < bins.size() && size > 0; ++bin) {
    for (int i = 0; static_cast<float>(i) < samples; ++i) {
      const float position = start + static_cast<float>(bin) * step + (static_cast<float>(i) + 0.5F) * step / samples;
      if (!(position >= -1 && position <= last + 1)) continue;
      const float inside = std::clamp(position, 0.0F, last);
      const int64_t cell = std::min(static_cast<int64_t>(inside), size - 1);
      const float fraction = inside - static_cast<float>(cell);
      bins[bin][cell] += (1 - fraction) / samples;
      if (cell + 1 < size) bins[bin][cell + 1] += fraction / samples;
    }
  }
  return bins;
}

void plan_roi_align(const op::RoiAlignT& roi, Call& call) {
  const Operand x = call.input(0, DType::F32, Layout::ChannelsLast);
  const Operand boxes = call.input(1, DType::F32);
  const Operand images = call.input(2, DType::I64);
  if (x.rank() != 4 || images.rank() != 1 || boxes.shape != Shape{images.shape[0], 4}) {
    fail("boxes {} in images {} cannot sample shape {}", to_string(boxes.shape), to_string(images.shape),
         to_string(x.shape));
  }
  const int64_t channels = x.shape[1];
  const Operand y = call.output(0, DType::F32, {boxes.shape[0], channels, roi.height, roi.width}, Layout::ChannelsLast);
  if (y.size() == 0) return;
  call.step([=, box_size = y.size() / y.shape[0]] {
    parallel_for(y.shape[0], [&](int64_t index) {
      const int64_t image = images.data<int64_t>()[index];
      require(image >= 0 && image < x.shape[0], "box {} is in image {} of {}", index, image, x.shape[0]);
      const float* box = boxes.data<float>() + 4 * index;
      float* pixel = y.data<float>() + index * box_size;
      std::fill_n(pixel, box_size, 0.0F);
      const auto column_bins = roi_bins(roi, box[0], box[2], roi.width, x.shape[3]);
      for (const auto& rows : roi_bins(roi, box[1], box[3], roi.height, x.shape[2])) {
        for (const auto& columns : column_bins) {
          for (const auto& [row, row_weight] : rows) {
            for (const auto& [column, column_weight] : columns) {
              const float weight = row_weight * column_weight;
              const float* cell = x.data<float>() + ((image * x.shape[2] + row) * x.shape[3] + column) * channels;
              sum_weighted_rows(cell, 1, 0, channels, &weight, pixel, pixel);
            }
          }
          pixel += channels;
        }
      }
    });
  });
}

}  // namespace

void add_resize_ops(Registry& registry) {
  registry.add(plan_resize);
  registry.add(plan_grid_sample);
  registry.add(plan_roi_align);
}

}  // namespace bitfold
