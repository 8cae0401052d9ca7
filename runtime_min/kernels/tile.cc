#include "runtime_min/kernels/tile.h"

#include <algorithm>

#include "graph/target.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/tile.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/dot-inl.h"
#include "runtime_min/kernels/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

constexpr int64_t kVectorBytes = kLanes * kStepBytes;
constexpr int64_t kPanel = 2 * kLanes;

// Terms are Winograd's, and only ever leave their sums.
enum class Source : uint8_t { Shared, SharedNibbles, Terms, Depthwise };

// kRows rows by kVectors vectors of one job.
template <class Dot, Source kSource, int kRows, int kVectors>
class Tile {
  using D = typename Dot::D;
  using T = hn::TFromD<D>;
  using V = hn::Vec<D>;
  static constexpr int64_t kStepStride = kSource == Source::SharedNibbles ? kVectorBytes : 2 * kVectorBytes;

 public:
  // Each of these takes whole tiles from `row` up to `end`, and returns the first row that is left.
  static HWY_NOINLINE int64_t leave_sums(const TileJob& job, int64_t row, int64_t end) {
    T* to = reinterpret_cast<T*>(job.sums) + row * kPanel;
    for (; row + kRows <= end; row += kRows, to += kRows * kPanel) {
      V sums[kRows][kVectors];
      sum_one_block(job, row, sums);
      BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) hn::Store(sums[r][v], D(), to + r * kPanel + v * kLanes);
    }
    return row;
  }

  static HWY_NOINLINE HWY_FLATTEN int64_t finish(const TileJob& job, int64_t row, int64_t end) {
    for (; row + kRows <= end; row += kRows) {
      V sums[kRows][kVectors];
      sum_one_block(job, row, sums);
      const auto sum_at = [&](int r, int v) HWY_ATTR { return sums[r][v]; };
      Finisher<kRows, kVectors>(*job.finish, job.output_offsets + row, row, 0, sum_at).finish();
    }
    return row;
  }

  static HWY_NOINLINE HWY_FLATTEN int64_t give_results(const TileJob& job, int64_t row, int64_t end) {
    const FinishJob plain{.columns = job.columns, .floats = job.results};
    for (; row + kRows <= end; row += kRows) {
      VF results[kRows][kVectors];
      if constexpr (std::is_same_v<T, float>) {
        sum_floats(job, row, results);
      } else {
        scale_blocks(job, row, results);
      }
      const auto result_at = [&](int r, int v) HWY_ATTR { return results[r][v]; };
      Finisher<kRows, kVectors>(plain, job.output_offsets + row, row, 0, result_at).store_rows();
    }
    return row;
  }

 private:
  // Each step fetches this much of the next panel, so that four tiles fetch it all.
  static constexpr int64_t kFetchedPerStep = kStepStride / 4;

  // Where a tile is in its input and weights.
  struct Cursor {
    HWY_INLINE Cursor(const TileJob& job, int64_t row) : offsets(job.step_offsets), weights(job.weights) {
      BITFOLD_EACH(r, kRows) rows[r] = job.input + job.row_offsets[row + r];
      const size_t done = static_cast<size_t>(row) / kRows * (job.next_weights.size() / 4);
      fetched = done < job.next_weights.size() ? job.next_weights.data() + done : weights;
    }
    const std::byte* rows[kRows];
    const int32_t* offsets;
    const std::byte* weights;
    const std::byte* fetched;
  };

  static HWY_INLINE void sum_one_block(const TileJob& job, int64_t row, V (&sums)[kRows][kVectors]) {
    Cursor cursor(job, row);
    start_block(job.code_sums, sums);
    add_steps(cursor, job.block_steps[0], sums);
  }

  static HWY_INLINE V load_input(const std::byte* at, int vector) {
    V input;
    if constexpr (kSource == Source::Depthwise) {
      input = hn::Load(D(), reinterpret_cast<const T*>(at) + vector * kLanes);
    } else {
      T word{};
      std::memcpy(&word, at, sizeof(word));
      input = hn::Set(D(), word);
    }
    if constexpr (Dot::kSignedInput) input = hn::Xor(input, hn::BitCast(D(), hn::Set(DU8(), 128)));
    return input;
  }

  static HWY_INLINE V load_weights(const std::byte* step, int vector) {
    if constexpr (kSource == Source::SharedNibbles) {
      const auto pairs = hn::Load(DU16(), reinterpret_cast<const uint16_t*>(step));
      const VU8 nibbles = hn::BitCast(DU8(), vector == 0 ? pairs : hn::ShiftRight<4>(pairs));
      return hn::BitCast(D(), hn::And(nibbles, hn::Set(DU8(), 15)) - hn::Set(DU8(), 8));
    } else {
      return hn::Load(D(), reinterpret_cast<const T*>(step) + vector * kLanes);
    }
  }

  static HWY_INLINE void add_step(const std::byte* const (&rows)[kRows], int64_t offset, const std::byte* step,
                                  V (&sums)[kRows][kVectors]) {
    V weights[kVectors];
    BITFOLD_EACH(v, kVectors) weights[v] = load_weights(step, v);
    BITFOLD_EACH(r, kRows) {
      const V shared = load_input(rows[r] + offset, 0);
      BITFOLD_EACH(v, kVectors) {
        const V input = kSource == Source::Depthwise ? load_input(rows[r] + offset, v) : shared;
        sums[r][v] = Dot::add(sums[r][v], input, weights[v]);
      }
    }
  }

  // Dot::kRun steps, summed in 16-bit lanes.
  static HWY_INLINE void add_run(const std::byte* const (&rows)[kRows], const int32_t* offsets, const std::byte* steps,
                                 V (&sums)[kRows][kVectors]) {
    if constexpr (Dot::kRun == 2 && kVectors == 2 && kSource == Source::Shared) {
      const V first_weights[2] = {load_weights(steps, 0), load_weights(steps, 1)};
      const auto& second_weights = *reinterpret_cast<const V(*)[2]>(steps + kStepStride);
      const int64_t at[2] = {offsets[0], offsets[1]};
      BITFOLD_EACH(r, kRows) {
        Dot::add_two(sums[r], load_input(rows[r] + at[0], 0), load_input(rows[r] + at[1], 0), first_weights,
                     second_weights);
      }
    } else {
      V lanes[kRows][kVectors];
      BITFOLD_EACH(s, Dot::kRun) {
        const int64_t at = offsets[s];
        V weights[kVectors];
        BITFOLD_EACH(v, kVectors) weights[v] = load_weights(steps + s * kStepStride, v);
        BITFOLD_EACH(r, kRows) {
          const V input = load_input(rows[r] + at, 0);
          BITFOLD_EACH(v, kVectors) {
            lanes[r][v] = s == 0 ? Dot::first(input, weights[v]) : Dot::next(lanes[r][v], input, weights[v]);
          }
        }
      }
      BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) sums[r][v] = Dot::widen(sums[r][v], lanes[r][v]);
    }
  }

  static HWY_INLINE void start_block(const int32_t* code_sums, V (&sums)[kRows][kVectors]) {
    BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) {
      if constexpr (Dot::kSignedInput) {
        sums[r][v] = hn::ShiftLeft<7>(hn::LoadU(D(), code_sums + v * kLanes));
      } else {
        sums[r][v] = hn::Zero(D());
      }
    }
  }

  static HWY_INLINE void add_steps(Cursor& at, int32_t steps, V (&sums)[kRows][kVectors]) {
    const int32_t* const end = at.offsets + steps;
    if constexpr (Dot::kRun > 1) {
      const int32_t* const end_of_runs = end - static_cast<uint32_t>(steps) % Dot::kRun;
      for (; at.offsets != end_of_runs; at.offsets += Dot::kRun, at.weights += Dot::kRun * kStepStride) {
        add_run(at.rows, at.offsets, at.weights, sums);
      }
    }
    for (; at.offsets != end; ++at.offsets, at.weights += kStepStride) {
      if constexpr (kRows == 1) {
        BITFOLD_EACH(line, (kStepStride + 63) / 64) __builtin_prefetch(at.weights + kStreamAhead + 64 * line);
      } else if constexpr (kManyRegisters && kSource != Source::Depthwise) {
        __builtin_prefetch(at.fetched, 0, 2);
        at.fetched += kFetchedPerStep;
      }
      add_step(at.rows, *at.offsets, at.weights, sums);
    }
  }

  static HWY_INLINE void sum_floats(const TileJob& job, int64_t row, VF (&results)[kRows][kVectors]) {
    Cursor cursor(job, row);
    const float* addend = job.addend + row * job.addend_stride;
    BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) results[r][v] = load(addend + r * job.addend_stride + v * kLanes);
    add_steps(cursor, job.block_steps[0], results);
    // These compete with the multiplications for a port, so an open end is not clamped.
    if (job.clamp.min != kUnbounded.min) {
      BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) results[r][v] = hn::Max(splat(job.clamp.min), results[r][v]);
    }
    if (job.clamp.max != kUnbounded.max) {
      BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) results[r][v] = hn::Min(splat(job.clamp.max), results[r][v]);
    }
  }

  static HWY_INLINE void scale_blocks(const TileJob& job, int64_t row, VF (&results)[kRows][kVectors]) {
    Cursor cursor(job, row);
    const float* addend = job.addend + row * job.addend_stride;
    int64_t addend_stride = job.addend_stride;
    HWY_ALIGN float earlier_blocks[kRows * kPanel];
    for (int64_t block = 0;; ++block) {
      V sums[kRows][kVectors];
      start_block(Dot::kSignedInput ? job.code_sums + block * kPanel : nullptr, sums);
      add_steps(cursor, job.block_steps[block], sums);
      BITFOLD_EACH(v, kVectors) {
        const VF scale = load(job.scales + block * kPanel + v * kLanes);
        BITFOLD_EACH(r, kRows)
        results[r][v] = fused(hn::ConvertTo(DF(), sums[r][v]), scale, load(addend + r * addend_stride + v * kLanes));
      }
      if (block + 1 == job.blocks) return;
      BITFOLD_EACH(r, kRows) BITFOLD_EACH(v, kVectors) store(results[r][v], earlier_blocks + r * kPanel + v * kLanes);
      addend = earlier_blocks;
      addend_stride = kPanel;
    }
  }
};

