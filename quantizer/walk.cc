#include "quantizer/walk.h"

#include <algorithm>
#include <cmath>

#include "quantizer/blocks.h"
#include "quantizer/calibrator.h"

namespace bitfold::quantizer {
namespace {

// How much data to look at. Narrow weights gain much more from it than 8-bit ones.
struct Budget {
  size_t samples;
  size_t most_samples;  // if they are tiny
  int64_t least_rows;   // patches for a layer's moments
  int64_t rows_per_input;
};

// So do activations with one scale per tensor (`coarse`), which leave the refit more to repair.
Budget budget_for(const Settings& settings, bool narrow, bool coarse) {
  Budget budget{32, 256, 768, 6};
  if (coarse) budget = {96, 256, 6144, 24};
  if (narrow) budget = {256, 1024, 16384, 64};
  if (settings.effort == Effort::Fast) budget = narrow ? Budget{32, 128, 1024, 8} : Budget{16, 64, 256, 4};
  if (settings.effort == Effort::Max) budget = {512, 2048, 16384, 64};
  if (settings.max_samples > 0) budget.samples = budget.most_samples = settings.max_samples;
  return budget;
}

// Leaves room for the correction of the bias, and for the sum that it is added to.
constexpr float kLargestIntegerBias = 0x1p28F;
// The 4-channel lane budget is worth its noise in layers that use each weight at least this often.
constexpr int64_t kLeastUses = 16;

// How much of a pooled layer's moments comes from the map before the pooling.
constexpr float kPoolShare = 0.7F;

// Whether weights below half of an 8-bit step carry so much of the output that losing them would ruin it.
bool erases_weights(const LayerProblem& problem) {
  constexpr double kRuinousShare = 0.03;
  if (problem.moments.size() != 1 || problem.format.block > 0) return false;
  const Matrix& covariance = problem.moments[0].covariance;
  const int64_t size = covariance.rows;
  const int64_t taps = problem.format.taps;
  std::vector<float> variances;
  for (int64_t k = 0; k < size; ++k) {
    const int64_t index = k % taps * (size / taps) + k / taps;
    variances.push_back(covariance[index][index]);
  }
  double all = 0;
  double erased = 0;
  for (int64_t row = 0; row < problem.weights.shape()[0] && size > 0; ++row) {
    const std::span<const float> weights = problem.weights.rows(row, 1).values<float>();
    const float half_step = std::max(-std::ranges::min(weights), std::ranges::max(weights)) / 254;
    for (size_t k = 0; k < weights.size(); ++k) {
      const double part = double{weights[k]} * weights[k] * variances[k];
      all += part;
      erased += std::abs(weights[k]) < half_step ? part : 0;
    }
  }
  return erased > kRuinousShare * all;
}

// Walks the float graph in order, building the quantized one beside it, and takes the samples through both.
class Walk {
 public:
  Walk(Graph graph, const Settings& settings, const Target& target, Mode mode, Coupling coupling)
      : source_(std::move(graph)),
        settings_(settings),
        target_(target),
        mode_(mode),
        coupling_(coupling),
        plans_(plan_layers(source_, settings, mode, target)),
        demands_(find_demands(source_, plans_, target)),
        topology_(source_),
        calibrator_(source_, plans_, demands_, settings, target),
        graph_{.values = source_.values, .inputs = source_.inputs, .outputs = source_.outputs} {}

  Quantized run(const SampleSource* calibration, const QuantizeProgress& progress) {
    if (calibration != nullptr) load_samples(*calibration);
    for (size_t index = 0; index < source_.nodes.size(); ++index) {
      visit(index);
      if (progress) progress(index + 1, source_.nodes.size());
    }
    result_.mode = mode_;
    result_.graph = std::move(graph_);
    return std::move(result_);
  }

 private:
  const Demand& demand(ValueId id) const { return demands_[static_cast<size_t>(id)]; }
  bool coarse() const { return mode_ == Mode::Static && !target_.per_channel_activations; }
  bool follows() const { return actuals_.samples() > 0; }
  bool fits() const { return floats_.samples() > 0 && !settings_.round_to_nearest; }

  void load_samples(const SampleSource& calibration) {
    const auto any_plan = [&](const auto& test) { return std::ranges::any_of(plans_, test); };
    const bool any_static = any_plan([](const LayerPlan& plan) { return plan.mode == Mode::Static; });
    if (settings_.round_to_nearest && !any_static) return;
    narrow_ = any_plan([](const LayerPlan& plan) { return plan.bits < 7; });
    const Budget budget = budget_for(settings_, narrow_, coarse());
    const Batch batch = load_batch(source_, calibration, budget.samples, budget.most_samples, settings_.memory_limit);
    result_.fitted_samples = batch.indices;
    if (any_static && !target_.per_channel_activations) calibrator_.share_ranges(batch);
    floats_ = Activations(source_, batch);
    if (!settings_.round_to_nearest && coupling_ == Coupling::Sequential) actuals_ = floats_;
  }

