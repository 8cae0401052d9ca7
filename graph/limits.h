// Input past these limits is refused before any work is done on it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bitfold::limits {

constexpr size_t kRank = 8;
constexpr int64_t kTensorElements = int64_t{1} << 32;
constexpr size_t kNodes = 2'000'000;
constexpr int kBlockNesting = 16;
constexpr int64_t kImagePixels = int64_t{1} << 28;

}  // namespace bitfold::limits
