#include "tests/support/random_graph.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "runtime_min/session.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

class RandomNetwork : private GraphMaker {
 public:
  explicit RandomNetwork(uint32_t seed) : GraphMaker(seed), random_(seed) {
    const int64_t channels = 1 + below(6);
    const int64_t size = 5 + below(5);
    maps_.push_back({input({seed % 2 == 1 ? kFreeDim : 1, channels, size, size}), channels, size});
  }

  Graph grow(int steps) {
    for (int step = 0; step < steps; ++step) maps_.push_back(next_layer(below(5) == 0 ? any_map() : maps_.back()));
    const Map last = maps_.back();
    const ValueId mean = add(op::ReduceT{.kind = op::ReduceKind::Mean}, {last.id, ints({2, -1})});
    const ValueId product = add(op::MatMulT{}, {mean, weights({last.channels, 7})});
    std::vector<ValueId> outputs{add(op::IdentityT{}, {plus(product, weights({7}))}), last.id};
    if (const ValueId extra = any_map().id; extra != last.id && extra != maps_[0].id) outputs.push_back(extra);
    return finish(outputs);
  }

 private:
  using Kind = op::BinaryKind;
  using Activation = op::ActivationKind;

  // A square feature map.
  struct Map {
    ValueId id;
    int64_t channels;
    int64_t size;

    Map with(ValueId other) const { return {other, channels, size}; }
  };

  int64_t below(int64_t bound) { return static_cast<int64_t>(random_() % static_cast<uint64_t>(bound)); }
  Map any_map() { return maps_[below(std::ssize(maps_))]; }

  Map next_layer(const Map& x) {
    switch (below(14)) {
      case 0: return x.with(batch_norm(x.id, x.channels));
      case 1:
      case 2: return x.with(affine(x.id, below(2) == 0 ? Shape{x.channels, 1, 1} : Shape(below(3), 1)));
      case 3:
      case 4: return x.with(activation(x.id, {x.channels, 1, 1}));
      case 5:
      case 6: return x.with(plus(x.id, partner(x)));
      case 7: return {add(op::ConcatT{.axis = 1}, {x.id, partner(x)}), 2 * x.channels, x.size};
      case 8: return x.channels % 2 == 0 ? shuffled(x) : pooled(x);
      case 9: return channels_last(x);
      case 10: return padded(x);
      default: return convolved(x);
    }
  }

  ValueId partner(const Map& x) {
    for (int attempt = 0; attempt < 4; ++attempt) {
      if (const Map other = any_map(); other.channels == x.channels && other.size == x.size) return other.id;
    }
    return conv(x.id, {x.channels, x.channels, 1, 1});
  }

  ValueId affine(ValueId x, const Shape& shape) {
    const Kind kind = std::array{Kind::Add, Kind::Sub, Kind::Mul, Kind::Div}[below(4)];
    const ValueId constant = below(4) == 0 ? weights(shape, -2, -0.5) : weights(shape, 0.5, 2);
    return kind != Kind::Div && below(2) == 0 ? binary(kind, constant, x) : binary(kind, x, constant);
  }

  ValueId activation(ValueId x, const Shape& slope_shape) {
    const auto clipped = [&] { return activate(Activation::Clip, plus(x, scalar(3)), 0, 6); };
    switch (below(8)) {
      case 0: return activate(Activation::LeakyRelu, x, 0.1F);
      case 1: return add(op::ActivateT{.kind = Activation::PRelu}, {x, weights(slope_shape)});
      case 2: return times(x, activate(Activation::Sigmoid, x));
      case 3: return binary(Kind::Div, times(x, clipped()), scalar(6));
      case 4: return times(clipped(), scalar(1.0F / 6));
      case 5: return binary(Kind::Min, relu(x), scalar(6));
      case 6: return activate(Activation::Tanh, x);
      default: return relu(x);
    }
  }

  Map convolved(const Map& x) {
    const int64_t groups = std::array<int64_t, 4>{1, 1, x.channels, 2 - x.channels % 2}[below(4)];
    const int64_t outputs = groups * (groups > 2 ? 1 : 1 + below(6));
    const int64_t kernel = x.size >= 3 && below(2) == 0 ? 3 : 1;
    const int64_t pad = x.size < 6 ? kernel / 2 : below(2) * (kernel / 2);
    const int64_t stride = x.size >= 6 ? 1 + below(2) : 1;
    const bool transposed = x.size < 6 && below(4) == 0;
    const op::ConvT attributes{.form = transposed ? op::ConvForm::Transposed : op::ConvForm::Forward,
                               .groups = groups,
                               .strides = Shape(2, transposed ? 2 : stride),
                               .pads = {pad, pad}};
    const int64_t size = transposed ? 2 * (x.size - 1) + kernel - 2 * pad : (x.size + 2 * pad - kernel) / stride + 1;
    return {conv(x.id, {outputs, x.channels / groups, kernel, kernel}, attributes), outputs, size};
  }

