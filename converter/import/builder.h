// What importers share: composing our nodes in place of a foreign layer, finding values by their foreign names, and
// collecting everything unsupported into one message.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "converter/converter.h"
#include "graph/graph.h"

namespace bitfold {

// Say what is lacking, leaving out the layer: `unsupported("mode '{}'", mode)`.
template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> what, Args&&... args) {
  throw UnsupportedError(fmt::vformat(what, fmt::make_format_args(args...)));
}

// Turns a transposed convolution's [in, out / groups, kernel...] into [out, in / groups, kernel...], and back.
Tensor swap_conv_channels(const Tensor& weights, int64_t groups);
Constant swap_conv_channels(const Constant& weights, int64_t groups);
Shape swapped_conv_shape(Shape shape, int64_t groups);

// The type that a stored one has in a graph, where every real number is F32.
constexpr DType computed_dtype(DType stored) {
  return stored == DType::F16 || stored == DType::BF16 || stored == DType::F64 ? DType::F32 : stored;
}

class Builder {
 public:
  using Ints = std::vector<int64_t>;

  explicit Builder(ParameterHook hook = {}) : on_parameter(std::move(hook)) {}

  Graph graph;
  ParameterHook on_parameter;  // called by `lookup`; may be empty

  // Runs `work`, whose nodes get this origin, and says whether it succeeded. What it finds unsupported is kept for
  // `finish`; bind the layer's outputs to `graph.add_value()` then, and go on. Other errors gain the layer's name.
  bool layer(Origin origin, const std::function<void()>& work);
  // As `unsupported`, without ending the layer. An empty text means the operator as a whole.
  void note_unsupported(const std::string& what = {});
  // For nodes that are added outside `layer`.
  void set_origins(std::vector<Origin> origins) { origins_ = std::move(origins); }

  // Makes `name` stand for the value from now on. A value takes the first name bound to it that no other has taken.
  void bind(const std::string& name, ValueId id);
  // kNoValue if the name is not bound.
  ValueId find(const std::string& name) const;
  // Fails if the name is not bound.
  ValueId lookup(const std::string& name);
  ValueId add_input(const std::string& name, DType dtype, std::optional<Shape> shape);
  // Makes the value a graph output called `name`, through an Identity if need be, and returns that output.
  ValueId add_output(const std::string& name, ValueId id);

  // Fails with one message that lists all that was unsupported. Unused nodes and values are left in.
  Graph finish();

  // Every node goes through here, and gets the hints of type_hints.h on its outputs.
  void append(Node node);
  template <class Attributes>
  std::vector<ValueId> add(Attributes attributes, std::vector<ValueId> inputs, size_t output_count) {
    std::vector<ValueId> outputs = add_values(output_count);
    append(Node::of(std::move(attributes), std::move(inputs), outputs));
    return outputs;
  }
  template <class Attributes>
  ValueId add(Attributes attributes, std::vector<ValueId> inputs) {
    return add(std::move(attributes), std::move(inputs), 1)[0];
  }

  // Gathers the nodes that `body` adds; it returns the block's outputs. Names bound inside are forgotten afterwards.
  Block block(const std::function<std::vector<ValueId>()>& body);
  std::vector<ValueId> conditional(ValueId condition, Block then_block, Block else_block);

  // Constants. F16, BF16 and F64 become F32 as they are loaded.
  ValueId constant(Constant constant);
  ValueId constant(const Tensor& tensor) { return constant(Constant(tensor)); }
  ValueId scalar(float value) { return constant(Tensor::scalar(value)); }
  ValueId integer(int64_t value) { return constant(Tensor::scalar(value)); }
  ValueId ints(const Ints& values) { return constant(Tensor::of(values)); }
  ValueId floats(const std::vector<float>& values) { return constant(Tensor::of(values)); }
  // The elements of a plain constant; an empty tensor for any other value, and for kNoValue.
  Tensor constant_of(ValueId id) const;

  ValueId unary(op::UnaryKind kind, ValueId x);
  ValueId binary(op::BinaryKind kind, ValueId a, ValueId b);
  ValueId plus(ValueId a, ValueId b) { return binary(op::BinaryKind::Add, a, b); }
  ValueId minus(ValueId a, ValueId b) { return binary(op::BinaryKind::Sub, a, b); }
  ValueId times(ValueId a, ValueId b) { return binary(op::BinaryKind::Mul, a, b); }
  ValueId divide(ValueId a, ValueId b) { return binary(op::BinaryKind::Div, a, b); }
  // x * scale + shift, with no node for a step that changes nothing.
  ValueId affine(ValueId x, float scale, float shift = 0);
  ValueId activate(op::ActivationKind kind, ValueId x, float alpha = 0, float beta = 0);
  ValueId where(ValueId condition, ValueId a, ValueId b) { return add(op::WhereT{}, {condition, a, b}); }
  ValueId cast(ValueId x, DType to);
  ValueId matmul(ValueId a, ValueId b, bool transpose_a = false, bool transpose_b = false);
  // Empty axes mean all.
  ValueId reduce(op::ReduceKind kind, ValueId x, const Ints& axes, bool keep_dims);

  // A 0 in the shape keeps that dimension.
  ValueId reshape(ValueId x, ValueId shape) { return add(op::ReshapeT{}, {x, shape}); }
  ValueId reshape_to(ValueId x, const Ints& shape) { return reshape(x, ints(shape)); }
  ValueId transpose(ValueId x, Ints perm);
  ValueId squeeze(ValueId x, const Ints& axes) { return add(op::SqueezeT{}, {x, ints(axes)}); }
  ValueId unsqueeze(ValueId x, const Ints& axes) { return add(op::UnsqueezeT{}, {x, ints(axes)}); }
  ValueId concat(std::vector<ValueId> parts, int64_t axis);
  ValueId gather(ValueId x, ValueId indices, int64_t axis);
  static constexpr int64_t kEnd = INT64_MAX;
  ValueId slice(ValueId x, int64_t axis, int64_t start, int64_t end);
  ValueId shape_of(ValueId x) { return add(op::ShapeOfT{}, {x}); }
  // Dimensions [first, last) of x, as a vector.
  ValueId dims(ValueId x, int64_t first, int64_t last) { return slice(shape_of(x), 0, first, last); }
  // One dimension of x, as a scalar.
  ValueId extent(ValueId x, int64_t axis) { return gather(shape_of(x), integer(axis), 0); }
  // 0, 1 and so on, below an I64 scalar.
  ValueId count_to(ValueId limit) { return add(op::RangeT{}, {integer(0), limit, integer(1)}); }
  ValueId expand(ValueId x, ValueId shape) { return add(op::ExpandT{}, {x, shape}); }

  // As swap_conv_channels, for a constant (lazily) or for computed weights with `spatial_rank` kernel axes.
  ValueId transposed_conv_weights(ValueId weights, int64_t groups, size_t spatial_rank);

 private:
  struct Lack {
    std::string first_layer;
    int64_t count = 0;
  };

  std::vector<ValueId> add_values(size_t count);

  std::vector<Origin> origins_;
  std::unordered_map<std::string, ValueId> bound_;
  std::unordered_map<std::string, ValueId> name_holders_;
  std::unordered_set<ValueId> hooked_;
  // For each open block, what its names stood for outside it.
  std::vector<std::vector<std::pair<std::string, ValueId>>> shadowed_;
  std::map<std::string, Lack> lacks_;
};

}  // namespace bitfold
