#include "converter/import/onnx/onnx.h"

#include <algorithm>
#include <set>

#include "converter/import/onnx/graph_reader.h"

namespace bitfold {
namespace {

bool has_onnx_extension(const std::filesystem::path& path) { return extension_of(path) == ".onnx"; }

// Writers put the IR version first, as a small number in field 1, and then another field of the model.
bool looks_like_onnx(const ModelFile& file) {
  const std::string_view text = file.contents.text();
  if (text.size() < 3) return text.starts_with('\x08');
  constexpr std::string_view kLaterTags = "\x12\x1a\x22\x28\x32\x3a\x42";
  return text[0] == '\x08' && static_cast<uint8_t>(text[1]) < 32 && kLaterTags.find(text[2]) != text.npos;
}

// Calls `visit` on a graph and on all those nested in it.
void for_each_onnx_graph(const onnx::Graph& graph, const std::function<void(const onnx::Graph&)>& visit) {
  visit(graph);
  for (const onnx::Node& node : graph.nodes()) {
    for (const onnx::Attribute& attribute : node.attributes()) {
      if (attribute.has_graph()) for_each_onnx_graph(attribute.graph(), visit);
    }
  }
}

Graph read_onnx(const ModelFile& main_file, const ReadOptions& options) {
  OnnxFile file(main_file);
  OnnxGraphReader reader(file);
  reader.build.on_parameter = options.on_parameter;
  return reader.read(options.outputs);
}

ListedTensor listed_declaration(const onnx::Declaration& declaration) {
  const bool is_tensor = declaration.type().has_tensor();
  return {declaration.name(), is_tensor ? onnx_type_name(declaration.type().tensor().element_type()) : "no tensor",
          onnx_declared_shape(declaration)};
}

ModelListing list_onnx(const ModelFile& main_file) {
  const OnnxFile file(main_file);
  ModelListing listing{.format = fmt::format("ONNX, opset {}", onnx_default_opset(file.model().opsets(), 0))};
  std::set<std::string_view> parameters;
  for_each_onnx_graph(file.model().graph(), [&](const onnx::Graph& graph) {
    for (const onnx::Node& node : graph.nodes()) ++listing.operators[onnx_qualified_type(node.domain(), node.type())];
    for (const onnx::Tensor& tensor : graph.initializers()) {
      parameters.insert(tensor.name());
      listing.parameters.push_back(
          {tensor.name(), onnx_type_name(tensor.element_type()), Shape(tensor.dims().begin(), tensor.dims().end())});
    }
  });
  for (const onnx::Declaration& input : file.model().graph().inputs()) {
    if (!parameters.contains(input.name())) listing.inputs.push_back(listed_declaration(input));
  }
  for (const onnx::Declaration& output : file.model().graph().outputs()) {
    listing.outputs.push_back(listed_declaration(output));
  }
  return listing;
}

std::vector<std::filesystem::path> onnx_side_files(const ModelFile& main_file) {
  const OnnxFile file(main_file);
  std::set<std::filesystem::path> paths;
  const auto add = [&](const onnx::Tensor& tensor) {
    if (const auto path = file.side_file(tensor)) paths.insert(*path);
  };
  for_each_onnx_graph(file.model().graph(), [&](const onnx::Graph& graph) {
    std::ranges::for_each(graph.initializers(), add);
    for (const onnx::Node& node : graph.nodes()) {
      for (const onnx::Attribute& attribute : node.attributes()) add(attribute.tensor());
    }
  });
  return {paths.begin(), paths.end()};
}

std::vector<std::string> onnx_operator_types() {
  std::vector<std::string> types;
  for (const auto& row : onnx_operators()) types.emplace_back(row.first);
  return types;
}

}  // namespace

const Importer& onnx_importer() {
  static const Importer importer{.format = "ONNX",
                                 .is_main_file = has_onnx_extension,
                                 .recognizes = looks_like_onnx,
                                 .read = read_onnx,
                                 .list = list_onnx,
                                 .side_files = onnx_side_files,
                                 .operators = onnx_operator_types};
  return importer;
}

}  // namespace bitfold
