// The options of every command, declared once for the command line, batch manifests and Python.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "converter/json_file.h"
#include "pipeline/jobs.h"

namespace bitfold {

struct Option {
  enum class Arity : uint8_t { Flag, One, Many, Positional };

  std::string_view name;        // without dashes in front
  std::string_view value_name;  // for help, such as "FILE"
  std::string_view help;
  std::string_view group;
  Arity arity;
  unsigned commands;  // a bit for each Command
  // Relative paths start at `folder`.
  void (*apply)(Job& job, std::string_view text, const std::filesystem::path& folder);

  bool belongs_to(Command command) const { return (commands >> static_cast<unsigned>(command) & 1) != 0; }
};

std::span<const Option> all_options();

// Null if the command has no such option. An underscore stands for a dash.
const Option* find_option(Command command, std::string_view name);

std::string_view to_string(Command command);
Command parse_command(std::string_view name);

// Sets one option of `job.command` from text; a flag takes "true" or "false". One that may repeat is added to.
// The models are "model", or "reference" and "candidate"; -o is "output".
void set_option(Job& job, std::string_view name, std::string_view text, const std::filesystem::path& folder = {});

// Sets one option from an object's member. A list repeats the option or, as for "mean", gives its parts; null is
// ignored; "recipe" may be an object, and "input-shape" an object of shapes.
void set_option(Job& job, const JsonValue& member, const std::filesystem::path& folder = {});

// From an object such as {"model": "a.onnx", "output": ["a.bfm"], "mean": [1, 2, 3], "bgr": true}.
Job job_from_json(Command command, const JsonValue& object, const std::filesystem::path& folder = {});

}  // namespace bitfold
