// Paddle's convolutions, pools, normalizations, resamplers and recurrent layers.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "converter/import/compose.h"
#include "converter/import/paddle/operators.h"

namespace bitfold::paddle {
namespace {

using Ints = Builder::Ints;

bool pads_as_same(const ForeignLayer& l) { return l.text("padding_algorithm") == "SAME"; }

Ints explicit_pads(const ForeignLayer& l, size_t spatial_rank) {
  const std::string algorithm = l.text("padding_algorithm", "EXPLICIT");
  if (algorithm == "SAME" || algorithm == "VALID") return {};
  if (algorithm != "EXPLICIT") unsupported("padding algorithm '{}'", algorithm);
  const Ints pads = l.integers("paddings");
  return pads.size() == 2 * spatial_rank ? starts_then_ends(pads) : pads;
}

op::ConvT convolution_settings(const ForeignLayer& l) {
  if (l.flag("fuse_relu") || l.flag("fuse_brelu") || l.flag("fuse_relu_before_depthwise_conv") ||
      l.has("fuse_activation|ResidualData")) {
    unsupported("a fused activation or residual; use the model as it was before Paddle optimized it");
  }
  require(l.rank("Filter") > 2, "the filter has shape {}, with no spatial axis", to_string(l.shape("Filter")));
  op::ConvT conv;
  conv.groups = l.count("groups", 1);
  conv.strides = l.integers("strides");
  conv.pads = explicit_pads(l, l.shape("Filter").size() - 2);
  // Paddle ignores the dilations of a SAME convolution.
  if (!pads_as_same(l)) conv.dilations = l.integers("dilations");
  return conv;
}

ValueId add_convolution(const ForeignLayer& l, const op::ConvT& conv, ValueId weights) {
  return in_layer_layout(l, "Input", l.rank("Filter"), [&](ValueId x) {
    return l.b.add(conv, {x, weights, l.optional_input("Bias")});
  });
}

Lowered convolution(const ForeignLayer& l) {
  op::ConvT conv = convolution_settings(l);
  if (pads_as_same(l)) conv.pad_mode = op::PadMode::SameUpper;
  return add_convolution(l, conv, real_weights(l, "Filter", 0));
}

// The pads of a forward window over the operand in `slot`. Paddle gives a transposed convolution these too.
Ints same_pads(const ForeignLayer& l, std::string_view slot, const Ints& kernel, const Ints& strides) {
  require(kernel.size() + 2 == l.shape(slot).size() && strides.size() == kernel.size(),
          "the input, the kernel and the strides disagree on the number of axes");
  Ints pairs;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const int64_t size = l.shape(slot)[axis + (l.text("data_format").ends_with('C') ? 1 : 2)];
    const int64_t stride = strides[axis];
    require(stride > 0, "a stride is {}, but must be positive", stride);
    if (size == kFreeDim && stride > 1) unsupported("SAME padding on an input of free size");
    const int64_t last_step = stride == 1 ? 1 : (size - 1) % stride + 1;
    const int64_t total = kernel[axis] > last_step ? kernel[axis] - last_step : 0;
    pairs.insert(pairs.end(), {total / 2, total - total / 2});
  }
  return starts_then_ends(pairs);
}

Lowered transposed_convolution(const ForeignLayer& l) {
  op::ConvT conv = convolution_settings(l);
  conv.form = op::ConvForm::Transposed;
  const Shape& filter = l.shape("Filter");
  if (pads_as_same(l)) conv.pads = same_pads(l, "Input", {filter.begin() + 2, filter.end()}, conv.strides);
  conv.output_size = l.integers("output_size");
  if (conv.output_size.empty()) conv.output_padding = l.integers("output_padding");
  const ValueId stored = real_weights(l, "Filter", 1);
  const ValueId quantized = conv.groups == 1 ? outputs_first(l.b, stored) : kNoValue;
  if (quantized != kNoValue) return add_convolution(l, conv, quantized);
  return add_convolution(l, conv, l.b.transposed_conv_weights(stored, conv.groups, filter.size() - 2));
}

// Paddle counts no more padding at the end of an axis than there is at its start.
void check_counted_padding(const ForeignLayer& l, const op::PoolT& pool) {
  const Ints pads = pads_as_same(l) ? same_pads(l, "X", pool.kernel, pool.strides) : pool.pads;
  const size_t rank = pool.kernel.size();
  for (size_t axis = 0; axis < rank && pads.size() == 2 * rank; ++axis) {
    if (pads[rank + axis] > pads[axis]) unsupported("uneven padding that is counted");
  }
}

// The declared height and width, or their like, of an operand in the layer's layout.
Shape spatial_sizes(const ForeignLayer& l, const std::optional<Shape>& shape) {
  if (!shape || shape->size() < 3) return {kFreeDim};
  const auto first = shape->begin() + (l.text("data_format|data_layout").ends_with('C') ? 1 : 2);
  return {first, first + std::ssize(*shape) - 2};
}

// A pool's settings, with one entry for each spatial axis.
struct PoolWindows {
  explicit PoolWindows(const op::PoolT& pool) {
    // The runtime refuses lists of other lengths, and numbers out of this range.
    const auto entry = [](const Ints& values, size_t index, int64_t least) {
      return values.empty() ? least : std::clamp<int64_t>(values[index % values.size()], least, 1 << 20);
    };
    for (size_t axis = 0; axis < pool.kernel.size(); ++axis) {
      const int64_t extent = (entry(pool.kernel, axis, 1) - 1) * entry(pool.dilations, axis, 1) + 1;
      const int64_t after = entry(pool.pads, pool.kernel.size() + axis, 0);
      strides.push_back(entry(pool.strides, axis, 1));
      before.push_back(entry(pool.pads, axis, 0));
      slack.push_back(before.back() + after - extent + strides.back() - 1);
      fit_in_padding |= std::max(before.back(), after) >= extent;
      may_start_past_input |= pool.ceil_mode && after + strides.back() > extent;
    }
  }

