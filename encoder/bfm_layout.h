// What the reader and the writer of `.bfm` files must agree on, beyond schemas/model.fbs.
#pragma once

#include <array>
#include <cstdint>

#include "graph/quantization.h"

namespace bitfold {

struct BfmPreamble {
  static constexpr std::array<char, 4> kMagic = {'\x89', 'B', 'F', 'M'};
  static constexpr uint32_t kVersion = 1;
  static constexpr int64_t kDataAlignment = 64;

  std::array<char, 4> magic = kMagic;
  uint32_t version = kVersion;
  uint64_t header_size = 0;
  uint64_t file_size = 0;

  uint64_t data_start() const {
    return static_cast<uint64_t>(round_up(static_cast<int64_t>(sizeof(BfmPreamble) + header_size), kDataAlignment));
  }
};
static_assert(sizeof(BfmPreamble) == 24);

inline DType stored_scale_type(const WeightGrid& grid) { return grid.half_scales ? DType::F16 : DType::F32; }

}  // namespace bitfold