  void visit(size_t index) {
    const Node& original = source_.nodes[index];
    LayerPlan& plan = plans_[index];
    Node node = original;
    const auto* conv = node.as<op::ConvT>();
    const bool layer = conv != nullptr && plan.weights != kNoValue;
    const bool feeds_layer =
        std::ranges::any_of(node.outputs, [&](ValueId id) { return id != kNoValue && demand(id).feeds_layer; });
    if (floats_.samples() > 0 && (feeds_layer || (plan.mode == Mode::Static && rounds_all(node)))) {
      floats_.run(source_, original);
    }
    in_context(node.describe(), [&] {
      if (layer) settle_input(node, plan);
      if (plan.weights != kNoValue) quantize_weights(original, node, plan);
      quantize_blocks(source_, node, graph_, settings_, mode_, target_);
      for (size_t output = 0; output < node.outputs.size(); ++output) settle_output(node, output, plan);
    });
    if (narrow_ && fits()) track_unpooled(original);
    if (!plan.note.empty()) node.note = plan.note;
    floats_.release_dead(original, static_cast<int>(index), topology_);
    if (follows() && feeds_layer) actuals_.run(graph_, node);
    actuals_.release_dead(original, static_cast<int>(index), topology_);
    for (const ValueId id : original.inputs) {
      if (!actuals_.has(id) && rounded_copies_.contains(id)) actuals_.release(rounded_copies_[id]);
    }
    graph_.nodes.push_back(std::move(node));
  }

  const Calibrated& calibrated(ValueId id) {
    const auto found = calibrations_.find(id);
    return found != calibrations_.end() ? found->second : calibrations_[id] = calibrator_.calibrate(id, floats_);
  }

  void apply(const Calibrated& choice, ValueId id) {
    graph_[id].quantization = choice.quantization;
    result_.tensors.push_back(choice.facts);
    result_.tensors.back().value = id;
  }

  // Gives a Static layer a rounded input, or makes it a layer that needs none.
  void settle_input(Node& node, LayerPlan& plan) {
    const ValueId id = node.inputs[kConvData];
    if (plan.mode == Mode::Hybrid && !settings_.round_to_nearest) {
      const std::string objection = calibrator_.hybrid_objection(node, floats_);
      if (!objection.empty()) plan.mode = Mode::WeightOnly;
      plan.add_note(objection);
    }
    if (plan.mode != Mode::Static || graph_[id].quantization) return;
    const Calibrated& choice = calibrated(id);
    if (!choice.quantization) {
      plan.mode = choice.fallback;
      return plan.add_note(choice.note);
    }
    if (!rounded_copies_.contains(id)) {
      const ValueId copy = rounded_copies_[id] = graph_.add_node(op::IdentityT(), {id});
      graph_[copy].shape = graph_[id].shape;
      apply(choice, copy);
      if (follows()) actuals_.run(graph_, graph_.nodes.back());
    }
    node.inputs[kConvData] = rounded_copies_[id];
  }

  // Whether the target runs this layer in integers only if its output is rounded.
  bool rounds_all(const Node& layer) const {
    const bool dense = layer.as<op::ConvT>()->form == op::ConvForm::Dense;
    return !target_.float_layer_outputs && !(dense && target_.float_dense_outputs);
  }

  bool should_round(const Node& node, ValueId id, const LayerPlan& plan) const {
    const Demand& wants = demand(id);
    const std::vector<ValueId> inputs = variable_inputs(graph_, node);
    const auto rounded = [&](ValueId input) { return graph_[input].quantization.has_value(); };
    const bool is_static = plan.mode == Mode::Static;
    if (is_static && rounds_all(node)) return true;
    if (!target_.float_layer_outputs && wants.feeds_layer && !inputs.empty() && runs_on_codes(node, target_) &&
        std::ranges::all_of(inputs, rounded)) {
      return true;
    }
    if (!wants.wanted || wants.blocked) return false;
    // A layer gives per-channel codes along its own channel axis only.
    if (is_static) return !target_.per_channel_activations || channel_axis(*node.as<op::ConvT>()) == wants.axis();
    return wants.direct || std::ranges::any_of(inputs, rounded);
  }

