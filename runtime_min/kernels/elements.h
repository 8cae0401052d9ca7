// How the kernels of operators without weights see their operands.
#pragma once

#include <cstdint>

namespace bitfold {

// Rows of real numbers, stored as floats or as codes. Kernels read whole vectors past a row's end, in `data` and in
// the tables, and write only inside it.
struct Elements {
  void* data = nullptr;
  int64_t row_stride = 0;
  bool repeats = false;  // one float stands for the whole row

  // For codes only. Column i uses entry `i & table_mask`, so that a few vectors of equal entries can serve a whole row.
  // A kernel's output has reciprocal scales.
  const float* scales = nullptr;
  const float* zero_points = nullptr;
  int64_t table_mask = 0;

  bool is_codes() const { return scales != nullptr; }
  static Elements floats(const float* data, int64_t row_stride = 0) { return {const_cast<float*>(data), row_stride}; }
};

}  // namespace bitfold
