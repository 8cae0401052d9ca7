// One entry point for each reader. An input may be refused with InputError; anything else is a finding.
#pragma once

#include <string_view>

namespace bitfold {

// Throws std::invalid_argument, listing the targets, on an unknown name.
void fuzz(std::string_view target, std::string_view input);

}  // namespace bitfold
