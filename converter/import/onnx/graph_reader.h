#pragma once

#include <unordered_map>

#include "converter/import/onnx/file.h"
#include "converter/import/onnx/layer.h"

namespace bitfold {

// Every operator that we import, by its type.
const std::unordered_map<std::string_view, const OnnxOperator*>& onnx_operators();
// A node's type as that table spells it.
std::string onnx_qualified_type(const std::string& domain, const std::string& type);
// The version of the default domain, or `otherwise`.
int64_t onnx_default_opset(const google::protobuf::RepeatedPtrField<onnx::Opset>& opsets, int64_t otherwise);

// Walks a model's graph, its conditionals' branches and the functions that it calls.
class OnnxGraphReader {
 public:
  explicit OnnxGraphReader(OnnxFile& file);

  // If nodes compute all the tensors in `output_lists`, the graph ends there instead of at the model's own outputs.
  Graph read(const std::vector<std::string>& output_lists);

  Builder build;
  OnnxFacts facts;

  int64_t opset() const { return scope_.opset; }
  ValueId lookup(const std::string& name) { return build.lookup(scope_.prefix + name); }
  // kNoValue for an input that is left out.
  ValueId optional_input(const std::string& name);
  // Follows a reference to the calling node's attribute. Null if that is absent.
  const onnx::Attribute* resolve(const onnx::Attribute& attribute) const;
  // Negative if the file declares none.
  int64_t declared_rank(const std::string& name) const;
  ValueId constant(const onnx::Tensor& tensor);
  Block block(const onnx::Graph& graph);

 private:
  using Nodes = google::protobuf::RepeatedPtrField<onnx::Node>;

  // The main graph, or one call of a function.
  struct Scope {
    int64_t opset = 0;
    int depth = 0;
    std::string prefix;
    std::unordered_map<std::string_view, const onnx::Attribute*> attributes;
  };

  void read_initializers(const onnx::Graph& graph);
  void read_input(const onnx::Declaration& input);
  void read_output(const onnx::Declaration& output);
  void read_nodes(const Nodes& nodes, const std::vector<std::string>& wanted = {});
  void read_node(const onnx::Node& node);
  std::vector<ValueId> translate(const onnx::Node& node, const std::string& type);
  std::vector<ValueId> call(const onnx::Function& function, const onnx::Node& node);

  OnnxFile& file_;
  Scope scope_;
  std::unordered_map<std::string, const onnx::Function*> functions_;
  std::unordered_map<std::string_view, int64_t> declared_ranks_;
  size_t nodes_read_ = 0;
};

}  // namespace bitfold
