#include "runtime_min/plan/planner.h"

#include <algorithm>
#include <cstring>

#include "runtime_min/ops/registry.h"

namespace bitfold {
namespace {

// Changes a variable until the end of the scope.
template <class T>
class Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), saved_(std::exchange(variable, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = saved_; }

 private:
  T& variable_;
  T saved_;
};

Tensor copy_out(const Operand& operand) {
  return Tensor::copy_of(operand.dtype, operand.shape,
                         {operand.data<std::byte>(), static_cast<size_t>(operand.size()) * size_of(operand.dtype)});
}

}  // namespace

std::shared_ptr<const void> PreparedCache::get(Key key, const std::function<std::shared_ptr<const void>()>& make) {
  const std::lock_guard lock(mutex_);
  if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
  std::shared_ptr<const void> made = make();
  entries_[key] = made;
  return made;
}

Tensor as_tensor(const Operand& operand) {
  const auto owner = std::make_shared<Tensor>(operand.buffer->memory);
  return {operand.dtype, operand.shape, {owner, operand.buffer->data}, operand.layout};
}

void Planner::plan_graph(const std::vector<InputForm>& inputs) {
  plan_.slots.resize(graph_.values.size());
  plan_.multiply_adds.resize(graph_.nodes.size());
  for (size_t i = 0; i < inputs.size(); ++i) add_input(graph_.inputs[i], inputs[i]);
  for (node_index_ = 0; node_index_ < graph_.nodes.size(); ++node_index_) {
    if (!try_node(graph_.nodes[node_index_])) plan_.deferred.push_back(node_index_);
  }
  if (options_.types_only) return;

  ++tick_;
  if (plan_.deferred.empty()) return plan_outputs();
  // Whatever the deferred nodes or the outputs will read has to outlast the steps.
  const auto keep = [&](ValueId id) {
    if (id == kNoValue || !slot(id).planned || graph_[id].is_constant()) return;
    form(id, slot(id).layout, true);
    for (const Operand& operand : slot(id).forms) touch(operand);
  };
  for (const size_t index : plan_.deferred) std::ranges::for_each(graph_.nodes[index].inputs, keep);
  std::ranges::for_each(graph_.outputs, keep);
}

void Planner::finish_deferred(const Plan& earlier, const std::function<void(size_t node)>& after_each) {
  plan_.slots = earlier.slots;
  plan_.multiply_adds.resize(graph_.nodes.size());
  all_is_known_ = immediate_ = true;
  for (const size_t index : earlier.deferred) {
    node_index_ = index;
    plan_node(graph_.nodes[index]);
    after_each(index);
  }
  plan_outputs();
}

void Planner::add_input(ValueId id, const InputForm& form) {
  const Value& value = graph_[id];
  const bool is_codes = options_.forms == Session::Forms::Stored && value.quantization && form.type.dtype == DType::U8;
  const Operand operand =
      allocate(form.type.dtype, form.type.shape, form.layout, is_codes ? &*value.quantization : nullptr);
  operand.buffer->kind = Buffer::Kind::Input;
  plan_.inputs.push_back(operand.buffer);
  const Scoped known(immediate_, form.flag.has_value());
  in_context(fmt::format("input '{}'", value.name),
             [&] { define(id, form.flag ? wrap(Tensor::scalar(*form.flag).reshaped(form.type.shape)) : operand); });
}

bool Planner::try_node(const Node& node) {
  const auto is_ready = [&](ValueId id) { return id == kNoValue || slot(id).planned; };
  if (!std::ranges::all_of(node.inputs, is_ready)) return false;
  try {
    plan_node(node);
    return true;
  } catch (const NeedsData&) {
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) slot(id) = {};
    }
    return false;
  }
}

void Planner::plan_node(const Node& node) {
  ++tick_;
  const auto is_known = [&](ValueId id) { return id == kNoValue || slot(id).known; };
  // When only types are wanted, layers skip their arithmetic, so their results cannot be known.
  const bool skips_work = options_.types_only && node.as<op::ConvT>() != nullptr;
  const Scoped immediate(immediate_, all_is_known_ || (!skips_work && std::ranges::all_of(node.inputs, is_known)));
  try {
    Call call(*this, node);
    Registry::plan(call);
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      require(slot(id).planned, "found {} outputs, which is more than the operator gives", node.outputs.size());
      if (options_.observer != nullptr) observe(id);
    }
  } catch (const InputError& error) {
    fail("{}: {}", node.describe(), error.what());
  }
}

void Planner::observe(ValueId id) {
  const Operand real = form(id, Layout::Plain, false);
  auto show = [observer = options_.observer, id, real] { (**observer)(id, copy_out(real)); };
  if (all_is_known_) return show();
  plan_.steps.push_back({node_index_, std::move(show)});
}

void Planner::plan_outputs() {
  node_index_ = graph_.nodes.size();
  const bool stored = options_.forms == Session::Forms::Stored;
  for (const ValueId id : graph_.outputs) {
    require(slot(id).planned, "output '{}' is made inside a block that did not run", graph_[id].name);
    Operand output = form(id, stored ? slot(id).layout : Layout::Plain, stored);
    if (output.buffer->kind == Buffer::Kind::Arena && !all_is_known_) {
      output.buffer->kind = Buffer::Kind::Output;
    } else if (!stored || output.buffer->kind == Buffer::Kind::Arena) {
      // The caller may write to what it gets, so it shares no memory with an input, a constant or another output.
      const Operand shared = std::exchange(output, allocate(output.dtype, output.shape, output.layout));
      if (!all_is_known_) output.buffer->kind = Buffer::Kind::Output;
      add_step([shared, output] { std::memcpy(output.address(), shared.address(), output.buffer->bytes); });
    }
    plan_.outputs.push_back(output);
  }
}

Operand Planner::allocate(DType dtype, Shape shape, Layout layout, const Quantization* quantization) {
  const auto bytes = static_cast<size_t>(element_count(shape)) * size_of(dtype);
  Buffer& buffer = plan_.buffers.emplace_back(Buffer{.bytes = bytes, .first_tick = tick_, .last_tick = tick_});
  if (immediate_) {
    buffer.kind = Buffer::Kind::Known;
    buffer.hold(Tensor(dtype, shape));
  }
  return {dtype, std::move(shape), layout, quantization, &buffer};
}

Operand Planner::wrap(const Tensor& tensor) {
  Buffer& buffer = plan_.buffers.emplace_back(Buffer{.kind = Buffer::Kind::Known, .bytes = tensor.bytes().size()});
  buffer.hold(tensor);
  return {tensor.dtype(), tensor.shape(), tensor.layout(), nullptr, &buffer};
}

const Operand& Planner::touch(const Operand& operand) const {
  operand.buffer->last_tick = std::max(operand.buffer->last_tick, tick_);
  return operand;
}

void Planner::add_step(std::function<void()> work) {
  if (immediate_) return work();
  plan_.steps.push_back({node_index_, std::move(work)});
}

}  // namespace bitfold
