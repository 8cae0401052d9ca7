#include "runtime_min/call.h"

#include <algorithm>

#include "runtime_min/plan/planner.h"

namespace bitfold {

Shape Operand::memory_shape() const {
  Shape dims = shape;
  if (layout == Layout::ChannelsLast && rank() > 2) std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  return dims;
}

size_t Operand::memory_axis(size_t axis) const {
  if (layout == Layout::Plain || axis == 0) return axis;
  return axis == 1 ? rank() - 1 : axis - 1;
}

void* Operand::address() const { return buffer->data; }

const Graph& Call::graph() const { return planner_.graph_; }

ValueId Call::input_id(size_t index) const {
  require(has_input(index), "input {} is missing", index);
  const ValueId id = node_.inputs[index];
  require(planner_.slot(id).planned, "tensor '{}' is made inside a block that did not run", graph()[id].name);
  return id;
}

const Value& Call::declared(size_t index) const { return graph()[input_id(index)]; }
Shape Call::shape(size_t index) const { return planner_.slot(input_id(index)).shape; }
DType Call::dtype(size_t index) const { return planner_.slot(input_id(index)).dtype; }
Layout Call::layout(size_t index) const { return planner_.slot(input_id(index)).layout; }

Operand Call::input(size_t index, Layout layout) { return planner_.form(input_id(index), layout, false); }

Operand Call::input(size_t index, DType required, Layout layout) {
  require(dtype(index) == required, "input {} holds {}; it must hold {}", index, to_string(dtype(index)),
          to_string(required));
  return input(index, layout);
}

Operand Call::stored_input(size_t index, Layout layout) { return planner_.form(input_id(index), layout, true); }

Tensor Call::value(size_t index) {
  const ValueId id = input_id(index);
  if (graph()[id].is_constant()) return planner_.load_constant(id);
  if (!planner_.slot(id).known && !planner_.all_is_known_) throw Planner::NeedsData{};
  return as_tensor(input(index));
}

Operand Call::output(size_t index, DType dtype, Shape shape, Layout layout) {
  Operand operand = scratch(dtype, std::move(shape), layout);
  alias(index, operand);
  return operand;
}

const Quantization* Call::output_quantization(size_t index) const {
  if (!has_output(index)) return nullptr;
  const std::optional<Quantization>& quantization = graph()[node_.outputs[index]].quantization;
  return quantization ? &*quantization : nullptr;
}

Operand Call::stored_output(size_t index, Shape shape, Layout layout) {
  const Quantization* quantization = output_quantization(index);
  Operand operand =
      planner_.allocate(quantization != nullptr ? DType::U8 : DType::F32, std::move(shape), layout, quantization);
  alias(index, operand);
  return operand;
}

void Call::alias(size_t index, const Operand& operand) {
  if (has_output(index)) planner_.define(node_.outputs[index], operand);
}

void Call::result(size_t index, const Tensor& tensor) {
  alias(index, planner_.wrap(tensor));
  if (has_output(index)) planner_.slot(node_.outputs[index]).known = true;
}

std::vector<ChannelSource> Call::input_channels(size_t index) {
  const Slot& entry = planner_.slot(input_id(index));
  require(entry.shape.size() >= 2, "input {} has rank {}, and so no channels", index, entry.shape.size());
  if (!entry.channels.empty()) return entry.channels;
  const auto operand = std::make_shared<const Operand>(stored_input(index, Layout::ChannelsLast));
  std::vector<ChannelSource> channels;
  for (int64_t channel = 0; channel < operand->shape[1]; ++channel) channels.push_back({operand, channel});
  return channels;
}

void Call::output_channels(size_t index, Shape shape, std::vector<ChannelSource> channels) {
  if (has_output(index)) planner_.define_channels(node_.outputs[index], std::move(shape), std::move(channels));
}

Operand Call::scratch(DType dtype, Shape shape, Layout layout) {
  return planner_.allocate(dtype, std::move(shape), layout);
}

Operand Call::in_layout(const Operand& operand, Layout layout) {
  return planner_.convert(operand, layout, operand.quantization);
}

Operand Call::real(const Operand& operand) { return planner_.convert(operand, operand.layout, nullptr); }

void Call::step(std::function<void()> work) { planner_.add_step(std::move(work)); }

void Call::count_multiply_adds(int64_t count) { planner_.plan_.multiply_adds[planner_.node_index_] += count; }

bool Call::types_only() const { return planner_.options_.types_only && !planner_.immediate_; }

std::shared_ptr<const void> Call::prepare_erased(const std::vector<size_t>& inputs, int variant,
                                                 const std::function<std::shared_ptr<const void>()>& make) {
  const auto is_constant = [&](size_t index) { return !has_input(index) || declared(index).is_constant(); };
  return std::ranges::all_of(inputs, is_constant) ? planner_.cache_.get({&node_, variant}, make) : make();
}

void Call::inline_block(const Block& block) {
  for (const Node& inner : block.nodes) planner_.plan_node(inner);
  ++planner_.tick_;
  for (size_t index = 0; index < block.outputs.size(); ++index) {
    const ValueId id = block.outputs[index];
    require(planner_.slot(id).planned, "tensor '{}' is made inside a block that did not run", graph()[id].name);
    alias(index, planner_.form(id, planner_.slot(id).layout, false));
  }
}

}  // namespace bitfold