template <class Dot, Source kSource, int kRows, int kVectors>
int64_t run_tiles(const TileJob& job, int64_t row, int64_t end) {
  using Shaped = Tile<Dot, kSource, kRows, kVectors>;
  if (end - row < kRows) return row;
  // To keep the code small, the rarer form of each job has only the shapes that it cannot do without.
  constexpr bool kEssential = kVectors == 2 && (kRows == 1 || kRows >= Dot::kRows - 1);
  constexpr bool kFloats = std::is_same_v<Dot, FloatDot>;
  if (job.sums != nullptr) return Shaped::leave_sums(job, row, end);
  if constexpr (kSource != Source::Terms && (kFloats || kEssential)) return Shaped::give_results(job, row, end);
  return row;
}

template <class Dot>
void finish_rest(const TileJob& job, int64_t first_row) {
  if (job.finish == nullptr || first_row == job.rows) return;
  bitfold::finish_sums(*job.finish,
                       {job.sums, !std::is_same_v<Dot, FloatDot>, job.rows, job.output_offsets, first_row});
}

template <class Dot, Source kSource>
void cover_rows(const TileJob& job) {
  constexpr int kRows = Dot::kRows;
  const bool narrow = job.columns <= kLanes;
  // Short tiles wait on their few sums, so where it can, a job ends in tiles that lack one row instead.
  const int64_t lacking = (kRows - job.rows % kRows) % kRows * (kRows - 1);
  const int64_t tall_rows = kRows == 8 && !narrow && lacking <= job.rows ? job.rows - lacking : job.rows;
  int64_t row = 0;
  if constexpr (kRows == 8 && kSource != Source::Terms) {
    if (job.finish != nullptr && job.finish->is_quick()) {
      row = (narrow ? Tile<Dot, kSource, kRows, 1>::finish : Tile<Dot, kSource, kRows, 2>::finish)(job, 0, tall_rows);
      if (tall_rows < job.rows) row = Tile<Dot, kSource, kRows - 1, 2>::finish(job, row, job.rows);
    }
  }
  const int64_t finished = row;
  if (narrow) row = run_tiles<Dot, kSource, kRows, 1>(job, row, job.rows);
  row = run_tiles<Dot, kSource, kRows, 2>(job, row, tall_rows);
  if constexpr (kRows == 8) row = run_tiles<Dot, kSource, kRows - 1, 2>(job, row, job.rows);
  row = run_tiles<Dot, kSource, (kRows > 4 ? 4 : 2), 2>(job, row, job.rows);
  run_tiles<Dot, kSource, 1, 2>(job, row, job.rows);
  finish_rest<Dot>(job, finished);
}

