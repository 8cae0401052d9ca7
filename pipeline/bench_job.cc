#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "evaluation/json_writer.h"
#include "evaluation/layers.h"
#include "evaluation/text.h"
#include "evaluation/timing.h"
#include "pipeline/job_files.h"
#include "quantizer/quantizer.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

Tensor noise_tensor(const Shape& shape) {
  std::minstd_rand random;
  const Tensor tensor(DType::F32, shape);
  std::ranges::generate(tensor.values<float>(), [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  return tensor;
}

// Integers are all 1, which is a sound token, position or mask.
std::vector<Tensor> made_up_inputs(const Graph& graph) {
  std::vector<Tensor> inputs;
  for (const ValueId id : graph.inputs) {
    const Value& input = graph[id];
    Shape shape = input.shape.value_or(Shape());
    if (!shape.empty() && shape[0] == kFreeDim) shape[0] = 1;
    require(input.shape && is_fixed(shape),
            "input '{0}' has free dimensions ({1}); give --input-shape {0}=... or --data", input.name,
            input.shape ? to_string(*input.shape) : "no shape at all");
    const Tensor tensor = noise_tensor(shape);
    if (input.dtype != DType::F32) std::ranges::fill(tensor.values<float>(), 1.0F);
    inputs.push_back(tensor.cast(input.dtype));
  }
  return inputs;
}

// Each node's least time: other work on the machine only ever adds to it.
std::vector<NodeCost> least_costs(const Session& session, const std::vector<Tensor>& inputs, int64_t rounds) {
  std::vector<NodeCost> costs = session.profile(inputs);
  for (int64_t round = 1; round < rounds; ++round) {
    const std::vector<NodeCost> again = session.profile(inputs);
    for (size_t i = 0; i < std::min(costs.size(), again.size()); ++i)
      costs[i].seconds = std::min(costs[i].seconds, again[i].seconds);
  }
  return costs;
}

double giga_rate(const NodeCost& cost) {
  return cost.seconds > 0 ? static_cast<double>(cost.multiply_adds) / cost.seconds / 1e9 : 0;
}

bool multiplies_integers(const Node& node) {
  const auto* conv = node.as<op::ConvT>();
  return conv != nullptr && conv->arithmetic != op::Arithmetic::Float;
}

// The best rate, in float and in integers, among the model's layers and a wide convolution that fits in cache.
std::array<double, 2> best_rates(const Graph& model, const std::vector<NodeCost>& costs) {
  std::array<double, 2> rates{};
  const auto note = [&](const Graph& graph, const std::vector<NodeCost>& measured) {
    for (const NodeCost& cost : measured) {
      // Winograd's forms skip most of the products that are counted for a 3x3 layer.
      const Node& node = graph.nodes[cost.node];
      const Shape weights = node.as<op::ConvT>() ? graph[node.inputs[kConvWeights]].shape.value_or(Shape()) : Shape();
      if (weights.size() == 4 && weights[2] == 3 && weights[3] == 3) continue;
      double& best = rates[multiplies_integers(node)];
      best = std::max(best, giga_rate(cost));
    }
  };
  note(model, costs);
  Graph wide;
  const std::vector<Tensor> inputs{noise_tensor({1, 512, 24, 24})};
  ValueId value = wide.add_input("x", DType::F32, inputs[0].shape());
  int64_t channels = 512;
  for (const int64_t next : {512, 256, 64}) {
    value = wide.add_node(op::ConvT{}, {value, wide.add_constant(noise_tensor({next, channels, 1, 1}))});
    channels = next;
  }
  wide.outputs = {value};
  const MemorySamples samples({inputs});
  for (const Graph& graph : {wide, quantize(wide, &samples, {.effort = Effort::Fast}, native_target()).graph}) {
    note(graph, least_costs(Session(graph), inputs, 15));
  }
  return rates;
}

void add_profile(const Session& session, const std::vector<Tensor>& inputs, int64_t rounds, JsonObject& json,
                 std::string& text) {
  const Graph& graph = session.graph();
  const std::vector<NodeCost> costs = least_costs(session, inputs, rounds);
  const std::array<double, 2> best = best_rates(graph, costs);
  double total = 0;
  for (const NodeCost& cost : costs) total += cost.seconds;

  Table table{{"Layer", "Operator", "Precision", "Weights", "Output", "ms", "Share", "GMAC/s", "Of best"}};
  std::vector<JsonValue> layers;
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) shapes.push_back(input.shape());
  const auto types = infer_types(graph, shapes);
  for (const NodeCost& cost : costs) {
    const Node& node = graph.nodes[cost.node];
    const LayerReport layer = describe_layer(graph, node);
    const double rate = giga_rate(cost);
    const double of_best = rate / best[multiplies_integers(node)];
    const auto& type = types[static_cast<size_t>(std::max(node.outputs[0], 0))];
    const std::string weights =
        node.as<op::ConvT>() ? to_string(graph[node.inputs[kConvWeights]].shape.value_or(Shape())) : "";
    table.push_back({layer.name, std::string(node.type()), layer.precision, weights, type ? to_string(type->shape) : "",
                     fmt::format("{:.4f}", 1000 * cost.seconds), fmt::format("{:.1f}%", 100 * cost.seconds / total),
                     rate > 0 ? fmt::format("{:.1f}", rate) : "",
                     rate > 0 ? fmt::format("{:.0f}%", 100 * of_best) : ""});
    layers.push_back(JsonObject()
                         .add("name", layer.name)
                         .add("operator", node.type())
                         .add("precision", layer.precision)
                         .add("ms", 1000 * cost.seconds)
                         .add("multiply_adds", cost.multiply_adds)
                         .add("gmac_per_s", rate)
                         .add("share_of_best", of_best)
                         .take());
  }
  json.add("best_gmac_per_s", JsonObject().add("float", best[0]).add("integer", best[1]).take())
      .add("layers", json_list(layers));
  text = fmt::format(
      "{}\nThe layers' least times total {:.3f} ms. The best rates measured here: {:.1f} GMAC/s in float, {:.1f} in "
      "integers.\n{}",
      plain_table(table), 1000 * total, best[0], best[1], text);
}

}  // namespace

JobResult bench_job(const Job& job) {
  const Session session = open_session(job);
  std::vector<Tensor> inputs;
  if (!job.data.empty()) inputs = open_data(job.data, session.graph(), job.images)->load(0);
  return in_context(job.model.string(), [&] {
    if (job.data.empty()) inputs = made_up_inputs(session.graph());
    const Timing timing = time_model(session, inputs, job.seconds, job.runs);
    JsonObject json;
    json.add("median_ms", timing.median_ms).add("min_ms", timing.min_ms).add("p90_ms", timing.p90_ms);
    json.add("runs", timing.runs).add("threads", thread_count());
    std::string text =
        fmt::format("Median {:.3f} ms (least {:.3f}, 90th percentile {:.3f}) over {} on {}\n", timing.median_ms,
                    timing.min_ms, timing.p90_ms, counted(static_cast<size_t>(timing.runs), "run"),
                    counted(static_cast<size_t>(thread_count()), "thread"));
    if (job.profile) add_profile(session, inputs, std::min<int64_t>(timing.runs, 50), json, text);
    return JobResult{.text = job.json ? format_json(json.take()) : text};
  });
}

}  // namespace bitfold
