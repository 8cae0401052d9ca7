#include "converter/import/builder.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "converter/import/type_hints.h"
#include "graph/limits.h"
#include "graph/topology.h"

namespace bitfold {

Shape swapped_conv_shape(Shape shape, int64_t groups) {
  require(shape.size() >= 2 && groups > 0 && groups <= shape[0] && shape[0] % groups == 0,
          "weights of shape {} cannot be divided into {} groups", to_string(shape), groups);
  element_count(shape);
  shape[0] = std::exchange(shape[1], shape[0] / groups) * groups;
  return shape;
}

Tensor swap_conv_channels(const Tensor& weights, int64_t groups) {
  Tensor swapped(weights.dtype(), swapped_conv_shape(weights.shape(), groups));
  if (weights.size() == 0) return swapped;
  const int64_t rows = weights.shape()[0] / groups;
  const int64_t columns = weights.shape()[1];
  const int64_t run = std::ssize(weights.bytes()) / (groups * rows * columns);
  for (int64_t row = 0; row < groups * rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      std::memcpy(swapped.data<std::byte>() + ((row / rows * columns + column) * rows + row % rows) * run,
                  weights.data<std::byte>() + (row * columns + column) * run, static_cast<size_t>(run));
    }
  }
  return swapped;
}

Constant swap_conv_channels(const Constant& weights, int64_t groups) {
  return weights.then(weights.dtype(), swapped_conv_shape(weights.shape(), groups),
                      [groups](const Tensor& tensor) { return swap_conv_channels(tensor, groups); });
}

bool Builder::layer(Origin origin, const std::function<void()>& work) {
  std::vector<Origin> outer = std::exchange(origins_, {origin});
  bool succeeded = false;
  try {
    work();
    succeeded = true;
  } catch (const UnsupportedError& error) {
    origins_ = {origin};
    note_unsupported(error.what());
  } catch (const InputError& error) {
    // After an unsupported layer, errors may only be the result of its missing outputs.
    if (lacks_.empty()) fail("node '{}' ({}): {}", origin.name, origin.type, error.what());
  }
  origins_ = std::move(outer);
  return succeeded;
}

void Builder::note_unsupported(const std::string& what) {
  const Origin origin = origins_.empty() ? Origin{.type = "the graph"} : origins_.front();
  Lack& lack = lacks_[what.empty() ? origin.type : fmt::format("{}: {}", origin.type, what)];
  if (lack.count++ == 0) lack.first_layer = origin.name;
}

void Builder::bind(const std::string& name, ValueId id) {
  if (!shadowed_.empty()) shadowed_.back().emplace_back(name, find(name));
  bound_[name] = id;
  if (id != kNoValue && graph[id].name.empty() && name_holders_.try_emplace(name, id).second) graph[id].name = name;
}

ValueId Builder::find(const std::string& name) const {
  const auto found = bound_.find(name);
  return found == bound_.end() ? kNoValue : found->second;
}

ValueId Builder::lookup(const std::string& name) {
  const ValueId id = find(name);
  require(id != kNoValue, "'{}' is read, but it is no input, no parameter and no earlier node's output", name);
  if (on_parameter && graph[id].constant && graph[id].name == name && hooked_.insert(id).second) {
    graph.set_constant(id, on_parameter(name, *graph[id].constant));
  }
  return id;
}

ValueId Builder::add_input(const std::string& name, DType dtype, std::optional<Shape> shape) {
  require(!name.empty() && !name_holders_.contains(name), "an input is named '{}'; each needs a name of its own", name);
  const ValueId id = graph.add_input({}, dtype, std::move(shape));
  bind(name, id);
  return id;
}

ValueId Builder::add_output(const std::string& name, ValueId id) {
  if (graph[id].name != name || graph[id].is_constant()) {
    if (!graph[id].name.empty() || graph[id].is_constant()) id = add(op::IdentityT{}, {id});
    const auto [holder, added] = name_holders_.try_emplace(name, id);
    if (!added && std::ranges::count(graph.inputs, holder->second) == 0) graph[holder->second].name.clear();
    holder->second = id;
    graph[id].name = name;
  }
  graph.outputs.push_back(id);
  return id;
}

Graph Builder::finish() {
  if (lacks_.empty()) return std::move(graph);
  std::string list;
  for (const auto& [what, lack] : lacks_) {
    list += "\n  " + what;
    if (lack.count > 1) {
      list += fmt::format(" ({} nodes, the first '{}')", lack.count, lack.first_layer);
    } else if (!lack.first_layer.empty()) {
      list += fmt::format(" (node '{}')", lack.first_layer);
    }
  }
  unsupported("the model uses operators or attributes that are not supported:{}", list);
}

std::vector<ValueId> Builder::add_values(size_t count) {
  require(count <= limits::kNodes, "a node has {} outputs; the limit is {}", count, limits::kNodes);
  std::vector<ValueId> ids(count);
  for (ValueId& id : ids) id = graph.add_value();
  return ids;
}

