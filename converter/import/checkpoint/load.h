#pragma once

#include <functional>

#include "converter/converter.h"
#include "converter/import/checkpoint/checkpoint.h"

namespace bitfold {

// Reads a model with `checkpoint` in place of its own parameters, and tells `options.log` the mapping. `read` runs
// twice: once to learn the parameters, and once with their new values, since importers derive constants from them.
Graph read_with_checkpoint(const std::function<Graph(const ParameterHook&)>& read, const Checkpoint& checkpoint,
                           const ReadOptions& options);

}  // namespace bitfold
