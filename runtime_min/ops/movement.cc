// Operators that rearrange elements in a pattern known from shapes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/limits.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/walk.h"

namespace bitfold {
namespace {

std::vector<size_t> given_or_all_axes(const std::vector<int64_t>& given, size_t count, size_t rank) {
  require(count <= rank, "{} axes are given for an input of rank {}", count, rank);
  if (given.empty()) {
    std::vector<size_t> axes(count);
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }
  require(given.size() == count, "{} axes are given where {} are needed", given.size(), count);
  return resolve_axes(given, rank);
}

void plan_transpose(const op::TransposeT& attributes, Call& call) {
  const size_t rank = call.shape(0).size();
  std::vector<size_t> perm = given_or_all_axes(attributes.perm, rank, rank);
  if (attributes.perm.empty()) std::ranges::reverse(perm);
  const Operand x = movable_input(call, rank > 1 && perm[1] == 1);
  const Shape old_strides = logical_strides(x);
  Operand view = x;
  Shape strides(rank);
  for (size_t axis = 0; axis < rank; ++axis) {
    view.shape[axis] = x.shape[perm[axis]];
    strides[axis] = old_strides[perm[axis]];
  }
  for (const Layout layout : {Layout::Plain, Layout::ChannelsLast}) {
    view.layout = layout;
    if (is_stored_as(view.shape, strides, layout)) return call.alias(0, view);
  }
  view.layout = Layout::Plain;
  copy_region(call, view.shape, {x, strides}, Region::whole(moved_output(call, 0, view, view.shape)));
}

Shape concatenated_shape(const Call& call, size_t axis) {
  Shape shape = call.shape(0);
  for (size_t i = 1; i < call.input_count(); ++i) {
    require_same_dtype(call, 0, i);
    const Shape part = call.shape(i);
    Shape expected = shape;
    if (part.size() == shape.size()) expected[axis] = part[axis];
    if (part != expected) {
      fail("shapes {} and {} cannot be joined on axis {}", to_string(call.shape(0)), to_string(part), axis);
    }
    shape[axis] += part[axis];
  }
  return shape;
}

void plan_concat(const op::ConcatT& attributes, Call& call) {
  const size_t axis = resolve_axis(attributes.axis, call.shape(0).size());
  const Shape shape = concatenated_shape(call, axis);
  bool channels_last = false;
  bool codes = true;
  for (size_t i = 0; i < call.input_count(); ++i) {
    channels_last |= has_channel_list(call, i);
    codes &= shares_codes(call, i, axis != 1);
  }
  if (channels_last && axis == 1) {
    std::vector<ChannelSource> channels;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (call.shape(i)[1] > 0) std::ranges::move(call.input_channels(i), std::back_inserter(channels));
    }
    return call.output_channels(0, shape, std::move(channels));
  }
  const Layout layout = channels_last ? Layout::ChannelsLast : Layout::Plain;
  std::vector<Operand> parts;
  for (size_t i = 0; i < call.input_count(); ++i) {
    parts.push_back(codes ? call.stored_input(i, layout) : call.input(i, layout));
  }
  Region to = Region::whole(moved_output(call, 0, parts[0], shape));
  for (const Operand& part : parts) {
    copy_region(call, part.shape, Region::whole(part), to);
    to.offset += part.shape[axis] * to.strides[axis];
  }
}

std::vector<int64_t> split_sizes(Call& call, int64_t total) {
  const size_t count = call.node().outputs.size();
  std::vector<int64_t> sizes = optional_ints(call, 1);
  if (sizes.empty() && count > 0) {
    const int64_t each = ceil_div(total, static_cast<int64_t>(count));
    sizes.assign(count, each);
    sizes.back() = total - each * static_cast<int64_t>(count - 1);
  }
  require(sizes.size() == count, "{} sizes are given for {} outputs", sizes.size(), count);
  int64_t sum = 0;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= total, "a part of size {} cannot come from an axis of size {}", size, total);
    sum += size;
  }
  require(sum == total, "the parts add up to {}, but the axis has size {}", sum, total);
  return sizes;
}

void plan_split(const op::SplitT& attributes, Call& call) {
  Shape shape = call.shape(0);
  const size_t axis = resolve_axis(attributes.axis, shape.size());
  const std::vector<int64_t> sizes = split_sizes(call, shape[axis]);
  if (axis == 1 && has_channel_list(call, 0) && std::ranges::count(sizes, 0) == 0) {
    const std::vector<ChannelSource> channels = call.input_channels(0);
    auto first = channels.begin();
    for (size_t i = 0; i < sizes.size(); first += sizes[i++]) {
      shape[1] = sizes[i];
      call.output_channels(i, shape, {first, first + sizes[i]});
    }
    return;
  }
  Region from = Region::whole(movable_input(call, axis != 1));
  for (size_t i = 0; i < sizes.size(); ++i) {
    shape[axis] = sizes[i];
    if (call.has_output(i)) copy_region(call, shape, from, Region::whole(moved_output(call, i, from.operand, shape)));
    from.offset += sizes[i] * from.strides[axis];
  }
}

