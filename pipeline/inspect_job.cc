#include <fmt/format.h>

#include "converter/converter.h"
#include "evaluation/layers.h"
#include "evaluation/report_json.h"
#include "evaluation/report_tables.h"
#include "passes/passes.h"
#include "pipeline/job_files.h"

namespace bitfold {
namespace {

struct Inspection {
  ModelListing listing;
  ModelFacts facts;
  std::string obstacle;  // why it cannot run
  std::vector<LayerReport> layers;
  std::vector<ListedTensor> tensors;  // where it can be cut

  int64_t weights = 0;  // shared ones count once
  uint64_t weight_bytes = 0;
};

std::vector<ListedTensor> list_values(const Graph& graph, const std::vector<ValueId>& ids) {
  std::vector<ListedTensor> tensors;
  for (const ValueId id : ids) {
    if (id != kNoValue && !graph[id].name.empty())
      tensors.push_back({graph[id].name, std::string(to_string(graph[id].dtype)), graph[id].shape});
  }
  return tensors;
}

void inspect_graph(const Job& job, Inspection& inspection) {
  Graph graph = read_job_model(job);
  std::vector<ValueId> computed;
  for (const Node& node : graph.nodes) computed.insert(computed.end(), node.outputs.begin(), node.outputs.end());
  inspection.tensors = list_values(graph, computed);
  if (lacks_weights(graph)) inspection.obstacle = "its weights are missing; supply them with --checkpoint";
  graph = ready_to_run(std::move(graph), job.model);
  inspection.listing.inputs = list_values(graph, graph.inputs);
  inspection.listing.outputs = list_values(graph, graph.outputs);
  inspection.layers = describe_layers(graph);
  // The parameters that were missing may all be unused.
  if (!lacks_weights(graph)) inspection.obstacle.clear();
  for (const LayerReport& layer : inspection.layers) {
    inspection.weights += layer.bytes > 0 ? layer.weights : 0;
    inspection.weight_bytes += layer.bytes;
  }
}

Inspection inspect_model(const Job& job) {
  Inspection inspection{.listing = list_model(job.model), .facts = model_facts(job.model, job.checkpoint)};
  try {
    inspect_graph(job, inspection);
  } catch (const InputError& error) {
    // Options that shape the model would otherwise seem to have been applied.
    if (!job.checkpoint.empty() || !job.input_shapes.empty() || !job.cut_inputs.empty() || !job.cut_outputs.empty())
      throw;
    // A bare checkpoint, a graph without weights, or a model that needs more than we have, is worth listing.
    // A damaged one is an error.
    if (!inspection.obstacle.empty()) return inspection;
    if (!inspection.listing.operators.empty() && dynamic_cast<const UnsupportedError*>(&error) == nullptr) throw;
    inspection.obstacle = error.what();
  }
  return inspection;
}

JsonValue listed_to_json(const ListedTensor& tensor) {
  return JsonObject()
      .add("name", tensor.name)
      .add("dtype", tensor.dtype)
      .add("shape", tensor.shape ? json_list(*tensor.shape) : JsonValue())
      .take();
}

double file_bits_per_weight(const Inspection& inspection) {
  return 8 * static_cast<double>(inspection.facts.bytes) / static_cast<double>(inspection.weights);
}

std::string inspection_json(const Inspection& inspection) {
  const ModelListing& listing = inspection.listing;
  JsonObject operators;
  for (const auto& [type, count] : listing.operators) operators.add(type, count);
  JsonObject json;
  json.add("path", inspection.facts.path).add("format", listing.format).add("bytes", inspection.facts.bytes);
  json.add("runs", inspection.obstacle.empty());
  if (!inspection.obstacle.empty()) json.add("obstacle", inspection.obstacle);
  json.add("inputs", json_list(listing.inputs, listed_to_json))
      .add("outputs", json_list(listing.outputs, listed_to_json));
  json.add("operators", operators.take())
      .add("weights", inspection.weights)
      .add("weight_bytes", inspection.weight_bytes);
  if (inspection.weights > 0) json.add("bits_per_weight", file_bits_per_weight(inspection));
  json.add("layers", json_list(inspection.layers, layer_to_json))
      .add("parameters", json_list(listing.parameters, listed_to_json));
  return format_json(
      json.add("tensors", json_list(inspection.tensors, [](const ListedTensor& tensor) { return tensor.name; }))
          .take());
}

std::string listed_table(const char* heading, const std::vector<ListedTensor>& tensors) {
  Table table{{heading, "Type", "Shape"}};
  for (const ListedTensor& tensor : tensors)
    table.push_back({tensor.name, tensor.dtype, tensor.shape ? to_string(*tensor.shape) : "unknown"});
  return tensors.empty() ? "" : '\n' + plain_table(table);
}

std::string inspection_text(const Inspection& inspection) {
  const ModelListing& listing = inspection.listing;
  std::string text = printable(fmt::format("{}: {}, {}", inspection.facts.path, listing.format,
                                           format_bytes(inspection.facts.bytes))) +
                     '\n';
  text += listed_table("Input", listing.inputs) + listed_table("Output", listing.outputs);
  std::vector<std::string> operators;
  for (const auto& [type, count] : listing.operators)
    operators.push_back(fmt::format("{} ({})", printable(type), count));
  if (!operators.empty()) text += fmt::format("\nOperators: {}\n", fmt::join(operators, ", "));
  if (!inspection.obstacle.empty()) {
    return text + listed_table("Parameter", listing.parameters) +
           "\nIt cannot run as it is: " + printable_lines(inspection.obstacle) + '\n';
  }
  if (inspection.weights == 0) return text;
  return text + fmt::format("\n{}\n{}.\n{} weights in {}; the whole file has {:.2f} bits per weight.\n",
                            plain_table(layers_table(inspection.layers)), summarize_precision(inspection.layers),
                            inspection.weights, format_bytes(inspection.weight_bytes),
                            file_bits_per_weight(inspection));
}

}  // namespace

JobResult inspect_job(const Job& job) {
  const Inspection inspection = inspect_model(job);
  return {.text = job.json ? inspection_json(inspection) : inspection_text(inspection)};
}

}  // namespace bitfold
