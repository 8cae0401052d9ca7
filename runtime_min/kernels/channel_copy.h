#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace bitfold {

// Builds a channels-last tensor from any channels of others, in one pass: concatenation, splitting and shuffling.
class ChannelCopy {
 public:
  struct Pick {
    size_t source = 0;
    int64_t channel = 0;
  };

  // Part of each pixel of the result: a plain run of bytes, or up to 16 bytes chosen from 16 of one source.
  struct Piece {
    size_t source = 0;
    int64_t from = 0;
    int64_t to = 0;
    int64_t bytes = 0;
    bool shuffled = false;
    bool merges = false;                  // an earlier piece has filled other bytes of the same 16
    std::array<uint8_t, 16> selection{};  // 0x80 where this piece gives nothing
  };

  // `picks` has one entry per channel of the result, and `source_channels` one per source.
  ChannelCopy(const std::vector<Pick>& picks, const std::vector<int64_t>& source_channels, size_t element_size);

  void run(const std::vector<const uint8_t*>& sources, uint8_t* result, int64_t pixels) const;

 private:
  std::vector<Piece> pieces_;
  std::vector<int64_t> source_strides_;
  int64_t stride_ = 0;
};

}  // namespace bitfold
