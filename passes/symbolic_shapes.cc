#include "passes/symbolic_shapes.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "graph/limits.h"
#include "runtime_min/ops/operands.h"

namespace bitfold {
namespace {

constexpr size_t kMostElements = 2 * limits::kRank;

// What a rule needed is not known. The node's outputs then stay unknown too.
struct NotDerivable {};

void assume(bool condition) {
  if (!condition) throw NotDerivable{};
}

template <class T>
T known(const std::optional<T>& fact) {
  assume(fact.has_value());
  return *fact;
}

Dims dims_of(const std::vector<int64_t>& numbers) {
  Dims dims;
  for (const int64_t number : numbers) dims.push_back({number});
  return dims;
}

Dims part_of(const Dims& dims, size_t first, size_t last) {
  return {dims.begin() + static_cast<ptrdiff_t>(first), dims.begin() + static_cast<ptrdiff_t>(last)};
}

bool holds_shape_elements(DType dtype) { return dtype == DType::I64 || dtype == DType::I32 || dtype == DType::Bool; }

class ShapeDerivation {
 public:
  explicit ShapeDerivation(const Graph& graph) : facts_(graph.values.size()) {
    for (const ValueId id : graph.inputs) {
      if (!graph[id].shape) continue;
      Dims& dims = of(id).shape.emplace();
      for (const int64_t dim : *graph[id].shape) dims.push_back(dim < 0 ? algebra_.unknown() : Dim{dim});
    }
    for (size_t id = 0; id < facts_.size(); ++id) {
      if (graph.values[id].is_constant()) facts_[id] = of_constant(graph.values[id]);
    }
    for (const Node& node : graph.nodes) derive(node);
  }

  std::vector<ShapeFacts> release() { return std::move(facts_); }

 private:
  static ShapeFacts of_constant(const Value& value) {
    if (value.packed) return {dims_of(value.packed->shape)};
    const Constant& constant = *value.constant;
    if (!holds_shape_elements(constant.dtype()) || constant.is_missing() || constant.shape().size() > 1 ||
        constant.size() > int64_t{kMostElements}) {
      return {dims_of(constant.shape())};
    }
    return {dims_of(constant.shape()), dims_of(constant.load().to_ints()), constant.dtype()};
  }

  ShapeFacts& of(ValueId id) { return facts_[static_cast<size_t>(id)]; }
  bool has_input(size_t index) const { return node_->input(index) != kNoValue; }
  const ShapeFacts& input(size_t index) {
    assume(has_input(index));
    return of(node_->input(index));
  }
  Dims shape(size_t index) { return known(input(index).shape); }
  Dims elements(size_t index) { return known(input(index).elements); }
  std::vector<int64_t> numbers(size_t index) {
    return has_input(index) ? known(input(index).numbers()) : std::vector<int64_t>{};
  }
  template <class Attributes>
  const Attributes& attributes() const {
    return *node_->as<Attributes>();
  }

  void derive(const Node& node) {
    node_ = &node;
    // Stopping at the first gap keeps exceptions rare in a graph whose shapes are lost early.
    if (node.outputs.empty() || !has_input(0) || (!input(0).shape && node.op.type != op::Op::Reshape)) return;
    try {
      if (node.op.type == op::Op::Split) return derive_split();
      const std::optional<Dims> dims = output_shape();
      if (!dims || dims->size() > limits::kRank || node.outputs[0] == kNoValue) return;
      ShapeFacts& output = of(node.outputs[0]);
      output.shape = dims;
      const bool is_short = dims->empty() || (dims->size() == 1 && dims->front().is_number() &&
                                              dims->front().factor <= int64_t{kMostElements});
      if (is_short && (node.op.type == op::Op::ShapeOf || input(0).elements)) derive_elements(output);
    } catch (const NotDerivable&) {
      return;
    } catch (const InputError&) {
      return;  // the runtime reports it, naming the node
    }
  }