std::vector<SliceRun> slice_runs(Call& call, const Shape& shape) {
  const std::vector<int64_t> starts = call.ints(1);
  const std::vector<int64_t> ends = call.ints(2);
  const std::vector<size_t> axes = given_or_all_axes(optional_ints(call, 3), starts.size(), shape.size());
  std::vector<int64_t> steps = optional_ints(call, 4);
  if (steps.empty()) steps.assign(starts.size(), 1);
  require(ends.size() == starts.size() && steps.size() == starts.size(),
          "there are {} starts, {} ends and {} steps; they must be equally many", starts.size(), ends.size(),
          steps.size());
  std::vector<SliceRun> runs;
  for (const int64_t size : shape) runs.push_back({0, size, 1});
  for (size_t i = 0; i < axes.size(); ++i) runs[axes[i]] = slice_run(starts[i], ends[i], steps[i], shape[axes[i]]);
  return runs;
}

void plan_slice(const op::SliceT& /*attributes*/, Call& call) {
  const Shape old = call.shape(0);
  const std::vector<SliceRun> runs = slice_runs(call, old);
  Shape shape;
  std::vector<size_t> changed;
  for (size_t axis = 0; axis < old.size(); ++axis) {
    shape.push_back(runs[axis].count);
    if (runs[axis].count != old[axis] || runs[axis].start != 0) changed.push_back(axis);
  }
  if (changed.empty()) return call.alias(0, movable_input(call, true));
  if (changed == std::vector<size_t>{1} && shape[1] > 0 && has_channel_list(call, 0)) {
    const std::vector<ChannelSource> all = call.input_channels(0);
    std::vector<ChannelSource> channels;
    for (int64_t i = 0; i < shape[1]; ++i)
      channels.push_back(all[static_cast<size_t>(runs[1].start + i * runs[1].step)]);
    return call.output_channels(0, shape, std::move(channels));
  }
  Region from = Region::whole(movable_input(call, std::ranges::count(changed, 1) == 0));
  for (const size_t axis : changed) {
    from.offset += runs[axis].start * from.strides[axis];
    from.strides[axis] *= runs[axis].step;
  }
  copy_region(call, shape, from, Region::whole(moved_output(call, 0, from.operand, shape)));
}

void plan_expand(const op::ExpandT& /*attributes*/, Call& call) {
  const Shape shape = broadcast(call.shape(0), call.ints(1));
  const Operand x = movable_input(call, false);
  if (shape == x.shape) return call.alias(0, x);
  Operand form = x;
  if (shape.size() != x.rank()) form.layout = Layout::Plain;
  const Operand y = moved_output(call, 0, form, shape);
  copy_region(call, shape, {x, broadcast_strides(x, shape)}, Region::whole(y));
}

// Fills `y` with x[source(axis, i)] along each of `axes`.
void remap_by(Call& call, const Operand& x, const std::vector<size_t>& axes, const Operand& y,
              const std::function<int64_t(size_t, int64_t)>& source) {
  if (call.types_only() || y.size() == 0) return;
  std::vector<std::vector<int64_t>> indices(x.rank());
  for (const size_t axis : axes) {
    for (int64_t i = 0; i < y.shape[axis]; ++i) indices[axis].push_back(source(axis, i));
  }
  remap_axes(call, x, std::move(indices), y);
}

void plan_tile(const op::TileT& /*attributes*/, Call& call) {
  const std::vector<int64_t> repeats = call.ints(1);
  Shape shape = call.shape(0);
  require(repeats.size() == shape.size(), "{} repeats are given for an input of rank {}", repeats.size(), shape.size());
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = element_count(Shape{shape[axis], repeats[axis]});
    if (repeats[axis] != 1) axes.push_back(axis);
  }
  const Operand x = movable_input(call, false);
  remap_by(call, x, axes, moved_output(call, 0, x, shape), [&](size_t axis, int64_t i) { return i % x.shape[axis]; });
}

// One axis of a Pad: which of the input's elements survive cropping, and where they land.
struct PaddedAxis {
  int64_t first = 0;
  int64_t kept = 0;
  int64_t before = 0;
  int64_t size = 0;
};

