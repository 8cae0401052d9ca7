#include "converter/converter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "converter/import/checkpoint/load.h"
#include "converter/import/description/description.h"
#include "converter/import/importer.h"
#include "converter/import/mindspore/mindir.h"
#include "converter/import/onnx/onnx.h"
#include "converter/import/paddle/paddle.h"
#include "converter/import/unreadable.h"
#include "encoder/bfm.h"
#include "graph/validate.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

Graph read_own_file(const ModelFile& file, const ReadOptions& options) {
  require(
      !options.on_parameter,
      "a .bfm has its layers folded together, so a checkpoint cannot fill it; give the model that it was made from");
  return read_bfm(file.contents);
}

const Importer& bfm_importer() {
  static const Importer importer{
      .format = "bitfold",
      .is_main_file = [](const fs::path& path) { return extension_of(path) == ".bfm"; },
      .recognizes = [](const ModelFile& file) { return is_bfm(file.contents.text()); },
      .read = read_own_file,
      .list = [](const ModelFile& file) { return list_graph("bitfold", read_bfm(file.contents)); }};
  return importer;
}

// The first that recognizes a file reads it.
const std::vector<const Importer*>& importers() {
  static const std::vector<const Importer*> all = {
      &bfm_importer(),        &paddle_importer(),      &paddle_pir_importer(), &mindir_importer(),
      &checkpoint_importer(), &description_importer(), &onnx_importer(),
  };
  return all;
}

std::vector<std::string> main_files_in(const fs::path& folder, bool checkpoints) {
  std::error_code error;
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const auto claims = [&](const Importer* importer) {
      return (importer == &checkpoint_importer()) == checkpoints && importer->is_main_file(entry.path());
    };
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && std::ranges::any_of(importers(), claims)) names.push_back(name);
  }
  require(!error, "the folder cannot be read: {}", error.message());
  return names;
}

// A checkpoint counts only where there is no graph.
fs::path main_file_in(const fs::path& folder) {
  std::vector<std::string> names = main_files_in(folder, false);
  if (names.empty()) names = main_files_in(folder, true);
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
  return in_model_context(path.string(), [&] {
    const ModelFile file{path, MappedFile(path)};
    refuse_placeholder(file.contents);
    const auto importer = std::ranges::find_if(importers(), [&](const Importer* row) { return row->recognizes(file); });
    if (importer == importers().end()) refuse_unrecognized(file);
    return work(**importer, file);
  });
}

}  // namespace

Graph read_model(const fs::path& path, const ReadOptions& options) {
  require(options.name_map.empty() || !options.checkpoint.empty(), "a name map needs --checkpoint");
  return with_importer(path, [&](const Importer& importer, const ModelFile& file) {
    const auto read = [&](const ParameterHook& hook) {
      return importer.read(file, {.log = options.log, .outputs = options.outputs, .on_parameter = hook});
    };
    const bool is_paddle = &importer == &paddle_importer() || &importer == &paddle_pir_importer();
    Graph graph = options.checkpoint.empty()
                      ? read({})
                      : read_with_checkpoint(
                            read, read_checkpoint(options.checkpoint, is_paddle ? file.path : fs::path()), options);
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

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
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
