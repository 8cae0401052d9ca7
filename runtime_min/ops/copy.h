// Moving elements of any type, by their size alone.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "runtime_min/call.h"

namespace bitfold {

template <class Visitor>
void visit_element_size(size_t size, const Visitor& visit) {
  if (size == sizeof(uint8_t)) return visit(uint8_t{});
  if (size == sizeof(uint32_t)) return visit(uint32_t{});
  require(size == sizeof(uint64_t), "found 16-bit floats, which must be converted to float32 before they are used");
  visit(uint64_t{});
}

// memcpy, without its call for runs as short as one pixel's channels.
inline void copy_bytes(std::byte* to, const std::byte* from, int64_t count) {
  constexpr int64_t kPiece = 16;
  if (count < kPiece || count > 16 * kPiece) {
    std::memcpy(to, from, static_cast<size_t>(count));
    return;
  }
  for (int64_t i = 0; i + kPiece < count; i += kPiece) std::memcpy(to + i, from + i, kPiece);
  std::memcpy(to + count - kPiece, from + count - kPiece, kPiece);
}

// Copies the blocks with the given indices, one after the other.
void take_blocks(const std::byte* from, std::span<const int64_t> indices, int64_t block_bytes, std::byte* to);

// Part of an operand: where it starts and how it moves along each logical axis, in elements.
struct Region {
  Operand operand;
  Shape strides;
  int64_t offset = 0;

  static Region whole(const Operand& operand);
};

// Leaves a step that copies `shape` elements.
void copy_region(Call& call, const Shape& shape, const Region& from, const Region& to);

// The operand's elements broadcast to `shape`, in `layout`: a copy, unless they are stored so already.
Operand expanded(Call& call, const Operand& operand, const Shape& shape, Layout layout = Layout::Plain);

// Where a position before or after an axis takes its element from, for any fill but Constant.
int64_t padded_source(op::PadFill fill, int64_t position, int64_t size);

// Leaves a step that sets y[i, j, ...] = x[indices[0][i], indices[1][j], ...]. An empty list leaves its axis as it is.
// The operands have one layout.
void remap_axes(Call& call, const Operand& x, std::vector<std::vector<int64_t>> indices, const Operand& y);

}  // namespace bitfold
