#include "quantizer/placement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bitfold::quantizer {
namespace {

// Maps with fewer positions than this cost nothing to keep in float.
constexpr int64_t kSmallMap = 8;
// A residual stream stays in float if the layer that reads it is this many times wider.
constexpr int64_t kNarrowStream = 3;
// A few of a layer's rows are enough to tell which inputs it leans on.
constexpr int64_t kImportanceRows = 128;

struct ChannelOrigin {
  ValueId value;
  int64_t channel;
};

bool is_channel_axis(const Value& value, int64_t axis) {
  return axis == 1 || (value.shape && axis + std::ssize(*value.shape) == 1);
}

// Where each channel of an output comes from, if the node moves whole channels and their numbers are known.
std::vector<ChannelOrigin> channel_origins(const Graph& graph, const Node& node, size_t index) {
  std::vector<ChannelOrigin> origins;
  const std::vector<ValueId> inputs = moved_inputs(graph, node);
  if (inputs.empty() || node.outputs[index] == kNoValue) return {};
  const Value& input = graph[inputs[0]];
  const int64_t channels = channel_count(graph[node.outputs[index]]);
  const auto add_run = [&](ValueId value, int64_t first, int64_t count) {
    for (int64_t c = first; c < first + count; ++c) origins.push_back({value, c});
  };
  if (const auto* concat = node.as<op::ConcatT>(); concat != nullptr && is_channel_axis(input, concat->axis)) {
    for (const ValueId id : inputs) add_run(id, 0, channel_count(graph[id]));
  } else if (const auto* split = node.as<op::SplitT>(); split != nullptr && is_channel_axis(input, split->axis)) {
    int64_t first = 0;
    for (size_t i = 0; i < index; ++i) {
      if (node.outputs[i] == kNoValue || channel_count(graph[node.outputs[i]]) == 0) return {};
      first += channel_count(graph[node.outputs[i]]);
    }
    add_run(inputs[0], first, channels);
  } else if (const auto* gather = node.as<op::GatherT>(); gather != nullptr && is_channel_axis(input, gather->axis)) {
    const std::optional<Constant>& indices = graph[node.input(1)].constant;
    if (!indices || indices->shape().size() != 1) return {};
    for (const int64_t c : indices->load().to_ints()) add_run(inputs[0], c < 0 ? c + channel_count(input) : c, 1);
  } else if (node.as<op::PoolT>() != nullptr || node.as<op::ResizeT>() != nullptr) {
    add_run(inputs[0], 0, channel_count(input));
  }
  const bool known = std::ranges::all_of(origins, [&](const ChannelOrigin& origin) {
    return origin.channel >= 0 && origin.channel < channel_count(graph[origin.value]);
  });
  return known && std::ssize(origins) == channels ? origins : std::vector<ChannelOrigin>();
}

bool is_large_map(const Value& value) {
  if (!value.shape || value.shape->size() < 3) return false;
  const Shape spatial(value.shape->begin() + 2, value.shape->end());
  return !is_fixed(spatial) || element_count(spatial) >= kSmallMap;
}

bool is_global_pool(const Node& node) {
  const auto* pool = node.as<op::PoolT>();
  return pool != nullptr && pool->extent == op::PoolExtent::Global;
}

// Each input channel's mean squared weight, with every output channel counting equally.
std::vector<float> input_importance(const Tensor& weights, int64_t groups) {
  const Shape& shape = weights.shape();
  const int64_t size = weights.size() / shape[0];
  const int64_t taps = size / shape[1];
  if (groups < 1 || shape[0] % groups != 0) return {};
  const int64_t outputs = shape[0] / groups;
  const int64_t rows = std::min(outputs, kImportanceRows);
  std::vector<float> importance(static_cast<size_t>(groups * shape[1]));
  std::vector<float> sums(static_cast<size_t>(size));
  for (int64_t group = 0; group < groups; ++group) {
    std::ranges::fill(sums, 0.0F);
    for (int64_t i = 0; i < rows; ++i) {
      const float* row = weights.data<float>() + (group * outputs + i * outputs / rows) * size;
      const float energy = std::inner_product(row, row + size, row, 1e-30F);
      const float share = static_cast<float>(shape[1]) / static_cast<float>(rows) / energy;
      for (size_t k = 0; k < sums.size(); ++k) sums[k] += row[k] * row[k] * share;
    }
    for (int64_t c = 0; c < shape[1]; ++c) {
      importance[static_cast<size_t>(group * shape[1] + c)] =
          std::accumulate(sums.begin() + c * taps, sums.begin() + (c + 1) * taps, 0.0F);
    }
  }
  const bool finite = std::isfinite(std::accumulate(importance.begin(), importance.end(), 0.0F));
  return finite ? importance : std::vector<float>();
}

void add_importance(Demand& demand, const std::vector<float>& importance) {
  if (demand.importance.empty()) demand.importance.resize(importance.size());
  if (demand.importance.size() != importance.size()) return;
  std::ranges::transform(demand.importance, importance, demand.importance.begin(), std::plus());
}

class DemandFinder {
 public:
  DemandFinder(const Graph& graph, const std::vector<LayerPlan>& plans, const Target& target)
      : graph_(graph), plans_(plans), target_(target), topology_(graph), demands_(graph.values.size()) {}

