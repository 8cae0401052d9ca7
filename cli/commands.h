#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace bitfold {

enum ExitCode : int { kExitDone, kExitMissedGate, kExitBadInput, kExitFault };

// Runs the words that follow the program's name, and gives the exit code. `is_terminal` is true of `err`.
int run_command_line(const std::vector<std::string>& words, std::ostream& out, std::ostream& err,
                     bool is_terminal = false);

}  // namespace bitfold
