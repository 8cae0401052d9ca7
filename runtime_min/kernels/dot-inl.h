// The multiply-add of one step, in each way that an instruction set offers. Integer results are the same in all.
#if defined(BITFOLD_KERNELS_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFOLD_KERNELS_DOT_INL_H
#undef BITFOLD_KERNELS_DOT_INL_H
#else
#define BITFOLD_KERNELS_DOT_INL_H
#endif

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

using DI16 = hn::ScalableTag<int16_t>;
using DU16 = hn::ScalableTag<uint16_t>;

constexpr bool kManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;

// kRows is the tallest tile that fits the registers. A policy with kRun above 1 sums that many steps in 16-bit lanes,
// with `first` and `next`, before `widen` adds them to the sum.
struct FloatDot {
  using D = DF;
  static constexpr int kRows = kManyRegisters ? 8 : 6;
  static constexpr int kRun = 1;
  static constexpr bool kSignedInput = false;
  static HWY_INLINE VF add(VF sum, VF input, VF weights) { return hn::MulAdd(input, weights, sum); }
};

struct IntegerDot {
  using D = DI;
  static constexpr int kRows = 4;
  static constexpr int kRun = 1;
  static constexpr bool kSignedInput = false;
};

// An addition that the compiler may neither regroup, which would spill the sums, nor copy to another register.
HWY_INLINE VI accumulate(VI sum, VI term) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum.raw) : "x"(term.raw));
  return sum;
#else
  return sum + term;
#endif
}

// Two 16-bit values a side.
struct HalvesDot : IntegerDot {
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    VI upper = hn::Zero(DI());
    const VI lower = hn::ReorderWidenMulAccumulate(DI(), hn::BitCast(DI16(), input), hn::BitCast(DI16(), weights),
                                                   hn::Zero(DI()), upper);
    return accumulate(sum, hn::RearrangeToOddPlusEven(lower, upper));
  }
};

// Any bytes on any instruction set, as even and odd halves.
struct WideningDot : IntegerDot {
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    const auto signed_pairs = hn::BitCast(DI16(), weights);
    const VI even_weights = hn::BitCast(DI(), hn::ShiftRight<8>(hn::ShiftLeft<8>(signed_pairs)));
    const VI odd_weights = hn::BitCast(DI(), hn::ShiftRight<8>(signed_pairs));
    const VI even_input = hn::And(input, hn::Set(DI(), 0x00FF00FF));
    const VI odd_input = hn::BitCast(DI(), hn::ShiftRight<8>(hn::BitCast(DU16(), input)));
    return HalvesDot::add(HalvesDot::add(sum, even_input, even_weights), odd_input, odd_weights);
  }
};

// The dot-product instructions are written out, since no Highway target enables their intrinsics.
#if HWY_TARGET == HWY_AVX3
struct ByteDot : IntegerDot {
  static constexpr int kRows = 8;
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(input.raw), "v"(weights.raw));
    return sum;
  }
};

struct HalvesWithDot : ByteDot {
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(input.raw), "v"(weights.raw));
    return sum;
  }
};
#elif HWY_TARGET == HWY_AVX2
struct ByteDot : IntegerDot {
  static constexpr int kRows = 6;
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(input.raw), "x"(weights.raw));
    return sum;
  }
};

struct HalvesWithDot : ByteDot {
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.raw) : "x"(input.raw), "x"(weights.raw));
    return sum;
  }
};

// vpmaddubsw saturates, so this is only for weights whose lane_run is at least kSteps.
template <int kSteps>
struct LaneDot : IntegerDot {
  static constexpr int kRun = kSteps;
  static HWY_INLINE VI first(VI input, VI weights) { return VI{_mm256_maddubs_epi16(input.raw, weights.raw)}; }
  static HWY_INLINE VI next(VI lanes, VI input, VI weights) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(lanes.raw) : "x"(first(input, weights).raw));
    return lanes;
  }
  static HWY_INLINE VI widen(VI sum, VI lanes) {
    return accumulate(sum, VI{_mm256_madd_epi16(lanes.raw, _mm256_set1_epi16(1))});
  }
  static HWY_INLINE VI add(VI sum, VI input, VI weights) { return widen(sum, first(input, weights)); }

  // Two steps of one row. In this order the multipliers never wait; the compiler's is a tenth slower.
  static HWY_INLINE void add_two(VI (&sums)[2], VI a, VI b, const VI (&a_weights)[2], const VI (&b_weights)[2]) {
    __m256i left;
    __m256i right;
    asm volatile(
        "vpmaddubsw %[a0], %[a], %[left]\n vpmaddubsw %[a1], %[a], %[right]\n"
        "vpmaddubsw %[b0], %[b], %[a]\n vpmaddubsw %[b1], %[b], %[b]\n"
        "vpaddw %[a], %[left], %[left]\n vpaddw %[b], %[right], %[right]\n"
        "vpmaddwd %[ones], %[left], %[left]\n vpmaddwd %[ones], %[right], %[right]\n"
        "vpaddd %[left], %[sum0], %[sum0]\n vpaddd %[right], %[sum1], %[sum1]"
        : [sum0] "+x"(sums[0].raw), [sum1] "+x"(sums[1].raw), [a] "+&x"(a.raw), [b] "+&x"(b.raw), [left] "=&x"(left),
          [right] "=&x"(right)
        : [a0] "x"(a_weights[0].raw), [a1] "x"(a_weights[1].raw), [b0] "m"(b_weights[0].raw),
          [b1] "m"(b_weights[1].raw), [ones] "x"(_mm256_set1_epi16(1)));
  }
};
#elif HWY_TARGET == HWY_NEON
struct ByteDot : IntegerDot {
  static constexpr int kRows = 8;
  static constexpr bool kSignedInput = true;
  static HWY_INLINE VI add(VI sum, VI input, VI weights) {
    asm(".arch armv8.2-a+dotprod+crypto\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(input.raw), "w"(weights.raw));
    return sum;
  }
};
#else
using ByteDot = WideningDot;
#endif

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