  std::optional<Dims> output_shape() {
    using Op = op::Op;
    switch (node_->op.type) {
      case Op::Identity:
      case Op::Unary:
      case Op::Cast:
      case Op::BatchNorm:
      case Op::LayerNorm:
      case Op::Softmax:
      case Op::CumSum:
      case Op::ScatterElements:
      case Op::ScatterNd: return shape(0);
      case Op::Activate:
      case Op::Binary:
      case Op::Where:
      case Op::Rotary: return broadcast_shape();
      case Op::Conv: return conv_shape();
      case Op::MatMul: return product_shape();
      case Op::Attention: return attention_shape();
      case Op::Pool: return unknown_from(shape(0), 2);
      case Op::Resize:
      case Op::Pad:
      case Op::Tile: return unknown_from(shape(0), 0);
      case Op::Reduce: return reduced_dims();
      case Op::Reshape: return reshaped_dims();
      case Op::Flatten: return flattened_dims();
      case Op::Squeeze: return squeezed_dims();
      case Op::Unsqueeze: return unsqueezed_dims();
      case Op::Transpose: return transposed_dims();
      case Op::Concat: return joined_dims();
      case Op::Slice: return sliced_dims();
      case Op::Expand: return algebra_.broadcast(shape(0), sizes(target_dims(1)));
      case Op::Gather: return gathered_dims();
      case Op::GatherElements: return shape(1);
      case Op::ShapeOf: return Dims{{std::ssize(shape(0))}};
      case Op::Range: return Dims{range_length()};
      default: return std::nullopt;
    }
  }

  Dims unknown_from(Dims dims, size_t first) {
    for (size_t axis = first; axis < dims.size(); ++axis) dims[axis] = algebra_.unknown();
    return dims;
  }

  static Dims sizes(Dims dims) {
    assume(std::ranges::all_of(dims, [](const Dim& dim) { return dim.factor >= 0; }));
    return dims;
  }

  // A shape given as an input. Its length alone is enough for the result's rank.
  Dims target_dims(size_t index) {
    if (input(index).elements) return elements(index);
    const Dims length = shape(index);
    assume(length.size() == 1 && length[0].is_number() && length[0].factor <= int64_t{limits::kRank});
    return unknown_from(Dims(static_cast<size_t>(length[0].factor)), 0);
  }

  Dims broadcast_shape() {
    Dims dims = shape(0);
    for (size_t i = 1; i < node_->inputs.size(); ++i) dims = has_input(i) ? algebra_.broadcast(dims, shape(i)) : dims;
    return dims;
  }

  Dims conv_shape() {
    const bool dense = attributes<op::ConvT>().form == op::ConvForm::Dense;
    Dims dims = dense ? shape(kConvData) : unknown_from(shape(kConvData), 2);
    const Dims weights = shape(kConvWeights);
    assume(!weights.empty() && dims.size() > (dense ? 0 : 1));
    (dense ? dims.back() : dims[1]) = weights[0];
    return has_input(kConvResidual) ? algebra_.broadcast(dims, shape(kConvResidual)) : dims;
  }

  Dims product_shape() {
    const Dims a = shape(0);
    const Dims b = shape(1);
    assume(a.size() > 1 && b.size() > 1);
    Dims dims = algebra_.broadcast(part_of(a, 0, a.size() - 2), part_of(b, 0, b.size() - 2));
    dims.push_back(a.end()[attributes<op::MatMulT>().transpose_a ? -1 : -2]);
    dims.push_back(b.end()[attributes<op::MatMulT>().transpose_b ? -2 : -1]);
    return dims;
  }

  Dims attention_shape() {
    Dims dims = shape(0);
    // Of two numbers of heads, broadcasting keeps the first, which is right for grouped queries too.
    assume(dims.size() > 2 && dims.end()[-3].is_number());
    for (size_t i = 1; i < (has_input(3) ? 4 : 3); ++i) {
      Dims other = shape(i);
      assume(other.size() > 1);
      other.back() = other.end()[-2] = {1};
      dims = algebra_.broadcast(dims, other);
    }
    dims.back() = shape(2).back();
    return dims;
  }

  // Without the axes that input 1 names, or with ones in their place.
  Dims without_axes(bool keep) {
    const Dims old = shape(0);
    const std::vector<size_t> axes = resolve_axes(numbers(1), old.size());
    Dims dims;
    for (size_t axis = 0; axis < old.size(); ++axis) {
      const bool removed = axes.empty() || std::ranges::count(axes, axis) > 0;
      if (!removed || keep) dims.push_back(removed ? Dim{1} : old[axis]);
    }
    return dims;
  }

  Dims reduced_dims() { return without_axes(attributes<op::ReduceT>().keep_dims); }

  Dims squeezed_dims() {
    if (!numbers(1).empty()) return without_axes(false);
    Dims dims = shape(0);
    assume(std::ranges::all_of(dims, &Dim::is_number));
    std::erase(dims, Dim{1});
    return dims;
  }

  Dims unsqueezed_dims() {
    Dims dims = shape(0);
    const std::vector<int64_t> given = numbers(1);
    std::vector<size_t> axes = resolve_axes(given, dims.size() + given.size());
    std::ranges::sort(axes);
    for (const size_t axis : axes) dims.insert(dims.begin() + static_cast<ptrdiff_t>(axis), Dim{1});
    return dims;
  }

