#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

namespace bitfold {
namespace {

constexpr const char* kDescription = "bitfold quantizes neural networks, and measures how much accuracy was kept.\n";
constexpr const char* kFooter = R"(Examples:
  bitfold quantize model.onnx -o model.bfm --calibration images/ --mean 127.5 --std 127.5
  bitfold compare model.onnx model.bfm --data val/ --mean 127.5 --std 127.5 --report report.html
  bitfold quantize --help

Exit codes: 0 done; 1 a gate was missed; 2 bad usage or bad input; 3 anything else.)";

void add_argument(CLI::App& app, const Argument& argument, bool models_come_first) {
  const auto take_all = [&argument](const CLI::results_t& texts) {
    for (const std::string& text : texts) argument.take(text);
    return true;
  };
  if (argument.arity == Option::Arity::Positional) {
    app.add_option(argument.name, take_all, argument.help)->required();
    return;
  }
  const std::string names = (argument.name == "output" ? "-o,--" : "--") + argument.name;
  if (argument.arity == Option::Arity::Flag) {
    app.add_flag_callback(
           names, [&argument] { argument.take("true"); }, argument.help)
        ->group(argument.group);
    return;
  }
  CLI::Option* option =
      app.add_option(names, take_all, argument.help)->type_name(argument.value_name)->group(argument.group);
  option->multi_option_policy(argument.arity == Option::Arity::Many ? CLI::MultiOptionPolicy::TakeAll
                                                                    : CLI::MultiOptionPolicy::TakeLast);
  // Tensor names may follow each other, where no model's name can be taken for one.
  option->allow_extra_args(models_come_first && argument.arity == Option::Arity::Many && argument.group == "Model");
}

// A misspelling is the likeliest cause of any complaint, so it is looked for first.
void check_spelling(const std::vector<Subcommand>& commands, const std::vector<std::string>& words) {
  std::vector<std::string_view> names;
  names.reserve(commands.size());
  for (const Subcommand& command : commands) names.push_back(command.name);
  const auto command = std::ranges::find(commands, words[0], &Subcommand::name);
  require(command != commands.end(), "there is no command '{}'{}; see `bitfold --help`", words[0],
          suggest_nearest(words[0], names));
  names.clear();
  for (const Argument& argument : command->arguments) names.push_back(argument.name);
  for (const std::string& word : words) {
    const std::string name = word.starts_with("--") ? word.substr(2, word.find('=') - 2) : "";
    if (name.empty() || std::ranges::count(names, name) > 0) continue;
    const std::string hint = suggest_nearest(name, names);
    fail("`{}` has no option --{}{}", command->name, name,
         hint.empty() ? "; see `bitfold " + command->name + " --help`" : hint);
  }
}

// Options that every command takes may also stand before it.
void move_command_to_front(const std::vector<Subcommand>& commands, std::vector<std::string>& words) {
  const auto named = std::ranges::find_if(
      words, [&](const std::string& word) { return std::ranges::count(commands, word, &Subcommand::name) > 0; });
  if (named != words.end() && words[0].starts_with('-')) std::rotate(words.begin(), named, named + 1);
}

}  // namespace

const Subcommand* parse_arguments(const std::vector<Subcommand>& commands, std::vector<std::string> words,
                                  std::ostream& out) {
  CLI::App app(kDescription, "bitfold");
  app.footer(kFooter)->require_subcommand(1)->set_version_flag("--version",
                                                               "bitfold " + std::string(bitfold_version()));
  app.get_formatter()->column_width(34);
  move_command_to_front(commands, words);
  const Subcommand* chosen = nullptr;
  for (const Subcommand& command : commands) {
    CLI::App* sub = app.add_subcommand(command.name, command.summary)->footer("Examples:\n" + command.examples);
    if (words.empty() || words[0] != command.name) continue;
    chosen = &command;
    const auto options = std::ranges::find_if(words, [](const std::string& word) { return word.starts_with('-'); });
    const auto models = std::ranges::count(command.arguments, Option::Arity::Positional, &Argument::arity);
    for (const Argument& argument : command.arguments) add_argument(*sub, argument, options - words.begin() > models);
  }
  if (words.empty()) fail("give a command\n\n{}", app.help());
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& done) {
    app.exit(done, out, out);
    return nullptr;
  } catch (const CLI::ParseError& error) {
    check_spelling(commands, words);
    fail("{}; see `bitfold {} --help`", error.what(), words[0]);
  }
  return chosen;
}

}  // namespace bitfold
