#include "runtime_min/session.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

#include "graph/validate.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/kernels/isa.h"
#include "runtime_min/plan/output_pool.h"
#include "runtime_min/plan/planner.h"

namespace bitfold {
namespace {

// Enough for each thread to keep a few shapes. Plans hold no activations, so they are small.
constexpr size_t kKeptPlans = 64;

void check_input(const Value& value, const Tensor& tensor) {
  require(static_cast<bool>(tensor), "input '{}' was given no data", value.name);
  require(tensor.dtype() == value.dtype, "input '{}' takes {}, but was given {}", value.name, to_string(value.dtype),
          to_string(tensor.dtype()));
  if (!value.shape) return;
  const auto fits = [](int64_t declared, int64_t given) { return declared < 0 || declared == given; };
  if (!std::ranges::equal(*value.shape, tensor.shape(), fits)) {
    fail("input '{}' takes shape {}, but was given {}", value.name, to_string(*value.shape), to_string(tensor.shape()));
  }
}

class Stopwatch {
  using Clock = std::chrono::steady_clock;

 public:
  // With null, it does nothing.
  explicit Stopwatch(std::vector<NodeCost>* costs) : costs_(costs != nullptr && !costs->empty() ? costs : nullptr) {
    if (costs_ != nullptr) last_ = Clock::now();
  }

  // Gives the node the time since the last call.
  void charge(size_t node, const Plan& plan) {
    if (costs_ == nullptr) return;
    const Clock::time_point start = std::exchange(last_, Clock::now());
    (*costs_)[node].seconds += std::chrono::duration<double>(last_ - start).count();
    (*costs_)[node].multiply_adds = plan.multiply_adds[node];
  }

 private:
  std::vector<NodeCost>* costs_;
  Clock::time_point last_;
};

}  // namespace

struct Session::State {
  struct CachedPlan {
    std::vector<InputForm> inputs;
    bool observed = false;
    const Observer* observer = nullptr;
    Plan plan;
  };

  Graph graph;
  Forms forms = Forms::Public;
  PreparedCache prepared;
  std::shared_ptr<OutputPool> output_pool;

  // Plans and arenas that no run is using, the most recent first.
  std::mutex mutex;
  std::list<CachedPlan> idle_plans;
  std::vector<Tensor> idle_arenas;

  PlanOptions options_for(const CachedPlan& cached) const {
    return {.forms = forms, .observer = cached.observed ? &cached.observer : nullptr};
  }

  // The plan is alone in the returned list, which keeps its address as it moves between lists.
  std::list<CachedPlan> take_plan(const std::vector<Tensor>& inputs, bool observed) {
    std::vector<InputForm> wanted;
    for (const Tensor& input : inputs) {
      wanted.push_back({{input.dtype(), input.shape()}, input.layout()});
      if (input.dtype() == DType::Bool && input.size() == 1) wanted.back().flag = *input.data<uint8_t>() != 0;
    }
    std::list<CachedPlan> taken;
    {
      const std::lock_guard lock(mutex);
      const auto found = std::ranges::find_if(
          idle_plans, [&](const CachedPlan& cached) { return cached.observed == observed && cached.inputs == wanted; });
      if (found != idle_plans.end()) taken.splice(taken.end(), idle_plans, found);
    }
    if (taken.empty()) {
      CachedPlan& cached = taken.emplace_back(CachedPlan{.inputs = std::move(wanted), .observed = observed});
      Planner(graph, prepared, options_for(cached), cached.plan).plan_graph(cached.inputs);
      assign_arena(cached.plan);
      if (cached.plan.deferred.empty()) cached.plan.slots = {};
    }
    return taken;
  }

  Tensor take_arena(size_t bytes) {
    Tensor arena;
    {
      const std::lock_guard lock(mutex);
      if (!idle_arenas.empty()) {
        arena = std::move(idle_arenas.back());
        idle_arenas.pop_back();
      }
    }
    if (arena && arena.bytes().size() >= bytes) return arena;
    arena = {};
    return allocate_with_headroom(bytes);
  }

  void give_back(std::list<CachedPlan>& taken, Tensor arena) {
    for (Buffer& buffer : taken.front().plan.buffers) {
      if (buffer.kind != Buffer::Kind::Known) buffer.memory = {};
    }
    const std::lock_guard lock(mutex);
    idle_plans.splice(idle_plans.begin(), taken);
    if (idle_plans.size() > kKeptPlans) idle_plans.pop_back();
    idle_arenas.push_back(std::move(arena));
  }

