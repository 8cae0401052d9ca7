// Which instruction set the kernels use: the best that the CPU has, unless BITFOLD_ISA names another.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitfold {

// Those that this build has and this CPU runs, best first.
std::vector<std::string> supported_isas();

std::string_view current_isa();

// Fails on one that is not supported. Sessions made before the call must not be run after it.
void select_isa(std::string_view name);

}  // namespace bitfold
