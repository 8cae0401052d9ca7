// Packs weight codes of 2 to 8 bits into IDST streams, and reads them back.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "graph/quantization.h"

namespace bitfold {

// `codes` has one entry per weight, in row-major order. Takes the sparse form where it is smaller and allowed.
std::shared_ptr<const PackedWeights> pack_weights(WeightGrid grid, std::span<const int8_t> codes,
                                                  bool allow_sparse = true);

// Fails unless the grid and the stream agree, so that unpacking stays in bounds. Readers of files call this.
void validate(const PackedWeights& weights);

// Whether the stream's shape header holds 32-bit dimensions.
bool has_wide_header(const WeightGrid& grid);

// Fills `codes` with whole rows, starting at `first_row`. A dense stream is entered directly; a sparse one is walked
// from its start, so read that in one call.
void unpack_codes(const PackedWeights& weights, int64_t first_row, std::span<int8_t> codes);

// As unpack_codes, giving code * scale + offset.
void unpack_values(const PackedWeights& weights, int64_t first_row, std::span<float> values);

// All the weights, as F32.
Tensor unpack(const PackedWeights& weights);

}  // namespace bitfold
