// Winograd's F(2x2, 3x3) and F(4x4, 3x3): a square of outputs takes one product per channel for each pixel under it,
// 16 in place of 36, or 36 in place of 144. The transforms are scaled to whole numbers, so with codes (as 16-bit
// integers) the result is exactly the direct one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bitfold {

// `side` is that of a square of outputs, 2 or 4.
constexpr int64_t winograd_terms(int64_t side) { return (side + 2) * (side + 2); }

// Sums of integers are exact below this, since the transforms' scale takes the other bits.
constexpr int64_t winograd_sum_limit(int64_t side) { return side == 2 ? 1 << 29 : 1 << 25; }

// From the nine taps of `count` kernels, which fill whole vectors, to their terms. Each tap and each term is a plane of
// that many floats or 16-bit codes.
void winograd_weights(int64_t side, const void* taps, int64_t count, bool codes, void* terms);

// From the pixels under one square, row by row, to a row of channels for each term, `term_stride` bytes apart.
void winograd_input(int64_t side, const std::byte* const* pixels, int64_t channels, bool codes, std::byte* terms,
                    int64_t term_stride);

// From a panel's sums, [term][square][panel width], to a row of `sums` for each output. Each square has a bit for each
// of its outputs, row by row, and those without are left out. One row past the last may be overwritten.
void winograd_output(int64_t side, const std::byte* terms, int64_t term_stride, std::span<const uint16_t> squares,
                     bool integers, std::byte* sums);

}  // namespace bitfold
