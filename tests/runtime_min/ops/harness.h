// Runs one operator on given tensors.
#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"

namespace bitfold::test {

// Input 0, and any other of its shape, is a graph input. The others are constants, or absent if they have no memory.
struct OpCase {
  template <class Attributes>
  OpCase(Attributes attributes, std::vector<Tensor> tensors, size_t outputs = 1)
      : node(Node::of(std::move(attributes), {}, {})), inputs(std::move(tensors)), output_count(outputs) {}

  Node node;
  std::vector<Tensor> inputs;
  size_t output_count;

  std::vector<Tensor> run() const;
  Tensor result() const { return run()[0]; }

  // Checks the first output on each instruction set.
  void check_against(const Tensor& expected, double min_sqnr = 110) const;
  // Checks that either layout, with floats or with codes of any kind in and out, gives what Plain floats give.
  void check_stored_forms() const;
};

using Index = std::vector<int64_t>;

Tensor ints(const std::vector<int64_t>& values);
// 0, 1, 2... in row-major order.
Tensor counting(const Shape& shape);
Tensor tabulate(const Shape& shape, const std::function<double(const Index&)>& element);
// An element of a float tensor, at an index of a shape that the tensor broadcasts to.
double at(const Tensor& tensor, const Index& index);
// Of any type.
bool holds(const Tensor& tensor, const Shape& shape, const std::vector<float>& values);

}  // namespace bitfold::test
