// Turns a lowered graph's nodes into ONNX's.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "converter/export/onnx/writer.h"
#include "converter/export/refusals.h"
#include "graph/target.h"

namespace bitfold {

// How a consumer wants quantization spelled, where the Target does not say.
struct OnnxDialect {
  // ONNX Runtime turns whatever lies between DequantizeLinear and QuantizeLinear into integer kernels, and has
  // MatMulNBits and dynamic quantization.
  bool onnxruntime = false;
};

class OnnxTranslator {
 public:
  using Ints = OnnxWriter::Ints;
  using Names = OnnxWriter::Names;

  OnnxTranslator(const Graph& graph, const Target& target, OnnxDialect dialect);

  // Fails with one message that lists the nodes that ONNX cannot express.
  void translate();

  const Graph& graph;
  const Target& target;
  const OnnxDialect dialect;
  OnnxWriter writer;

  // The name under which the value can be read now; empty for kNoValue.
  std::string read(ValueId id);
  Names read_all(const Node& node);
  // The value as int64, and of rank 0 or 1, as ONNX wants its shapes and axes.
  std::string read_int64(ValueId id, size_t rank);
  std::string read_scalar(ValueId id);
  // The value as one that no runtime will take for quantized, since the node that reads it is to run in float.
  std::string read_for_float(ValueId id);
  // Negative if unknown.
  int64_t rank(ValueId id) const { return graph[id].shape ? std::ssize(*graph[id].shape) : -1; }
  // Whether a Gather reads the constant too, so that a layer should use it as it is stored.
  bool is_table(ValueId id) const { return tables_.contains(id); }

  // An initializer made from a constant, once for each role.
  std::string derived(ValueId id, std::string_view role, const std::function<Constant()>& make, int bits = 0);
  // Adds the pair of nodes that round a value.
  std::string round(const std::string& real, const Quantization& quantization);
  Names conditional(const Node& node);

 private:
  void find_tables(const std::vector<Node>& nodes);
  void translate(const std::vector<Node>& nodes);
  void translate(const Node& node);

  Names names_;
  std::vector<bool> defined_;
  std::unordered_set<ValueId> tables_;
  std::map<std::pair<ValueId, std::string>, std::string> derived_;
  bool rounds_activations_ = false;
  Refusals refusals_;
};

// Each gives the names of the node's results.
OnnxWriter::Names translate_onnx_operator(OnnxTranslator& to, const Node& node);
std::string translate_onnx_conv(OnnxTranslator& to, const Node& node);
std::string translate_onnx_activation(OnnxTranslator& to, const op::ActivateT& activate, const std::string& x,
                                      ValueId slope);

// Strides, dilations and padding, as `lower` leaves them.
template <class Window>
OnnxWriter::Attributes onnx_window_attributes(const Window& window) {
  OnnxWriter::Attributes attributes = {{"strides", window.strides}, {"pads", window.pads}};
  if (std::ranges::any_of(window.dilations, [](int64_t dilation) { return dilation != 1; })) {
    attributes.push_back({"dilations", window.dilations});
  }
  if (window.pad_mode != op::PadMode::Explicit) {
    attributes.push_back({"auto_pad", onnx::kPadModes.at(static_cast<size_t>(window.pad_mode))});
  }
  return attributes;
}

}  // namespace bitfold
