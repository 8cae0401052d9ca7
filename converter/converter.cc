#include "converter/converter.h"

#include <fmt/format.h>

#include <algorithm>

#include "converter/import/importer.h"
#include "converter/import/onnx/onnx.h"
#include "converter/import/unreadable.h"
#include "encoder/bfm.h"
#include "graph/validate.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

const Importer& bfm_importer() {
  static const Importer importer{
      .format = "bitfold",
      .is_main_file = [](const fs::path& path) { return extension_of(path) == ".bfm"; },
      .recognizes = [](const ModelFile& file) { return is_bfm(file.contents.text()); },
      .read = [](const ModelFile& file, const ReadOptions&) { return read_bfm(file.contents); },
      .list = [](const ModelFile& file) { return list_graph("bitfold", read_bfm(file.contents)); }};
  return importer;
}

// The first that recognizes a file reads it.
const std::vector<const Importer*>& importers() {
  static const std::vector<const Importer*> all = {
      &bfm_importer(),
      &onnx_importer(),
  };
  return all;
}

fs::path main_file_in(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const auto claims = [&](const Importer* importer) { return importer->is_main_file(entry.path()); };
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && std::ranges::any_of(importers(), claims)) names.push_back(name);
  }
  require(!error, "the folder cannot be read: {}", error.message());
  require(!names.empty(), "the folder holds no model in a format that bitfold reads");
  std::ranges::sort(names);
  if (names.size() > 1) fail("the folder holds several models ({}); name one", fmt::join(names, ", "));
  return folder / names[0];
}

template <class Work>
auto with_importer(const fs::path& given, const Work& work) {
  std::error_code ignored;
  const fs::path path =
      fs::is_directory(given, ignored) ? in_context(given.string(), [&] { return main_file_in(given); }) : given;
  return in_context(path.string(), [&] {
    const ModelFile file{path, MappedFile(path)};
    refuse_placeholder(file.contents);
    const auto importer = std::ranges::find_if(importers(), [&](const Importer* row) { return row->recognizes(file); });
    if (importer == importers().end()) refuse_unrecognized(file);
    return work(**importer, file);
  });
}

}  // namespace

Graph read_model(const fs::path& path, const ReadOptions& options) {
  return with_importer(path, [&](const Importer& importer, const ModelFile& file) {
    Graph graph = importer.read(file, options);
    validate(graph);
    return graph;
  });
}

std::vector<fs::path> model_files(const fs::path& path) {
  return with_importer(path, [](const Importer& importer, const ModelFile& file) {
    std::vector<fs::path> files = importer.side_files != nullptr ? importer.side_files(file) : std::vector<fs::path>();
    files.insert(files.begin(), file.path);
    return files;
  });
}

ModelListing list_model(const fs::path& path) {
  return with_importer(path, [](const Importer& importer, const ModelFile& file) { return importer.list(file); });
}

std::map<std::string, std::vector<std::string>> supported_operators() {
  std::map<std::string, std::vector<std::string>> table;
  for (const Importer* importer : importers()) {
    if (importer->operators != nullptr) std::ranges::sort(table[std::string(importer->format)] = importer->operators());
  }
  return table;
}

}  // namespace bitfold
