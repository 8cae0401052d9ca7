#include "runtime_min/kernels/finish.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/finish.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// Two rows of a panel, which each stage takes together so that its test is made once for four vectors.
struct RowPair {
  VF values[2][2];
  int64_t rows[2];
  int64_t offsets[2];

  // Replaces each vector by update(vector, which row of the two, first column).
  template <class Update>
  HWY_INLINE void update(const Update& update) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) values[i / 2][i % 2] = update(values[i / 2][i % 2], i / 2, i % 2 * kLanes);
  }
};

// Rounds two rows of a panel to codes, saturating, and stores the first `columns` of each, the upper row last.
HWY_INLINE void store_code_rows(const VF (&upper)[2], const VF (&lower)[2], uint8_t* upper_codes, uint8_t* lower_codes,
                                int64_t columns) {
  const VU8 bytes = pack_codes(upper[0], upper[1], lower[0], lower[1]);
  if (HWY_LIKELY(columns == 2 * kLanes)) {
    const hn::Half<DU8> row;
    hn::StoreU(hn::UpperHalf(row, bytes), row, lower_codes);
    hn::StoreU(hn::LowerHalf(row, bytes), row, upper_codes);
    return;
  }
  uint8_t both[4 * kLanes];
  hn::StoreU(bytes, DU8(), both);
  copy_short<kLanes>(both + 2 * kLanes, lower_codes, static_cast<size_t>(columns));
  copy_short<kLanes>(both, upper_codes, static_cast<size_t>(columns));
}

HWY_INLINE void store_float_row(const VF (&row)[2], float* to, int64_t columns) {
  if (HWY_LIKELY(columns == 2 * kLanes)) {
    store(row[0], to);
    store(row[1], to + kLanes);
    return;
  }
  store(row[0], to, columns);
  if (columns > kLanes) store(row[1], to + kLanes, columns - kLanes);
}

HWY_INLINE void add_residual(const FinishJob& job, RowPair& pair) {
  RowPair residual = pair;
  if (job.residual_scales != nullptr) {
    residual.update([&](VF, int row, int64_t column) HWY_ATTR {
      return fused(load_codes(static_cast<const uint8_t*>(job.residual) + pair.offsets[row] + column),
                   load(job.residual_scales + column), load(job.residual_shifts + column));
    });
  } else {
    residual.update([&](VF, int row, int64_t column) HWY_ATTR {
      return load(static_cast<const float*>(job.residual) + pair.offsets[row] + column);
    });
  }
  pair.update([&](VF value, int row, int64_t column) HWY_ATTR {
    const VF term = residual.values[row][column / kLanes];
    return job.late_factors != nullptr ? fused(term, load(job.late_factors + column), value) : value + term;
  });
}

template <op::ActivationKind kKind>
HWY_INLINE void activate_pair(const FinishJob& job, RowPair& pair) {
  pair.update([&](VF value, int row, int64_t column) HWY_ATTR {
    const VF alpha = kKind == op::ActivationKind::PRelu
                         ? load(job.slopes + (job.slopes_by_element ? pair.offsets[row] : 0) + column)
                         : splat(job.activation.alpha);
    return activate<kKind>(value, alpha, splat(job.activation.beta));
  });
}

// Functions with an exponential are too long a chain to overlap with the other stages. They get a pass of their own.
bool is_quick(op::ActivationKind kind) {
  return kind < op::ActivationKind::Swish || kind == op::ActivationKind::HardSwish;
}

HWY_INLINE void activate_quickly(const FinishJob& job, RowPair& pair) {
  using Kind = op::ActivationKind;
  switch (job.activation.kind) {
    case Kind::Relu: return activate_pair<Kind::Relu>(job, pair);
    case Kind::Clip: return activate_pair<Kind::Clip>(job, pair);
    case Kind::LeakyRelu: return activate_pair<Kind::LeakyRelu>(job, pair);
    case Kind::PRelu: return activate_pair<Kind::PRelu>(job, pair);
    case Kind::HardSwish: return activate_pair<Kind::HardSwish>(job, pair);
    default: return;
  }
}

HWY_INLINE void before_activation(const FinishJob& job, RowPair& pair) {
  if (job.row_scales != nullptr) {
    pair.update([&](VF value, int row, int64_t column) HWY_ATTR {
      const VF centred = fused(load(job.weight_sums + column), splat(-job.row_zero_points[pair.rows[row]]), value);
      return fused(centred, splat(job.row_scales[pair.rows[row]]), load(job.bias + column));
    });
  }
  if (job.residual != nullptr && job.late_factors == nullptr) add_residual(job, pair);
}