  void settle_output(const Node& node, size_t index, const LayerPlan& plan) {
    const ValueId id = node.outputs[index];
    if (id == kNoValue || graph_[id].quantization || demand(id).pinned) return;
    const bool given = !source_[id].trained_ranges.empty() || settings_.ranges.contains(source_[id].name);
    // Moving codes adds no rounding, but only some targets can move them with a scale per channel anywhere.
    const bool may_inherit =
        target_.per_channel_activations ? demand(id).wanted && !demand(id).dense_readers : demand(id).feeds_layer;
    if (may_inherit && !given) graph_[id].quantization = inherited_quantization(graph_, node, index, target_);
    if (graph_[id].quantization || !should_round(node, id, plan)) return;
    if (calibrated(id).quantization) apply(calibrated(id), id);
  }

  void quantize_weights(const Node& original, Node& node, LayerPlan& plan) {
    auto* conv = node.as<op::ConvT>();
    if (conv != nullptr) conv->arithmetic = arithmetic_of(plan.mode);
    if (graph_[plan.weights].packed) return;
    // A tied table waits for the layer that multiplies by it, which can tell what errors matter.
    const auto is_layer = [&](int reader) { return source_.nodes[static_cast<size_t>(reader)].as<op::ConvT>(); };
    if (conv == nullptr && plan.shared && std::ranges::any_of(topology_.readers(plan.weights), is_layer)) return;

    LayerProblem problem = pose_problem(graph_, node, plan, settings_, target_);
    if (plan.mode == Mode::Static) add_static_limits(node, problem);
    if (conv != nullptr && fits() && problem.trained_ranges.empty()) add_moments(original, node, plan, problem);
    if (plan.bits == 8 && plan.mode != Mode::Static && !plan.shared && erases_weights(problem)) {
      plan.mode = Mode::Float;
      conv->arithmetic = op::Arithmetic::Float;
      plan.note = "kept in float, as 8 bits would erase small weights on very large inputs";
      return;
    }
    // With no data, a long search is not worth its time.
    if (problem.moments.empty() && settings_.effort != Effort::Max) {
      problem.search.clipping_tries = std::min(problem.search.clipping_tries, 6);
    }
    const FittedLayer fitted = fit_layer(std::move(problem));
    graph_.set_packed(plan.weights, fitted.weights);
    if (conv != nullptr) settle_bias(node, fitted, plan.mode == Mode::Static);
  }

  void add_static_limits(const Node& node, LayerProblem& problem) const {
    const Quantization& input = *graph_[node.inputs[kConvData]].quantization;
    const Shape& shape = problem.weights.shape();
    if (input.per_channel()) {
      require(std::ssize(input.scales) == shape[1] * problem.groups, "its input has {} scales for {} channels",
              input.scales.size(), shape[1] * problem.groups);
      problem.input_scales = input.scales;
      problem.trained_ranges.clear();
    }
    if (!target_.integer_bias) return;
    problem.least_scales = bias_of(node, shape[0]);
    for (float& value : problem.least_scales) value = (std::abs(value) + 1e-3F) / input.scale() / kLargestIntegerBias;
  }

  // A value of the float model, and its counterpart in the quantized one.
  LayerData observe_both(ValueId reference, ValueId actual, ChannelAxis axis) const {
    LayerData data{.reference = {floats_.channel_rows(source_, reference, axis), source_[reference].quantization}};
    data.actual =
        follows() ? Observed{actuals_.channel_rows(graph_, actual, axis), graph_[actual].quantization} : data.reference;
    return data;
  }

  // A layer after a global mean gets one patch per sample, which is too few. The map's positions vary in much the same
  // ways, so they are kept for it.
  void track_unpooled(const Node& node) {
    const ValueId input = node.input(0);
    const auto* pool = node.as<op::PoolT>();
    auto earlier = unpooled_.extract(input);
    if (pool != nullptr && pool->kind == op::PoolKind::Average && floats_.has(input) && floats_.has(node.outputs[0])) {
      const Tensor& pooled = floats_[node.outputs[0]].front();
      if (dim_product(pooled.shape(), 2, pooled.rank()) != 1) return;
      LayerData& data = unpooled_[node.outputs[0]] = observe_both(input, input, ChannelAxis::Second);
      for (Observed* observed : {&data.reference, &data.actual}) {
        for (Tensor& tensor : observed->tensors)
          tensor = tensor.reshaped({tensor.size() / tensor.shape()[1], tensor.shape()[1]});
      }
    } else if (earlier && (node.as<op::FlattenT>() || node.as<op::ReshapeT>() || node.as<op::SqueezeT>())) {
      unpooled_[node.outputs[0]] = std::move(earlier.mapped());
    }
  }

