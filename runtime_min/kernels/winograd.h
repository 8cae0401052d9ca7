// Winograd's F(2x2, 3x3): each square of 2x2 outputs takes 16 products per channel instead of 36. Its transforms only
// add and subtract, so with codes (as 16-bit integers) the result is exactly the direct one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace bitfold {

constexpr int64_t kWinogradTerms = 16;

// From the 4x4 pixels under one square, to 16 rows of channels that lie `term_stride` bytes apart.
void winograd_input(const std::array<const std::byte*, kWinogradTerms>& pixels, int64_t channels, bool codes,
                    std::byte* terms, int64_t term_stride);

// From a panel's sums, [term][square][panel width], to [square][2x2][panel width].
// The weights are transformed at four times their size, which keeps them whole; this divides by four.
void winograd_output(const std::byte* terms, int64_t squares, bool integers, std::byte* sums);

}  // namespace bitfold