  Ints strides;
  Ints before;
  Ints slack;  // ceil mode takes (size + slack) / stride steps
  bool fit_in_padding = false;
  bool may_start_past_input = false;
};

// Paddle's maximum of no cells is the lowest float. Their mean is 0, or NaN where it divides by a count of 0.
// In ceil mode it also keeps a last window that starts past the input, which our pool drops.
ValueId pool_with_empty_windows(const ForeignLayer& l, const op::PoolT& pool, ValueId x) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Builder& b = l.b;
  const PoolWindows windows(pool);
  const bool is_max = pool.kind == op::PoolKind::Max;
  ValueId y = b.add(pool, {x});
  if (windows.fit_in_padding && is_max) y = b.binary(op::BinaryKind::Max, y, b.scalar(kLowest));
  if (windows.fit_in_padding && !is_max && !pool.count_padding) {
    unsupported("a mean that leaves out padding ({}) as wide as its window ({}); narrower padding is read",
                fmt::join(pool.pads, ", "), to_string(pool.kernel));
  }
  if (!windows.may_start_past_input) return y;

  const Shape declared = spatial_sizes(l, l.list("X")[0].shape);
  const ValueId sizes = is_fixed(declared) ? b.ints(declared) : b.dims(x, 2, Builder::kEnd);
  const ValueId steps = b.divide(b.plus(sizes, b.ints(windows.slack)), b.ints(windows.strides));
  const ValueId last_start = b.minus(b.times(steps, b.ints(windows.strides)), b.ints(windows.before));
  const ValueId is_dropped = b.binary(op::BinaryKind::LessOrEqual, sizes, last_start);
  const auto append = [&](ValueId along, float value) {
    const ValueId pads = b.concat({b.ints(Ints(pool.kernel.size() + 4)), b.cast(along, DType::I64)}, 0);
    return y = b.add(op::PadT{}, {y, pads, b.scalar(value)});
  };
  if (is_max) return append(is_dropped, kLowest);
  const ValueId counted_end = pool.count_padding ? b.plus(sizes, b.ints(windows.before)) : sizes;
  const ValueId is_nan = b.binary(op::BinaryKind::Equal, last_start, counted_end);
  append(b.binary(op::BinaryKind::Xor, is_dropped, is_nan), 0);
  return append(is_nan, NAN);
}

