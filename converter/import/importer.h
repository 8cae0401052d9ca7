#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "converter/converter.h"
#include "graph/mapped_file.h"

namespace bitfold {

// A model's main file.
struct ModelFile {
  std::filesystem::path path;
  MappedFile contents;
};

// One format's row in converter.cc, which puts the main file's path before every message.
struct Importer {
  std::string_view format;
  // Whether a file of this name, in a folder given as the model, is the model's main file.
  bool (*is_main_file)(const std::filesystem::path& path);
  // A quick look, which should also accept a file that is cut off.
  bool (*recognizes)(const ModelFile& file);
  Graph (*read)(const ModelFile& file, const ReadOptions& options);
  ModelListing (*list)(const ModelFile& file);
  // These two may be null.
  std::vector<std::filesystem::path> (*side_files)(const ModelFile& file);
  std::vector<std::string> (*operators)();
};

// As `in_context`, but an UnsupportedError stays one.
template <class Work>
decltype(auto) in_model_context(std::string_view context, const Work& work) {
  try {
    return work();
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(fmt::format("{}: {}", context, error.what()));
  } catch (const InputError& error) {
    fail("{}: {}", context, error.what());
  }
}

// The listing for a format whose terms are our own.
ModelListing list_graph(std::string format, const Graph& graph);

// The file that a model names, beside its main file. Fails if the name, or a link on the way, leads out of the model's
// folder. Where the main file is itself a link, as in a Hugging Face cache, links into its real folder are followed.
std::filesystem::path confined_path(const std::filesystem::path& main_file, std::string_view name);

}  // namespace bitfold
