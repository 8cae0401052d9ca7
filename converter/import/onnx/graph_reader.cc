#include "converter/import/onnx/graph_reader.h"

#include <algorithm>
#include <numeric>

#include "converter/import/foreign_layer.h"
#include "graph/limits.h"
#include "graph/topology.h"

namespace bitfold {
namespace {

constexpr int64_t kNewestOnnxOpset = 29;

bool is_default_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

void add_names_read(const onnx::Node& node, std::vector<std::string_view>& names) {
  names.insert(names.end(), node.inputs().begin(), node.inputs().end());
  for (const onnx::Attribute& attribute : node.attributes()) {
    for (const onnx::Node& inner : attribute.graph().nodes()) add_names_read(inner, names);
    for (const onnx::Declaration& output : attribute.graph().outputs()) names.emplace_back(output.name());
  }
}

// The format asks for sorted nodes, but tools that edit graphs break that and runtimes forgive it.
// Gives the nodes that `wanted` needs, or all if it is empty.
std::vector<int> producers_first(const google::protobuf::RepeatedPtrField<onnx::Node>& nodes,
                                 const std::vector<std::string>& wanted) {
  std::unordered_map<std::string_view, int> producers;  // by each name that they produce
  for (int index = 0; index < nodes.size(); ++index) {
    for (const std::string& name : nodes[index].outputs()) {
      require(name.empty() || producers.try_emplace(name, index).second, "'{}' is the output of two nodes", name);
    }
  }
  struct Visit {
    int node;
    std::vector<std::string_view> reads;
  };
  std::vector<Visit> stack;
  std::vector<bool> visited(static_cast<size_t>(nodes.size()));
  const auto visit = [&](int index) {
    if (visited[static_cast<size_t>(index)]) return;
    visited[static_cast<size_t>(index)] = true;
    stack.push_back({.node = index});
    add_names_read(nodes[index], stack.back().reads);
  };
  std::vector<int> order;
  std::vector<int> roots(wanted.empty() ? visited.size() : 0);
  std::iota(roots.begin(), roots.end(), 0);
  for (const std::string& name : wanted) roots.push_back(producers.at(name));
  for (const int root : roots) {
    for (visit(root); !stack.empty();) {
      if (stack.back().reads.empty()) {
        order.push_back(stack.back().node);
        stack.pop_back();
        continue;
      }
      const auto producer = producers.find(stack.back().reads.back());
      stack.back().reads.pop_back();
      if (producer != producers.end()) visit(producer->second);
    }
  }
  return order;
}

std::vector<std::string> declared_dim_names(const onnx::Declaration& declaration) {
  std::vector<std::string> names;
  for (const auto& dim : declaration.type().tensor().shape().dims()) {
    // Some exporters call every free dimension "?", though they differ.
    names.push_back(dim.name() == "?" || dim.name() == "None" ? "" : dim.name());
  }
  if (std::ranges::all_of(names, &std::string::empty)) names.clear();
  return names;
}

}  // namespace

const std::unordered_map<std::string_view, const OnnxOperator*>& onnx_operators() {
  static const auto table = [] {
    std::unordered_map<std::string_view, const OnnxOperator*> rows;
    for (const auto part : {onnx_math_operators(), onnx_tensor_operators(), onnx_network_operators(),
                            onnx_sequence_operators(), onnx_quantized_operators()}) {
      for (const OnnxOperator& row : part) rows[row.type] = &row;
    }
    return rows;
  }();
  return table;
}

std::string onnx_qualified_type(const std::string& domain, const std::string& type) {
  return is_default_domain(domain) ? type : domain + "." + type;
}

int64_t onnx_default_opset(const google::protobuf::RepeatedPtrField<onnx::Opset>& opsets, int64_t otherwise) {
  for (const onnx::Opset& opset : opsets) {
    if (is_default_domain(opset.domain())) return opset.version();
  }
  return otherwise;
}

OnnxGraphReader::OnnxGraphReader(OnnxFile& file) : file_(file) {
  const onnx::Model& model = file.model();
  scope_.opset = onnx_default_opset(model.opsets(), 0);
  require(scope_.opset <= kNewestOnnxOpset, "the model has opset {}; export it with opset {} or lower", scope_.opset,
          kNewestOnnxOpset);
  for (const onnx::Function& function : model.functions()) {
    functions_[onnx_qualified_type(function.domain(), function.name()) + ":" + function.overload()] = &function;
  }
  for (const auto* declarations : {&model.graph().declarations(), &model.graph().outputs()}) {
    for (const onnx::Declaration& declaration : *declarations) {
      // An empty shape is too often a writer's way to say nothing.
      const int rank = declaration.type().tensor().shape().dims_size();
      if (rank > 0 && rank <= int{limits::kRank}) declared_ranks_[declaration.name()] = rank;
    }
  }
}

Graph OnnxGraphReader::read(const std::vector<std::string>& output_lists) {
  const onnx::Graph& graph = file_.model().graph();
  require(graph.outputs_size() > 0, "the model has no outputs");
  read_initializers(graph);
  for (const onnx::Declaration& input : graph.inputs()) read_input(input);
  const auto is_computed = [&](const std::string& name) {
    return !name.empty() && std::any_of(graph.nodes().begin(), graph.nodes().end(), [&](const onnx::Node& node) {
      return std::find(node.outputs().begin(), node.outputs().end(), name) != node.outputs().end();
    });
  };
  // Only the model can tell a list with commas from a name that holds one.
  std::vector<std::string> outputs;
  for (const std::string& list : output_lists) {
    for (const std::string_view name : split_words(list, is_computed(list) ? '\0' : ',')) outputs.emplace_back(name);
  }
  if (!outputs.empty() && std::ranges::all_of(outputs, is_computed)) {
    read_nodes(graph.nodes(), outputs);
    for (const std::string& name : outputs) {
      const auto declared = std::find_if(graph.outputs().begin(), graph.outputs().end(),
                                         [&](const onnx::Declaration& output) { return output.name() == name; });
      onnx::Declaration output = declared != graph.outputs().end() ? *declared : onnx::Declaration();
      output.set_name(name);
      read_output(output);
    }
  } else {
    read_nodes(graph.nodes());
    for (const onnx::Declaration& output : graph.outputs()) read_output(output);
  }
  Graph result = build.finish();
  prune(result);
  return result;
}

void OnnxGraphReader::read_initializers(const onnx::Graph& graph) {
  if (graph.sparse_initializers_size() > 0) build.note_unsupported("sparse initializers");
  for (const onnx::Tensor& tensor : graph.initializers()) {
    ValueId id = kNoValue;
    try {
      id = constant(tensor);
    } catch (const UnsupportedError& error) {
      build.note_unsupported(fmt::format("initializers of {}", error.what()));
      id = build.graph.add_value();
    }
    build.bind(scope_.prefix + tensor.name(), id);
  }
}

void OnnxGraphReader::read_input(const onnx::Declaration& input) {
  const ValueId earlier = build.find(input.name());
  if (earlier != kNoValue && std::ranges::count(build.graph.inputs, earlier) == 0) return;  // an initializer
  DType dtype = DType::F32;
  try {
    if (!input.type().has_tensor()) unsupported("a type other than a tensor");
    dtype = onnx_computed_type(input.type().tensor().element_type());
  } catch (const UnsupportedError& error) {
    build.note_unsupported(fmt::format("input '{}' of {}", input.name(), error.what()));
  }
  const std::optional<Shape> shape = onnx_declared_shape(input);
  require(!shape || shape->size() <= limits::kRank, "input '{}' has more than the limit of {} dimensions", input.name(),
          limits::kRank);
  build.graph[build.add_input(input.name(), dtype, shape)].dim_names = declared_dim_names(input);
}

void OnnxGraphReader::read_output(const onnx::Declaration& output) {
  const ValueId source = in_context("the model's outputs", [&] { return lookup(output.name()); });
  if (facts.sequences.contains(source)) build.note_unsupported(fmt::format("output '{}', a sequence", output.name()));
  Value& value = build.graph[build.add_output(output.name(), source)];
  // Declared sizes are often stale, so only the rank and the names of dimensions are kept.
  const int64_t rank = declared_rank(output.name());
  if (!value.shape && rank > 0) value.shape = Shape(static_cast<size_t>(rank), kFreeDim);
  std::vector<std::string> names = declared_dim_names(output);
  if (value.dim_names.empty() && value.shape && value.shape->size() == names.size()) value.dim_names = std::move(names);
}

void OnnxGraphReader::read_nodes(const Nodes& nodes, const std::vector<std::string>& wanted) {
  nodes_read_ += static_cast<size_t>(nodes.size());
  require(nodes_read_ <= limits::kNodes, "the graph has more than the limit of {} nodes", limits::kNodes);
  for (const int index : producers_first(nodes, wanted)) read_node(nodes[index]);
}

void OnnxGraphReader::read_node(const onnx::Node& node) {
  const std::string type = onnx_qualified_type(node.domain(), node.type());
  const std::string& name = node.name().empty() && node.outputs_size() > 0 ? node.outputs(0) : node.name();
  std::vector<ValueId> outputs;
  build.layer({scope_.prefix + name, type}, [&] { outputs = translate(node, type); });
  outputs.resize(static_cast<size_t>(node.outputs_size()), kNoValue);
  for (int index = 0; index < node.outputs_size(); ++index) {
    if (node.outputs(index).empty()) continue;
    const ValueId id = outputs[static_cast<size_t>(index)];
    build.bind(scope_.prefix + node.outputs(index), id != kNoValue ? id : build.graph.add_value());
  }
}

std::vector<ValueId> OnnxGraphReader::translate(const onnx::Node& node, const std::string& type) {
  require(scope_.opset > 0 || !is_default_domain(node.domain()), "the model names no opset; the file may be cut off");
  if (const auto row = onnx_operators().find(type); row != onnx_operators().end()) {
    OnnxLayer layer(*this, node);
    return layer.finish(row->second->import(layer));
  }
  const auto function = functions_.find(type + ":" + node.overload());
  if (function == functions_.end()) throw UnsupportedError("");
  return call(*function->second, node);
}

std::vector<ValueId> OnnxGraphReader::call(const onnx::Function& function, const onnx::Node& node) {
  require(scope_.depth < limits::kBlockNesting, "functions are nested deeper than the limit of {}",
          limits::kBlockNesting);
  require(node.inputs_size() <= function.inputs_size() && node.outputs_size() <= function.outputs_size(),
          "it has more inputs or outputs than its function");
  Scope inner{.opset = onnx_default_opset(function.opsets(), scope_.opset),
              .depth = scope_.depth + 1,
              .prefix = fmt::format("{}#{}/", function.name(), nodes_read_++)};
  for (const onnx::Attribute& attribute : function.defaults()) inner.attributes[attribute.name()] = &attribute;
  for (const onnx::Attribute& attribute : node.attributes()) {
    if (const onnx::Attribute* given = resolve(attribute)) inner.attributes[attribute.name()] = given;
  }
  for (int index = 0; index < function.inputs_size(); ++index) {
    const bool given = index < node.inputs_size() && !node.inputs(index).empty();
    build.bind(inner.prefix + function.inputs(index),
               given ? build.find(scope_.prefix + node.inputs(index)) : kNoValue);
  }
  const std::string prefix = inner.prefix;
  std::swap(scope_, inner);
  try {
    read_nodes(function.nodes());
  } catch (const InputError&) {
    scope_ = std::move(inner);
    throw;
  }
  scope_ = std::move(inner);
  std::vector<ValueId> outputs;
  for (const std::string& name : function.outputs()) {
    // The Identity takes the caller's name for the value.
    outputs.push_back(build.add(op::IdentityT{}, {build.lookup(prefix + name)}));
  }
  return outputs;
}

ValueId OnnxGraphReader::optional_input(const std::string& name) {
  if (name.empty()) return kNoValue;
  // A function's input is absent where the caller left it out.
  return scope_.depth > 0 ? build.find(scope_.prefix + name) : lookup(name);
}

const onnx::Attribute* OnnxGraphReader::resolve(const onnx::Attribute& attribute) const {
  if (attribute.reference().empty()) return &attribute;
  const auto found = scope_.attributes.find(attribute.reference());
  return found == scope_.attributes.end() ? nullptr : found->second;
}

int64_t OnnxGraphReader::declared_rank(const std::string& name) const {
  const auto found = declared_ranks_.find(name);
  return scope_.depth > 0 || found == declared_ranks_.end() ? -1 : found->second;
}

ValueId OnnxGraphReader::constant(const onnx::Tensor& tensor) {
  const ValueId id = build.constant(file_.constant(tensor));
  const onnx::ElementType& type = onnx_element_type(tensor.element_type());
  if (!type.is_native()) facts.stored_types[id] = &type;
  return id;
}

Block OnnxGraphReader::block(const onnx::Graph& graph) {
  // Values that are made inside the block cannot be shared with later nodes.
  const auto rounded = facts.rounded;
  Block block = build.block([&] {
    read_initializers(graph);
    read_nodes(graph.nodes());
    std::vector<ValueId> outputs;
    for (const onnx::Declaration& output : graph.outputs()) {
      outputs.push_back(lookup(output.name()));
      if (facts.sequences.contains(outputs.back())) unsupported("a branch that gives a sequence");
    }
    return outputs;
  });
  facts.rounded = rounded;
  return block;
}

}  // namespace bitfold