  Dims reshaped_dims() {
    // The target alone says much, which is how shapes are found again after an operator that has no rule.
    const Dims old = input(0).shape ? shape(0) : unknown_from(Dims(limits::kRank), 0);
    Dims dims = target_dims(1);
    for (size_t axis = 0; axis < std::min(dims.size(), old.size()); ++axis) {
      if (dims[axis].is(0) && !attributes<op::ReshapeT>().allow_zero) dims[axis] = old[axis];
    }
    if (const auto rest = std::ranges::find(dims, Dim{-1}); rest != dims.end()) {
      *rest = {1};
      *rest = algebra_.quotient(algebra_.product(old), algebra_.product(sizes(dims)));
    }
    return sizes(dims);
  }

  Dims flattened_dims() {
    const Dims old = shape(0);
    const int64_t given = attributes<op::FlattenT>().axis;
    const size_t axis = given == std::ssize(old) ? old.size() : resolve_axis(given, old.size());
    return {algebra_.product(part_of(old, 0, axis)), algebra_.product(part_of(old, axis, old.size()))};
  }

  Dims transposed_dims() {
    const Dims old = shape(0);
    const std::vector<int64_t>& perm = attributes<op::TransposeT>().perm;
    if (perm.empty()) return {old.rbegin(), old.rend()};
    Dims dims;
    for (const size_t axis : resolve_axes(perm, old.size())) dims.push_back(old[axis]);
    return dims;
  }

  // The other axes are equal in every part. Their simplest description is a number, or else the oldest symbol.
  Dims joined_dims() {
    Dims dims = shape(0);
    const size_t joined = resolve_axis(attributes<op::ConcatT>().axis, dims.size());
    for (size_t i = 1; i < node_->inputs.size(); ++i) {
      const Dims part = shape(i);
      assume(part.size() == dims.size());
      for (size_t axis = 0; axis < dims.size(); ++axis) {
        dims[axis] = axis == joined ? algebra_.sum(dims[axis], part[axis]) : std::min(dims[axis], part[axis]);
      }
    }
    return dims;
  }

  void derive_split() {
    Dims dims = shape(0);
    const size_t axis = resolve_axis(attributes<op::SplitT>().axis, dims.size());
    const int64_t count = std::ssize(node_->outputs);
    Dims parts = has_input(1) ? sizes(elements(1)) : Dims{};
    if (parts.empty()) {
      assume(dims[axis].factor % count == 0);
      parts.assign(node_->outputs.size(), algebra_.quotient(dims[axis], {count}));
    }
    assume(parts.size() == node_->outputs.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      dims[axis] = parts[i];
      if (node_->outputs[i] != kNoValue) of(node_->outputs[i]).shape = dims;
    }
  }

  // What the node takes from the axis that its `index`th bounds belong to, if that is settled.
  std::optional<SliceRun> fixed_run(size_t index, const Dim& size) {
    const auto starts = input(1).numbers();
    const auto ends = input(2).numbers();
    const std::vector<int64_t> steps = numbers(4);
    if (!starts || !ends || !size.is_number() || size.factor > limits::kTensorElements) return std::nullopt;
    assume(index < starts->size() && index < ends->size() && (steps.empty() || index < steps.size()));
    return slice_run((*starts)[index], (*ends)[index], steps.empty() ? 1 : steps[index], size.factor);
  }

  Dims sliced_dims() {
    Dims dims = shape(0);
    std::vector<int64_t> axes = numbers(3);
    if (axes.empty()) {
      axes.resize(target_dims(1).size());
      std::iota(axes.begin(), axes.end(), 0);
    }
    for (size_t i = 0; i < axes.size(); ++i) {
      Dim& dim = dims[resolve_axis(axes[i], dims.size())];
      const std::optional<SliceRun> run = fixed_run(i, dim);
      dim = run ? Dim{run->count} : algebra_.unknown();
    }
    return dims;
  }

  Dims gathered_dims() {
    Dims dims = shape(0);
    const Dims indices = shape(1);
    const size_t axis = resolve_axis(attributes<op::GatherT>().axis, dims.size());
    dims.insert(dims.erase(dims.begin() + static_cast<ptrdiff_t>(axis)), indices.begin(), indices.end());
    return dims;
  }

  Dim range_length() {
    const std::optional<Dims>& limit = input(1).elements;
    const bool counts_up = input(0).elements == Dims{{0}} && input(2).elements == Dims{{1}};
    return counts_up && limit && limit->size() == 1 && limit->front().factor >= 0 ? limit->front() : algebra_.unknown();
  }

