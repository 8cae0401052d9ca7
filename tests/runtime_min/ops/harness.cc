#include "tests/runtime_min/ops/harness.h"

#include <catch2/catch.hpp>
#include <cmath>

#include "runtime_min/kernels/isa.h"
#include "runtime_min/session.h"
#include "tests/support/tensors.h"

namespace bitfold::test {
namespace {

using Coding = std::optional<Quantization>;

bool is_variable(const OpCase& test, size_t index) {
  const Tensor& input = test.inputs[index];
  return input && input.shape() == test.inputs[0].shape() && input.dtype() == test.inputs[0].dtype();
}

std::vector<Tensor> run_stored(const OpCase& test, Layout layout, const Coding& in, const Coding& out) {
  Graph graph;
  Node node = test.node;
  std::vector<Tensor> feeds;
  for (size_t i = 0; i < test.inputs.size(); ++i) {
    const Tensor& input = test.inputs[i];
    if (is_variable(test, i)) {
      node.inputs.push_back(graph.add_input("x" + std::to_string(i), input.dtype(), input.shape()));
      graph[node.inputs.back()].quantization = in;
      feeds.push_back(to_layout(input, layout));
    } else {
      node.inputs.push_back(input ? graph.add_constant(input) : kNoValue);
    }
  }
  for (size_t i = 0; i < test.output_count; ++i) {
    node.outputs.push_back(graph.add_value("y" + std::to_string(i)));
    graph[node.outputs.back()].quantization = out;
  }
  graph.outputs = node.outputs;
  graph.nodes.push_back(node);
  std::vector<Tensor> results = Session(graph, Session::Forms::Stored).run(feeds);
  for (size_t i = 0; i < results.size(); ++i) results[i] = to_real(results[i], graph[graph.outputs[i]]);
  return results;
}

// Covers about -1 to 1.
Quantization coding_for(int64_t channels, float step) {
  Quantization quantization;
  for (int64_t c = 0; c < channels; ++c) {
    quantization.scales.push_back(step * (1 + static_cast<float>(c % 7) / 9));
    quantization.zero_points.push_back(static_cast<uint8_t>(117 + c % 5 * 4));
  }
  return quantization;
}

Tensor rounded(const Tensor& real, const Coding& coding) {
  if (!coding) return real;
  Tensor result = real.clone();
  const int64_t plane = dim_product(real.shape(), 2, real.rank());
  for (int64_t i = 0; i < real.size(); ++i) {
    const int64_t c = i / plane % real.shape()[1];
    const int code = quantize_value(real.data<float>()[i], coding->scale(c), coding->zero_point(c));
    result.data<float>()[i] = static_cast<float>(code - coding->zero_point(c)) * coding->scale(c);
  }
  return result;
}

// A sum in another order may tip a rare value into the next code.
bool matches_codes(const Tensor& expected, const Tensor& actual, const Coding& coding) {
  if (!coding) return sqnr(expected, actual) > 110;
  if (expected.shape() != actual.shape()) return false;
  const Tensor wanted = rounded(expected, coding);
  for (int64_t i = 0; i < wanted.size(); ++i) {
    const float real = expected.data<float>()[i];
    if (!(std::abs(actual.data<float>()[i] - real) <= std::abs(wanted.data<float>()[i] - real) + 1e-5F)) return false;
  }
  return true;
}

void on_each_isa(const std::function<void()>& check) {
  const std::string before(current_isa());
  for (const std::string& isa : supported_isas()) {
    INFO("instruction set " << isa);
    select_isa(isa);
    check();
  }
  select_isa(before);
}

}  // namespace

std::vector<Tensor> OpCase::run() const { return run_stored(*this, Layout::Plain, {}, {}); }

void OpCase::check_against(const Tensor& expected, double min_sqnr) const {
  INFO(node.type() << " of " << to_string(inputs[0].shape()));
  on_each_isa([&] { CHECK(sqnr(expected, result()) > min_sqnr); });
}

void OpCase::check_stored_forms() const {
  INFO(node.type() << " of " << to_string(inputs[0].shape()));
  constexpr float kStep = 1 / 128.0F;
  for (const Coding& in : {Coding{}, Coding{coding_for(1, kStep)}, Coding{coding_for(inputs[0].shape()[1], kStep)}}) {
    OpCase exact = *this;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_variable(*this, i)) exact.inputs[i] = rounded(inputs[i], in);
    }
    const std::vector<Tensor> expected = exact.run();
    // With as many channels out as in, the last two differ from the input's coding or equal it.
    for (const Coding& out :
         {Coding{}, Coding{coding_for(1, kStep)}, Coding{coding_for(expected[0].shape()[1], kStep)}}) {
      for (const Layout layout : {Layout::Plain, Layout::ChannelsLast}) {
        INFO("scales in " << (in ? in->scales.size() : 0) << ", out " << (out ? out->scales.size() : 0) << ", layout "
                          << static_cast<int>(layout));
        on_each_isa([&] {
          const std::vector<Tensor> actual = run_stored(exact, layout, in, out);
          for (size_t i = 0; i < actual.size(); ++i) CHECK(matches_codes(expected[i], actual[i], out));
        });
      }
    }
  }
}

Tensor ints(const std::vector<int64_t>& values) { return Tensor::of(values); }

Tensor counting(const Shape& shape) {
  return tabulate(shape, [next = 0](const Index&) mutable { return next++; });
}

Tensor tabulate(const Shape& shape, const std::function<double(const Index&)>& element) {
  Tensor tensor(DType::F32, shape);
  Index index(shape.size());
  for (float& value : tensor.values<float>()) {
    value = static_cast<float>(element(index));
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
  return tensor;
}

double at(const Tensor& tensor, const Index& index) {
  const int64_t* dims = tensor.shape().data();
  const size_t rank = tensor.rank();
  const int64_t* position = index.data() + index.size() - rank;
  int64_t offset = 0;
  for (size_t axis = 0; axis < rank; ++axis) offset = offset * dims[axis] + (dims[axis] == 1 ? 0 : position[axis]);
  return tensor.data<float>()[offset];
}

bool holds(const Tensor& tensor, const Shape& shape, const std::vector<float>& values) {
  UNSCOPED_INFO(to_string(tensor.shape()) << ": " << Catch::Detail::stringify(tensor.to_floats()));
  return tensor.shape() == shape && tensor.to_floats() == values;
}

}  // namespace bitfold::test
