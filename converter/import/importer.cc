#include "converter/import/importer.h"

#include <algorithm>

namespace bitfold {
namespace {

bool lies_within(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const std::filesystem::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

std::filesystem::path real_path(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path real = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  if (error) fail("'{}' cannot be reached: {}", path.string(), error.message());
  return real;
}

}  // namespace

ModelListing list_graph(std::string format, const Graph& graph) {
  const auto listed = [](const Value& value) {
    return ListedTensor{value.name, std::string(to_string(value.dtype)), value.shape};
  };
  ModelListing listing{.format = std::move(format)};
  for (const ValueId id : graph.inputs) listing.inputs.push_back(listed(graph[id]));
  for (const ValueId id : graph.outputs) listing.outputs.push_back(listed(graph[id]));
  for (const Value& value : graph.values) {
    if (value.is_constant()) listing.parameters.push_back(listed(value));
  }
  for (const Node& node : graph.nodes) ++listing.operators[std::string(node.type())];
  return listing;
}

std::filesystem::path confined_path(const std::filesystem::path& main_file, std::string_view name) {
  const std::filesystem::path relative = std::filesystem::path(name).lexically_normal();
  require(!name.empty() && name.find('\0') == name.npos && relative.is_relative() && *relative.begin() != "..",
          "the model names the file '{}'; only files inside the model's folder are read", name);
  std::filesystem::path path = main_file.parent_path() / relative;
  const std::filesystem::path real = real_path(path);
  require(lies_within(real, real_path(std::filesystem::absolute(main_file).parent_path())) ||
              real.parent_path() == real_path(main_file).parent_path(),
          "'{}' is a link that leads out of the model's folder; copy the file into the folder", name);
  return path;
}

}  // namespace bitfold