  void add_moments(const Node& original, const Node& node, const LayerPlan& plan, LayerProblem& problem) const {
    const op::ConvT& conv = *node.as<op::ConvT>();
    if (!floats_.has(original.inputs[kConvData])) return;
    LayerData data = observe_both(original.inputs[kConvData], node.inputs[kConvData], channel_axis(conv));
    const ValueId residual = node.input(kConvResidual);
    if (actuals_.has(residual) && !conv.late_residual) {
      const LayerData both = observe_both(residual, residual, channel_axis(conv));
      data.reference_residual = both.reference;
      data.actual_residual = both.actual;
    }
    const Shape& shape = problem.weights.shape();
    const Budget budget = budget_for(settings_, plan.bits < 7, coarse());
    const int64_t inputs = problem.weights.size() / shape[0];
    const MomentOptions options{.rows = std::max(budget.least_rows, budget.rows_per_input * inputs),
                                .least_rows = plan.bits < 7 ? 0 : inputs,
                                .with_cross = follows() && !plan.shared};
    problem.moments = measure_moments(conv, problem.weights, data, options);
    const auto unpooled = unpooled_.find(original.inputs[kConvData]);
    if (unpooled != unpooled_.end() && plan.bits < 7 && problem.moments.size() == 1 && inputs == shape[1]) {
      op::ConvT dense;
      dense.form = op::ConvForm::Dense;
      const std::vector<Moments> alike =
          measure_moments(dense, problem.weights.reshaped({shape[0], inputs}), unpooled->second, options);
      if (!alike.empty()) borrow_moments(problem.moments[0], alike[0], kPoolShare);
    }
    if (problem.format.lane_channels > 0 && conv.form != op::ConvForm::Dense &&
        data.actual.tensors.front().size() >= kLeastUses * shape[1] * conv.groups) {
      problem.format.lane_channels = 4;
    }
  }

  // Zeros where the layer has none; empty where it is not one constant per channel.
  std::vector<float> bias_of(const Node& node, int64_t channels) const {
    const ValueId id = node.input(kConvBias);
    if (id == kNoValue) return std::vector<float>(static_cast<size_t>(channels));
    const std::optional<Constant>& bias = graph_[id].constant;
    if (!bias || bias->size() != channels) return {};
    std::vector<float> values = bias->load().to_floats();
    require(std::ranges::none_of(values, [](float value) { return std::isnan(value); }), "its bias '{}' holds NaN",
            graph_[id].name);
    return values;
  }

  void settle_bias(Node& node, const FittedLayer& fitted, bool is_static) {
    std::vector<float> bias = bias_of(node, fitted.weights->rows());
    if (bias.empty() || fitted.bias_change.empty()) return;
    for (size_t i = 0; i < bias.size(); ++i) {
      if (std::isfinite(fitted.bias_change[i])) bias[i] += fitted.bias_change[i];
      if (!is_static || !target_.integer_bias || fitted.weights->blocks() > 1) continue;
      const float step = graph_[node.inputs[kConvData]].quantization->scale() * fitted.weights->scales[i];
      bias[i] = std::clamp(std::nearbyint(bias[i] / step), -4 * kLargestIntegerBias, 4 * kLargestIntegerBias) * step;
    }
    const ValueId old = node.input(kConvBias);
    if (old != kNoValue && topology_.only_reader(old) != Topology::kNoNode) {
      graph_.set_constant(old, Constant(Tensor::of(bias)));
    } else {
      node.set_input(kConvBias, graph_.add_constant(Tensor::of(bias)));
    }
  }

  Graph source_;
  const Settings& settings_;
  const Target& target_;
  Mode mode_;
  Coupling coupling_;
  std::vector<LayerPlan> plans_;
  std::vector<Demand> demands_;
  Topology topology_;
  Calibrator calibrator_;

  Graph graph_;  // shares the source's value ids
  Activations floats_;
  Activations actuals_;  // empty unless layers are fitted in sequence
  std::unordered_map<ValueId, Calibrated> calibrations_;
  std::unordered_map<ValueId, ValueId> rounded_copies_;
  std::unordered_map<ValueId, LayerData> unpooled_;
  bool narrow_ = false;
  Quantized result_;
};

}  // namespace

Quantized walk(const Graph& graph, const SampleSource* calibration, const Settings& settings, const Target& target,
               Coupling coupling, const QuantizeProgress& progress) {
  const Mode mode = resolve_mode(graph, settings, calibration != nullptr);
  return Walk(graph, settings, target, mode, coupling).run(calibration, progress);
}

}  // namespace bitfold::quantizer
