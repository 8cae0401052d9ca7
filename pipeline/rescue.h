// Some models owe most of their error to the rounding in a few layers, whose own figures look ordinary: only the
// model's outputs show which. Those layers are given float arithmetic.
#pragma once

#include "pipeline/precision_search.h"
#include "runtime_min/session.h"

namespace bitfold {

// Replaces `result` by a better one, if it is poor on the calibration samples and that helps enough. Leaves alone a
// mode or a narrow width that the user chose.
void rescue_sensitive_layers(const SearchProblem& problem, const Session& reference, SearchResult& result);

}  // namespace bitfold
