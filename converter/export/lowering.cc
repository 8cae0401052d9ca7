#include "converter/export/lowering.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "converter/import/builder.h"
#include "runtime_min/ops/window.h"

namespace bitfold {
namespace {

class Lowering {
 public:
  using Keeps = std::function<bool(const Graph&, const Node&)>;

  Lowering(Graph graph, const Keeps& keeps) : keeps_(keeps) { build_.graph = std::move(graph); }

  Graph run() {
    std::vector<Node> nodes = lowered(std::exchange(build_.graph.nodes, {}));
    build_.graph.nodes = std::move(nodes);
    return build_.finish();
  }

 private:
  using Activation = op::ActivationKind;
  using Binary = op::BinaryKind;
  using Ints = Builder::Ints;
  using Unary = op::UnaryKind;

  // Replacements are simpler each time, so this recurses only a few levels.
  std::vector<Node> lowered(std::vector<Node> nodes) {
    std::vector<Node> result;
    for (Node& node : nodes) {
      for (Block& block : node.blocks) block.nodes = lowered(std::move(block.nodes));
      build_.set_origins(node.origins);
      in_context(node.describe(), [&] {
        spell_out_window(node);
        if (!keeps_(build_.graph, node)) replace(node);
      });
      if (build_.graph.nodes.empty()) {
        result.push_back(std::move(node));
        continue;
      }
      build_.graph.nodes.back().outputs = node.outputs;
      std::ranges::move(lowered(std::exchange(build_.graph.nodes, {})), std::back_inserter(result));
    }
    return result;
  }

  // Adds the replacements, if there are any, the one that gives the result last.
  void replace(const Node& node) {
    if (const auto* conv = node.as<op::ConvT>(); conv != nullptr && !is_bare_conv(node)) split_conv(node, *conv);
    if (const auto* activate = node.as<op::ActivateT>()) expand_activation(*activate, node.input(0));
    if (const auto* norm = node.as<op::LayerNormT>()) expand_layer_norm(node, *norm);
    if (const auto* attention = node.as<op::AttentionT>()) expand_attention(node, *attention);
    if (const auto* pool = node.as<op::PoolT>(); pool != nullptr && pool->extent == op::PoolExtent::Adaptive) {
      expand_adaptive_pool(*pool, node.input(0));
    }
    if (node.as<op::RotaryT>() != nullptr) expand_rotary(node);
    if (const auto* binary = node.as<op::BinaryT>();
        binary != nullptr && binary->kind == Binary::Mod && build_.graph[node.input(0)].dtype == DType::F32) {
      const ValueId quotient = build_.unary(Unary::Floor, build_.divide(node.input(0), node.input(1)));
      build_.minus(node.input(0), build_.times(quotient, node.input(1)));
    }
  }

  // The dimensions of x, free where the hints do not say.
  Shape hinted_shape(ValueId x, size_t rank) const {
    const std::optional<Shape>& shape = build_.graph[x].shape;
    return shape && shape->size() == rank ? *shape : Shape(rank, kFreeDim);
  }

  void spell_out_window(Node& node) const {
    if (auto* pool = node.as<op::PoolT>(); pool != nullptr && pool->extent == op::PoolExtent::Window) {
      spell_out(*pool, pool->kernel, node.input(0), nullptr);
    }
    auto* conv = node.as<op::ConvT>();
    if (conv == nullptr || conv->form == op::ConvForm::Dense) return;
    const std::optional<Shape>& weights = build_.graph[node.input(kConvWeights)].shape;
    if (!weights || weights->size() < 3 || !is_fixed(Shape(weights->begin() + 2, weights->end()))) {
      require(conv->output_size.empty() &&
                  (conv->pads.empty() || (weights && conv->pads.size() + 4 == 2 * weights->size())),
              "the shape of its weights is not known");
      return;
    }
    spell_out(*conv, {weights->begin() + 2, weights->end()}, node.input(kConvData),
              conv->form == op::ConvForm::Transposed ? conv : nullptr);
  }

