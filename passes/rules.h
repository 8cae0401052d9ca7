// The rewrite rules, by file. passes.cc puts them in order.
#pragma once

#include "graph/target.h"
#include "passes/rewriter.h"
#include "passes/symbolic_shapes.h"

namespace bitfold {

// simplify.cc
bool only_reshapes(const Node& node);
bool remove_no_op(Rewriter& rewriter, Node& node);
bool fold_constants(Rewriter& rewriter, Node& node);
bool inline_decided_if(Rewriter& rewriter, Node& node);
bool use_global_pool(Rewriter& rewriter, Node& node);

// dense_layers.cc: products with constant weights become Dense Convs. Must come before fold_constants.
Rewriter::Rule make_dense_rule();
void tie_equal_weights(Graph& graph);

// transposes.cc
bool merge_transposes(Rewriter& rewriter, Node& node);
bool sink_transposes(Rewriter& rewriter, Node& node);

// channel_moves.cc
bool gather_moved_channels(Rewriter& rewriter, Node& node);

// activations.cc
bool recognize_activation(Rewriter& rewriter, Node& node);
bool merge_gate_with_shortcut(Rewriter& rewriter, Node& node);
// Puts factor * activation(x) in the place of the node.
bool replace_with_scaled(Rewriter& rewriter, const Node& node, const op::ActivateT& activation, ValueId x,
                         double factor);

// shape_arithmetic.cc: each makes a sweep of its own.
void simplify_shape_arithmetic(Rewriter& rewriter);
void unwrap_dense_layers(Rewriter& rewriter);

// transformer_*.cc
bool recognize_gelu(Rewriter& rewriter, Node& node);
bool recognize_norm(Rewriter& rewriter, Node& node, const SymbolicShapes& shapes, const Target& target);
bool recognize_attention(Rewriter& rewriter, const Node& node, const SymbolicShapes& shapes);
bool recognize_rotary(Rewriter& rewriter, const Node& node, const SymbolicShapes& shapes);

// fold_linear.cc
bool fold_affine_into_producer(Rewriter& rewriter, Node& node);
bool fold_affine_into_reader(Rewriter& rewriter, Node& node);

// fold_padding.cc
bool fold_pad_into_window(Rewriter& rewriter, Node& node);

// fuse.cc
bool fuse_into_conv(Rewriter& rewriter, Node& node, const Target& target);

// blocks.cc: needs the shape hints, and leaves values to prune.
void optimize_blocks(Graph& graph, const Target& target);

}  // namespace bitfold