void Builder::append(Node node) {
  require(graph.nodes.size() < limits::kNodes, "the graph has more than the limit of {} nodes", limits::kNodes);
  while (!node.inputs.empty() && node.inputs.back() == kNoValue) node.inputs.pop_back();
  if (node.origins.empty()) node.origins = origins_;
  hint_output_types(graph, node);
  graph.nodes.push_back(std::move(node));
}

Block Builder::block(const std::function<std::vector<ValueId>()>& body) {
  require(std::ssize(shadowed_) < limits::kBlockNesting, "conditionals are nested deeper than the limit of {}",
          limits::kBlockNesting);
  Block block{.nodes = std::exchange(graph.nodes, {})};
  shadowed_.emplace_back();
  const auto leave = [&] {
    std::swap(block.nodes, graph.nodes);
    std::for_each(shadowed_.back().rbegin(), shadowed_.back().rend(),
                  [&](const auto& outer) { bound_[outer.first] = outer.second; });
    shadowed_.pop_back();
  };
  try {
    block.outputs = body();
  } catch (const InputError&) {
    leave();
    throw;
  }
  leave();
  return block;
}

std::vector<ValueId> Builder::conditional(ValueId condition, Block then_block, Block else_block) {
  require(then_block.outputs.size() == else_block.outputs.size(), "one branch has {} outputs and the other {}",
          then_block.outputs.size(), else_block.outputs.size());
  std::vector<ValueId> outputs = add_values(then_block.outputs.size());
  Node node = Node::of(op::IfT{}, {condition}, outputs);
  node.blocks.push_back(std::move(then_block));
  node.blocks.push_back(std::move(else_block));
  std::ranges::copy(outer_reads(node.blocks), std::back_inserter(node.inputs));
  append(std::move(node));
  return outputs;
}

ValueId Builder::constant(Constant constant) {
  if (constant.dtype() != computed_dtype(constant.dtype())) {
    constant =
        constant.then(DType::F32, constant.shape(), [](const Tensor& stored) { return stored.cast(DType::F32); });
  }
  return graph.add_constant(std::move(constant));
}

Tensor Builder::constant_of(ValueId id) const {
  return id != kNoValue && graph[id].constant && !graph[id].constant->is_missing() ? graph[id].constant->load()
                                                                                   : Tensor();
}

ValueId Builder::unary(op::UnaryKind kind, ValueId x) { return add(op::UnaryT{.kind = kind}, {x}); }

ValueId Builder::binary(op::BinaryKind kind, ValueId a, ValueId b) { return add(op::BinaryT{.kind = kind}, {a, b}); }

ValueId Builder::affine(ValueId x, float scale, float shift) {
  if (scale != 1) x = times(x, scalar(scale));
  return shift != 0 ? plus(x, scalar(shift)) : x;
}

ValueId Builder::activate(op::ActivationKind kind, ValueId x, float alpha, float beta) {
  return add(op::ActivateT{.kind = kind, .alpha = alpha, .beta = beta}, {x});
}

ValueId Builder::cast(ValueId x, DType to) { return add(op::CastT{.to = to}, {x}); }

ValueId Builder::matmul(ValueId a, ValueId b, bool transpose_a, bool transpose_b) {
  return add(op::MatMulT{.transpose_a = transpose_a, .transpose_b = transpose_b}, {a, b});
}

ValueId Builder::reduce(op::ReduceKind kind, ValueId x, const Ints& axes, bool keep_dims) {
  return add(op::ReduceT{.kind = kind, .keep_dims = keep_dims}, {x, axes.empty() ? kNoValue : ints(axes)});
}

ValueId Builder::transpose(ValueId x, Ints perm) {
  // Paddle and MindSpore count axes from the end here too, which ONNX does not allow.
  for (int64_t& axis : perm) axis = static_cast<int64_t>(resolve_axis(axis, perm.size()));
  return add(op::TransposeT{.perm = std::move(perm)}, {x});
}

ValueId Builder::concat(std::vector<ValueId> parts, int64_t axis) {
  return add(op::ConcatT{.axis = axis}, std::move(parts));
}

ValueId Builder::gather(ValueId x, ValueId indices, int64_t axis) {
  return add(op::GatherT{.axis = axis}, {x, indices});
}

ValueId Builder::slice(ValueId x, int64_t axis, int64_t start, int64_t end) {
  return add(op::SliceT{}, {x, ints({start}), ints({end}), ints({axis})});
}

ValueId Builder::transposed_conv_weights(ValueId weights, int64_t groups, size_t spatial_rank) {
  if (graph[weights].constant) return constant(swap_conv_channels(*graph[weights].constant, groups));
  Ints perm(spatial_rank + 3);
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[1], perm[2]);
  const ValueId swapped = transpose(reshape(weights, concat({ints({groups, -1}), dims(weights, 1, kEnd)}, 0)), perm);
  return reshape(swapped, concat({ints({-1}), dims(swapped, 2, kEnd)}, 0));
}

}  // namespace bitfold