  template <class Window>
  void spell_out(Window& window, const Ints& kernel, ValueId x, op::ConvT* transposed) const {
    constexpr int64_t kAnySize = 1 << 24;
    Shape input = hinted_shape(x, kernel.size() + 2);
    const bool is_free = !is_fixed(Shape(input.begin() + 2, input.end()));
    std::ranges::replace(input, kFreeDim, kAnySize);
    WindowAttributes attributes{kernel, window.strides, window.dilations, window.pad_mode, window.pads};
    attributes.may_overhang = std::is_same_v<Window, op::PoolT>;
    require(transposed == nullptr || transposed->output_size.empty() || !is_free,
            "its output size is fixed but its input's is not; fix the model's with --input-shape");
    const std::vector<WindowAxis> axes =
        transposed != nullptr
            ? resolve_transposed_window(attributes, input, transposed->output_padding, transposed->output_size)
            : resolve_window(attributes, input);
    const size_t count = axes.size();
    window.strides = window.dilations = Ints(count);
    window.pads = Ints(2 * count);
    if (transposed != nullptr) {
      transposed->output_size.clear();
      transposed->output_padding.resize(count);
    }
    for (size_t axis = 0; axis < count; ++axis) {
      window.strides[axis] = axes[axis].stride;
      window.dilations[axis] = axes[axis].dilation;
      window.pads[axis] = axes[axis].pad_before;
      window.pads[count + axis] = std::max<int64_t>(axes[axis].pad_after, 0);
      if (transposed != nullptr) transposed->output_padding[axis] -= std::min<int64_t>(axes[axis].pad_after, 0);
    }
    const bool is_strided = std::ranges::any_of(window.strides, [](int64_t stride) { return stride > 1; });
    if (window.pad_mode >= op::PadMode::SameUpper && is_free && is_strided && transposed == nullptr) {
      window.pads.clear();
    } else {
      window.pad_mode = op::PadMode::Explicit;
    }
  }

  void split_conv(const Node& node, const op::ConvT& conv) {
    op::ConvT bare = conv;
    bare.activation = Activation::None;
    bare.post_scale = 1;
    bare.post_shift = 0;
    bare.late_residual = false;
    const ValueId residual = node.input(kConvResidual);
    ValueId y = build_.add(bare, {node.input(kConvData), node.input(kConvWeights), node.input(kConvBias)});
    build_.graph[y].shape = build_.graph[node.outputs[0]].shape;
    if (residual != kNoValue && !conv.late_residual) y = build_.plus(y, residual);
    if (conv.activation != Activation::None) {
      y = build_.add(op::ActivateT{.kind = conv.activation, .alpha = conv.alpha, .beta = conv.beta},
                     {y, node.input(kConvSlope)});
    }
    y = build_.affine(y, conv.post_scale, conv.post_shift);
    if (residual != kNoValue && conv.late_residual) build_.plus(y, residual);
  }

  // The formulas are written as PyTorch exports them, which is the form that runtimes recognize.
  void expand_activation(const op::ActivateT& activate, ValueId x) {
    const auto gate = [&](ValueId curve) { build_.affine(build_.times(x, build_.affine(curve, 1, 1)), 0.5F); };
    if (activate.kind == Activation::Swish) {
      build_.times(x, build_.activate(Activation::Sigmoid, build_.affine(x, activate.alpha)));
    } else if (activate.kind == Activation::HardSwish) {
      build_.times(x, build_.activate(Activation::HardSigmoid, x, activate.alpha, activate.beta));
    } else if (activate.kind == Activation::HardSigmoid) {
      build_.activate(Activation::Clip, build_.affine(x, activate.alpha, activate.beta), 0, 1);
    } else if (activate.kind == Activation::Gelu) {
      gate(build_.unary(Unary::Erf, build_.divide(x, build_.scalar(std::numbers::sqrt2_v<float>))));
    } else if (activate.kind == Activation::GeluTanh) {
      const ValueId cubic = build_.plus(x, build_.affine(build_.binary(Binary::Pow, x, build_.scalar(3)), 0.044715F));
      gate(build_.activate(Activation::Tanh, build_.affine(cubic, std::sqrt(2 / std::numbers::pi_v<float>))));
    }
  }

  void expand_layer_norm(const Node& node, const op::LayerNormT& norm) {
    ValueId x = node.input(0);
    const std::optional<Shape> shape = build_.graph[x].shape;
    require(norm.axis < 0 ? norm.axis >= -8 : shape.has_value(), "the rank of its input is not known");
    Ints axes(norm.axis < 0 ? static_cast<size_t>(-norm.axis) : shape->size() - resolve_axis(norm.axis, shape->size()));
    std::iota(axes.begin(), axes.end(), -std::ssize(axes));
    if (!norm.rms) x = build_.minus(x, build_.reduce(op::ReduceKind::Mean, x, axes, true));
    const ValueId squares = build_.binary(Binary::Pow, x, build_.scalar(2));
    const ValueId variance = build_.affine(build_.reduce(op::ReduceKind::Mean, squares, axes, true), 1, norm.epsilon);
    x = build_.divide(x, build_.unary(Unary::Sqrt, variance));
    if (node.input(1) != kNoValue) x = build_.times(x, node.input(1));
    if (node.input(2) != kNoValue) build_.plus(x, node.input(2));
  }