  void derive_elements(ShapeFacts& output) {
    const size_t count = output.shape->empty() ? 1 : static_cast<size_t>(output.shape->front().factor);
    Dims values = output_elements(count);
    assume(values.size() == count);
    output.dtype = output_dtype();
    // A dimension is taken to fit in 32 bits, but arithmetic on numbers may wrap around.
    const auto fits = [&](const Dim& dim) {
      if (output.dtype == DType::Bool) return dim.is(0) || dim.is(1);
      return output.dtype == DType::I64 || (output.dtype == DType::I32 && std::in_range<int32_t>(dim.factor));
    };
    if (std::ranges::all_of(values, fits)) output.elements = std::move(values);
  }

  DType output_dtype() {
    if (const auto* cast = node_->as<op::CastT>()) return cast->to;
    if (const auto* binary = node_->as<op::BinaryT>(); binary && binary->kind == op::BinaryKind::Equal)
      return DType::Bool;
    return node_->op.type == op::Op::ShapeOf ? DType::I64 : input(node_->op.type == op::Op::Where ? 1 : 0).dtype;
  }

  // Element `i` of an input that may be broadcast.
  Dim element(size_t index, size_t i) {
    const Dims values = elements(index);
    assume(values.size() == 1 || i < values.size());
    return values[values.size() == 1 ? 0 : i];
  }

  Dims output_elements(size_t count) {
    using Op = op::Op;
    const auto each = [&](const auto& make) {
      Dims values;
      for (size_t i = 0; i < count; ++i) values.push_back(make(i));
      return values;
    };
    const auto picked = [&](int64_t index) {
      return elements(0)[static_cast<size_t>(resolve_index(index, std::ssize(elements(0))))];
    };
    switch (node_->op.type) {
      case Op::ShapeOf: return shape(0);
      case Op::Identity:
      case Op::Cast:
      case Op::Reshape:
      case Op::Squeeze:
      case Op::Unsqueeze:
      case Op::Expand: return each([&](size_t i) { return element(0, i); });
      case Op::Binary: return each([&](size_t i) { return combined(element(0, i), element(1, i)); });
      case Op::Where:
        assume(input(0).numbers().has_value());
        return each([&](size_t i) { return element(element(0, i).is(0) ? 2 : 1, i); });
      case Op::Gather: return each([&](size_t i) { return picked(known(input(1).numbers()).at(i)); });
      case Op::Slice: {
        const SliceRun run = known(fixed_run(0, {std::ssize(elements(0))}));
        return each([&](size_t i) { return picked(run.start + static_cast<int64_t>(i) * run.step); });
      }
      case Op::Concat: {
        Dims values;
        for (size_t i = 0; i < node_->inputs.size(); ++i) std::ranges::copy(elements(i), std::back_inserter(values));
        return values;
      }
      default: throw NotDerivable{};
    }
  }

  Dim combined(const Dim& a, const Dim& b) {
    using Kind = op::BinaryKind;
    const Kind kind = attributes<op::BinaryT>().kind;
    const bool numeric = a.is_number() && b.is_number();
    const bool negative = a.factor < 0 || b.factor < 0;
    if (kind == Kind::Equal) {
      assume(a == b || numeric || negative);
      return {a == b ? 1 : 0};
    }
    if (numeric && kind == Kind::Add) return {wrapping_add(a.factor, b.factor)};
    if (numeric && kind == Kind::Sub) return {wrapping_subtract(a.factor, b.factor)};
    if (numeric && kind == Kind::Mul) return {wrapping_multiply(a.factor, b.factor)};
    assume(!negative && (kind == Kind::Add || kind == Kind::Mul || kind == Kind::Div));
    if (kind == Kind::Div) return algebra_.quotient(a, b);
    return kind == Kind::Add ? algebra_.sum(a, b) : algebra_.product(a, b);
  }

  std::vector<ShapeFacts> facts_;
  DimAlgebra algebra_;
  const Node* node_ = nullptr;
};

}  // namespace

std::optional<std::vector<int64_t>> ShapeFacts::numbers() const {
  if (!elements || !std::ranges::all_of(*elements, &Dim::is_number)) return std::nullopt;
  std::vector<int64_t> result;
  for (const Dim& dim : *elements) result.push_back(dim.factor);
  return result;
}

SymbolicShapes::SymbolicShapes(const Graph& graph) : facts_(ShapeDerivation(graph).release()) {}

}  // namespace bitfold
