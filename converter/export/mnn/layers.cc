#include "converter/export/mnn/layers.h"

#include <algorithm>
#include <cmath>

#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "encoder/idst.h"

namespace bitfold::mnn {
namespace {

// A window's attributes for two axes. One in a single dimension gets a width of 1.
struct Window2d {
  Ints kernel{1, 1};
  Ints strides{1, 1};
  Ints dilations{1, 1};
  Ints pads{0, 0, 0, 0};
  PadMode pad_mode = PadMode::Explicit;

  template <class Attributes>
  Window2d(const Attributes& attributes, const std::vector<int64_t>& sizes) {
    const size_t axes = sizes.size();
    if (axes > 2) unsupported("{} spatial axes", axes);
    if (attributes.pad_mode == op::PadMode::SameLower) unsupported("SAME_LOWER padding of a free size");
    if (attributes.pad_mode == op::PadMode::SameUpper) pad_mode = PadMode::Same;
    for (size_t axis = 0; axis < axes; ++axis) {
      kernel[axis] = narrowed(sizes)[axis];
      strides[axis] = narrowed(attributes.strides).at(axis);
      dilations[axis] = narrowed(attributes.dilations).at(axis);
      if (pad_mode == PadMode::Same) continue;
      pads[axis] = narrowed(attributes.pads).at(axis);
      pads[2 + axis] = narrowed(attributes.pads).at(axes + axis);
    }
    if (std::ranges::min(pads) < 0) unsupported("negative padding");
  }

  bool is_padded() const { return std::ranges::max(pads) > 0; }
};

class ConvWriter {
 public:
  ConvWriter(NetWriter& net, const Graph& graph, const Node& node, bool in_int8)
      : net_(net),
        graph_(graph),
        node_(node),
        conv_(*node.as<op::ConvT>()),
        weights_(constant_weights(graph, node)),
        shape_(*weights_.shape),
        window_(conv_, {shape_.begin() + 2, shape_.end()}),
        channels_(shape_[1]) {
    if (in_int8) rounding_ = clipped(*rounding_of(graph[node.outputs[0]]));
    if (weights_.packed && weights_.packed->blocks() > 1 && !is_transposed()) {
      const int64_t block = weights_.packed->block;
      if (block % kBlockMultiple != 0) unsupported("blocks of {} (use a multiple of {})", block, kBlockMultiple);
      channels_ = round_up(channels_, block);
    }
    if (!net.is_dry_run()) load_parameters();
  }

  TensorId write(TensorId x) {
    TensorId y = 0;
    if (conv_.form == op::ConvForm::Dense) {
      y = write_dense(x);
    } else if (shape_.size() == 3) {
      y = net_.squeeze(write_groups(net_.unsqueeze(x, {3})), {3});
    } else {
      y = write_groups(x);
    }
    const bool clips_apart = conv_.activation == op::ActivationKind::Clip && !is_relu6() && !rounding_;
    return clips_apart ? net_.clip(y, conv_.alpha, conv_.beta) : y;
  }

 private:
  static const Value& constant_weights(const Graph& graph, const Node& node) {
    const Value& weights = graph[node.inputs[kConvWeights]];
    const ValueId bias = node.input(kConvBias);
    if (!weights.is_constant() || (bias != kNoValue && !graph[bias].constant)) unsupported("computed weights or bias");
    const op::ConvT& conv = *node.as<op::ConvT>();
    const Shape& shape = *weights.shape;
    const bool fits = (conv.form == op::ConvForm::Dense ? shape.size() == 2 : shape.size() > 2) &&
                      element_count(shape) > 0 && conv.groups > 0 && shape[0] % conv.groups == 0 &&
                      (bias == kNoValue || graph[bias].constant->size() == shape[0]);
    require(fits, "its weights of shape {} do not suit its bias and its {} groups", to_string(shape), conv.groups);
    return weights;
  }

  bool is_transposed() const { return conv_.form == op::ConvForm::Transposed; }
  bool is_depthwise() const { return conv_.groups > 1 && conv_.groups == shape_[0] && shape_[1] == 1; }
  bool is_relu6() const { return conv_.activation == op::ActivationKind::Clip && conv_.alpha == 0 && conv_.beta == 6; }

  // In int8 MNN ignores the upper limit of its fused Relu6, so limits go in the output's range of codes.
  GridT clipped(GridT grid) const {
    const auto code = [&](float real) {
      return std::clamp(std::nearbyint(real / grid.scale) + grid.zero, -128.0F, 127.0F);
    };
    if (conv_.activation == op::ActivationKind::Relu) grid.low = grid.zero;
    if (conv_.activation == op::ActivationKind::Clip) {
      grid.low = code(conv_.alpha);
      grid.high = code(conv_.beta);
    }
    return grid;
  }