  // Keys or values with one head for each of q's.
  ValueId repeat_heads(ValueId x, ValueId q) {
    const auto heads = [&](ValueId id) {
      const std::optional<Shape>& shape = build_.graph[id].shape;
      return !shape ? kFreeDim : shape->size() < 3 ? 1 : shape->end()[-3];
    };
    if (heads(x) == 1 || heads(q) == 1 || (heads(x) == heads(q) && heads(x) != kFreeDim)) return x;
    const ValueId wanted = build_.binary(Binary::Max, build_.extent(q, -3), build_.extent(x, -3));
    const ValueId repeats = build_.divide(wanted, build_.extent(x, -3));
    return build_.gather(x, build_.divide(build_.count_to(wanted), repeats), -3);
  }

  void expand_attention(const Node& node, const op::AttentionT& attention) {
    const ValueId q = node.input(0);
    ValueId scores = build_.affine(build_.matmul(q, repeat_heads(node.input(1), q), false, true), attention.scale);
    if (node.input(3) != kNoValue) scores = build_.plus(scores, node.input(3));
    ValueId weights = build_.add(op::SoftmaxT{}, {scores});
    // A query that the mask hides from every key gives zeros.
    if (node.input(3) != kNoValue)
      weights = build_.where(build_.unary(Unary::IsNan, weights), build_.scalar(0), weights);
    build_.matmul(weights, repeat_heads(node.input(2), q));
  }

  void expand_rotary(const Node& node) {
    const std::vector<ValueId> halves = build_.add(op::SplitT{.axis = -1}, {node.input(0)}, 2);
    const ValueId turned = build_.concat({build_.unary(Unary::Neg, halves[1]), halves[0]}, -1);
    const ValueId direct = build_.times(node.input(0), node.input(1));
    build_.plus(direct, build_.times(turned, node.input(2)));
  }

  // [length, size]: column i averages the cells that overlap the i-th of `size` equal parts of the axis.
  ValueId averaging_matrix(ValueId length, int64_t size) {
    const ValueId parts = build_.integer(size);
    const ValueId cell_start = build_.unsqueeze(build_.times(build_.count_to(length), parts), {1});
    const ValueId part_start = build_.times(build_.count_to(parts), length);
    const ValueId starts_before = build_.binary(Binary::Less, cell_start, build_.plus(part_start, length));
    const ValueId ends_after = build_.binary(Binary::Less, part_start, build_.plus(cell_start, parts));
    const ValueId overlaps = build_.cast(build_.binary(Binary::And, starts_before, ends_after), DType::F32);
    return build_.divide(overlaps, build_.reduce(op::ReduceKind::Sum, overlaps, {0}, true));
  }

  void expand_adaptive_pool(const op::PoolT& pool, ValueId x) {
    const Shape input = hinted_shape(x, pool.kernel.size() + 2);
    Ints window;
    for (size_t axis = 0; axis < pool.kernel.size(); ++axis) {
      require(pool.kernel[axis] > 0, "its output size must be positive");
      const int64_t length = input[axis + 2];
      if (length > 0 && length % pool.kernel[axis] == 0) window.push_back(length / pool.kernel[axis]);
    }
    if (element_count(pool.kernel) == 1) {
      build_.add(op::PoolT{.kind = pool.kind, .extent = op::PoolExtent::Global}, {x});
    } else if (window.size() == pool.kernel.size()) {
      build_.add(op::PoolT{.kind = pool.kind, .kernel = window, .strides = window}, {x});
    } else if (pool.kind == op::PoolKind::Average) {
      // Each spatial axis in turn moves to the end, and is averaged there.
      Ints rotation(input.size());
      std::iota(rotation.begin(), rotation.end(), 0);
      std::rotate(rotation.begin() + 2, rotation.begin() + 3, rotation.end());
      for (const int64_t size : pool.kernel) {
        const ValueId matrix = averaging_matrix(build_.extent(x, 2), size);
        x = build_.matmul(build_.transpose(x, rotation), matrix);
      }
    }
  }

  Builder build_;
  const Keeps& keeps_;
};

}  // namespace

Graph lower(Graph graph, const std::function<bool(const Graph&, const Node&)>& keeps) {
  return Lowering(std::move(graph), keeps).run();
}

bool is_bare_conv(const Node& node) {
  const op::ConvT& conv = *node.as<op::ConvT>();
  return node.input(kConvResidual) == kNoValue && conv.activation == op::ActivationKind::None && conv.post_scale == 1 &&
         conv.post_shift == 0;
}

bool saturation_clips(op::ActivationKind kind, float alpha, float beta, const Quantization& quantization) {
  if (quantization.per_channel()) return false;
  const auto code = [&](float real) { return quantize_value(real, quantization.scale(), quantization.zero_point()); };
  if (kind == op::ActivationKind::Relu) return code(0) == 0;
  return kind == op::ActivationKind::Clip && code(alpha) == 0 && code(beta) == UINT8_MAX;
}

}  // namespace bitfold