  void run_steps(const Plan& plan, Stopwatch& stopwatch) const {
    for (const Step& step : plan.steps) {
      const size_t node = std::min(step.node, graph.nodes.size() - 1);
      try {
        step.work();
      } catch (const InputError& error) {
        if (step.node == graph.nodes.size()) throw;
        fail("{}: {}", graph.nodes[node].describe(), error.what());
      }
      stopwatch.charge(node, plan);
    }
  }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Observer* observer, std::vector<NodeCost>* costs) {
    require(inputs.size() == graph.inputs.size(), "the model takes {} inputs, but was given {}", graph.inputs.size(),
            inputs.size());
    if (forms == Forms::Public) {
      for (size_t i = 0; i < inputs.size(); ++i) check_input(graph[graph.inputs[i]], inputs[i]);
    }
    std::list<CachedPlan> taken = take_plan(inputs, observer != nullptr);
    Plan& plan = taken.front().plan;
    taken.front().observer = observer;

    Tensor arena = take_arena(plan.arena_bytes);
    for (size_t i = 0; i < inputs.size(); ++i) plan.inputs[i]->hold(inputs[i]);
    for (Buffer& buffer : plan.buffers) {
      if (buffer.kind == Buffer::Kind::Arena) buffer.data = arena.data<std::byte>() + buffer.offset;
      if (buffer.kind == Buffer::Kind::Output) buffer.hold(output_pool->take(buffer.bytes));
    }
    Stopwatch stopwatch(costs);
    run_steps(plan, stopwatch);

    Plan rest;
    if (!plan.deferred.empty()) {
      Planner(graph, prepared, options_for(taken.front()), rest).finish_deferred(plan, [&](size_t node) {
        stopwatch.charge(node, rest);
      });
    }
    std::vector<Tensor> outputs;
    for (const Operand& output : (plan.deferred.empty() ? plan : rest).outputs) outputs.push_back(as_tensor(output));
    give_back(taken, std::move(arena));
    return outputs;
  }
};

Session::Session(Graph graph, Forms forms) : state_(std::make_unique<State>()) {
  current_isa();  // so that a bad BITFOLD_ISA is not blamed on the first layer
  validate(graph);
  // Stored outputs are kept in bulk by their callers, where spare room would add up.
  state_->output_pool = std::make_shared<OutputPool>(forms == Forms::Public ? 2 * graph.outputs.size() : 0);
  state_->graph = std::move(graph);
  state_->forms = forms;
}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

const Graph& Session::graph() const { return state_->graph; }

std::vector<Tensor> Session::run(const std::vector<Tensor>& inputs) const {
  return state_->run(inputs, nullptr, nullptr);
}

std::vector<Tensor> Session::run(const std::vector<Tensor>& inputs, const Observer& observer) const {
  return state_->run(inputs, &observer, nullptr);
}

std::vector<NodeCost> Session::profile(const std::vector<Tensor>& inputs) const {
  std::vector<NodeCost> costs(graph().nodes.size());
  for (size_t node = 0; node < costs.size(); ++node) costs[node].node = node;
  state_->run(inputs, nullptr, &costs);
  return costs;
}

std::vector<std::optional<TensorType>> infer_types(const Graph& graph, const std::vector<Shape>& input_shapes) {
  require(input_shapes.size() == graph.inputs.size(), "the model takes {} inputs, but was given {} shapes",
          graph.inputs.size(), input_shapes.size());
  std::vector<InputForm> inputs;
  for (size_t i = 0; i < input_shapes.size(); ++i) inputs.push_back({{graph[graph.inputs[i]].dtype, input_shapes[i]}});
  PreparedCache prepared;
  Plan plan;
  Planner(graph, prepared, {.types_only = true}, plan).plan_graph(inputs);
  std::vector<std::optional<TensorType>> types(graph.values.size());
  for (size_t id = 0; id < types.size(); ++id) {
    if (plan.slots[id].planned) types[id] = {plan.slots[id].dtype, plan.slots[id].shape};
  }
  return types;
}

Tensor to_layout(const Tensor& tensor, Layout layout) {
  if (tensor.layout() == layout || layouts_coincide(tensor.shape())) return tensor.reshaped(tensor.shape(), layout);
  Tensor result(tensor.dtype(), tensor.shape(), layout);
  change_layout(tensor.data<void>(), result.data<void>(), tensor.shape(), size_of(tensor.dtype()), layout);
  return result;
}

Tensor to_real(const Tensor& stored, const Value& value, Layout layout) {
  Tensor arranged = to_layout(stored, layout);
  if (!value.quantization || stored.dtype() != DType::U8) return arranged;
  check_scale_count(value, stored.shape());
  Tensor real(DType::F32, stored.shape(), layout);
  CodeGrid(*value.quantization, stored.shape(), layout).dequantize(arranged.data<uint8_t>(), real.data<float>());
  return real;
}

}  // namespace bitfold
