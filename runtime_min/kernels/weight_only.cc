#include "runtime_min/kernels/weight_only.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/weight_only.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// One block's scales and offsets.
class BlockGrid {
 public:
  HWY_INLINE BlockGrid(const CodePanel& panel, int64_t block) {
    BITFOLD_EACH(v, 2) {
      scales_[v] = load(panel.scales + (2 * block + v) * kLanes);
      offsets_[v] = panel.offsets != nullptr ? load(panel.offsets + (2 * block + v) * kLanes) : splat(0);
    }
  }

  HWY_INLINE VF weights(const int8_t* step, int v) const {
    const VI codes = hn::PromoteTo(DI(), hn::LoadU(hn::Rebind<int8_t, DF>(), step + v * kLanes));
    return hn::MulAdd(hn::ConvertTo(DF(), codes), scales_[v], offsets_[v]);
  }

 private:
  VF scales_[2];
  VF offsets_[2];
};

}  // namespace

void dequantize_panel(const CodePanel& panel, float* weights) {
  const int8_t* codes = panel.codes;
  for (int64_t block = 0; block < panel.blocks; ++block) {
    const BlockGrid grid(panel, block);
    for (int32_t steps = panel.block_steps[block]; steps > 0; --steps, codes += 2 * kLanes, weights += 2 * kLanes) {
      BITFOLD_EACH(v, 2) store(grid.weights(codes, v), weights + v * kLanes);
    }
  }
}

void multiply_row(const CodePanel& panel, const std::byte* input, const int32_t* step_offsets, float* sums) {
  const int8_t* codes = panel.codes;
  // Alternate steps have sums of their own, so that neither waits for the last addition.
  VF even[2] = {splat(0), splat(0)};
  VF odd[2] = {splat(0), splat(0)};
  for (int64_t block = 0; block < panel.blocks; ++block) {
    const BlockGrid grid(panel, block);
    const auto add_step = [&](VF(&to)[2]) HWY_ATTR {
      const VF value = splat(*reinterpret_cast<const float*>(input + *step_offsets++));
      BITFOLD_EACH(v, 2) to[v] = hn::MulAdd(value, grid.weights(codes, v), to[v]);
      codes += 2 * kLanes;
    };
    for (int32_t pairs = panel.block_steps[block] / 2; pairs > 0; --pairs) {
      __builtin_prefetch(codes + kStreamAhead);
      add_step(even);
      add_step(odd);
    }
    if (panel.block_steps[block] % 2 != 0) add_step(even);
  }
  BITFOLD_EACH(v, 2) store(even[v] + odd[v], sums + v * kLanes);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void dequantize_panel(const CodePanel& panel, float* weights) { BITFOLD_DISPATCH(dequantize_panel)(panel, weights); }

void multiply_row(const CodePanel& panel, const std::byte* input, const int32_t* step_offsets, float* sums) {
  BITFOLD_DISPATCH(multiply_row)(panel, input, step_offsets, sums);
}

}  // namespace bitfold
#endif
