// Reads a command line by a table of commands and options. This is the one user of the argument parser.
#pragma once

#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/options.h"

namespace bitfold {

struct Argument {
  std::string name;  // without dashes
  std::string value_name;
  std::string help;
  std::string group;
  Option::Arity arity = Option::Arity::One;
  std::function<void(const std::string& text)> take;  // a flag's text is "true"
};

struct Subcommand {
  std::string name;
  std::string summary;
  std::string examples;
  std::vector<Argument> arguments;
  std::function<int()> run;  // gives the exit code
};

// Hands each argument to its `take`, and returns the command that was named. Returns null once it has printed help or
// the version to `out`. Bad usage throws InputError.
const Subcommand* parse_arguments(const std::vector<Subcommand>& commands, std::vector<std::string> words,
                                  std::ostream& out);

}  // namespace bitfold
