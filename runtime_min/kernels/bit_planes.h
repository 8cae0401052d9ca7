// Weights of fewer than 8 bits as the runtime keeps them: each code is split into planes of 4, 2 and 1 bits, so that
// eight vectors of codes take `bits` vectors, and come back with shifts and masks alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime_min/kernels/simd.h"

namespace bitfold {

// Counts of codes are multiples of this. All memory is aligned to a vector.
inline int64_t plane_group_codes() { return active_isa().lanes() * 4 * 8; }

void pack_planes(const int8_t* codes, int64_t count, int bits, std::byte* planes);
void unpack_planes(const std::byte* planes, int64_t count, int bits, int8_t* codes);

}  // namespace bitfold
