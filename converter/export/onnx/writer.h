// Assembles an ONNX model, and writes it with one tensor in memory at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "converter/export/names.h"
#include "converter/onnx_codes.h"

namespace bitfold {

class OutputFiles;

namespace onnx {
class Graph;
class Model;
class Node;
}  // namespace onnx

const onnx::ElementType& onnx_type_of(DType dtype, int bits = 0);

class OnnxWriter {
 public:
  using Ints = std::vector<int64_t>;
  using Names = std::vector<std::string>;
  struct Attribute {
    std::string_view name;
    std::variant<int64_t, float, std::string_view, Ints> value;  // an empty list is left out
  };
  using Attributes = std::vector<Attribute>;

  OnnxWriter();
  ~OnnxWriter();

  UniqueNames names;

  // The model has opset 18, or 21 once this is called.
  void need_opset_21();
  void declare_input(const std::string& name, const Value& value);
  void declare_output(const std::string& name, const Value& value);

  // Nodes and their outputs are named after this from now on.
  void start_layer(std::string_view name);
  // An empty name is an absent input. Types of ONNX Runtime's own start with "com.microsoft.".
  Names add(std::string_view type, const Names& inputs, const Attributes& attributes, size_t outputs);
  std::string add(std::string_view type, const Names& inputs, const Attributes& attributes = {});
  std::string cast(const std::string& x, DType to) {
    return add("Cast", {x}, {{"to", int64_t{onnx_type_of(to).code}}});
  }
  // `branch` adds the nodes of branch 0 or 1, and declares its outputs.
  Names add_if(const std::string& condition, size_t outputs, const std::function<void(size_t)>& branch);
  // Gives a result that nothing has read yet its lasting name, through an Identity if this layer did not compute it.
  void rename(const std::string& result, const std::string& name);

  // `name` is taken already. With `bits`, the bytes hold integers of that width, which are packed as they are written.
  void define(const std::string& name, const Constant& constant, int bits = 0);
  std::string constant(const Constant& constant, std::string_view role, int bits = 0);
  std::string constant(const Tensor& tensor, std::string_view role) { return constant(Constant(tensor), role); }
  std::string ints(const Ints& values) { return constant(Tensor::of(values), "ints"); }

  void write(const std::filesystem::path& out, OutputFiles& files, uint64_t inline_limit);

 private:
  struct Initializer {
    std::string name;
    const onnx::ElementType* type;
    Constant constant;

    uint64_t length() const { return static_cast<uint64_t>(ceil_div(constant.size() * type->bits, 8)); }
    void write_data(std::ostream& out) const;
  };

  onnx::Node& add_node(std::string_view type, const Names& inputs, size_t outputs);

  std::unique_ptr<onnx::Model> model_;
  onnx::Graph* graph_;  // the model's, or a branch
  std::vector<Initializer> initializers_;
  UniqueNames node_names_;
  std::string layer_;
  std::unordered_map<std::string, std::string*> results_;  // where this layer's nodes name their outputs
};

// Each byte's low `bits`, filling the result's bytes from their lowest bit.
Tensor pack_narrow_integers(const Tensor& codes, int bits);

}  // namespace bitfold
