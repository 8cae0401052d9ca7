// The quantizer's inner loops run across channels, each lane on its own. So the compiler can vectorize them without
// reordering a sum, and they give the same bits at any vector width.
#pragma once

// The code that picks a clone runs before ThreadSanitizer is ready for it.
#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define BITFOLD_NO_CLONES
#endif
#endif

#if defined(__x86_64__) && !defined(BITFOLD_NO_CLONES)
#define BITFOLD_SIMD __attribute__((target_clones("avx2", "default")))
#else
#define BITFOLD_SIMD
#endif

namespace bitfold::quantizer {

// Unlike std::min and std::max, these take values, which is what lets loops over them vectorize.
inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }

// The integer in [low, high] nearest to `value`, ties to even. NaN gives `low`.
inline float nearest_within(float value, float low, float high) {
  constexpr float kDropsFraction = 0x1.8p23F;
  return (lesser(greater(value, low), high) + kDropsFraction) - kDropsFraction;
}

}  // namespace bitfold::quantizer