  std::vector<Demand> find() {
    for (const ValueId id : graph_.outputs) of(id).blocked = true;
    for (size_t index = graph_.nodes.size(); index-- > 0;) visit(index);
    return std::move(demands_);
  }

 private:
  Demand& of(ValueId id) { return demands_[static_cast<size_t>(id)]; }

  void visit(size_t index) {
    const Node& node = graph_.nodes[index];
    const LayerPlan& plan = plans_[index];
    bool feeds_layer = plan.weights != kNoValue && node.as<op::ConvT>() != nullptr;
    bool stores_codes = true;
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      Demand& output = of(id);
      output.pinned |= plan.kept_float;
      output.blocked |= output.pinned;
      feeds_layer |= output.feeds_layer;
      stores_codes &= output.wanted && !output.blocked;
    }
    for (const ValueId id : variable_inputs(graph_, node)) {
      of(id).feeds_layer |= feeds_layer;
      of(id).pinned |= plan.kept_float;
      of(id).blocked |= plan.kept_float;
    }
    if (plan.mode == Mode::Static) return visit_static_layer(index);
    // A global mean averages the rounding away.
    if (node.as<op::ShapeOfT>() != nullptr || is_global_pool(node)) return;
    if (stores_codes && (pass_through_move(node) || pass_through_arithmetic(node))) return;
    for (const ValueId id : variable_inputs(graph_, node)) of(id).blocked = true;
  }

  void visit_static_layer(size_t index) {
    const Node& node = graph_.nodes[index];
    const op::ConvT& conv = *node.as<op::ConvT>();
    const bool dense = conv.form == op::ConvForm::Dense;
    Demand& input = of(node.inputs[kConvData]);
    input.direct = input.wanted = true;
    (dense ? input.dense_readers : input.spatial_readers) = true;
    input.weights_at_stake |= !is_depthwise(graph_, node);
    input.first_reader = static_cast<int>(index);
    const Constant& weights = *graph_[plans_[index].weights].constant;
    add_importance(input, input_importance(weights.load(), conv.groups));
    if (node.input(kConvSlope) != kNoValue) of(node.input(kConvSlope)).blocked = true;

    const ValueId residual = node.input(kConvResidual);
    if (residual == kNoValue) return;
    if (dense || is_narrow_stream(residual)) {
      of(residual).blocked = true;
    } else if (is_large_map(graph_[residual])) {
      of(residual).wanted = of(residual).spatial_readers = true;
      add_importance(of(residual), std::vector<float>(static_cast<size_t>(weights.shape()[0]), 1));
    }
  }

  bool is_narrow_stream(ValueId id) const {
    return target_.float_layer_outputs && std::ranges::any_of(topology_.readers(id), [&](int reader) {
             const auto index = static_cast<size_t>(reader);
             if (plans_[index].weights == kNoValue || graph_.nodes[index].inputs[0] != id) return false;
             return (*graph_[plans_[index].weights].shape)[0] >= kNarrowStream * channel_count(graph_[id]);
           });
  }

