#include <cmath>
#include <limits>

#include "tests/passes/optimized.h"

namespace bitfold::test {
namespace {

using Kind = op::BinaryKind;

// Spells layers out the way that PyTorch's exporter does.
struct Exporter : GraphMaker {
  ValueId unary(op::UnaryKind kind, ValueId x) { return add(op::UnaryT{.kind = kind}, {x}); }
  ValueId power(ValueId x, float exponent) { return binary(Kind::Pow, x, scalar(exponent)); }
  ValueId mean(ValueId x, int64_t axis = -1) {
    return add(op::ReduceT{.kind = op::ReduceKind::Mean, .keep_dims = true}, {x, ints({axis})});
  }
  ValueId root_mean_square(ValueId x, int64_t axis = -1) {
    return unary(op::UnaryKind::Sqrt, plus(mean(power(x, 2), axis), scalar(0.01F)));
  }
  ValueId product(ValueId a, ValueId b) { return add(op::MatMulT{}, {a, b}); }
  ValueId slice(ValueId x, ValueId start, ValueId end) { return add(op::SliceT{}, {x, start, end, ints({-1})}); }
  ValueId dim(ValueId x, int64_t axis) { return add(op::GatherT{}, {add(op::ShapeOfT{}, {x}), ints({axis})}); }
  ValueId joined(std::vector<ValueId> parts) { return add(op::ConcatT{}, std::move(parts)); }
  ValueId view(ValueId x, std::vector<ValueId> dims) { return add(op::ReshapeT{}, {x, joined(std::move(dims))}); }

  ValueId gelu(ValueId x, float root_two) {
    const ValueId gate = plus(unary(op::UnaryKind::Erf, binary(Kind::Div, x, scalar(root_two))), scalar(1));
    return times(times(x, gate), scalar(0.5F));
  }

  ValueId rotated(ValueId x, ValueId half) {
    const ValueId second = slice(x, half, ints({std::numeric_limits<int64_t>::max()}));
    const ValueId turned = add(op::ConcatT{.axis = -1}, {unary(op::UnaryKind::Neg, second), slice(x, ints({0}), half)});
    return plus(times(x, weights({8})), times(turned, weights({8})));
  }

  // Each of two heads three times: one after the other, or the pair as a whole.
  ValueId repeated_heads(ValueId x, bool interleaved) {
    const ValueId split = add(op::UnsqueezeT{}, {x, ints({interleaved ? 2 : 1})});
    const ValueId copies =
        add(op::ExpandT{},
            {split, joined({dim(x, 0), ints(interleaved ? Shape{2, 3} : Shape{3, 2}), dim(x, 2), ints({8})})});
    return view(copies, {dim(x, 0), ints({6}), dim(x, 2), ints({8})});
  }