template <class Dot>
void cover_with_bytes(const TileJob& job) {
  if (job.nibbles) {
    run_tiles<Dot, Source::SharedNibbles, 1, 2>(job, 0, job.rows);
    finish_rest<Dot>(job, 0);
  } else {
    cover_rows<Dot, Source::Shared>(job);
  }
}

void multiply_bytes(const TileJob& job) {
  if (HWY_TARGET == HWY_AVX3 || active_isa().byte_dot) return cover_with_bytes<ByteDot>(job);
#if HWY_TARGET == HWY_AVX2
  if (job.lane_run >= 8 && job.block_steps[0] >= 8) return cover_with_bytes<LaneDot<8>>(job);
  if (job.lane_run >= 2) return cover_with_bytes<LaneDot<2>>(job);
  if (job.lane_run >= 1) return cover_rows<LaneDot<1>, Source::Shared>(job);
  cover_rows<WideningDot, Source::Shared>(job);
#elif HWY_TARGET != HWY_AVX3
  cover_with_bytes<WideningDot>(job);
#endif
}

void multiply_halves(const TileJob& job) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  if (active_isa().byte_dot) return cover_rows<HalvesWithDot, Source::Terms>(job);
#endif
  if constexpr (HWY_TARGET != HWY_AVX3) cover_rows<HalvesDot, Source::Terms>(job);
}

