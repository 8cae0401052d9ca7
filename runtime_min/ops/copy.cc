#include "runtime_min/ops/copy.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime_min/kernels/convert.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/walk.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

template <class T>
void copy_strided_block(const T* from, T* to, const Walk& walk, const Walk::Block& block) {
  const int64_t from_row = walk.row_strides()[0];
  const int64_t to_row = walk.row_strides()[1];
  const int64_t from_step = walk.column_strides()[0];
  const int64_t to_step = walk.column_strides()[1];
  const int64_t columns = block.columns;
  if (from_row == 1 && from_step > 1 && to_step == 1) {
    return transpose_matrix(from, from_step, to, to_row, columns, block.rows, sizeof(T));
  }
  for (int64_t row = 0; row < block.rows; ++row, from += from_row, to += to_row) {
    if (from_step == 1 && to_step == 1) {
      copy_bytes(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from), columns * sizeof(T));
    } else if (from_step == 0 && to_step == 1) {
      std::fill_n(to, columns, T{*from});
    } else {
      for (int64_t i = 0; i < columns; ++i) to[i * to_step] = from[i * from_step];
    }
  }
}

// A remapping in memory order. Its last axis moves whole blocks; the axes before it choose a row of those.
class Remapping {
 public:
  Remapping(const Operand& x, std::vector<std::vector<int64_t>> indices) : indices_(std::move(indices)) {
    const Shape shape = x.memory_shape();
    while (indices_.size() > 1 && indices_.back().empty()) indices_.pop_back();
    for (size_t axis = 0; axis < indices_.size(); ++axis) {
      if (!indices_[axis].empty()) continue;
      indices_[axis].resize(static_cast<size_t>(shape[axis]));
      std::iota(indices_[axis].begin(), indices_[axis].end(), 0);
    }
    strides_ = strides_of(shape);
    for (int64_t& stride : strides_) stride *= static_cast<int64_t>(size_of(x.dtype));
    block_bytes_ = strides_[indices_.size() - 1];
    for (size_t axis = 0; axis + 1 < indices_.size(); ++axis) rows_ *= std::ssize(indices_[axis]);
    find_straight_run();
  }

  void run(const std::byte* x, std::byte* y) const {
    const int64_t row_bytes = std::ssize(indices_.back()) * block_bytes_;
    parallel_ranges(rows_, row_bytes / 4, [&](int64_t first, int64_t last) {
      int64_t previous = -1;
      for (int64_t row = first; row < last; ++row) {
        const int64_t offset = row_offset(row);
        std::byte* to = y + row * row_bytes;
        if (offset == std::exchange(previous, offset)) {
          copy_bytes(to, to - row_bytes, row_bytes);
        } else {
          copy_row(x + offset, to);
        }
      }
    });
  }

 private:
  // The longest run of consecutive indices, such as the inside of a padded row, is one copy.
  void find_straight_run() {
    const std::vector<int64_t>& last = indices_.back();
    for (size_t start = 0, i = 0; i < last.size(); ++i) {
      if (i > 0 && last[i] != last[i - 1] + 1) start = i;
      if (i + 1 - start > run_size_) {
        run_start_ = start;
        run_size_ = i + 1 - start;
      }
    }
  }

  int64_t row_offset(int64_t row) const {
    int64_t offset = 0;
    for (size_t axis = indices_.size() - 1; axis-- > 0;) {
      offset += indices_[axis][static_cast<size_t>(row % std::ssize(indices_[axis]))] * strides_[axis];
      row /= std::ssize(indices_[axis]);
    }
    return offset;
  }

  void copy_row(const std::byte* from, std::byte* to) const {
    const std::span<const int64_t> last = indices_.back();
    const auto bytes = [&](size_t blocks) { return static_cast<int64_t>(blocks) * block_bytes_; };
    take_blocks(from, last.first(run_start_), block_bytes_, to);
    copy_bytes(to + bytes(run_start_), from + last[run_start_] * block_bytes_, bytes(run_size_));
    take_blocks(from, last.subspan(run_start_ + run_size_), block_bytes_, to + bytes(run_start_ + run_size_));
  }

  std::vector<std::vector<int64_t>> indices_;
  Shape strides_;  // in bytes
  int64_t block_bytes_ = 0;
  int64_t rows_ = 1;
  size_t run_start_ = 0;
  size_t run_size_ = 0;
};

}  // namespace

void take_blocks(const std::byte* from, std::span<const int64_t> indices, int64_t block_bytes, std::byte* to) {
  if (block_bytes == 1 || block_bytes == 4 || block_bytes == 8) {
    return visit_element_size(static_cast<size_t>(block_bytes), [&]<class T>(T) {
      for (size_t i = 0; i < indices.size(); ++i)
        std::memcpy(to + i * sizeof(T), from + indices[i] * sizeof(T), sizeof(T));
    });
  }
  for (const int64_t index : indices) {
    copy_bytes(to, from + index * block_bytes, block_bytes);
    to += block_bytes;
  }
}

Region Region::whole(const Operand& operand) { return {operand, logical_strides(operand)}; }

void copy_region(Call& call, const Shape& shape, const Region& from, const Region& to) {
  if (element_count(shape) == 0) return;
  Walk walk(shape, to.operand.layout, {from.strides, to.strides});
  if (walk.column_strides()[0] > 1) walk.prefer_contiguous_rows(0);
  visit_element_size(size_of(to.operand.dtype), [&]<class T>(T) {
    call.step([walk, x = from.operand, y = to.operand, x_offset = from.offset, y_offset = to.offset] {
      const T* source = x.data<T>() + x_offset;
      T* destination = y.data<T>() + y_offset;
      walk.for_each_block([&](const Walk::Block& block) {
        copy_strided_block(source + block.offsets[0], destination + block.offsets[1], walk, block);
      });
    });
  });
}

Operand expanded(Call& call, const Operand& operand, const Shape& shape, Layout layout) {
  const Shape strides = broadcast_strides(operand, shape);
  if (is_stored_as(shape, strides, layout)) return operand;
  Operand copy = call.scratch(operand.dtype, shape, layout);
  copy_region(call, shape, {operand, strides}, Region::whole(copy));
  return copy;
}

int64_t padded_source(op::PadFill fill, int64_t position, int64_t size) {
  if (fill == op::PadFill::Edge || size == 1) return std::clamp<int64_t>(position, 0, size - 1);
  const int64_t period = fill == op::PadFill::Wrap ? size : 2 * size - 2;
  const int64_t phase = (position % period + period) % period;
  return phase < size ? phase : period - phase;
}

void remap_axes(Call& call, const Operand& x, std::vector<std::vector<int64_t>> indices, const Operand& y) {
  if (y.size() == 0) return;
  if (indices.empty()) return copy_region(call, y.shape, Region::whole(x), Region::whole(y));
  call.step([=, remapping = Remapping(x, in_memory_order(std::move(indices), x.layout))] {
    remapping.run(x.data<std::byte>(), y.data<std::byte>());
  });
}

}  // namespace bitfold
