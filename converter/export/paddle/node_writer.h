// Writes one node as Paddle operations.
#pragma once

#include <optional>
#include <vector>

#include "converter/export/paddle/program_writer.h"

namespace bitfold::paddle {

struct NodeWriter {
  ProgramWriter& program;
  const Graph& graph;
  const Node& node;
  std::vector<std::optional<Var>>& variables;  // by ValueId; constants enter on first use
  std::vector<Var> outputs;                    // declared, for the node's operations to fill
  bool model_is_static = false;

  bool has(size_t input) const { return node.input(input) != kNoValue; }
  const Value& value(size_t input) const { return graph[node.input(input)]; }
  Var in(size_t input) const;
  const Var& out() const { return outputs[0]; }
  Var like_output() const { return program.temporary(out().dtype, out().shape); }
  // An input that Paddle takes as an attribute.
  Tensor known(size_t input) const;
  std::vector<int64_t> known_ints(size_t input) const { return known(input).to_ints(); }

  Var cast(const Var& x, DType to) const;
  Var binary(std::string_view type, const Var& x, const Var& y, const Var& result, int64_t axis = -1) const;
  Var unsqueezed(const Var& x, size_t axis) const;
  // Runs `work` from x to the output, both with a new axis of size 1.
  void with_extra_axis(const Var& x, size_t axis, const std::function<void(const Var&, const Var&)>& work) const;
};

// Fails with an UnsupportedError on what Paddle lacks.
void write_operations(const NodeWriter& writer);
// What `lower` should leave alone.
bool has_paddle_form(const Graph& graph, const Node& node);

// quantize_linear and dequantize_linear, from x to `rounded`.
void write_rounding(ProgramWriter& program, const Var& x, const Var& rounded, const Quantization& quantization);

void write_conv(const NodeWriter& w, const op::ConvT& conv);
void write_pool(const NodeWriter& w, const op::PoolT& pool);
void write_resize(const NodeWriter& w, const op::ResizeT& resize);
void write_batch_norm(const NodeWriter& w, const op::BatchNormT& norm);
void write_layer_norm(const NodeWriter& w, const op::LayerNormT& norm);
void write_recurrent(const NodeWriter& w, const op::RecurrentT& recurrent);
void write_nms(const NodeWriter& w, const op::MulticlassNmsT& nms);

}  // namespace bitfold::paddle