  // MNN's scales for a transposed convolution do not run along output channels, so that is written in float.
  void load_parameters() {
    const ValueId bias = node_.input(kConvBias);
    bias_ =
        bias == kNoValue ? Tensor::zeros(DType::F32, {shape_[0]}) : graph_[bias].constant->load().reshaped({shape_[0]});
    if (weights_.packed && !is_transposed()) {
      codes_.resize(static_cast<size_t>(element_count(shape_)));
      unpack_codes(*weights_.packed, 0, codes_);
    } else {
      floats_ = unpacked_weights(weights_).load();
    }
  }

  TensorId write_dense(TensorId x) {
    const Ints sizes = narrowed(shape_);
    const TensorId y = write_groups(net_.reshape(x, net_.ints({-1, sizes[1], 1, 1})));
    const std::optional<Shape>& input = graph_[node_.inputs[kConvData]].shape;
    if (input && input->size() == 2) return net_.reshape(y, net_.ints({-1, sizes[0]}));
    const TensorId leading = net_.slice(net_.shape_of(x), 0, 0, -1);
    return net_.reshape(y, net_.add(Operator::Concat, AxisT{}, {leading, net_.ints({sizes[0]})}));
  }

  // MNN's own groups are wrong in its integer and transposed kernels.
  TensorId write_groups(TensorId x) {
    if (conv_.groups == 1 || is_depthwise()) return write_rows(x, 0, shape_[0]);
    const auto groups = static_cast<size_t>(conv_.groups);
    const SplitT split{.axis = 1, .sizes = Ints(groups, narrowed(shape_)[1]), .style = SplitStyle::Sizes};
    Ints parts = net_.add_op(Operator::Split, NetWriter::parameters(split), {x}, std::vector(groups, net_.rounding(x)));
    const int64_t rows = shape_[0] / conv_.groups;
    for (int64_t group = 0; group < conv_.groups; ++group) parts[group] = write_rows(parts[group], group * rows, rows);
    return net_.add(Operator::Concat, AxisT{.axis = 1}, parts, rounding_);
  }

  TensorId write_rows(TensorId x, int64_t first, int64_t rows) {
    // MNN has no short last block, so channels of zeros fill it.
    if (channels_ > shape_[1]) x = net_.pad(x, narrowed({0, 0, 0, 0, 0, channels_ - shape_[1], 0, 0}));
    ConvT layer;
    layer.window = std::make_unique<WindowT>(window_for(rows));
    if (!net_.is_dry_run()) layer.bias = bias_.rows(first, rows).to_floats();
    if (!codes_.empty()) layer.packed = std::make_unique<PackedWeightsT>(packed_rows(first, rows));
    if (floats_) {
      const Tensor part = floats_.rows(first, rows);
      layer.weights = (is_transposed() && !is_depthwise() ? swap_conv_channels(part, 1) : part).to_floats();
    }
    const Operator type = is_depthwise() ? (is_transposed() ? Operator::DepthwiseDeconv : Operator::DepthwiseConv)
                                         : (is_transposed() ? Operator::Deconv : Operator::Conv);
    return net_.add(type, std::move(layer), {net_.in_format(x, Format::Packed)}, rounding_);
  }

  WindowT window_for(int64_t rows) const {
    WindowT window{.kernel_x = window_.kernel[1],
                   .kernel_y = window_.kernel[0],
                   .stride_x = window_.strides[1],
                   .stride_y = window_.strides[0],
                   .dilation_x = window_.dilations[1],
                   .dilation_y = window_.dilations[0],
                   .pad_mode = window_.pad_mode,
                   .groups = static_cast<int32_t>(is_depthwise() ? rows : 1),
                   .outputs = static_cast<int32_t>(rows),
                   .inputs = static_cast<int32_t>(is_depthwise() ? rows : channels_),
                   .relu = conv_.activation == op::ActivationKind::Relu && !rounding_,
                   .relu6 = is_relu6() && !rounding_};
    if (window_.is_padded()) window.pads = window_.pads;
    if (is_transposed()) {
      window.output_pads = narrowed(conv_.output_padding);
      window.output_pads.resize(2);
    }
    return window;
  }

  // MNN's int8 kernels misread 4-bit streams on x86, so those codes go in a wider one.
  int stream_bits() const {
    const int bits = weights_.packed->bits;
    if (!rounding_) return bits;
    return is_depthwise() ? 8 : bits == 4 ? 5 : bits;
  }

  PackedWeightsT packed_rows(int64_t first, int64_t rows) const {
    const bitfold::PackedWeights& all = *weights_.packed;
    WeightGrid grid{.shape = {rows, channels_, all.taps()}, .bits = stream_bits(), .block = all.block};
    grid.scales.assign(all.scales.begin() + first * all.blocks(), all.scales.begin() + (first + rows) * all.blocks());
    std::vector<int8_t> codes(static_cast<size_t>(rows * grid.row_size()));
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(codes_.begin() + (first + row) * all.row_size(), all.row_size(),
                  codes.begin() + row * grid.row_size());
    }
    const Tensor stream = pack_weights(grid, codes, false)->stream;

