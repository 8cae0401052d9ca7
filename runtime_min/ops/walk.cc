#include "runtime_min/ops/walk.h"

#include <algorithm>
#include <utility>

#include "runtime_min/ops/operands.h"
#include "runtime_min/threads.h"

namespace bitfold {

Shape logical_strides(const Operand& operand) {
  Shape strides = strides_of(operand.memory_shape());
  if (operand.layout == Layout::ChannelsLast && strides.size() > 2) {
    std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  }
  return strides;
}

Shape broadcast_strides(const Operand& operand, const Shape& shape) {
  if (broadcast(operand.shape, shape) != shape) {
    fail("shape {} does not broadcast to {}", to_string(operand.shape), to_string(shape));
  }
  Shape strides = logical_strides(operand);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (operand.shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), shape.size() - strides.size(), 0);
  return strides;
}

bool is_stored_as(const Shape& shape, const Shape& strides, Layout layout) {
  const Shape wanted = logical_strides({.shape = shape, .layout = layout});
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

Walk::Walk(const Shape& shape, Layout layout, const std::vector<Shape>& strides) {
  std::vector<Axis> axes(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    axes[i].size = shape[i];
    for (size_t operand = 0; operand < strides.size(); ++operand) axes[i].strides.at(operand) = strides[operand][i];
  }
  axes = in_memory_order(std::move(axes), layout);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->size == 1) continue;
    if (!outer_.empty() && axis->strides == advanced({}, outer_.back().strides, outer_.back().size)) {
      outer_.back().size *= axis->size;
    } else {
      outer_.push_back(*axis);
    }
  }
  outer_.resize(std::max<size_t>(outer_.size(), 2));
  columns_ = outer_[0];
  rows_ = outer_[1];
  outer_.erase(outer_.begin(), outer_.begin() + 2);
  total_rows_ = columns_.size == 0 ? 0 : element_count(shape) / columns_.size;
}

void Walk::prefer_contiguous_rows(size_t operand) {
  const auto found = std::ranges::find_if(outer_, [&](const Axis& axis) { return axis.strides[operand] == 1; });
  if (found != outer_.end()) std::swap(*found, rows_);
}

void Walk::for_each_block(const std::function<void(const Block&)>& visit, int64_t cost) const {
  if (total_rows_ == 1) {
    return parallel_ranges(columns_.size, cost, [&](int64_t first, int64_t last) {
      visit({advanced({}, columns_.strides, first), 1, last - first});
    });
  }
  parallel_ranges(total_rows_, columns_.size * cost, [&](int64_t first, int64_t last) {
    while (first < last) {
      const int64_t row = first % rows_.size;
      Block block{advanced({}, rows_.strides, row), std::min(rows_.size - row, last - first), columns_.size};
      int64_t rest = first / rows_.size;
      for (const Axis& axis : outer_) {
        block.offsets = advanced(block.offsets, axis.strides, rest % axis.size);
        rest /= axis.size;
      }
      visit(block);
      first += block.rows;
    }
  });
}

}  // namespace bitfold
