#include "graph/validate.h"

#include <algorithm>
#include <cmath>

#include "graph/limits.h"

namespace bitfold {
namespace {

void check_quantization(const Value& value) {
  const Quantization& quantization = *value.quantization;
  require(!value.is_constant(), "tensor '{}' is a constant, and cannot have activation scales", value.name);
  require(!quantization.scales.empty() && quantization.scales.size() == quantization.zero_points.size(),
          "int8 tensor '{}' has {} scales and {} zero points; it needs one of each, or one of each per channel",
          value.name, quantization.scales.size(), quantization.zero_points.size());
  for (const float scale : quantization.scales) {
    require(std::isnormal(scale) && scale > 0, "int8 tensor '{}' has scale {}; scales are finite and above zero",
            value.name, scale);
  }
}

void check_weight_grid(const Value& value) {
  const WeightGrid& grid = *value.packed;
  if (grid.shape.size() < 2 || element_count(grid.shape) == 0) {
    fail("quantized weights '{}' have shape {}; they need rows and channels", value.name, to_string(grid.shape));
  }
  require(grid.bits >= 2 && grid.bits <= 8 && grid.block >= 0,
          "quantized weights '{}' have {} bits in blocks of {}; 2 to 8 bits are accepted", value.name, grid.bits,
          grid.block);
  const auto needed = static_cast<size_t>(grid.rows() * grid.blocks());
  require(grid.scales.size() == needed && (grid.symmetric() || grid.offsets.size() == needed),
          "quantized weights '{}' have {} scales and {} offsets; they need {} weight scales", value.name,
          grid.scales.size(), grid.offsets.size(), needed);
  const auto finite = [](float x) { return std::isfinite(x); };
  require(std::ranges::all_of(grid.scales, finite) && std::ranges::all_of(grid.offsets, finite),
          "quantized weights '{}' have a scale or offset that is not finite", value.name);
}

class Validator {
 public:
  explicit Validator(const Graph& graph) : graph_(graph), defined_(graph.values.size()) {
    for (size_t id = 0; id < graph.values.size(); ++id) defined_[id] = graph.values[id].is_constant();
  }

  void define(ValueId id) {
    require(!is_defined(id), "tensor '{}' is made more than once", graph_[id].name);
    defined_[static_cast<size_t>(id)] = true;
  }

  void use(ValueId id) const {
    require(is_defined(id), "tensor '{}' is read before anything makes it", graph_[id].name);
  }

  void check_nodes(const std::vector<Node>& nodes, int depth) {
    require(depth <= limits::kBlockNesting, "blocks nest more than {} deep", limits::kBlockNesting);
    node_count_ += nodes.size();
    require(node_count_ <= limits::kNodes, "the graph has more than {} nodes", limits::kNodes);
    for (const Node& node : nodes) in_context(node.describe(), [&] { check_node(node, depth); });
  }

 private:
  bool is_defined(ValueId id) const {
    require(id >= 0 && id < std::ssize(defined_), "tensor number {} does not exist", id);
    return defined_[static_cast<size_t>(id)];
  }

  void check_node(const Node& node, int depth) {
    require(node.op.value != nullptr && node.op.type > op::Op::NONE && node.op.type <= op::Op::MAX,
            "operator number {} is unknown to this version of bitfold", static_cast<int>(node.op.type));
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) use(id);
    }
    if (const auto* conv = node.as<op::ConvT>()) check_layer(node, *conv);
    const size_t blocks = node.as<op::IfT>() != nullptr ? 2 : 0;
    require(node.blocks.size() == blocks, "found {} blocks; it takes {}", node.blocks.size(), blocks);
    for (const Block& block : node.blocks) {
      check_nodes(block.nodes, depth + 1);
      require(block.outputs.size() == node.outputs.size(), "a block gives {} outputs, but the node has {}",
              block.outputs.size(), node.outputs.size());
      for (const ValueId id : block.outputs) use(id);
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) define(id);
    }
  }

  void check_layer(const Node& node, const op::ConvT& conv) const {
    require(node.input(kConvData) != kNoValue && node.input(kConvWeights) != kNoValue, "it lacks its data or weights");
    require(conv.form <= op::ConvForm::MAX && conv.arithmetic <= op::Arithmetic::MAX &&
                conv.activation <= op::ActivationKind::MAX,
            "its form, arithmetic or activation is unknown to this version of bitfold");
    const Value& data = graph_[node.input(kConvData)];
    const Value& weights = graph_[node.input(kConvWeights)];
    require(conv.arithmetic == op::Arithmetic::Float || weights.packed != nullptr,
            "an integer layer needs quantized weights with weight scales, and '{}' has none", weights.name);
    require(conv.arithmetic != op::Arithmetic::Static || data.quantization.has_value(),
            "an int8 layer needs an input scale, and '{}' has none", data.name);
  }

  const Graph& graph_;
  std::vector<bool> defined_;
  size_t node_count_ = 0;
};

}  // namespace

void validate(const Graph& graph) {
  for (const Value& value : graph.values) {
    if (value.quantization) check_quantization(value);
    if (value.packed) check_weight_grid(value);
  }
  Validator validator(graph);
  for (const ValueId id : graph.inputs) validator.define(id);
  validator.check_nodes(graph.nodes, 0);
  for (const ValueId id : graph.outputs) validator.use(id);
}

}  // namespace bitfold
