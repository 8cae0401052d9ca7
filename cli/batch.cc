#include "cli/batch.h"

#include <memory>

#include "evaluation/text.h"
#include "graph/error.h"
#include "pipeline/batch.h"
#include "pipeline/parsing.h"

namespace bitfold {
namespace {

struct BatchRequest {
  BatchOptions options{.isolate = true};
  bool list = false;
  bool quiet = false;
};

void set_shard(BatchOptions& options, const std::string& text) {
  const std::vector<std::string> parts = split_text(text, "/");
  require(parts.size() == 2, "expected I/N, such as 2/4, found '{}'", text);
  options.shards = static_cast<size_t>(parse_integer(parts[1], 1, 1 << 30));
  options.shard = static_cast<size_t>(parse_integer(parts[0], 1, static_cast<int64_t>(options.shards)));
}

std::string list_groups(const Manifest& manifest) {
  std::vector<std::string> lines(manifest.groups);
  for (const BatchJob& job : manifest.jobs) {
    lines[job.group] += (lines[job.group].empty() ? "" : ", ") + printable(job.name);
  }
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  return text;
}

int run_batch_request(BatchRequest& request, Console& console) {
  if (request.list) {
    console.result(list_groups(read_manifest(request.options.manifest)));
    return 0;
  }
  if (!request.quiet) request.options.listener = console.listener();
  const std::vector<BatchOutcome> outcomes = run_batch(request.options);
  console.result(batch_summary(outcomes));
  return batch_exit_code(outcomes);
}

}  // namespace

Subcommand batch_command(Console& console) {
  using enum Option::Arity;
  const auto request = std::make_shared<BatchRequest>();
  BatchOptions& options = request->options;
  Subcommand command{"batch", "Run a manifest of jobs, skipping those that are unchanged",
                     R"(  bitfold batch zoo.json --report summary.html
  bitfold batch zoo.json --shard 2/4)"};
  const auto add = [&](const char* name, const char* value, const char* help, Option::Arity arity, const auto& take) {
    command.arguments.push_back({name, value, help, "Options", arity, [name, take](const std::string& text) {
                                   in_context(fmt::format("--{}", name), [&] { take(text); });
                                 }});
  };
  const auto flag = [](bool& value) { return [&value](const std::string& text) { value = parse_flag(text); }; };
  add("manifest", "MANIFEST", "A JSON file of jobs", Positional, [&](const auto& text) { options.manifest = text; });
  add("report", "FILE", "A summary: .json, .html, .md or .xml. May repeat", Many,
      [&](const auto& text) { options.reports.emplace_back(text); });
  add("shard", "I/N", "Run only part I of N, counting from 1", One,
      [&](const auto& text) { set_shard(options, text); });
  add("state", "FOLDER", "Where results are remembered (default: .bitfold beside the manifest)", One,
      [&](const auto& text) { options.state = text; });
  add("force", "", "Run unchanged jobs too", Flag, flag(options.force));
  add("collect", "", "Run nothing, and sum up the remembered results", Flag, flag(options.collect));
  add("list", "", "Print the groups of jobs that shards keep together, one a line", Flag, flag(request->list));
  add("threads", "N", "Threads for each job (default: one per core)", One,
      [&](const auto& text) { options.threads = static_cast<int>(parse_integer(text, 0, 4096)); });
  add("quiet", "", "Print only the summary", Flag, flag(request->quiet));
  command.run = [request, &console] { return run_batch_request(*request, console); };
  return command;
}

}  // namespace bitfold
