#include "converter/export/export.h"

#include <fmt/format.h>

#include <algorithm>

#include "converter/export/mnn/exporter.h"
#include "converter/export/onnx/onnx.h"
#include "converter/export/paddle/exporter.h"
#include "converter/import/importer.h"
#include "converter/output_files.h"
#include "encoder/bfm.h"

namespace bitfold {
namespace {

void write_bfm_file(const Graph& graph, const std::filesystem::path& out, const Target&, OutputFiles& files) {
  write_bfm(graph, files.open(out));
}

const std::vector<Exporter>& exporters() {
  static const std::vector<Exporter> all = {
      {.extension = ".bfm", .targets = {&native_target()}, .write = write_bfm_file},
      onnx_exporter(),
      mnn_exporter(),
      paddle_exporter(),
  };
  return all;
}

const Exporter& exporter_for(const std::filesystem::path& out) {
  std::vector<std::string_view> extensions;
  for (const Exporter& exporter : exporters()) {
    if (exporter.extension == extension_of(out)) return exporter;
    extensions.push_back(exporter.extension);
  }
  fail("{}: the extension picks the output's format, and must be one of {}", out.string(), fmt::join(extensions, ", "));
}

const Target* target_named(const std::vector<const Target*>& targets, std::string_view name) {
  const auto found = std::ranges::find(targets, name, &Target::name);
  return found == targets.end() ? nullptr : *found;
}

}  // namespace

std::vector<const Target*> all_targets() {
  std::vector<const Target*> targets;
  for (const Exporter& exporter : exporters()) {
    targets.insert(targets.end(), exporter.targets.begin(), exporter.targets.end());
  }
  return targets;
}

const Target& target_for(const std::filesystem::path& out, std::string_view target_name) {
  const Exporter& exporter = exporter_for(out);
  if (const Target* target = target_named(exporter.targets, target_name)) return *target;
  if (target_name.empty() || target_named(all_targets(), target_name) != nullptr) return *exporter.targets.front();
  std::vector<std::string_view> names;
  for (const Target* target : all_targets()) names.emplace_back(target->name);
  fail("the target '{}' is unknown; choose one of {}", target_name, fmt::join(names, ", "));
}

void check_exportable(const Graph& graph, const Target& target, const ExportPlan& plan) {
  for (const Exporter& exporter : exporters()) {
    if (exporter.check != nullptr && target_named(exporter.targets, target.name) != nullptr) {
      in_context(fmt::format("target {}", target.name), [&] { exporter.check(graph, target, plan); });
    }
  }
}

std::optional<Graph> as_written(const Graph& graph, const Target& target) {
  for (const Exporter& exporter : exporters()) {
    if (exporter.as_written != nullptr && target_named(exporter.targets, target.name) != nullptr) {
      return exporter.as_written(graph, target);
    }
  }
  return std::nullopt;
}

void write_model(const Graph& graph, const std::filesystem::path& out, const Target& target, OutputFiles& files) {
  const Exporter& exporter = exporter_for(out);
  in_context(out.string(), [&] { exporter.write(graph, out, target, files); });
}

}  // namespace bitfold