std::vector<PaddedAxis> padded_axes(Call& call, const Shape& shape) {
  const std::vector<int64_t> pads = call.ints(1);
  const std::vector<int64_t> given = optional_ints(call, 3);
  const size_t count = given.empty() ? shape.size() : given.size();
  require(pads.size() == 2 * count, "{} pads are given; {} axes need {}", pads.size(), count, 2 * count);
  for (const int64_t pad : pads) {
    require(pad >= -limits::kTensorElements && pad <= limits::kTensorElements, "a pad of {} is too large", pad);
  }
  std::vector<PaddedAxis> padded;
  for (const int64_t size : shape) padded.push_back({0, size, 0, size});
  const std::vector<size_t> axes = given_or_all_axes(given, count, shape.size());
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = shape[axes[i]];
    const int64_t before = pads[i];
    const int64_t after = pads[count + i];
    const int64_t kept = size + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0);
    padded[axes[i]] = {std::max<int64_t>(-before, 0), std::max<int64_t>(kept, 0), std::max<int64_t>(before, 0),
                       size + before + after};
  }
  return padded;
}

// The fill as elements of `x`'s form: one, or one per channel.
Operand pad_filler(Call& call, const Operand& x, const Operand& value) {
  const Quantization* quantization = x.quantization;
  if (value && quantization == nullptr) return converted(call, value, x.dtype);
  const Operand real = value ? converted(call, value, DType::F32) : value;
  Shape shape(x.rank(), 1);
  if (quantization != nullptr && quantization->per_channel()) shape[1] = x.shape[1];
  Operand filler = call.scratch(x.dtype, shape);
  call.step([=] {
    if (quantization == nullptr) return void(std::memset(filler.address(), 0, size_of(filler.dtype)));
    for (int64_t i = 0; i < filler.size(); ++i) {
      filler.data<uint8_t>()[i] =
          quantize_value(real ? *real.data<float>() : 0, quantization->scale(i), quantization->zero_point(i));
    }
  });
  return filler;
}

void pad_with_constant(Call& call, const Operand& x, const std::vector<PaddedAxis>& padded, const Operand& filler,
                       const Operand& y) {
  const Region fill{filler, broadcast_strides(filler, y.shape)};
  Region from = Region::whole(x);
  Region to = Region::whole(y);
  if (std::ranges::any_of(padded, [](const PaddedAxis& axis) { return axis.kept == 0; })) {
    return copy_region(call, y.shape, fill, to);
  }
  // Each axis fills its two borders, and narrows the region to what lies between them.
  Shape inside = y.shape;
  for (size_t axis = 0; axis < padded.size(); ++axis) {
    const PaddedAxis& pad = padded[axis];
    inside[axis] = pad.before;
    copy_region(call, inside, fill, to);
    to.offset += pad.before * to.strides[axis];
    inside[axis] = pad.size - pad.before - pad.kept;
    copy_region(call, inside, fill, {y, to.strides, to.offset + pad.kept * to.strides[axis]});
    inside[axis] = pad.kept;
    from.offset += pad.first * from.strides[axis];
  }
  copy_region(call, inside, from, to);
}

void plan_pad(const op::PadT& attributes, Call& call) {
  require_known(attributes.fill);
  const Shape old = call.shape(0);
  const std::vector<PaddedAxis> padded = padded_axes(call, old);
  Shape shape;
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < old.size(); ++axis) {
    shape.push_back(padded[axis].size);
    if (padded[axis].size != old[axis] || padded[axis].kept != old[axis]) axes.push_back(axis);
  }
  const Operand x = movable_input(call, std::ranges::count(axes, 1) == 0);
  if (axes.empty()) return call.alias(0, x);
  if (attributes.fill == op::PadFill::Constant) {
    Operand value = call.has_input(2) && element_count(call.shape(2)) > 0 ? call.input(2) : Operand{};
    if (value.size() != 1) fail("the fill value has shape {}; it must hold one element", to_string(value.shape));
    value.shape.clear();
    const Operand filler = pad_filler(call, x, value);
    return pad_with_constant(call, x, padded, filler, moved_output(call, 0, x, shape));
  }
  remap_by(call, x, axes, moved_output(call, 0, x, shape), [&](size_t axis, int64_t i) {
    const PaddedAxis& pad = padded[axis];
    require(pad.kept > 0, "axis {} has no elements left to repeat", axis);
    return pad.first + padded_source(attributes.fill, i - pad.before, pad.kept);
  });
}

}  // namespace

void add_movement_ops(Registry& registry) {
  registry.add(plan_transpose);
  registry.add(plan_concat);
  registry.add(plan_split);
  registry.add(plan_slice);
  registry.add(plan_expand);
  registry.add(plan_tile);
  registry.add(plan_pad);
}

}  // namespace bitfold
