// Loops over strided tensors, worked out once when a node is planned.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "runtime_min/call.h"

namespace bitfold {

// An operand's stride along each axis of a shape that it broadcasts to: 0 where it repeats. Fails if it does not.
Shape broadcast_strides(const Operand& operand, const Shape& shape);
// Its stride along each of its own logical axes.
Shape logical_strides(const Operand& operand);

// Whether elements at these strides are in the order of `layout`, with no gaps.
bool is_stored_as(const Shape& shape, const Shape& strides, Layout layout);

// Visits a shape as matrices that are as large as the strides of up to five operands allow.
class Walk {
 public:
  using Offsets = std::array<int64_t, 5>;
  struct Axis {
    int64_t size = 1;
    Offsets strides{};
  };
  struct Block {
    Offsets offsets{};
    int64_t rows = 0;
    int64_t columns = 0;
  };

  // The axes are taken in the memory order of `layout`. `strides` has an entry per operand.
  Walk(const Shape& shape, Layout layout, const std::vector<Shape>& strides);

  const Offsets& row_strides() const { return rows_.strides; }
  const Offsets& column_strides() const { return columns_.strides; }

  // Makes the rows run along the axis on which `operand` is contiguous, if there is one.
  void prefer_contiguous_rows(size_t operand);

  // Shares the blocks among threads. `cost` is the work for one element.
  void for_each_block(const std::function<void(const Block&)>& visit, int64_t cost = 1) const;

  // Calls `visit` with each element's offsets.
  template <class Visitor>
  void for_each_element(const Visitor& visit) const {
    for_each_block([&](const Block& block) {
      const Offsets step = columns_.strides;
      for (int64_t row = 0; row < block.rows; ++row) {
        Offsets at = advanced(block.offsets, rows_.strides, row);
        for (int64_t column = 0; column < block.columns; ++column, at = advanced(at, step, 1)) visit(at);
      }
    });
  }

 private:
  static Offsets advanced(const Offsets& at, const Offsets& strides, int64_t count) {
    return {at[0] + strides[0] * count, at[1] + strides[1] * count, at[2] + strides[2] * count,
            at[3] + strides[3] * count, at[4] + strides[4] * count};
  }

  std::vector<Axis> outer_;  // innermost first
  Axis rows_;
  Axis columns_;
  int64_t total_rows_ = 1;
};

}  // namespace bitfold
