// Strings of 1- to 8-bit fields, most significant bit first, with no padding between them.
#pragma once

#include <cstdint>
#include <span>

namespace bitfold {

constexpr int64_t packed_bytes(int64_t count, int bits) { return (count * bits + 7) / 8; }

// Each of these touches up to 8 bytes past the last field, which a Tensor's slack allows.

// Stores code + 2^(bits-1) for each code. False if a code does not fit.
[[nodiscard]] bool pack_biased(std::span<const int8_t> codes, int bits, uint8_t* fields);
void unpack_biased(const uint8_t* fields, int bits, int64_t first, std::span<int8_t> codes);

inline int read_field(const uint8_t* fields, int bits, int64_t index) {
  const int64_t bit = index * bits;
  const int window = fields[bit / 8] << 8 | fields[bit / 8 + 1];
  return window >> (16 - bits - bit % 8) & ((1 << bits) - 1);
}

// The field must still be zero.
inline void write_field(uint8_t* fields, int bits, int64_t index, int value) {
  const int64_t bit = index * bits;
  const int window = value << (16 - bits - bit % 8);
  fields[bit / 8] |= static_cast<uint8_t>(window >> 8);
  fields[bit / 8 + 1] |= static_cast<uint8_t>(window);
}

}  // namespace bitfold