// Whether every run of `run` steps keeps the budget in each 16-bit lane.
bool keeps_budget(const std::byte* weights, const int32_t* block_steps, int64_t blocks, int run) {
  const DI16 d;
  const auto zero = hn::Zero(d);
  auto worst = zero;
  const auto* pairs = reinterpret_cast<const int16_t*>(weights);
  for (int64_t block = 0; block < blocks; pairs += block_steps[block++] * 2 * kPanel) {
    for (int64_t first = 0; first < block_steps[block]; first += run) {
      for (int vector = 0; vector < 2; ++vector) {
        auto positive = zero;
        auto total = zero;
        for (int64_t step = first; step < std::min<int64_t>(first + run, block_steps[block]); ++step) {
          const auto pair = hn::Load(d, pairs + (2 * step + vector) * kPanel);
          const auto even = hn::ShiftRight<8>(hn::ShiftLeft<8>(pair));
          const auto odd = hn::ShiftRight<8>(pair);
          positive += hn::Max(even, zero) + hn::Max(odd, zero);
          total += even + odd;
        }
        worst = hn::Max(worst, hn::Max(positive, positive - total));
      }
      if (!hn::AllFalse(d, worst > hn::Set(d, kLaneBudget))) return false;
    }
  }
  return true;
}

}  // namespace

void multiply_tiles(const TileJob& job) {
  switch (job.multiplier) {
    case Multiplier::Floats: return cover_rows<FloatDot, Source::Shared>(job);
    case Multiplier::Bytes: return multiply_bytes(job);
    case Multiplier::Halves: return multiply_halves(job);
    case Multiplier::DepthwiseFloats: return cover_rows<FloatDot, Source::Depthwise>(job);
    case Multiplier::DepthwiseIntegers:
      if constexpr (HWY_TARGET != HWY_AVX3) {
        if (!active_isa().byte_dot) return cover_rows<HalvesDot, Source::Depthwise>(job);
      }
      if constexpr (HWY_TARGET != HWY_EMU128) cover_rows<ByteDot, Source::Depthwise>(job);
  }
}

int lane_run(const std::byte* weights, const int32_t* block_steps, int64_t blocks) {
  if (HWY_TARGET != HWY_AVX2 || active_isa().byte_dot) return 0;
  for (const int run : {8, 2, 1}) {
    if (keeps_budget(weights, block_steps, blocks, run)) return run;
  }
  return 0;
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void multiply_tiles(const TileJob& job) { BITFOLD_DISPATCH(multiply_tiles)(job); }

int lane_run(const std::byte* weights, const int32_t* block_steps, int64_t blocks) {
  return BITFOLD_DISPATCH(lane_run)(weights, block_steps, blocks);
}

}  // namespace bitfold
#endif
