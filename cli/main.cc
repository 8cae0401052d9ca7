#include <unistd.h>

#include <csignal>
#include <iostream>

#include "cli/commands.h"

int main(int argc, char** argv) {
  // A limit on file size then fails the write, as a full disk does, instead of killing the process.
  std::signal(SIGXFSZ, SIG_IGN);
  return bitfold::run_command_line({argv + 1, argv + argc}, std::cout, std::cerr, isatty(STDERR_FILENO) != 0);
}
