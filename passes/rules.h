// The rewrite rules, by file. passes.cc puts them in order.
#pragma once

#include "graph/target.h"
#include "passes/rewriter.h"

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

// fold_linear.cc
bool fold_affine_into_producer(Rewriter& rewriter, Node& node);
bool fold_pad_into_conv(Rewriter& rewriter, Node& node);
bool fold_affine_into_reader(Rewriter& rewriter, Node& node);

// fuse.cc
bool fuse_into_conv(Rewriter& rewriter, Node& node, const Target& target);

}  // namespace bitfold