Lowered pooling(const ForeignLayer& l) {
  const std::string type = l.text("pooling_type", "max");
  if (type != "max" && type != "avg") unsupported("pooling type '{}'", type);
  op::PoolT pool;
  pool.kind = type == "max" ? op::PoolKind::Max : op::PoolKind::Average;
  const Ints kernel = l.integers("ksize|kernel_size");
  const bool to_one_cell = std::ranges::count(kernel, 1) == std::ssize(kernel);
  if (l.flag("global_pooling") || (l.flag("adaptive") && to_one_cell)) {
    pool.extent = op::PoolExtent::Global;
  } else if (l.flag("adaptive")) {
    pool.extent = op::PoolExtent::Adaptive;
    pool.kernel = kernel;
  } else {
    pool.kernel = kernel;
    pool.strides = l.integers("strides");
    pool.dilations = l.integers("dilations");
    pool.pads = explicit_pads(l, kernel.size());
    pool.pad_mode = pads_as_same(l) ? op::PadMode::SameUpper : op::PadMode::Explicit;
    pool.ceil_mode = l.flag("ceil_mode") && !pads_as_same(l);
    pool.count_padding = type == "avg" && !l.flag("exclusive", true);
    if (pool.count_padding) check_counted_padding(l, pool);
  }
  return in_layer_layout(l, "X", std::ssize(kernel) + 2, [&](ValueId x) {
    return pool.extent == op::PoolExtent::Window ? pool_with_empty_windows(l, pool, x) : l.b.add(pool, {x});
  });
}

// An absent scale or bias, as a vector that changes nothing.
ValueId channel_vector(const ForeignLayer& l, std::string_view slot, float neutral) {
  if (l.has(slot)) return l.input(slot);
  return l.b.expand(l.b.scalar(neutral), l.b.shape_of(l.input("Mean")));
}

Lowered batch_norm(const ForeignLayer& l) {
  if (!l.flag("use_global_stats") && (!l.flag("is_test", true) || l.flag("trainable_statistics"))) {
    unsupported("training mode; export the model for inference");
  }
  return in_layer_layout(l, "X", l.rank("X"), [&](ValueId x) {
    return l.b.add(
        op::BatchNormT{.epsilon = l.real("epsilon", 1e-5F)},
        {x, channel_vector(l, "Scale", 1), channel_vector(l, "Bias", 0), l.input("Mean"), l.input("Variance")});
  });
}

Lowered affine_channel(const ForeignLayer& l) {
  return in_layer_layout(l, "X", l.rank("X"), [&](ValueId x) { return scale_channels(l, x); });
}

Lowered layer_norm(const ForeignLayer& l) {
  const int64_t axis = l.integer("begin_norm_axis", 1);
  const bool last_axis_only = axis == l.rank("X") - 1;
  // Paddle flattens the scale and the bias.
  const auto shaped = [&](std::string_view slot) {
    if (!l.has(slot) || last_axis_only) return l.optional_input(slot);
    return l.b.reshape(l.input(slot), l.b.dims(l.input("X"), axis, Builder::kEnd));
  };
  return l.b.add(op::LayerNormT{.axis = last_axis_only ? -1 : axis, .epsilon = l.real("epsilon", 1e-5F)},
                 {l.input("X"), shaped("Scale"), shaped("Bias")});
}

op::ResizeT resize_settings(const ForeignLayer& l) {
  const bool corners = l.flag("align_corners", true);
  op::ResizeT resize{.interpolation = op::Interpolation::Linear, .coordinates = op::Coordinates::PytorchHalfPixel};
  if (l.type.starts_with("nearest")) {
    resize.interpolation = op::Interpolation::Nearest;
    resize.coordinates = op::Coordinates::Asymmetric;
    resize.rounding = corners ? op::NearestRounding::HalfUp : op::NearestRounding::Floor;
  } else if (l.type.starts_with("bicubic")) {
    resize.interpolation = op::Interpolation::Cubic;
  } else if (l.integer("align_mode", 1) == 1) {
    resize.coordinates = op::Coordinates::Asymmetric;
  } else if (l.rank("X") != 4 && written_since(l, 3, 3)) {
    // These sample a single cell at the centre, where bilinear and the earlier releases take the first.
    resize.coordinates = op::Coordinates::HalfPixel;
  }
  if (corners) resize.coordinates = op::Coordinates::AlignCorners;
  return resize;
}

// One factor for each axis of the input, or kNoValue if the layer gives sizes.
ValueId resize_factors(const ForeignLayer& l, int64_t spatial_rank) {
  constexpr std::string_view kFactors = "Scale|scale";
  if (l.has("SizeTensor|OutSize")) return kNoValue;
  if (!l.is_constant(kFactors)) {
    const ValueId spatial = l.b.expand(l.input(kFactors), l.b.ints({spatial_rank}));
    return l.b.concat({l.b.floats({1, 1}), spatial}, 0);
  }
  std::vector<float> factors = l.reals(kFactors);
  if (factors.empty() || factors[0] <= 0) return kNoValue;
  factors.resize(static_cast<size_t>(spatial_rank), factors[0]);
  factors.insert(factors.begin(), 2, 1);
  return l.b.floats(factors);
}

