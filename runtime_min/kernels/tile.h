// The multiply kernel behind every layer and matrix product.
//
// Weights are cut into panels, two vectors of output channels wide. A panel is a sequence of steps, and a step holds 4
// bytes per output channel: a float, two 16-bit codes or four 8-bit ones. Each step meets the 4 bytes of input at its
// own offset from each row's start, so windows, dilation, groups and blocks are only tables of offsets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "graph/quantization.h"
#include "runtime_min/kernels/finish.h"
#include "runtime_min/kernels/simd.h"

namespace bitfold {

constexpr int64_t kStepBytes = 4;
constexpr int64_t kWidestPanel = 2 * kMostLanes;
inline int64_t panel_width() { return 2 * active_isa().lanes(); }

enum class Multiplier : uint8_t {
  Floats,
  Bytes,   // unsigned input by signed weights
  Halves,  // 16 bits a side, for jobs that leave their sums
  // Depthwise: every output channel has its own 4 bytes of input. Integer steps hold depthwise_depth() taps.
  DepthwiseFloats,
  DepthwiseIntegers,
};

inline int64_t depthwise_depth() { return active_isa().byte_dot ? 4 : 2; }

constexpr Range kUnbounded{-std::numeric_limits<float>::infinity(), std::numeric_limits<float>::infinity()};

// Either leaves the sums of products as they are, for a job of one block, or gives results for each row and column:
//   from floats, which are one block:  addend + the sum of products, clamped
//   from integers:                     addend + the sum over blocks of scale * (the block's sum of products)
struct TileJob {
  Multiplier multiplier = Multiplier::Floats;
  int64_t rows = 0;
  int64_t columns = 0;  // at most panel_width()

  const std::byte* input = nullptr;
  const int64_t* row_offsets = nullptr;   // in bytes
  const int32_t* step_offsets = nullptr;  // in bytes

  const std::byte* weights = nullptr;
  bool nibbles = false;  // the weights are still 4-bit planes, which a job of one row can read as they are
  int lane_run = 0;      // see lane_run()
  std::span<const std::byte> next_weights;  // to be fetched into the cache meanwhile

  int64_t blocks = 1;
  const int32_t* block_steps = nullptr;
  const int32_t* code_sums = nullptr;  // [blocks][panel width]; needed only where multiplies_signed_bytes()

  const int64_t* output_offsets = nullptr;  // in elements

  std::byte* sums = nullptr;          // [rows][panel width], as floats or 32-bit integers. If set, `results` is not.
  const FinishJob* finish = nullptr;  // takes the sums on to the output; `sums` is then only scratch memory

  const float* scales = nullptr;  // [blocks][panel width]
  const float* addend = nullptr;  // [rows][addend_stride]
  int64_t addend_stride = 0;
  float* results = nullptr;
  Range clamp = kUnbounded;  // floats only
};

void multiply_tiles(const TileJob& job);

// Arm's dot product takes signed input, so 128 is taken off each byte and made up for with the sum of the codes.
inline bool multiplies_signed_bytes() { return active_isa().vectors == Isa::kNeon && active_isa().byte_dot; }

// How many steps of these 8-bit weights can be summed in 16-bit lanes with no overflow: 0, 1, 2 or 8.
// Runs are counted from the start of each block. See lane_of in graph/target.h.
int lane_run(const std::byte* weights, const int32_t* block_steps, int64_t blocks);

}  // namespace bitfold
