#include "runtime_min/kernels/finish.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/finish.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {
namespace {

// Head and Tail are the stages on either side of a slow activation, and pass values through the stored sums.
enum class Stages : uint8_t { All, Head, Tail };

// Takes whole tiles from `row` on, and returns the first row that is left.
template <Stages kStages, int kRows>
HWY_FLATTEN int64_t finish_rows(const FinishJob& job, const StoredSums stored, int64_t row) {
  for (; row + kRows <= stored.rows; row += kRows) {
    float* const sums = reinterpret_cast<float*>(stored.sums) + row * 2 * kLanes;
    const bool integers = kStages != Stages::Tail && stored.integers;
    Finisher<kRows, 2> tile(job, stored.output_offsets + row, row, 0, [&](int r, int v) HWY_ATTR {
      const VF bits = load(sums + (2 * r + v) * kLanes);
      return integers ? as_floats(hn::BitCast(DI(), bits)) : bits;
    });
    if constexpr (kStages == Stages::All) {
      tile.finish();
    } else if constexpr (kStages == Stages::Head) {
      tile.scale();
      tile.before_activation();
      tile.for_each([&](VF value, int r, int64_t column) HWY_ATTR { store(value, sums + 2 * r * kLanes + column); });
    } else {
      tile.after_activation();
      tile.store_rows();
    }
  }
  return row;
}

template <Stages kStages>
void finish_all_rows(const FinishJob& job, const StoredSums& stored) {
  constexpr int kTallest = HWY_TARGET == HWY_EMU128 ? 1 : 4;
  const int64_t row = finish_rows<kStages, kTallest>(job, stored, stored.first_row);
  if (row < stored.rows) finish_rows<kStages, 1>(job, stored, row);
}

void activate_slowly(const FinishJob& job, const StoredSums& stored) {
  constexpr int64_t kPanel = 2 * kLanes;
  float* values = reinterpret_cast<float*>(stored.sums) + stored.first_row * kPanel;
  const int64_t rows = stored.rows - stored.first_row;
  const int64_t columns = job.columns;
  if (columns > kPanel / 4) return activate_span(job.activation, nullptr, values, values, rows * kPanel);
  // The few channels of a mask are drawn together first.
  constexpr size_t kBytes = kPanel / 4 * sizeof(float);
  for (int64_t row = 0; row < rows; ++row) std::memmove(values + row * columns, values + row * kPanel, kBytes);
  activate_span(job.activation, nullptr, values, values, rows * columns);
  for (int64_t row = rows - 1; row > 0; --row) std::memmove(values + row * kPanel, values + row * columns, kBytes);
}

}  // namespace

void finish_sums(const FinishJob& job, const StoredSums& sums) {
  if (job.is_quick()) return finish_all_rows<Stages::All>(job, sums);
  finish_all_rows<Stages::Head>(job, sums);
  activate_slowly(job, sums);
  finish_all_rows<Stages::Tail>(job, sums);
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {

void finish_sums(const FinishJob& job, const StoredSums& sums) { BITFOLD_DISPATCH(finish_sums)(job, sums); }

}  // namespace bitfold
#endif
