#pragma once

#include "cli/arguments.h"
#include "cli/console.h"

namespace bitfold {

// `bitfold batch`. It forks, so run it only in a process that has started no thread.
Subcommand batch_command(Console& console);

}  // namespace bitfold
