#include "cli/commands.h"

#include <fmt/format.h>

#include <array>
#include <memory>

#include "cli/arguments.h"
#include "cli/batch.h"
#include "cli/console.h"
#include "converter/export/export.h"

namespace bitfold {
namespace {

struct CommandHelp {
  Command command;
  const char* summary;
  const char* examples;
};

constexpr std::array<CommandHelp, 6> kCommandHelp{{
    {Command::Convert, "Write a model in another format, in float",
     R"(  bitfold convert paddle_model/ -o model.onnx
  bitfold convert model.onnx -o backbone.bfm --outputs features --input-shape input=1x3x224x224)"},
    {Command::Quantize, "Make an int8 or 2- to 8-bit model, and measure it",
     R"(  bitfold quantize model.onnx -o model.bfm --calibration images/ --mean 127.5 --std 127.5
  bitfold quantize model.onnx -o small.bfm -o small.mnn --calibration samples.npz --mode weight-only --bits 4
  bitfold quantize model.onnx -o model.bfm --calibration fit.npz --eval test.npz --bits auto --max-kl 0.05)"},
    {Command::Compare, "Measure how a model's outputs differ from a reference's",
     R"(  bitfold compare model.onnx model.bfm --data samples.npz --min-sqnr 30 --report report.html
  bitfold compare model.onnx int8.onnx --data val/ --labels val.txt --std 255 --max-top1-drop 0.5)"},
    {Command::Run, "Run a model, and save its outputs",
     R"(  bitfold run model.bfm --data samples.npz -o outputs.npz
  bitfold run detector.bfm --data pages/ --max-side 960 --multiple-of 32 --std 255 -o outputs/)"},
    {Command::Bench, "Time a model",
     R"(  bitfold bench model.bfm --threads 1 --json
  bitfold bench model.onnx --input-shape input=1x3x224x224 --profile)"},
    {Command::Inspect, "Show a model's inputs, outputs, and each layer's precision and size",
     R"(  bitfold inspect model.bfm
  bitfold inspect checkpoint.safetensors --json)"},
}};

std::string help_of(const Option& option) {
  if (option.name != "target") return std::string(option.help);
  std::vector<std::string> names;
  for (const Target* target : all_targets()) names.push_back(target->name);
  return fmt::format("{} ({})", option.help, fmt::join(names, ", "));
}

int run_and_print(Job& job, Console& console) {
  if (!job.quiet) job.listener = console.listener();
  const JobResult result = run_job(job);
  console.result(result.text);
  for (const CandidateReport& candidate : result.report.candidates) {
    for (const Check& check : candidate.checks) {
      if (!check.passed) console.message(fmt::format("{}: {}", candidate.path, check.message));
    }
  }
  return result.passed ? kExitDone : kExitMissedGate;
}

Subcommand job_command(const CommandHelp& help, Console& console) {
  const auto job = std::make_shared<Job>(Job{.command = help.command});
  Subcommand command{std::string(to_string(help.command)), help.summary, help.examples};
  for (const Option& option : all_options()) {
    if (!option.belongs_to(help.command)) continue;
    command.arguments.push_back({std::string(option.name), std::string(option.value_name), help_of(option),
                                 std::string(option.group), option.arity,
                                 [job, &option](const std::string& text) { set_option(*job, option.name, text); }});
  }
  command.run = [job, &console] { return run_and_print(*job, console); };
  return command;
}

}  // namespace

int run_command_line(const std::vector<std::string>& words, std::ostream& out, std::ostream& err, bool is_terminal) {
  Console console(out, err, is_terminal);
  try {
    std::vector<Subcommand> commands;
    commands.reserve(kCommandHelp.size() + 1);
    for (const CommandHelp& help : kCommandHelp) commands.push_back(job_command(help, console));
    commands.push_back(batch_command(console));
    const Subcommand* command = parse_arguments(commands, words, out);
    return command != nullptr ? command->run() : kExitDone;
  } catch (const InputError& error) {
    console.message(error.what());
    return kExitBadInput;
  } catch (const std::bad_alloc&) {
    console.message(
        "out of memory; fewer --threads, smaller inputs or, when quantizing, a lower --memory-limit need less");
  } catch (const std::exception& error) {
    console.message(error.what());
  }
  return kExitFault;
}

}  // namespace bitfold