HWY_INLINE void after_activation(const FinishJob& job, RowPair& pair) {
  if (job.factors == nullptr) return;
  pair.update([&](VF value, int, int64_t column)
                  HWY_ATTR { return fused(value, load(job.factors + column), load(job.shifts + column)); });
  if (job.late_factors != nullptr) add_residual(job, pair);
  if (job.codes != nullptr) pair.update([](VF value, int, int64_t) HWY_ATTR { return hn::Min(splat(255), value); });
}

// Direct is for integer sums that only need scaling to become codes. Head and Tail are the stages on either side of a
// slow activation, and pass values through the job's sums.
enum class Stages : uint8_t { Direct, All, Head, Tail };

template <Stages kStages>
void finish_rows(const FinishJob& shared_job) {
  const FinishJob job = shared_job;  // a copy, which stores to the output cannot change
  const VF scales[2] = {load(job.scales), load(job.scales + kLanes)};
  const VF addends[2] = {load(job.addends), load(job.addends + kLanes)};
  auto* sums = reinterpret_cast<float*>(job.sums);
  for (int64_t upper = 0; upper < job.rows; upper += 2, sums += 4 * kLanes) {
    // An odd last row is stored twice, the second time rightly.
    RowPair pair{.rows = {upper, std::min(upper + 1, job.rows - 1)}};
    pair.offsets[0] = job.output_offsets[pair.rows[0]];
    pair.offsets[1] = job.output_offsets[pair.rows[1]];
    pair.update([&](VF, int row, int64_t column) HWY_ATTR { return load(sums + row * 2 * kLanes + column); });
    if constexpr (kStages != Stages::Tail) {
      if (kStages == Stages::Direct || job.integer_sums) {
        pair.update([](VF bits, int, int64_t) HWY_ATTR { return hn::ConvertTo(DF(), hn::BitCast(DI(), bits)); });
      }
      pair.update([&](VF sum, int, int64_t column)
                      HWY_ATTR { return fused(sum, scales[column / kLanes], addends[column / kLanes]); });
    }
    if constexpr (kStages == Stages::All || kStages == Stages::Head) before_activation(job, pair);
    if constexpr (kStages == Stages::All) activate_quickly(job, pair);
    if constexpr (kStages == Stages::All || kStages == Stages::Tail) after_activation(job, pair);

    if constexpr (kStages == Stages::Head) {
      store_float_row(pair.values[0], sums, 2 * kLanes);
      store_float_row(pair.values[1], sums + 2 * kLanes, 2 * kLanes);
    } else if (kStages == Stages::Direct || job.codes != nullptr) {
      store_code_rows(pair.values[0], pair.values[1], job.codes + pair.offsets[0], job.codes + pair.offsets[1],
                      job.columns);
    } else {
      store_float_row(pair.values[1], job.floats + pair.offsets[1], job.columns);
      store_float_row(pair.values[0], job.floats + pair.offsets[0], job.columns);
    }
  }
}

void activate_slowly(const FinishJob& job) {
  constexpr int64_t kPanel = 2 * kLanes;
  auto* values = reinterpret_cast<float*>(job.sums);
  const int64_t rows = job.rows;
  const int64_t columns = job.columns;
  if (columns > kPanel / 4) return activate_span(job.activation, nullptr, values, values, rows * kPanel);
  // The few channels of a mask are drawn together first.
  constexpr size_t kBytes = kPanel / 4 * sizeof(float);
  for (int64_t row = 0; row < rows; ++row) std::memmove(values + row * columns, values + row * kPanel, kBytes);
  activate_span(job.activation, nullptr, values, values, rows * columns);
  for (int64_t row = rows - 1; row > 0; --row) std::memmove(values + row * kPanel, values + row * columns, kBytes);
}

}  // namespace

void finish_tiles(const FinishJob& job) {
  if (job.integer_sums && job.codes != nullptr && job.factors == nullptr) return finish_rows<Stages::Direct>(job);
  if (is_quick(job.activation.kind)) return finish_rows<Stages::All>(job);
  finish_rows<Stages::Head>(job);
  activate_slowly(job);
  finish_rows<Stages::Tail>(job);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void finish_tiles(const FinishJob& job) { BITFOLD_DISPATCH(finish_tiles)(job); }

}  // namespace bitfold
#endif
