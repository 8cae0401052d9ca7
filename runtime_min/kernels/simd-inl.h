// Vector types, and what most kernels need: loading and storing codes, and activation functions.
#if defined(BITFOLD_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFOLD_KERNELS_SIMD_INL_H
#undef BITFOLD_KERNELS_SIMD_INL_H
#else
#define BITFOLD_KERNELS_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime_min/kernels/activation.h"
#include "runtime_min/kernels/simd.h"

// Loops over a tile must be unrolled for its sums to stay in registers. Instrumented, that takes minutes to compile.
#if HWY_IS_ASAN || HWY_IS_TSAN
#define BITFOLD_EACH(index, count) for (int index = 0; index < (count); ++index)
#else
#define BITFOLD_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)
#endif

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using DF = hn::ScalableTag<float>;
using DI = hn::ScalableTag<int32_t>;
using DU8 = hn::ScalableTag<uint8_t>;
using VF = hn::Vec<DF>;
using VI = hn::Vec<DI>;
using VU8 = hn::Vec<DU8>;
constexpr int64_t kLanes = hn::MaxLanes(DF());

// Weights that are read only once are fetched this many bytes ahead, since the CPU's own fetching stops at each page.
constexpr int64_t kStreamAhead = 4096;

HWY_INLINE VF splat(float value) { return hn::Set(DF(), value); }
HWY_INLINE VF load(const float* from) { return hn::LoadU(DF(), from); }
HWY_INLINE void store(VF value, float* to) { hn::StoreU(value, DF(), to); }

// a * b + c with one rounding on every instruction set, for results that must not depend on it.
HWY_INLINE VF fused(VF a, VF b, VF c) {
#if HWY_TARGET == HWY_EMU128
  for (int64_t lane = 0; lane < kLanes; ++lane) c.raw[lane] = std::fma(a.raw[lane], b.raw[lane], c.raw[lane]);
  return c;
#else
  return hn::MulAdd(a, b, c);
#endif
}

// Copies fewer than 2 * kLargest bytes in pieces of fixed size, which is quicker than a call.
template <size_t kLargest>
HWY_INLINE void copy_short(const void* from, void* to, size_t bytes) {
  if (bytes >= kLargest) {
    std::memcpy(to, from, kLargest);
    std::memcpy(static_cast<char*>(to) + bytes - kLargest, static_cast<const char*>(from) + bytes - kLargest, kLargest);
  } else if constexpr (kLargest > 1) {
    copy_short<kLargest / 2>(from, to, bytes);
  }
}

// Stores the first `count` lanes, which may be all of them, and touches no other memory.
template <class D>
HWY_INLINE void store_first(hn::Vec<D> value, D d, hn::TFromD<D>* to, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  hn::BlendedStore(value, hn::FirstN(d, static_cast<size_t>(count)), d, to);
#else
  hn::TFromD<D> lanes[hn::MaxLanes(D())];
  hn::StoreU(value, d, lanes);
  copy_short<sizeof(lanes)>(lanes, to, std::min(static_cast<size_t>(count) * sizeof(*to), sizeof(lanes)));
#endif
}

// Stores min(count, kLanes) lanes.
HWY_INLINE void store(VF value, float* to, int64_t count) {
  HWY_LIKELY(count >= kLanes) ? store(value, to) : store_first(value, DF(), to, count);
}

HWY_INLINE VI load_code_integers(const uint8_t* from) {
  return hn::PromoteTo(DI(), hn::LoadU(hn::Rebind<uint8_t, DF>(), from));
}

// kLanes codes, as floats in 0..255.
HWY_INLINE VF load_codes(const uint8_t* from) { return hn::ConvertTo(DF(), load_code_integers(from)); }

// To nearest even. The caller keeps the values within 32 bits.
HWY_INLINE VI round_to_integers(VF value) {
#if HWY_TARGET == HWY_AVX3
  return VI{_mm512_cvtps_epi32(value.raw)};
#elif HWY_TARGET == HWY_AVX2
  return VI{_mm256_cvtps_epi32(value.raw)};
#else
  return hn::NearestInt(value);
#endif
}

// Rounds to nearest even, saturates to 0..255 and stores min(count, kLanes) codes.
HWY_INLINE void store_codes(VF value, uint8_t* to, int64_t count = kLanes) {
  const hn::Rebind<uint8_t, DF> bytes;
  const auto codes = hn::DemoteTo(bytes, round_to_integers(hn::Min(splat(255), value)));
  HWY_LIKELY(count >= kLanes) ? hn::StoreU(codes, bytes, to) : store_first(codes, bytes, to, count);
}

// Four vectors as one of codes, rounded and saturated. The caller keeps the values within 32 bits.
// x86 packs within 16-byte blocks, so a permutation restores the order.
HWY_INLINE VU8 pack_codes(VF a, VF b, VF c, VF d) {
  const VI whole[4] = {round_to_integers(a), round_to_integers(b), round_to_integers(c), round_to_integers(d)};
#if HWY_TARGET == HWY_AVX3
  const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(whole[0].raw, whole[1].raw),
                                            _mm512_packs_epi32(whole[2].raw, whole[3].raw));
  return VU8{_mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes)};
