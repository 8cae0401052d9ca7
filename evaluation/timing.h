#pragma once

#include <cstdint>
#include <vector>

#include "runtime_min/session.h"

namespace bitfold {

struct Timing {
  double median_ms = 0;
  double min_ms = 0;
  double p90_ms = 0;
  int64_t runs = 0;
};

// After a warm-up, times `runs` runs or, if that is 0, as many as fit in `seconds`.
Timing time_model(const Session& session, const std::vector<Tensor>& inputs, double seconds, int64_t runs = 0);

}  // namespace bitfold
