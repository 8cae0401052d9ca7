#include "encoder/bit_packing.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace bitfold {
namespace {

static_assert(std::endian::native == std::endian::little);

// Eight fields fill a whole number of bytes, so they are moved together, as the bytes of one word.
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachPair = 0x0001000100010001;
constexpr uint64_t kEachQuad = 0x0000000100000001;
constexpr uint64_t kSignBits = 0x80 * kEachByte;

constexpr uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }

uint64_t load_word(const void* source) {
  uint64_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return word;
}

uint64_t squeeze_fields(uint64_t bytes, int bits) {
  uint64_t word = __builtin_bswap64(bytes);
  word = (word & 0xFF00 * kEachPair) >> (8 - bits) | (word & 0xFF * kEachPair);
  word = (word & 0xFFFF0000 * kEachQuad) >> (16 - 2 * bits) | (word & 0xFFFF * kEachQuad);
  word = (word >> 32) << (4 * bits) | (word & 0xFFFFFFFF);
  return __builtin_bswap64(word << (64 - 8 * bits));
}

uint64_t spread_fields(uint64_t fields, int bits) {
  const uint64_t two = low_bits(2 * bits) * kEachQuad;
  const uint64_t one = low_bits(bits) * kEachPair;
  uint64_t word = __builtin_bswap64(fields) >> (64 - 8 * bits);
  word = word >> (4 * bits) | (word & low_bits(4 * bits)) << 32;
  word = (word >> (2 * bits) & two) | (word & two) << 16;
  return (word >> bits & one) | (word & one) << 8;
}

// Adds at most 128 to each byte, with no carry between them.
uint64_t add_to_bytes(uint64_t bytes, int addend) {
  return ((bytes & ~kSignBits) + static_cast<uint64_t>(addend) * kEachByte) ^ (bytes & kSignBits);
}

}  // namespace

bool pack_biased(std::span<const int8_t> codes, int bits, uint8_t* fields) {
  const int half = 1 << (bits - 1);
  uint64_t seen = 0;
  const auto store = [&](uint64_t biased) {
    seen |= biased;
    const uint64_t word = squeeze_fields(biased, bits);
    std::memcpy(fields, &word, sizeof(word));
    fields += bits;
  };
  size_t done = 0;
  for (; done + 8 <= codes.size(); done += 8) store(add_to_bytes(load_word(&codes[done]), half));
  if (const size_t rest = codes.size() - done; rest > 0) {
    uint64_t last = 0;
    std::memcpy(&last, &codes[done], rest);
    store(add_to_bytes(last, half) & low_bits(8 * static_cast<int>(rest)));
  }
  return (seen & ~(low_bits(bits) * kEachByte)) == 0;
}

void unpack_biased(const uint8_t* fields, int bits, int64_t first, std::span<int8_t> codes) {
  const int half = 1 << (bits - 1);
  const int64_t count = std::ssize(codes);
  int8_t* out = codes.data();
  int64_t done = 0;
  const auto read_singly = [&](int64_t end) {
    for (; done < end; ++done) out[done] = static_cast<int8_t>(read_field(fields, bits, first + done) - half);
  };
  read_singly(std::min(count, -first & 7));
  for (const uint8_t* next = fields + (first + done) / 8 * bits; done + 8 <= count; done += 8, next += bits) {
    const uint64_t word =
        (spread_fields(load_word(next), bits) + static_cast<uint64_t>(128 - half) * kEachByte) ^ kSignBits;
    std::memcpy(out + done, &word, sizeof(word));
  }
  read_singly(count);
}

}  // namespace bitfold
