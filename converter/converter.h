// Reads a model in any format that we know. Formats are told apart by their contents; a folder stands for the one
// model in it. Every InputError names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

// A valid model that asks for something we lack.
class UnsupportedError : public InputError {
 public:
  using InputError::InputError;
};

// Sees each named constant when a layer first reads it, and returns the values to use.
using ParameterHook = std::function<Constant(const std::string& name, const Constant& values)>;

struct ReadOptions {
  std::filesystem::path checkpoint;  // supplies or replaces weights
  std::filesystem::path name_map;    // says which of the checkpoint's tensors fills which parameter
  // Hears what the user should know, a line at a time, such as how parameters were matched. May be empty.
  std::function<void(const std::string&)> log;
  // The tensors at which the caller will cut. An importer may stop there, and so pass over a head that it cannot read.
  std::vector<std::string> outputs;
  ParameterHook on_parameter;  // how a checkpoint reaches the importers; callers leave it empty
};

// The graph as the file has it: valid, but not optimized. Large weights stay on disk until they are loaded.
Graph read_model(const std::filesystem::path& path, const ReadOptions& options = {});

// Every file that makes up the model, the main one first.
std::vector<std::filesystem::path> model_files(const std::filesystem::path& path);

// The extension in lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

struct ListedTensor {
  std::string name;
  std::string dtype;  // NumPy's name where there is one
  std::optional<Shape> shape;
};

// What a file holds, in its own format's terms.
struct ModelListing {
  std::string format;  // such as "ONNX, opset 17"
  std::vector<ListedTensor> inputs;
  std::vector<ListedTensor> outputs;
  std::vector<ListedTensor> parameters;
  std::map<std::string, int64_t> operators;  // how many there are of each type
};

// Works on models that cannot run, and on bare checkpoints.
ModelListing list_model(const std::filesystem::path& path);

// The operator types that each format's importer accepts, sorted, by the format's name.
std::map<std::string, std::vector<std::string>> supported_operators();

}  // namespace bitfold