#elif HWY_TARGET == HWY_AVX2
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(whole[0].raw, whole[1].raw),
                                            _mm256_packs_epi32(whole[2].raw, whole[3].raw));
  return VU8{_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))};
#else
  const hn::Half<DU8> half;
  const hn::Half<decltype(half)> quarter;
  return hn::Combine(DU8(), hn::Combine(half, hn::DemoteTo(quarter, whole[3]), hn::DemoteTo(quarter, whole[2])),
                     hn::Combine(half, hn::DemoteTo(quarter, whole[1]), hn::DemoteTo(quarter, whole[0])));
#endif
}

// NaN passes through, as it must if broken models are to be noticed: x86 returns the second operand.
HWY_INLINE VF clamp(VF x, VF low, VF high) { return hn::Min(high, hn::Max(low, x)); }

constexpr float kLog2E = 1.44269504F;

// 2^x + addend. The power is within 2e-7, relatively; it is 0 below -126.5, and saturates at 127.
HWY_INLINE VF exp2_plus(VF x, float addend) {
  // Adding this rounds to a whole number, and leaves that as a biased exponent in the lowest bits.
  const VF shifter = splat(0x1.8p23F + 127);
  const VF bounded = clamp(x, splat(-127), splat(127));
  const VF shifted = bounded + shifter;
  const VF fraction = bounded - (shifted - shifter);
  // The polynomial with the least greatest error from -0.5 to 0.5.
  VF series = splat(0.00132647272F);
#pragma GCC unroll 8
  for (const float coefficient : {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) {
    series = fused(series, fraction, splat(coefficient));
  }
  return fused(series, hn::BitCast(DF(), hn::ShiftLeft<23>(hn::BitCast(DI(), shifted))), splat(addend));
}

HWY_INLINE VF exp(VF x) { return exp2_plus(x * splat(kLog2E), 0); }

HWY_INLINE VF sigmoid(VF x) { return splat(1) / exp2_plus(x * splat(-kLog2E), 1); }

HWY_INLINE VF tanh(VF x) {
  // Near zero the closed form cancels, and the series is exact enough.
  const VF square = x * x;
  const VF series =
      fused(fused(fused(square, splat(-17.0F / 315), splat(2.0F / 15)), square, splat(-1.0F / 3)) * square, x, x);
  return hn::IfThenElse(hn::Abs(x) < splat(0.2F), series, fused(sigmoid(x + x), splat(2), splat(-1)));
}

// Abramowitz and Stegun's 7.1.26, within 5e-7.
HWY_INLINE VF erf(VF x) {
  const VF t = splat(1) / fused(hn::Abs(x), splat(0.3275911F), splat(1));
  VF series = splat(1.061405429F);
#pragma GCC unroll 8
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = fused(series, t, splat(coefficient));
  }
  return hn::CopySign(splat(1) - series * t * exp2_plus(x * x * splat(-kLog2E), 0), x);
}

// For PRelu, `alpha` holds the slopes.
template <op::ActivationKind kKind>
HWY_INLINE VF activate(VF x, VF alpha, VF beta) {
  using Kind = op::ActivationKind;
  const VF zero = hn::Zero(DF());
  if constexpr (kKind == Kind::Relu) return hn::Max(zero, x);
  if constexpr (kKind == Kind::Clip) return clamp(x, alpha, beta);
  if constexpr (kKind == Kind::LeakyRelu || kKind == Kind::PRelu) return hn::IfNegativeThenElse(x, x * alpha, x);
  if constexpr (kKind == Kind::Swish) return x / exp2_plus(x * (alpha * splat(-kLog2E)), 1);
  if constexpr (kKind == Kind::HardSigmoid) return clamp(fused(x, alpha, beta), zero, splat(1));
  if constexpr (kKind == Kind::HardSwish) return x * clamp(fused(x, alpha, beta), zero, splat(1));
  if constexpr (kKind == Kind::Sigmoid) return sigmoid(x);
  if constexpr (kKind == Kind::Tanh) return tanh(x);
  if constexpr (kKind == Kind::Gelu) return fused(erf(x * splat(0.70710678F)), x, x) * splat(0.5F);
  if constexpr (kKind == Kind::GeluTanh) {
    return x / exp2_plus(x * fused(x * x, splat(-0.0713548163F * kLog2E), splat(-1.59576912F * kLog2E)), 1);
  }
  return x;
}

// to = activation(from), in place if need be. `slopes` has one entry per element, and is read for PRelu only.
// Compiled once, in activation.cc, so that kernels need not each hold every function.
void activate_span(const Activation& activation, const float* slopes, const float* from, float* to, int64_t count);

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