  bool pass_through_move(const Node& node) {
    const std::vector<ValueId> inputs = moved_inputs(graph_, node);
    if (inputs.empty()) return false;
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      if (node.outputs[index] == kNoValue) continue;
      const Demand& output = of(node.outputs[index]);
      const std::vector<ChannelOrigin> origins = channel_origins(graph_, node, index);
      if (target_.per_channel_activations && (origins.empty() || output.dense_readers)) return false;
      for (const ValueId id : inputs) {
        Demand& input = of(id);
        input.wanted = input.spatial_readers = true;
        input.weights_at_stake |= output.weights_at_stake;
        input.first_reader = output.first_reader;
      }
      for (size_t c = 0; c < origins.size(); ++c) {
        std::vector<float>& importance = of(origins[c].value).importance;
        importance.resize(static_cast<size_t>(channel_count(graph_[origins[c].value])));
        importance[static_cast<size_t>(origins[c].channel)] +=
            output.importance.size() == origins.size() && !output.dense_readers ? output.importance[c] : 1;
      }
    }
    return true;
  }

  // The output gets scales of its own, so the inputs' cost no weights anything.
  bool pass_through_arithmetic(const Node& node) {
    if (!runs_on_codes(node, target_) || of(node.outputs[0]).dense_readers) return false;
    for (const ValueId id : variable_inputs(graph_, node)) {
      Demand& input = of(id);
      if (!is_large_map(graph_[id])) {
        input.blocked = true;
        continue;
      }
      input.wanted = input.spatial_readers = true;
      if (input.first_reader == Topology::kNoNode) input.first_reader = of(node.outputs[0]).first_reader;
    }
    return true;
  }

  const Graph& graph_;
  const std::vector<LayerPlan>& plans_;
  const Target& target_;
  Topology topology_;
  std::vector<Demand> demands_;
};

}  // namespace

int64_t channel_count(const Value& value) {
  return value.shape && value.shape->size() > 1 ? std::max<int64_t>((*value.shape)[1], 0) : 0;
}

bool runs_on_codes(const Node& node, const Target& target) {
  if (const auto* binary = node.as<op::BinaryT>()) {
    const op::BinaryKind kind = binary->kind;
    if (kind != op::BinaryKind::Add && kind != op::BinaryKind::Mul) return false;
  }
  return std::ranges::find(target.integer_operators, node.op.type) != target.integer_operators.end();
}

std::vector<ValueId> moved_inputs(const Graph& graph, const Node& node) {
  const auto variable = [&](ValueId id) { return id != kNoValue && !graph[id].is_constant(); };
  switch (node.op.type) {
    case op::Op::Concat: return std::ranges::all_of(node.inputs, variable) ? node.inputs : std::vector<ValueId>();
    case op::Op::Pool:
      if (node.as<op::PoolT>()->kind != op::PoolKind::Max) return {};
      break;
    case op::Op::Resize:
      if (node.as<op::ResizeT>()->interpolation == op::Interpolation::Cubic) return {};
      break;
    case op::Op::Reshape:
    case op::Op::Flatten:
    case op::Op::Squeeze:
    case op::Op::Unsqueeze:
    case op::Op::Transpose:
    case op::Op::Split:
    case op::Op::Slice:
    case op::Op::Gather: break;
    default: return {};
  }
  return variable(node.input(0)) ? std::vector{node.inputs[0]} : std::vector<ValueId>();
}

std::optional<Quantization> inherited_quantization(const Graph& graph, const Node& node, size_t index,
                                                   const Target& target) {
  const std::vector<ValueId> inputs = moved_inputs(graph, node);
  if (inputs.empty() || !std::ranges::all_of(inputs, [&](ValueId id) { return graph[id].quantization.has_value(); })) {
    return {};
  }
  const Quantization& first = *graph[inputs[0]].quantization;
  if (!first.per_channel() &&
      std::ranges::all_of(inputs, [&](ValueId id) { return graph[id].quantization == first; })) {
    return first;
  }
  if (!target.per_channel_activations) return {};
  Quantization result;
  for (const ChannelOrigin& origin : channel_origins(graph, node, index)) {
    const Value& source = graph[origin.value];
    if (source.quantization->per_channel() && !is_channel_axis(source, source.quantization->axis)) return {};
    result.scales.push_back(source.quantization->scale(origin.channel));
    result.zero_points.push_back(source.quantization->zero_point(origin.channel));
  }
  return result.scales.empty() ? std::nullopt : std::optional(std::move(result));
}

std::vector<Demand> find_demands(const Graph& graph, const std::vector<LayerPlan>& plans, const Target& target) {
  return DemandFinder(graph, plans, target).find();
}

}  // namespace bitfold::quantizer
