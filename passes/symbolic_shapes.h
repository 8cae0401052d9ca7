// What holds for a graph's shapes at every input size. Unlike a value's hints, these facts are safe to rewrite by.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"
#include "passes/symbolic_dims.h"

namespace bitfold {

struct ShapeFacts {
  std::optional<Dims> shape;
  // Of a short vector or scalar of integers, as in arithmetic on shapes.
  std::optional<Dims> elements;
  DType dtype = DType::I64;  // of those elements

  // The elements, if they are all numbers.
  std::optional<std::vector<int64_t>> numbers() const;
};

// The facts assume that the graph runs without an error. Nothing is known of values that are added later.
class SymbolicShapes {
 public:
  explicit SymbolicShapes(const Graph& graph);

  const ShapeFacts& operator[](ValueId id) const {
    return static_cast<size_t>(id) < facts_.size() ? facts_[static_cast<size_t>(id)] : nothing_;
  }

 private:
  std::vector<ShapeFacts> facts_;
  ShapeFacts nothing_;
};

}  // namespace bitfold