  ValueId scores(ValueId q, ValueId k) {
    return product(times(q, scalar(0.3F)), times(transpose(k, {0, 1, 3, 2}), scalar(0.3F)));
  }
};

std::string operators_after(const Exporter& m, ValueId output, const Target& target = native_target()) {
  optimized(m.finish({output}), target, 1);
  return operators_of(optimized(m.finish({output}), target, 5));
}

}  // namespace

TEST_CASE("GELU is recognized, and its look-alikes are not") {
  Exporter m;
  const ValueId x = m.input({kFreeDim, 6});
  CHECK(operators_after(m, m.gelu(x, std::sqrt(2.0F))) == "Activate");
  CHECK(operators_after(m, m.gelu(x, 1.4F)) != "Activate");

  const auto with_tanh = [&](ValueId inner) {
    const ValueId gate = m.activate(op::ActivationKind::Tanh, m.times(inner, m.scalar(0.7978846F)));
    return m.times(m.times(x, m.scalar(0.5F)), m.plus(gate, m.scalar(1)));
  };
  const ValueId cubic = m.scalar(0.044715F);
  CHECK(operators_after(m, with_tanh(m.plus(x, m.times(m.power(x, 3), cubic)))) == "Activate");
  CHECK(operators_after(m, with_tanh(m.times(x, m.plus(m.times(m.times(cubic, x), x), m.scalar(1))))) == "Activate");
  CHECK(operators_after(m, with_tanh(m.plus(x, m.times(m.power(x, 2), cubic)))) != "Activate");
}

TEST_CASE("a gate takes in the shortcut around it") {
  Exporter m;
  const ValueId x = m.input({1, 4, kFreeDim, kFreeDim});
  const ValueId pooled = m.add(op::PoolT{.extent = op::PoolExtent::Global}, {x});
  const ValueId gate = m.activate(op::ActivationKind::Sigmoid, m.conv(pooled, {4, 4, 1, 1}));
  CHECK(operators_after(m, m.plus(x, m.times(x, gate))) == "Pool Conv Binary");
}

TEST_CASE("norms are recognized with their scale and bias") {
  Exporter m;
  const ValueId x = m.input({kFreeDim, 6, 6});
  const auto layer_norm = [&](int64_t axis, const Shape& parameters) {
    const ValueId centred = m.binary(Kind::Sub, x, m.mean(x, axis));
    const ValueId normalized = m.binary(Kind::Div, centred, m.root_mean_square(centred, axis));
    return m.plus(m.times(normalized, m.weights(parameters)), m.weights(parameters));
  };
  CHECK(operators_after(m, layer_norm(2, {6}), Target{}) == "LayerNorm");
  CHECK(operators_after(m, layer_norm(-1, {6, 1})) == "LayerNorm Binary Binary");
  CHECK_THAT(operators_after(m, layer_norm(1, {6})), !Catch::Contains("LayerNorm"));

  const ValueId rms = m.times(m.weights({6}), m.times(x, m.binary(Kind::Div, m.scalar(1), m.root_mean_square(x))));
  CHECK(operators_after(m, rms) == "LayerNorm");
  CHECK_THAT(operators_after(m, rms, Target{}), !Catch::Contains("LayerNorm"));
}

TEST_CASE("a rotary embedding must split its axis in the middle") {
  Exporter m;
  const ValueId x = m.input({kFreeDim, 2, kFreeDim, 8});
  CHECK(operators_after(m, m.rotated(x, m.binary(Kind::Div, m.dim(x, 3), m.ints({2})))) == "Rotary");
  CHECK_THAT(operators_after(m, m.rotated(x, m.ints({3}))), !Catch::Contains("Rotary"));
}

TEST_CASE("a mask that is larger than the scores is not taken into attention") {
  Exporter m;
  const ValueId k = m.input({kFreeDim, 2, 6, 8});
  const ValueId scores = m.plus(m.scores(m.input({kFreeDim, 2, 1, 8}), k), m.weights({5, 6}));
  CHECK_THAT(operators_after(m, m.product(m.add(op::SoftmaxT{}, {scores}), k)), !Catch::Contains("Attention"));
}

TEST_CASE("attention is recognized with each kind of mask") {
  Exporter m;
  const ValueId q = m.input({kFreeDim, 2, kFreeDim, 8});
  const ValueId k = m.input({kFreeDim, 2, kFreeDim, 8});
  const ValueId mask = m.input({kFreeDim, 1, kFreeDim, kFreeDim});
  const ValueId hidden = m.binary(Kind::Less, mask, m.scalar(2));
  const auto softmax = [&](ValueId scores) { return m.add(op::SoftmaxT{}, {scores}); };

  const ValueId plain = m.product(softmax(m.plus(mask, m.scores(q, k))), k);
  CHECK(operators_after(m, plain) == "Attention");
  CHECK_THAT(operators_after(m, plain, Target{}), !Catch::Contains("Attention"));

  const ValueId filled = m.add(op::WhereT{}, {hidden, m.scalar(-3e38F), m.plus(m.scores(q, k), mask)});
  CHECK(operators_after(m, m.product(softmax(filled), k)) == "Binary Where Attention");

  const ValueId blocked = m.add(op::WhereT{}, {hidden, m.scalar(-std::numeric_limits<float>::infinity()), m.scalar(0)});
  const ValueId p = softmax(m.plus(m.scores(q, k), blocked));
  const ValueId guarded = m.add(op::WhereT{}, {m.unary(op::UnaryKind::IsNan, p), m.scalar(0), p});
  CHECK(operators_of(optimized(m.finish({m.product(guarded, k)}), native_target(), 3)) == "Binary Where Attention");

  const ValueId scaled_mask = m.times(m.plus(m.scores(q, k), mask), m.scalar(2));
  CHECK_THAT(operators_after(m, m.product(softmax(scaled_mask), k)), !Catch::Contains("Attention"));
}

TEST_CASE("keys and values are not copied for grouped queries") {
  Exporter m;
  const ValueId q = m.input({kFreeDim, 6, kFreeDim, 8});
  const ValueId k = m.input({kFreeDim, 2, kFreeDim, 8});
  const auto attention = [&](bool interleaved) {
    return m.product(m.add(op::SoftmaxT{}, {m.scores(q, m.repeated_heads(k, interleaved))}),
                     m.repeated_heads(m.relu(k), interleaved));
  };
  CHECK(operators_after(m, attention(true)) == "Activate Attention");
  CHECK_THAT(operators_after(m, attention(false)), Catch::Contains("Expand"));
}

TEST_CASE("keys that were transposed as a stack of matrices are read directly") {
  Exporter m;
  const ValueId k = m.input({kFreeDim, 2, kFreeDim, 8});
  const ValueId stack = m.transpose(m.view(k, {m.ints({-1}), m.dim(k, 2), m.ints({8})}), {0, 2, 1});
  const ValueId transposed = m.view(stack, {m.dim(k, 0), m.ints({2, 8}), m.dim(k, 2)});
  CHECK(operators_after(m, m.product(m.add(op::SoftmaxT{}, {m.product(m.relu(k), transposed)}), k)) ==
        "Activate Attention");
}

TEST_CASE("a computed shape becomes a constant only where that is exact") {
  Exporter m;
  const ValueId x = m.input({kFreeDim, kFreeDim, 12});
  CHECK(operators_after(m, m.view(x, {m.dim(x, 0), m.dim(x, 1), m.ints({-1, 4})})) == "Reshape");
  CHECK(operators_after(m, m.view(x, {m.times(m.dim(x, 0), m.dim(x, 1)), m.dim(x, 2)})) == "Reshape");
  CHECK(operators_after(m, m.view(x, {m.dim(x, 1), m.dim(x, 0), m.dim(x, 2)})) ==
        "ShapeOf Gather Gather Concat Reshape");

  // Every size that `optimize` tries is over 3.
  const ValueId start = m.add(op::SliceT{}, {x, m.ints({0}), m.ints({3}), m.ints({1})});
  CHECK_THAT(operators_after(m, m.view(start, {m.dim(start, 1), m.ints({-1})})), Catch::Contains("ShapeOf"));
}

TEST_CASE("a flattened product takes in what follows it") {
  Exporter m;
  const ValueId x = m.input({kFreeDim, kFreeDim, 6});
  const ValueId matrix = m.plus(m.product(m.view(x, {m.ints({-1}), m.dim(x, 2)}), m.weights({6, 6})), m.weights({6}));
  const ValueId restored = m.view(matrix, {m.dim(x, 0), m.dim(x, 1), m.ints({6})});
  CHECK(operators_after(m, m.plus(m.gelu(restored, std::sqrt(2.0F)), x)) == "Conv");
  CHECK_THAT(operators_after(m, m.view(matrix, {m.dim(x, 1), m.dim(x, 0), m.ints({6})})), Catch::EndsWith("Reshape"));
}

}  // namespace bitfold::test