    PackedWeightsT packed{.stream = {stream.data<int8_t>(), stream.data<int8_t>() + stream.size()},
                          .form = 1,
                          .multiplier = 1,
                          .bits = grid.bits,
                          .wide_header = has_wide_header(grid)};
    if (all.symmetric()) {
      packed.scales = std::move(grid.scales);
      return packed;
    }
    packed.lowest_code = -(1 << (grid.bits - 1));
    packed.pairs = static_cast<int32_t>(grid.scales.size());
    auto offset = all.offsets.begin() + first * all.blocks();
    for (const float scale : grid.scales) {
      packed.scales.insert(packed.scales.end(), {*offset++ + static_cast<float>(packed.lowest_code) * scale, scale});
    }
    return packed;
  }

  NetWriter& net_;
  const Graph& graph_;
  const Node& node_;
  const op::ConvT& conv_;
  const Value& weights_;
  Shape shape_;
  Window2d window_;
  int64_t channels_;  // per group, as written
  Rounding rounding_;
  Tensor bias_;
  Tensor floats_;
  std::vector<int8_t> codes_;
};

// MNN keeps a last window that lies wholly in the padding, which our ceil mode drops.
bool rounds_size_up(const Graph& graph, const Node& node, const Window2d& window) {
  const op::PoolT& pool = *node.as<op::PoolT>();
  if (!pool.ceil_mode) return false;
  const std::optional<Shape>& input = graph[node.inputs[0]].shape;
  bool keeps = false;
  bool drops = false;
  for (size_t axis = 0; axis < pool.kernel.size(); ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t size = input && input->size() > axis + 2 ? (*input)[axis + 2] : kFreeDim;
    // For a free size, every remainder is possible.
    const int64_t span = size + window.pads[axis] + window.pads[2 + axis] - window.kernel[axis];
    const int64_t overhang = size < 0 ? stride - 1 : round_up(span, stride) - span;
    const bool outside = overhang > 0 && overhang + window.pads[2 + axis] >= window.kernel[axis];
    drops |= outside;
    keeps |= overhang > 0 && (!outside || size < 0);
  }
  if (keeps && drops) unsupported("ceil mode with a window that may lie outside the image");
  return keeps;
}

}  // namespace

bool runs_in_int8(const Graph& graph, const Node& node) {
  const op::ConvT& conv = *node.as<op::ConvT>();
  if (conv.arithmetic != op::Arithmetic::Static || conv.form == op::ConvForm::Transposed) return false;
  const bitfold::PackedWeights& weights = *graph[node.inputs[kConvWeights]].packed;
  return graph[node.outputs[0]].quantization && weights.blocks() == 1 && (weights.symmetric() || conv.groups == 1);
}

TensorId write_conv(NetWriter& net, const Graph& graph, const Node& node, TensorId x) {
  return ConvWriter(net, graph, node, net.rounding(x).has_value()).write(x);
}

TensorId write_pool(NetWriter& net, const Graph& graph, const Node& node, TensorId x) {
  const op::PoolT& pool = *node.as<op::PoolT>();
  if (pool.extent == op::PoolExtent::Adaptive) unsupported("adaptive windows of unequal sizes");
  const bool global = pool.extent == op::PoolExtent::Global;
  const std::optional<Shape>& input = graph[node.inputs[0]].shape;
  if (global && !input) unsupported("an input of unknown rank");
  const size_t rank = global ? input->size() : pool.kernel.size() + 2;
  if (rank != 3 && rank != 4) unsupported("an input of rank {}", rank);
  if (rank == 3) x = net.unsqueeze(x, {3});

  const Window2d window(global ? op::PoolT{} : pool, global ? Shape{} : pool.kernel);
  if (std::ranges::max(window.dilations) > 1) unsupported("dilations");
  PoolT settings{.global = global,
                 .kernel_x = window.kernel[1],
                 .kernel_y = window.kernel[0],
                 .stride_x = window.strides[1],
                 .stride_y = window.strides[0],
                 .average = pool.kind == op::PoolKind::Average,
                 .pad_mode = window.pad_mode,
                 .ceil_mode = !global && rounds_size_up(graph, node, window),
                 .counting = Counting::WithoutPadding};
  const bool counts_padding = settings.average && pool.count_padding;
  if (counts_padding && window.pad_mode == PadMode::Same) unsupported("counted SAME padding of a free size");
  if (window.is_padded() && counts_padding) {
    x = net.pad(x, {0, 0, window.pads[0], window.pads[1], 0, 0, window.pads[2], window.pads[3]});
  } else if (window.is_padded()) {
    settings.pads = window.pads;
  }
  // MNN's int8 max pooling is wrong on x86. A scale that differs in its last bit makes it run in float.
  Rounding rounding = net.rounding(x);
  if (rounding) rounding->scale = std::nextafter(rounding->scale, INFINITY);
  const TensorId y = net.add(Operator::Pool, settings, {net.in_format(x, Format::Packed)}, rounding);
  return rank == 3 ? net.squeeze(y, {3}) : y;
}

}  // namespace bitfold::mnn
