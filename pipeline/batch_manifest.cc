#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "graph/error.h"
#include "pipeline/batch.h"
#include "pipeline/options.h"

namespace bitfold {
namespace {

constexpr int64_t kManifestVersion = 1;
constexpr Command kBatchCommands[] = {Command::Quantize, Command::Convert, Command::Compare};

bool is_batch_key(const JsonValue& member) { return member.key == "name" || member.key == "command"; }

// A default may suit only some commands, but a misspelt one suits none.
void check_defaults(const JsonValue& defaults) {
  std::vector<std::string_view> names;
  for (const Option& option : all_options()) names.push_back(option.name);
  for (const JsonValue& member : defaults.as_object()) {
    const auto takes_it = [&](Command command) { return find_option(command, member.key) != nullptr; };
    if (member.key == "command" || std::ranges::any_of(kBatchCommands, takes_it)) continue;
    fail("{}: no job has such an option{}", member.where(), suggest_nearest(member.key, names));
  }
}

Command command_of(const JsonValue& entry, const JsonValue& defaults) {
  const JsonValue* given = entry.find("command") ? entry.find("command") : defaults.find("command");
  if (!given) return Command::Quantize;
  const std::string& name = given->as_string();
  return in_context(given->where(), [&] {
    const Command command = parse_command(name);
    require(std::ranges::count(kBatchCommands, command) > 0, "a batch runs quantize, convert and compare, not {}",
            name);
    return command;
  });
}

// The entry's options, then each default that its command takes and that it does not set itself.
JsonValue with_defaults(Command command, JsonValue entry, const JsonValue& defaults) {
  std::erase_if(entry.children, is_batch_key);
  std::set<const Option*> own = {nullptr};
  for (const JsonValue& member : entry.children) own.insert(find_option(command, member.key));
  for (const JsonValue& member : defaults.children) {
    if (!own.contains(find_option(command, member.key))) entry.children.push_back(member);
  }
  std::ranges::stable_sort(entry.children, {}, &JsonValue::key);
  return entry;
}

std::string name_of_entry(const JsonValue& entry, size_t index) {
  if (const JsonValue* name = entry.find("name")) return name->as_string();
  const JsonValue* output = entry.find("output");
  if (output && output->kind == JsonValue::Kind::String) return output->text;
  return fmt::format("job {}", index + 1);
}

BatchJob read_entry(const JsonValue& entry, size_t index, const JsonValue& defaults,
                    const std::filesystem::path& folder) {
  entry.as_object();
  BatchJob result{.name = name_of_entry(entry, index)};
  try {
    const Command command = command_of(entry, defaults);
    const JsonValue options = with_defaults(command, entry, defaults);
    result.settings = fmt::format("{} {}", to_string(command), options.dump());
    result.job = job_from_json(command, options, folder);
  } catch (const InputError& error) {
    result.error = error.what();
    // Its outputs still count, so that no later job takes a stale file for its work.
    const JsonValue* outputs = entry.find("output");
    for (const JsonValue& output : outputs ? outputs->one_or_many() : std::vector<JsonValue>{}) {
      if (output.kind == JsonValue::Kind::String) result.job.outputs.push_back(folder / output.text);
    }
  }
  return result;
}

// As the manifest names them. Unlike `job_inputs`, this works before the files exist.
std::vector<std::filesystem::path> named_inputs(const Job& job) {
  std::vector<std::filesystem::path> paths = {
      job.model,  job.candidate, job.checkpoint, job.name_map,         job.labels,
      job.recipe, job.ranges,    job.baseline,   job.calibration.path, job.data.path};
  std::erase(paths, std::filesystem::path());
  return paths;
}

std::filesystem::path identity_of(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path resolved = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  return error ? path.lexically_normal() : resolved;
}

// Finds which job needs which, and refuses jobs that would spoil each other's files.
void link_jobs(Manifest& manifest) {
  std::vector<BatchJob>& jobs = manifest.jobs;
  std::map<std::filesystem::path, size_t> writers;
  for (size_t i = 0; i < jobs.size(); ++i) {
    for (const auto& path : job_outputs(jobs[i].job)) {
      const size_t first = writers.try_emplace(identity_of(path), i).first->second;
      require(first == i, "jobs '{}' and '{}' both write {}", jobs[first].name, jobs[i].name, path.string());
    }
  }
  require(!writers.contains(identity_of(manifest.files.front())), "a job would write over the manifest");
  for (const auto& [path, writer] : writers) manifest.files.push_back(path);
  for (size_t i = 0; i < jobs.size(); ++i) {
    for (const auto& path : named_inputs(jobs[i].job)) {
      manifest.files.push_back(path);
      const auto writer = writers.find(identity_of(path));
      if (writer == writers.end() || writer->second == i) continue;
      require(writer->second < i, "job '{}' writes {}, which the earlier job '{}' reads; put the writer first",
              jobs[writer->second].name, path.string(), jobs[i].name);
      jobs[i].needs.push_back(writer->second);
    }
  }
}

// Groups are numbered in the order of their first jobs.
void number_groups(Manifest& manifest) {
  std::vector<size_t> leader(manifest.jobs.size());
  std::iota(leader.begin(), leader.end(), 0);
  const auto first_of = [&](size_t i) {
    while (leader[i] != i) i = leader[i] = leader[leader[i]];
    return i;
  };
  for (size_t i = 0; i < leader.size(); ++i) {
    for (const size_t needed : manifest.jobs[i].needs) {
      const size_t a = first_of(i), b = first_of(needed);
      leader[std::max(a, b)] = std::min(a, b);
    }
  }
  for (size_t i = 0; i < leader.size(); ++i) {
    manifest.jobs[i].group = first_of(i) == i ? manifest.groups++ : manifest.jobs[first_of(i)].group;
  }
}

Manifest manifest_from_json(const JsonValue& document, const std::filesystem::path& path) {
  document.allow_keys({"version", "defaults", "jobs", "report"});
  if (const JsonValue* version = document.find("version")) {
    require(version->as_int(1) <= kManifestVersion, "{}: this release reads manifests up to version {}",
            version->where(), kManifestVersion);
  }
  const JsonValue none{.kind = JsonValue::Kind::Object};
  const JsonValue& defaults = document.find("defaults") ? document.at("defaults") : none;
  check_defaults(defaults);

  Manifest manifest{.folder = path.parent_path(), .files = {path}};
  if (const JsonValue* reports = document.find("report")) {
    Job holder;
    set_option(holder, *reports, manifest.folder);
    manifest.reports = holder.reports;
  }
  for (const JsonValue& entry : document.at("jobs").as_array()) {
    manifest.jobs.push_back(read_entry(entry, manifest.jobs.size(), defaults, manifest.folder));
  }
  require(!manifest.jobs.empty(), "\"jobs\" is empty");
  link_jobs(manifest);
  std::set<std::string_view> names;
  for (const BatchJob& job : manifest.jobs) require(names.insert(job.name).second, "two jobs are named '{}'", job.name);
  number_groups(manifest);
  return manifest;
}

}  // namespace

Manifest read_manifest(const std::filesystem::path& path) {
  return in_context(path.string(), [&] { return manifest_from_json(read_json_file(path), path); });
}

}  // namespace bitfold
