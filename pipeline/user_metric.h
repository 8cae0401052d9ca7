#pragma once

#include <functional>
#include <memory>

#include "pipeline/jobs.h"

namespace bitfold {

// For CompareOptions: the job's function or command, or nothing if it has neither. The job must outlive the result.
std::function<std::unique_ptr<UserMetric>()> user_metric_of(const Job& job, const SampleSource& samples);

}  // namespace bitfold