ValueId resize_sizes(const ForeignLayer& l, int64_t spatial_rank) {
  if (l.has("SizeTensor|OutSize")) return l.vector("SizeTensor|OutSize");
  Ints sizes{l.count("out_w")};
  if (spatial_rank > 1) sizes.insert(sizes.begin(), l.count("out_h"));
  if (spatial_rank > 2) sizes.insert(sizes.begin(), l.count("out_d"));
  return l.b.ints(sizes);
}

// For an output of one cell, Paddle's bicubic samples half a cell before the first, and our resize takes the first.
// So along such an axis, the first cell is given the value of that sample.
ValueId with_cubic_first_cells(Builder& b, ValueId x, ValueId sizes) {
  constexpr float kSecondCellWeight = -3.0F / 32;
  for (const int64_t axis : {2, 3}) {
    const ValueId first = b.slice(x, axis, 0, 1);
    const ValueId second = b.slice(b.slice(x, axis, 0, 2), axis, -1, Builder::kEnd);
    const ValueId sample = b.plus(first, b.affine(b.minus(second, first), kSecondCellWeight));
    const ValueId is_single = b.binary(op::BinaryKind::Equal, b.slice(sizes, 0, axis, axis + 1), b.integer(1));
    x = b.concat({b.where(is_single, sample, first), b.slice(x, axis, 1, Builder::kEnd)}, axis);
  }
  return x;
}

// Before the _v2 operators, the ratio of sizes took the place of the factor once the output's size was known.
template <bool SamplesByFactor>
Lowered interpolation(const ForeignLayer& l) {
  Builder& b = l.b;
  const int64_t spatial_rank = l.rank("X") - 2;
  require(spatial_rank >= 1 && spatial_rank <= 3, "the input has shape {}; it needs 1 to 3 spatial axes",
          to_string(l.shape("X")));
  const op::ResizeT resize = resize_settings(l);
  const bool is_declared_larger = !l.results.empty() && std::ranges::min(spatial_sizes(l, l.results[0].shape)) > 1;
  const bool corners = resize.coordinates == op::Coordinates::AlignCorners;
  return in_layer_layout(l, "X", l.rank("X"), [&](ValueId x) {
    const ValueId factors = resize_factors(l, spatial_rank);
    const ValueId given = factors != kNoValue ? factors : resize_sizes(l, spatial_rank);
    const Tensor known = b.constant_of(given);
    const auto all_given = [&](const auto& holds) { return known && std::ranges::all_of(known.to_floats(), holds); };
    const auto sizes = [&] {
      if (factors == kNoValue) return b.concat({b.dims(x, 0, 2), given}, 0);
      return b.cast(b.times(b.cast(b.shape_of(x), DType::F32), factors), DType::I64);
    };
    const bool may_shrink_to_one =
        !is_declared_larger && !all_given([&](float value) { return value >= (factors != kNoValue ? 1 : 2); });
    const bool is_centred_cubic = resize.interpolation == op::Interpolation::Cubic && !corners;
    const ValueId source = is_centred_cubic && may_shrink_to_one ? with_cubic_first_cells(b, x, sizes()) : x;
    const bool is_whole = all_given([](float value) { return value == std::floor(value); });
    if (factors != kNoValue && (is_whole || (SamplesByFactor && !corners))) return b.add(resize, {source, factors});
    return b.add(resize, {source, kNoValue, sizes()});
  });
}

Lowered grid_sample(const ForeignLayer& l) {
  const std::string padding = l.text("padding_mode", "zeros");
  const op::GridSampleT sample{
      .interpolation = l.text("mode") == "nearest" ? op::Interpolation::Nearest : op::Interpolation::Linear,
      .fill = padding == "zeros"    ? op::PadFill::Constant
              : padding == "border" ? op::PadFill::Edge
                                    : op::PadFill::Reflect,
      .align_corners = l.flag("align_corners", true)};
  return l.b.add(sample, {l.input("X"), l.input("Grid")});
}