  Map padded(const Map& x) {
    const ValueId fill = below(3) == 0 ? scalar(1) : kNoValue;
    return convolved({add(op::PadT{}, {x.id, ints({0, 0, 0, 1, 0, 0, 1, 0}), fill}), x.channels, x.size + 1});
  }

  Map pooled(const Map& x) {
    const op::PoolKind kind = below(2) == 0 ? op::PoolKind::Max : op::PoolKind::Average;
    return x.with(add(op::PoolT{.kind = kind, .kernel = {3, 3}, .pads = {1, 1}}, {x.id}));
  }

  Map shuffled(const Map& x) {
    const ValueId halves = reshape(x.id, {-1, 2, x.channels / 2, x.size, x.size});
    const ValueId moved = transpose(halves, below(3) == 0 ? Shape{0, 2, 1, 4, 3} : Shape{0, 2, 1, 3, 4});
    return x.with(reshape(moved, {-1, x.channels, x.size, x.size}));
  }

  Map channels_last(const Map& x) {
    ValueId y = transpose(x.id, {0, 2, 3, 1});
    y = affine(y, {x.channels});
    if (below(2) == 0) y = activation(y, {x.channels});
    if (below(2) == 0) y = plus(y, transpose(partner(x), {0, 2, 3, 1}));
    if (below(4) == 0) y = add(op::SoftmaxT{}, {y});
    if (below(4) == 0) y = add(op::MatMulT{}, {y, weights({x.channels, x.channels})});
    return x.with(transpose(y, {0, 3, 1, 2}));
  }

  std::mt19937 random_;
  std::vector<Map> maps_;
};

}  // namespace

ValueId GraphMaker::input(const Shape& shape) {
  return graph.add_input("input" + std::to_string(graph.inputs.size()), DType::F32, shape);
}

Graph GraphMaker::finish(std::vector<ValueId> outputs) const {
  Graph finished = graph;
  finished.outputs = std::move(outputs);
  return finished;
}

ValueId GraphMaker::weights(const Shape& shape, float low, float high) {
  ++seed_;
  return graph.add_constant(random_tensor(shape, seed_, low, high), "weights" + std::to_string(seed_));
}

ValueId GraphMaker::conv(ValueId x, const Shape& shape, op::ConvT attributes) {
  const float bound = std::sqrt(3 / static_cast<float>(dim_product(shape, 1, shape.size())));
  return add(std::move(attributes), {x, weights(shape, -bound, bound), weights({shape[0]})});
}

ValueId GraphMaker::batch_norm(ValueId x, int64_t channels) {
  const Shape shape{channels};
  return add(op::BatchNormT{}, {x, weights(shape, 0.5, 1.5), weights(shape), weights(shape), weights(shape, 0.5, 2)});
}

ValueId GraphMaker::activate(op::ActivationKind kind, ValueId x, float alpha, float beta) {
  return add(op::ActivateT{.kind = kind, .alpha = alpha, .beta = beta}, {x});
}

Graph random_graph(uint32_t seed, int steps) { return RandomNetwork(seed).grow(steps); }

std::vector<Tensor> random_inputs(const Graph& graph, uint32_t seed, int64_t free_size) {
  std::vector<Tensor> inputs;
  for (const ValueId id : graph.inputs) {
    Shape shape = graph[id].shape.value();
    std::ranges::replace(shape, kFreeDim, free_size);
    inputs.push_back(random_tensor(shape, seed++, -4, 4).cast(graph[id].dtype));
  }
  return inputs;
}

double worst_sqnr(const Graph& expected, const Graph& actual, int64_t free_size) {
  const std::vector<Tensor> inputs = random_inputs(expected, 1, free_size);
  const std::vector<Tensor> a = Session(expected).run(inputs);
  const std::vector<Tensor> b = Session(actual).run(inputs);
  double worst = std::numeric_limits<double>::infinity();
  for (size_t i = 0; i < std::max(a.size(), b.size()); ++i) worst = std::min(worst, sqnr(a.at(i), b.at(i)));
  return worst;
}

}  // namespace bitfold::test
