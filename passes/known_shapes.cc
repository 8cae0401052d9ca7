#include "passes/known_shapes.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "runtime_min/session.h"

namespace bitfold {
namespace {

struct StandIns {
  int64_t batch;
  int64_t size;
  int64_t image_channels = 0;  // 0 treats them as any other dimension
};

// The first three suit most models. The rest are for those that take only one batch size, short sequences, equal
// dimensions, or images of one size.
constexpr size_t kTries = 3;
constexpr std::array<StandIns, 14> kStandIns = {{{2, 224},
                                                 {3, 64},
                                                 {1, 384},
                                                 {1, 224},
                                                 {1, 64},
                                                 {2, 32},
                                                 {1, 640},
                                                 {16, 16},
                                                 {24, 24},
                                                 {2, 224, 3},
                                                 {1, 224, 3},
                                                 {2, 256, 3},
                                                 {2, 384, 3},
                                                 {2, 224, 1}}};

std::string dim_name(const Value& value, size_t axis) {
  return axis < value.dim_names.size() ? value.dim_names[axis] : std::string();
}

std::vector<Shape> stand_in_shapes(const Graph& graph, const StandIns& stand_ins) {
  std::map<std::string, int64_t> named;
  for (const ValueId id : graph.inputs) {
    const Shape& shape = *graph[id].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] >= 0) named.emplace(dim_name(graph[id], axis), shape[axis]);
    }
  }
  std::vector<Shape> shapes;
  for (const ValueId id : graph.inputs) {
    Shape& shape = shapes.emplace_back(*graph[id].shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] >= 0) continue;
      const std::string name = dim_name(graph[id], axis);
      // A decoder's mask has a length named like "past + new".
      shape[axis] = axis == 0 ? stand_ins.batch : stand_ins.size * (1 + std::ranges::count(name, '+'));
      if (axis == 1 && shape.size() == 4 && stand_ins.image_channels > 0) shape[axis] = stand_ins.image_channels;
      if (!name.empty()) shape[axis] = named.emplace(name, shape[axis]).first->second;
    }
  }
  return shapes;
}

bool tells_only_rank(const Value& value) {
  return std::ranges::all_of(*value.shape, [](int64_t size) { return size < 0; }) &&
         std::ranges::all_of(value.dim_names, &std::string::empty);
}

bool every_free_dim_varies(const Graph& graph, const KnownShapes& known) {
  return std::ranges::all_of(graph.inputs, [&](ValueId id) {
    const Shape& declared = *graph[id].shape;
    for (size_t axis = 0; axis < declared.size(); ++axis) {
      std::set<int64_t> sizes;
      for (const Shape& shape : known.tries(id)) sizes.insert(shape[axis]);
      if (declared[axis] < 0 && sizes.size() < 2) return false;
    }
    return true;
  });
}

}  // namespace

KnownShapes::KnownShapes(const Graph& graph) : shapes_(graph.values.size()) {
  if (!std::ranges::all_of(graph.inputs, [&](ValueId id) { return graph[id].shape.has_value(); })) return;
  fixed_inputs_ = std::ranges::all_of(graph.inputs, [&](ValueId id) { return is_fixed(*graph[id].shape); });

  std::set<std::vector<Shape>> tried;
  size_t successes = 0;
  for (size_t next = 0; next < kStandIns.size() && successes < kTries; ++next) {
    const auto [inputs, is_new] = tried.insert(stand_in_shapes(graph, kStandIns[next]));
    if (!is_new) continue;
    try {
      auto types = infer_types(graph, *inputs);
      for (size_t i = 0; i < graph.inputs.size(); ++i) types[graph.inputs[i]] = TensorType{.shape = (*inputs)[i]};
      for (size_t id = 0; id < shapes_.size(); ++id) {
        if (types[id]) shapes_[id].push_back(std::move(types[id]->shape));
      }
      ++successes;
    } catch (const InputError& error) {
      if (fixed_inputs_) failure_ = error.what();
    }
  }
  for (std::vector<Shape>& tries : shapes_) {
    const auto differs_in_rank = [&](const Shape& shape) { return shape.size() != tries[0].size(); };
    if (tries.size() < successes || std::ranges::any_of(tries, differs_in_rank)) tries.clear();
  }
  varied_ = successes > 0 && every_free_dim_varies(graph, *this);
}

const std::vector<Shape>& KnownShapes::tries(ValueId id) const {
  static const std::vector<Shape> none;
  return static_cast<size_t>(id) < shapes_.size() ? shapes_[id] : none;
}

std::optional<Shape> KnownShapes::exact(ValueId id) const { return fixed_inputs_ ? common(id) : std::nullopt; }

std::optional<size_t> KnownShapes::rank(ValueId id) const {
  return tries(id).empty() ? std::nullopt : std::optional(tries(id)[0].size());
}

std::optional<Shape> KnownShapes::common(ValueId id) const {
  if (tries(id).empty()) return std::nullopt;
  Shape common = tries(id)[0];
  for (const Shape& shape : tries(id)) {
    for (size_t axis = 0; axis < common.size(); ++axis) {
      if (!varied_ || shape[axis] != common[axis]) common[axis] = kFreeDim;
    }
  }
  return common;
}

void KnownShapes::set(ValueId id, std::vector<Shape> tries) {
  shapes_.resize(std::max(shapes_.size(), static_cast<size_t>(id) + 1));
  shapes_[id] = std::move(tries);
}

void KnownShapes::annotate(Graph& graph) const {
  const std::set<ValueId> outputs(graph.outputs.begin(), graph.outputs.end());
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      Value& value = graph[id];
      std::optional<Shape> shape = common(id);
      // What the model declares of an output stands unless we know better.
      const bool declared = outputs.contains(id) && value.shape &&
                            (!shape || (shape->size() == value.shape->size() && !tells_only_rank(value)));
      if (declared && (!shape || !varied_)) continue;
      for (size_t axis = 0; declared && !fixed_inputs_ && axis < shape->size(); ++axis) {
        if ((*value.shape)[axis] < 0) (*shape)[axis] = kFreeDim;
      }
      if (!declared || fixed_inputs_) value.dim_names.clear();
      value.shape = std::move(shape);
    }
  }
}

}  // namespace bitfold