Lowered pixel_shuffle(const ForeignLayer& l) {
  const int64_t factor = l.count("upscale_factor");
  return in_layer_layout(l, "X", 4, [&](ValueId x) { return spread_channels(l.b, x, factor, true); });
}

Lowered channel_shuffle(const ForeignLayer& l) {
  return in_layer_layout(l, "X", 4, [&](ValueId x) {
    Builder& b = l.b;
    const ValueId groups = b.reshape(x, b.concat({b.ints({0, l.count("group|groups"), -1}), b.dims(x, 2, 4)}, 0));
    return b.reshape(b.transpose(groups, {0, 2, 1, 3, 4}), b.shape_of(x));
  });
}

Lowered recurrent(const ForeignLayer& l) {
  const std::string mode = l.text("mode");
  if (mode != "LSTM" && mode != "GRU" && mode != "RNN_TANH") unsupported("mode '{}'", mode);
  const op::Cell cell = mode == "LSTM" ? op::Cell::Lstm : mode == "GRU" ? op::Cell::Gru : op::Cell::Tanh;
  const bool bidirectional = l.flag("is_bidirec");
  const auto count = static_cast<size_t>(l.count("num_layers", 1) * (bidirectional ? 2 : 1));
  // Every direction's two matrices come first, and then its two biases.
  const std::vector<ValueId> weights = l.inputs("WeightList");
  const std::vector<ValueId> states = l.inputs("PreState");
  require(weights.size() == 4 * count && states.size() == (cell == op::Cell::Lstm ? 2 : 1),
          "{} weights and {} states do not suit {} {} directions", weights.size(), states.size(), count, mode);

  std::vector<RecurrentLayer> directions;
  for (size_t i = 0; i < count; ++i) {
    const auto first = [&](ValueId state) { return l.b.gather(state, l.b.integer(static_cast<int64_t>(i)), 0); };
    directions.push_back({.cell = cell,
                          .reverse = bidirectional && i % 2 == 1,
                          .hidden = l.count("hidden_size"),
                          .input_weights = weights[2 * i],
                          .hidden_weights = weights[2 * i + 1],
                          .input_bias = weights[2 * (count + i)],
                          .hidden_bias = weights[2 * (count + i) + 1],
                          .first_h = first(states[0]),
                          .first_c = cell == op::Cell::Lstm ? first(states[1]) : kNoValue});
  }
  std::vector<ValueId> results =
      recurrent_stack(l.b, l.input("Input"), directions, bidirectional, l.optional_input("SequenceLength"));
  results.insert(results.begin() + 1, kNoValue);
  return results;
}

constexpr OperatorRow kLayerRows[] = {
    {"conv2d depthwise_conv2d", "conv2d depthwise_conv2d", "Input Filter", "Output", convolution},
    {"conv2d_transpose depthwise_conv2d_transpose", "conv2d_transpose depthwise_conv2d_transpose",
     "Input Filter output_size", "Output", transposed_convolution},
    {"pool2d pool3d max_pool2d_with_index", "pool2d pool3d max_pool2d_with_index", "X ksize", "Out", pooling},
    {"batch_norm sync_batch_norm", "batch_norm sync_batch_norm", "X Mean Variance Scale Bias", "Y", batch_norm},
    {"affine_channel", "affine_channel", "X Scale Bias", "Out", affine_channel},
    {"group_norm instance_norm", "group_norm instance_norm", "X Scale Bias", "Y", lower_group_norm},
    {"layer_norm", "layer_norm", "X Scale Bias", "Y", layer_norm},
    {"nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp", "", "", "Out",
     interpolation<false>},
    {"nearest_interp_v2 linear_interp_v2 bilinear_interp_v2 bicubic_interp_v2 trilinear_interp_v2",
     "nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp", "X OutSize SizeTensor Scale",
     "Out", interpolation<true>},
    {"grid_sampler", "grid_sample", "X Grid", "Output", grid_sample},
    {"pixel_shuffle", "pixel_shuffle", "X", "Out", pixel_shuffle},
    {"shuffle_channel channel_shuffle", "shuffle_channel channel_shuffle", "X", "Out", channel_shuffle},
    {"rnn", "rnn", "Input PreState WeightList SequenceLength DropoutState", "Out DropoutState State", recurrent},
};

}  // namespace

std::span<const OperatorRow> layer_rows() { return kLayerRows; }

}  // namespace bitfold::paddle
