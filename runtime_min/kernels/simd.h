// Run-time dispatch. A kernel file is compiled once per vector width, by including itself:
//
//   #undef HWY_TARGET_INCLUDE
//   #define HWY_TARGET_INCLUDE "runtime_min/kernels/this_file.cc"
//   #include <hwy/foreach_target.h>
//
//   #include "runtime_min/kernels/simd-inl.h"
//   HWY_BEFORE_NAMESPACE();
//   namespace bitfold::HWY_NAMESPACE { void negate(...) {...} }
//   HWY_AFTER_NAMESPACE();
//   #if HWY_ONCE
//   namespace bitfold { void negate(...) { BITFOLD_DISPATCH(negate)(...); } }
//   #endif
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bitfold {

struct Isa {
  enum Vectors : uint8_t { kAvx512, kAvx2, kNeon, kPortable };

  std::string_view name;
  Vectors vectors = kPortable;
  bool byte_dot = false;  // one instruction multiplies four pairs of bytes and adds them to 32 bits

  // Floats in a vector.
  int64_t lanes() const { return vectors == kAvx512 ? 16 : vectors == kAvx2 ? 8 : 4; }
};

const Isa& active_isa();

// Floats in the widest vector, for sizing buffers.
constexpr int64_t kMostLanes = 16;

// A build has no kernel (nullptr) for another architecture's vectors.
template <class Avx512, class Avx2, class Neon, class Function>
Function* pick_kernel(Avx512 avx512, Avx2 avx2, Neon neon, Function* portable) {
  Function* const kernels[] = {avx512, avx2, neon, portable};
  Function* const kernel = kernels[active_isa().vectors];
  return kernel != nullptr ? kernel : portable;
}

}  // namespace bitfold

#define BITFOLD_DISPATCH(function)                                                             \
  pick_kernel(HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_NEON(function), \
              HWY_CHOOSE_FALLBACK(function))
