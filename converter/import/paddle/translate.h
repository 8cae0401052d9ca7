#pragma once

#include <vector>

#include "converter/import/paddle/program.h"

namespace bitfold::paddle {

// `parameters` has the values of `program.parameters`.
Graph translate(const Program& program, const std::vector<Constant>& parameters, Builder builder);

}  // namespace bitfold::paddle
