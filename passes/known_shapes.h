#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

// What the runtime says of each value's shape, for the inputs' own shapes or for a few stand-ins for their free
// dimensions. Only `exact` is certain; the rest is evidence, for rewrites that would at worst refuse an input.
class KnownShapes {
 public:
  KnownShapes() = default;
  explicit KnownShapes(const Graph& graph);

  // One shape per try, or none if any try left it unknown.
  const std::vector<Shape>& tries(ValueId id) const;
  // Whether every free dimension took several sizes, so that what agrees between the tries does not depend on them.
  bool varied() const { return varied_; }

  std::optional<Shape> exact(ValueId id) const;
  std::optional<size_t> rank(ValueId id) const;
  // With kFreeDim wherever the size may depend on the inputs.
  std::optional<Shape> common(ValueId id) const;
  bool same(ValueId a, ValueId b) const { return !tries(a).empty() && tries(a) == tries(b); }

  void set(ValueId id, std::vector<Shape> tries);
  // Writes the shape hints of the values that top-level nodes compute.
  void annotate(Graph& graph) const;

  // Why a graph with fixed inputs cannot run; otherwise empty.
  const std::string& failure() const { return failure_; }

 private:
  std::vector<std::vector<Shape>> shapes_;
  bool fixed_inputs_ = false;
  bool varied_ = false;
  std::string failure_;
};

}  // namespace bitfold
