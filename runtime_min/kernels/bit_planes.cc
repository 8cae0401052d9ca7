#include "runtime_min/kernels/bit_planes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/bit_planes.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

constexpr int64_t kBytesInVector = 4 * kLanes;

// Moves `width` bits of each byte from one position to another. Bytes are shifted in pairs, and masked after.
HWY_INLINE VU8 move_bits(VU8 bytes, int from, int to, int width) {
  const auto pairs = hn::BitCast(hn::ScalableTag<uint16_t>(), bytes);
  const auto moved = from > to ? hn::ShiftRightSame(pairs, from - to) : hn::ShiftLeftSame(pairs, to - from);
  return hn::And(hn::BitCast(DU8(), from == to ? pairs : moved),
                 hn::Set(DU8(), static_cast<uint8_t>(((1 << width) - 1) << to)));
}

// One group, in either direction. Codes are biased to be unsigned, and the widest plane has their lowest bits.
template <int kBits, bool kPack>
void move_planes(const uint8_t* from, int64_t count, uint8_t* to) {
  constexpr int kRead = kPack ? 8 : kBits;
  constexpr int kWritten = kPack ? kBits : 8;
  const VU8 bias = hn::Set(DU8(), 1 << (kBits - 1));
  for (; count > 0; count -= 8 * kBytesInVector, from += kRead * kBytesInVector, to += kWritten * kBytesInVector) {
    VU8 written[kWritten];
    if constexpr (!kPack) {
      BITFOLD_EACH(i, (kRead * kBytesInVector + 63) / 64) __builtin_prefetch(from + kStreamAhead + 64 * i);
    }
#pragma GCC unroll 8
    for (VU8& vector : written) vector = hn::Zero(DU8());
#pragma GCC unroll 3
    for (int log_width = 2; log_width >= 0; --log_width) {
      const int width = 1 << log_width;
      if ((kBits & width) == 0) continue;
      const int first = kBits & ~(2 * width - 1);  // both the plane's first vector and its first bit in a code
#pragma GCC unroll 8
      for (int code = 0; code < 8; ++code) {
        const int plane = first + code * width / 8;
        const int bit = code * width % 8;
        if constexpr (kPack) {
          written[plane] |= move_bits(hn::Load(DU8(), from + code * kBytesInVector) + bias, first, bit, width);
        } else {
          written[code] |= move_bits(hn::Load(DU8(), from + plane * kBytesInVector), bit, first, width);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kWritten; ++i)
      hn::Store(kPack ? written[i] : written[i] - bias, DU8(), to + i * kBytesInVector);
  }
}

template <bool kPack>
void move_any_planes(const void* from, int64_t count, int bits, void* to) {
  static constexpr decltype(&move_planes<2, kPack>) kByWidth[] = {move_planes<2, kPack>, move_planes<3, kPack>,
                                                                  move_planes<4, kPack>, move_planes<5, kPack>,
                                                                  move_planes<6, kPack>, move_planes<7, kPack>};
  kByWidth[bits - 2](static_cast<const uint8_t*>(from), count, static_cast<uint8_t*>(to));
}

}  // namespace

void pack_planes(const int8_t* codes, int64_t count, int bits, std::byte* planes) {
  move_any_planes<true>(codes, count, bits, planes);
}

void unpack_planes(const std::byte* planes, int64_t count, int bits, int8_t* codes) {
  move_any_planes<false>(planes, count, bits, codes);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void pack_planes(const int8_t* codes, int64_t count, int bits, std::byte* planes) {
  BITFOLD_DISPATCH(pack_planes)(codes, count, bits, planes);
}

void unpack_planes(const std::byte* planes, int64_t count, int bits, int8_t* codes) {
  BITFOLD_DISPATCH(unpack_planes)(planes, count, bits, codes);
}

}  // namespace bitfold
#endif
